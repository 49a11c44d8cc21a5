import numpy as np
import pytest

from calibrant.errors import CalibrantError
from calibrant_workers.shards.errors import UnreadableShard
from tests.support.models import normal

IMAGE = ("float32", ["N", 3, 4, 5])
TOKENS = ("int64", ["N", "T"])
X = np.float32(np.float16(normal(10, 3, 4, 5)))
IDS = np.arange(12).reshape(4, 3)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": np.float64(X)},
        {"x": np.float16(X)},
        {"x": X.astype(">f4")},
        {"x": np.asfortranarray(X)},
        {"x": X[:, None]},
        {"x": X.reshape(2, 5, 3, 4, 5)},
        {"arr_0": X},
        {"arr_0": X, "arr_1": np.arange(10)},
        {"images": X, "paths": np.array(["a"] * 10), "mean": normal(3)},
        {"x": X, "other": X * 2, "meta": np.array({"a": 1}, object)},
    ],
    ids=lambda arrays: " ".join(f"{k}:{v.dtype}{list(v.shape)}" for k, v in arrays.items()),
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_shard_as_people_save_it_gives_the_same_batches(read, tmp_path, save, arrays):
    save(tmp_path / "s.npz", **arrays)
    reading = read(tmp_path / "s.npz", {"batch_size": 4}, x=IMAGE)
    assert reading.sizes == [4, 4, 2]
    np.testing.assert_array_equal(reading["x"], X, strict=True)
    assert all(batch.arrays["x"].flags.c_contiguous for batch in reading.batches)


def test_a_sample_needs_no_batch_axis(read, shard):
    reading = read(shard(x=X[0], ids=IDS[0]), x=IMAGE, ids=TOKENS)
    np.testing.assert_array_equal(reading["x"], X[:1])
    np.testing.assert_array_equal(reading["ids"], IDS[:1])


def test_an_empty_shard_gives_nothing(read, shard):
    assert read(shard(x=X[:0]), x=IMAGE).sizes == []
    assert read(shard(x=[]), x=IMAGE).sizes == []


def test_endless_empty_samples_are_refused_at_once(read, shard):
    with pytest.raises(UnreadableShard, match="holds nothing"):
        read(shard(ids=np.empty((10**12, 0), int)), ids=TOKENS)


def test_unnamed_arrays_go_to_the_only_inputs_that_they_fit(read, shard):
    reading = read(shard(IDS, X[:4]), x=IMAGE, ids=TOKENS)
    np.testing.assert_array_equal(reading["ids"], IDS)


@pytest.mark.parametrize(
    ("arrays", "inputs", "message"),
    [
        (
            {"x": X.transpose(0, 2, 3, 1)},
            {"x": IMAGE},
            r'"x".*\[10, 4, 5, 3\].*\[N, 3, 4, 5\].*channels-last',
        ),
        ({"a": X, "b": X}, {"x": IMAGE}, 'ambiguous.*"a".*"b".*"x"'),
        ({"arr_0": IDS, "arr_1": IDS}, {"ids": TOKENS, "mask": TOKENS}, 'ambiguous.*"ids".*"mask"'),
        ({"ids": IDS, "types": IDS}, {"ids": TOKENS, "mask": TOKENS}, 'no array.*"mask"'),
        ({"ids": IDS, "mask": IDS[:3]}, {"ids": TOKENS, "mask": TOKENS}, '"mask".* 3 samples.*"ids".* 4'),
        ({"ids": IDS, "mask": IDS[:, :2]}, {"ids": TOKENS, "mask": TOKENS}, '"T".* 2 .*"mask".* 3 .*"ids"'),
        ({"ids": IDS[..., None]}, {"ids": TOKENS}, r'"ids".*\[4, 3, 1\].*\[N, T\]'),
        ({"ids": IDS + 0.5}, {"ids": TOKENS}, r"int64.* 0\.5"),
        ({"ids": IDS + 2**31}, {"ids": ("int32", ["N", "T"])}, "int32.* 2147483648"),
        ({"ids": IDS - 1}, {"ids": ("uint8", ["N", "T"])}, r"uint8.* -1\b"),
        ({"ids": IDS}, {"ids": ("bool", ["N", "T"])}, r"bool.* 2\b"),
        ({"ids": IDS + 2**24}, {"ids": ("float32", ["N", "T"])}, "float32.* 16777217"),
        ({"x": X * 1e6}, {"x": ("float16", IMAGE[1])}, "float16.*cannot hold"),
        ({"x": np.uint8(abs(X) * 50)}, {"x": IMAGE}, "uint8.*float32.*scale"),
        ({"x": np.complex64(X)}, {"x": IMAGE}, "complex64"),
    ],
)  # fmt: skip
def test_what_is_ambiguous_or_lossy_names_the_shard_the_input_and_the_cause(
    read, shard, arrays, inputs, message
):
    with pytest.raises(CalibrantError, match=f"^shard s.npz: .*{message}") as raised:
        read(shard(**arrays), **inputs)
    assert raised.value.code == "data_mismatch"


