import numpy as np
import pytest

from calibrant_workers.shards.batch import Batch, Origin, packed


def batch(first, samples, size=4, width=2):
    numbers = range(first, first + samples)
    origins = tuple(Origin(number, "", None, {}) for number in numbers)
    rows = np.tile(np.array(numbers)[:, None], width)
    return Batch({"x": rows}, samples, 0, frozenset("x"), origins).filled_to(size)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([4, 3, 4, 1], [4, 4, 4]),
        ([1, 1, 1], [3]),
        ([3, 3, 3], [4, 4, 1]),
        ([4, 4], [4, 4]),
    ],
)
def test_later_samples_take_the_place_of_padding_in_their_order(given, expected):
    batches = list(packed(map(batch, np.cumsum([0, *given]), given)))
    assert [(each.samples, each.padding) for each in batches] == [(n, 4 - n) for n in expected]
    assert all(len(each.arrays["x"]) == 4 for each in batches)
    rows = [row for each in batches for row in each.arrays["x"][: each.samples, 0]]
    assert rows == [origin.index for each in batches for origin in each.origins] == list(range(sum(given)))


@pytest.mark.parametrize("other", [{"width": 3}, {"size": 8}])
def test_batches_of_other_shapes_stay_apart(other):
    assert [each.samples for each in packed([batch(0, 1), batch(1, 2, **other)])] == [1, 2]
