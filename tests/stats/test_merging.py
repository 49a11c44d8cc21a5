import numpy as np
import pytest

from calibrant_workers.stats.histogram import TensorStats
from calibrant_workers.stats.merging import merge_statistics, merge_tensor
from calibrant_workers.stats.record import dump_statistics
from tests.support.values import awkward_values


def random_pieces(seed, count):
    sizes = np.random.default_rng(seed).choice([0, 1, 2, 50, 700], count)
    return [awkward_values(np.float32, size, seed * 100 + index) for index, size in enumerate(sizes)]


@pytest.mark.parametrize("seed", range(15))
def test_merging_is_associative_and_commutative(seed):
    a, b, c = map(TensorStats.of, random_pieces(seed, 3))
    assert merge_tensor([a, b]) == merge_tensor([b, a])
    assert merge_tensor([merge_tensor([a, b]), c]) == merge_tensor([a, merge_tensor([b, c])])
    assert merge_tensor([a, TensorStats()]) == a


@pytest.mark.parametrize("seed", range(5))
def test_any_order_gives_the_bytes_of_counting_everything_at_once(seed):
    pieces = random_pieces(seed, 20)
    order = np.random.default_rng(seed).permutation(len(pieces))
    merged = merge_statistics({"t": TensorStats.of(pieces[index])} for index in order)
    assert dump_statistics(merged) == dump_statistics({"t": TensorStats.of(np.concatenate(pieces))})


def test_the_sign_of_a_zero_extreme_does_not_depend_on_the_order():
    parts = [{"t": TensorStats.of(np.float32([zero]))} for zero in (0.0, -0.0)]
    assert dump_statistics(merge_statistics(parts)) == dump_statistics(merge_statistics(parts[::-1]))


def test_statistics_of_different_tensors_do_not_merge():
    with pytest.raises(ValueError, match="different tensors"):
        merge_statistics([{"a": TensorStats()}, {"b": TensorStats()}])