def test_whole_numbers_convert_between_types(read, shard):
    reading = read(shard(ids=np.float32(IDS), mask=IDS > 4), ids=TOKENS, mask=("float32", ["N", "T"]))
    np.testing.assert_array_equal(reading["ids"], IDS, strict=True)
    np.testing.assert_array_equal(reading["mask"], np.float32(IDS > 4), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_bad_samples_are_named_and_dropped_before_batching(read, shard, dtype):
    spoiled = X.copy()
    spoiled[[1, 4, 9], 0, 0, 0] = np.nan, np.inf, -np.inf
    reading = read(shard(x=spoiled, label=np.arange(10)), {"batch_size": 4}, x=(dtype, IMAGE[1]))

    assert reading.stream.left_out == [
        (index, f'input "x" holds {what}') for index, what in [(1, "NaN"), (4, "inf"), (9, "-inf")]
    ]
    assert (reading.sizes, reading.labels) == ([4, 3], [0, 2, 3, 5, 6, 7, 8])
    np.testing.assert_array_equal(reading["x"], X[reading.labels])


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float64).min])
def test_an_additive_mask_is_no_bad_sample(read, shard, hidden):
    mask = np.where(IDS[::-1] > 7, hidden, 0)
    reading = read(shard(x=X[:4], mask=mask), {"batch_size": 1}, x=IMAGE, mask=("float32", ["N", 3]))
    assert (reading.sizes, reading.stream.left_out) == ([1] * 4, [])
    assert (reading["mask"][0] < -1e38).all()


def test_a_fixed_batch_is_completed_with_its_first_row(read, shard):
    reading = read(shard(x=X), {"batch_size": 8}, x=("float32", [4, 3, 4, 5]))
    tail = reading.batches[-1]
    assert [(batch.samples, batch.padding) for batch in reading.batches] == [(4, 0), (4, 0), (2, 2)]
    np.testing.assert_array_equal(tail.arrays["x"], X[[8, 9, 8, 8]])
    np.testing.assert_array_equal(tail.padding_only().arrays["x"], X[[8] * 4])


@pytest.mark.parametrize(
    ("gain", "sizes"), [(2.0, [4]), ([2.0], [4]), ([2.0] * 4, [4]), ([2.0, 2, 3, 3], [2, 2])]
)
def test_a_scalar_input_is_shared_or_given_for_each_sample(read, shard, gain, sizes):
    reading = read(shard(x=X[:4], gain=gain), x=IMAGE, gain=("float32", []))
    assert reading.sizes == sizes
    assert reading.batches[0].arrays["gain"].tolist() == 2.0


def test_a_shape_input_keeps_its_batch_whole_and_its_span_holds_values(read, shard):
    reading = read(shard(x=X, size=[10, 60]), {"batch_size": 4}, x=IMAGE, size=("int64", [2], True))
    assert reading.sizes == [10]
    assert reading.stream.spans["size"].max == [10, 60]


@pytest.mark.parametrize(
    ("arrays", "inputs"),
    [
        ({"x": normal(7, 2, 3)}, {"x": ("float32", ["T", "B", 3])}),
        (
            {"x": normal(2, 7), "h": normal(1, 2, 3)},
            {"x": ("float32", ["N", 7]), "h": ("float32", [1, "N", 3])},
        ),
        (
            {"x": normal(2, 7), "h": normal(1, 2, 3)},
            {"x": ("float32", [None, None]), "h": ("float32", [1, None, 3])},
        ),
    ],
)
def test_a_first_axis_that_is_not_the_batch_is_never_cut(read, shard, arrays, inputs):
    (batch,) = read(shard(**arrays), {"batch_size": 1}, **inputs).batches
    assert batch.samples == 2
    np.testing.assert_equal(batch.arrays, arrays)


@pytest.mark.parametrize("count", [3, 5])
def test_a_causal_mask_is_shared_even_by_as_many_samples_as_it_has_rows(read, shard, count):
    path = shard(x=X[:count, :, 0], mask=np.tri(3))
    reading = read(
        path, {"batch_size": count - 1}, x=("float32", ["B", "N", 5]), mask=("float32", ["N", "N"])
    )
    assert reading.sizes == [count - 1, 1]
    np.testing.assert_array_equal(reading.batches[1].arrays["mask"], np.tri(3))
    assert reading.stream.spans["mask"].min == [3, 3]


def test_the_default_batch_depends_on_the_samples_size_and_the_span_does_not(read, shard):
    pictures = read(shard(x=np.zeros((9, 3, 224, 224), np.float32)), x=("float32", ["N", 3, 224, 224]))
    assert pictures.sizes == [2, 2, 2, 2, 1]
    assert (pictures.stream.spans["x"].min[0], pictures.stream.spans["x"].max[0]) == (1, 9)
    assert read(shard(ids=np.ones((20, 128), int)), ids=TOKENS).sizes == [8, 8, 4]


def test_labels_come_from_the_named_array(read, shard):
    path = shard(x=X, y=np.arange(10.0)[:, None], labels=normal(3, 2))
    assert read(path, {"label_key": "y"}, x=IMAGE).labels == list(range(10))
    assert "[3, 2], but there are 10" in read(path, x=IMAGE).batches[0].origins[0].labels["labels"]


def test_floats_saved_for_an_input_that_now_takes_bytes_become_those_bytes(read, shard):
    pixels = np.arange(240, dtype=np.uint8).reshape(4, 3, 4, 5)
    options = {"inputs": {"x": {"dtype": "uint8", "scale": [0.1, 0.2, 0.3], "offset": -4}}}
    floats = pixels * np.reshape([0.1, 0.2, 0.3], (3, 1, 1)) - 4
    for saved in (pixels, floats, np.float32(pixels)):
        np.testing.assert_array_equal(
            read(shard(x=saved), options, x=("uint8", IMAGE[1]))["x"], pixels, strict=True
        )
    floats[2, 0, 0, 0] = np.nan
    assert read(shard(x=floats), options, x=("uint8", IMAGE[1])).sizes == [3]
    with pytest.raises(CalibrantError, match=r" -4 .* 72\.5") as raised:
        read(shard(x=floats * 3), options, x=("uint8", IMAGE[1]))
    assert raised.value.code == "data_mismatch"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_is_unreadable_or_harmless(read, tmp_path, save):
    path = tmp_path / "s.npz"
    x = normal(40, 3, 4, 5)
    save(path, x=x)
    sound = path.read_bytes()
    places = [*range(0, 200, 3), *range(200, len(sound), 997), *range(len(sound) - 80, len(sound), 3)]
    unreadable = 0
    for place in places:
        for damaged in (sound[:place], sound[:place] + bytes([sound[place] ^ 0x11]) + sound[place + 1 :]):
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(read(path, x=IMAGE)["x"], x)
            except UnreadableShard:
                unreadable += 1
    assert unreadable > len(places)
