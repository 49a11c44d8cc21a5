import struct
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image

from calibrant.errors import CalibrantError
from calibrant_workers.shards.errors import UnreadableShard

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
BYTES = ("uint8", ["N", 4, 6, 3])


@pytest.fixture
def png(tmp_path):
    def save(pixels=PIXELS, name="p.png", **options):
        picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
        picture.save(tmp_path / name, **options)
        return tmp_path / name

    return save


def test_channel_order_layout_mean_and_deviation(read, png):
    steps = {"channels": "BGR", "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.25, 2]}
    reading = read(png(), {"preprocess": steps}, x=("float32", ["N", 3, 4, 6]))
    expected = (PIXELS[..., ::-1] / 255 - steps["mean"]) / steps["std"]
    np.testing.assert_allclose(reading["x"][0], expected.transpose(2, 0, 1), atol=1e-6)


def test_an_8_bit_input_takes_pixels_as_they_are(read, png):
    np.testing.assert_array_equal(read(png(), x=BYTES)["x"][0], PIXELS)
    np.testing.assert_array_equal(read(png(), x=("int8", BYTES[1]))["x"][0], PIXELS.astype(int) - 128)


def test_crop_letterbox_and_stretch(read, png):
    def fit(side, **steps):
        options = {"preprocess": steps | {"size": side, "interpolation": "nearest"}}
        return read(png(), options, x=("uint8", ["N", "H", "W", 3]))["x"][0]

    doubled = PIXELS.repeat(2, 0).repeat(2, 1)
    np.testing.assert_array_equal(fit(4, resize="crop"), PIXELS[:, 1:5])
    np.testing.assert_array_equal(fit(4, resize="crop", shorter_side=8), doubled[2:6, 4:8])
    np.testing.assert_array_equal(
        fit(6, resize="letterbox"), np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)], constant_values=114)
    )
    np.testing.assert_array_equal(fit([8, 6]), PIXELS.repeat(2, 0))


def test_exif_rotation_is_applied(read, png):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(read(png(np.rot90(PIXELS), exif=exif), x=BYTES)["x"][0], PIXELS)


@pytest.mark.parametrize("depth", [np.uint8(1), np.uint16(257)])
def test_grey_pictures_fill_three_channels_or_one(read, png, depth):
    path = png(PIXELS[..., 0] * depth)
    np.testing.assert_array_equal(read(path, x=BYTES)["x"][0], PIXELS[..., [0, 0, 0]])
    np.testing.assert_array_equal(read(path, x=("uint8", ["N", 1, 4, 6]))["x"][0, 0], PIXELS[..., 0])


@pytest.mark.parametrize(("steps", "unit"), [({"scale": 0.001}, 1000), ({"scale": 1}, 1), ({}, 65535)])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_values_are_kept(read, png, steps, unit, channels):
    depth = PIXELS[..., 0] * np.uint16(15) + np.uint16(500)
    options = {"preprocess": steps | {"interpolation": "nearest"}}
    found = read(png(depth), options, x=("float32", ["N", channels, 8, 6]))["x"][0]
    np.testing.assert_allclose(found, [depth.repeat(2, 0) / unit] * channels, rtol=1e-6)


def test_16_bit_values_are_smoothed_and_letterboxed_in_their_own_units(read, png):
    options = {"preprocess": {"scale": 1, "resize": "letterbox", "fill": 7, "interpolation": "bicubic"}}
    found = read(png(np.full((4, 6), 40001, np.uint16)), options, x=("float32", ["N", 1, 12, 12]))["x"]
    assert found[0, 0, :, 5].tolist() == [7] * 2 + [40001] * 8 + [7] * 2


def test_16_bit_colour_is_refused_where_its_lower_byte_would_count(read, tmp_path):
    rows = b"".join(b"\0" + (row * np.uint16(257)).astype(">u2").tobytes() for row in PIXELS)
    chunks = [b"IHDR" + struct.pack(">2I5B", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (path := tmp_path / "p.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    floats = ("float32", BYTES[1])
    np.testing.assert_allclose(read(path, {"preprocess": {}}, x=floats)["x"][0], PIXELS / 255, rtol=1e-6)
    with pytest.raises(CalibrantError, match="16-bit"):
        read(path, {"preprocess": {"scale": 0.001}}, x=floats)


@pytest.mark.parametrize(
    ("steps", "size", "field"),
    [
        ({"fill": 0}, [4, 6], "fill"),
        ({"longer_side": 8}, [4, 6], "longer_side"),
        ({"resize": "crop", "multiple_of": 2}, [4, 6], "multiple_of"),
        ({"resize": "crop", "shorter_side": 3}, [4, 6], "shorter_side"),
        ({"resize": "crop", "stretch_to": 5}, [4, 6], "stretch_to"),
        ({"resize": "crop", "shorter_side": 8, "stretch_to": 8}, [4, 6], "stretch_to"),
        ({"resize": "crop", "shorter_side": 8}, ["H", "W"], "resize"),
        ({"interpolation": "bicubic"}, ["H", "W"], "interpolation"),
        ({"resize": "keep", "size": 8, "shorter_side": 8}, ["H", "W"], "shorter_side"),
        ({"resize": "keep", "shorter_side": 8}, [8, 8], "keep_aspect_ratio"),
    ],
)
def test_a_field_that_cannot_be_applied_is_named(read, png, steps, size, field):
    with pytest.raises(CalibrantError, match=field) as raised:
        read(png(), {"preprocess": steps}, x=("float32", ["N", 3, *size]))
    assert raised.value.code == "invalid_preprocess"


def test_transparent_pixels_show_the_background(read, png):
    alpha = np.uint8(np.indices((4, 6, 1))[1] < 3) * 255
    found = read(png(np.dstack([PIXELS, alpha])), x=BYTES)["x"][0]
    np.testing.assert_array_equal(found, np.where(alpha, PIXELS, 255))


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "p.jpg"), ("RGB", "P.JPEG"), ("P", "p.png")])
def test_other_colour_modes_become_rgb(read, png, mode, name):
    picture = Image.new("RGB", (6, 4), (204, 51, 0)).convert(mode)
    assert abs(read(png(picture, name), x=BYTES)["x"] - np.array([204, 51, 0])).max() <= 3


@pytest.mark.parametrize(("names", "sizes"), [(["a.png", "b.png"], [2]), (["cat.1.png", "cat.2.png"], [2])])
def test_a_tar_of_pictures_is_batched(read, png, tmp_path, names, sizes):
    with tarfile.open(tmp_path / "s.tar", "w") as archive:
        for name in names:
            archive.add(png(), name)
    assert read(tmp_path / "s.tar", x=BYTES).sizes == sizes


@pytest.mark.parametrize(
    ("options", "tensor", "message"),
    [
        ({}, ("float32", ["N", 3, 4, 6]), "declare `preprocess`"),
        ({"preprocess": {}}, ("float32", ["N", 3, 8, 3]), "set preprocess.layout"),
        ({"preprocess": {}}, ("int64", ["N", "T"]), "no picture"),
        ({"preprocess": {"mean": 0.5}}, BYTES, "uint8.*remove mean"),
        ({"preprocess": {"scale": 0.5}}, BYTES, "uint8.*remove.*scale"),
        ({"preprocess": {"mean": [0.5, 0.5]}}, ("float32", BYTES[1]), r"mean.*std.* 3\b"),
    ],
)
def test_what_cannot_be_known_is_asked_for(read, png, options, tensor, message):
    with pytest.raises(CalibrantError, match=f'p.png.*"x".*{message}') as raised:
        read(png(), options, x=tensor)
    assert raised.value.code == "data_mismatch"


def test_a_damaged_picture_is_unreadable(read, png):
    path = png()
    for content in (path.read_bytes()[:60], b"<html>"):
        path.write_bytes(content)
        with pytest.raises(UnreadableShard):
            read(path, x=BYTES)


def test_a_letterbox_may_start_at_the_top_left(read, png):
    steps = {"resize": "letterbox", "anchor": "top_left", "fill": 0}
    reading = read(png(), {"preprocess": steps}, x=("uint8", ["N", 6, 6, 3]))
    np.testing.assert_array_equal(reading["x"][0], np.pad(PIXELS, [(0, 2), (0, 0), (0, 0)]))
    assert reading.batches[0].origins[0].placing.corner == (0, 0)


def test_without_antialiasing_a_pixel_comes_from_its_neighbours_alone(read, png):
    """A third of the size samples each block's centre, as OpenCV's INTER_LINEAR does."""
    large = np.random.default_rng(1).integers(0, 256, (12, 18, 3), np.uint8)
    reading = read(png(large), {"preprocess": {"antialias": False}}, x=BYTES)
    np.testing.assert_allclose(reading["x"][0].astype(int), large[1::3, 1::3], atol=1)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}])
def test_a_tiff_is_a_picture(read, png, options):
    np.testing.assert_array_equal(read(png(name="p.TIF", **options), x=BYTES)["x"][0], PIXELS)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i4", "f4"])
def test_a_deep_tiff_keeps_its_values(read, png, dtype, antialias):
    path, grey = png(np.full((8, 12), 3000, dtype), "p.tiff"), ("float32", ["N", 1, 4, 6])
    reading = read(path, {"preprocess": {"scale": 0.001, "antialias": antialias}}, x=grey)
    np.testing.assert_allclose(reading["x"], 3, rtol=1e-6)
    if "4" in dtype:
        with pytest.raises(CalibrantError, match="scale"):
            read(path, {"preprocess": {}}, x=grey)


def test_a_tiff_of_several_pages_is_left_out(read, png):
    with pytest.raises(UnreadableShard, match="pages"):
        read(png(name="p.tif", save_all=True, append_images=[Image.fromarray(PIXELS)]), x=BYTES)


@pytest.mark.parametrize(
    ("name", "form", "expected"),
    [
        ("orig_target_sizes", ("int64", ["N", 2]), [[6, 4]]),
        ("image_shape", ("float32", [1, 2]), [[4, 6]]),
        ("im_shape", ("float32", ["N", 2]), [[8, 18]]),
        ("scale_factor", ("float32", ["N", 2]), [[2, 3]]),
        ("pixel_mask", ("int64", ["N", "H", "W"]), np.ones((1, 8, 18))),
    ],
)
def test_what_a_model_takes_beside_a_picture_is_filled_in(read, png, name, form, expected):
    reading = read(png(), **{name: form}, x=("uint8", ["N", 8, 18, 3]))
    np.testing.assert_array_equal(reading.batches[0].arrays[name], expected)


def test_an_input_that_no_picture_gives_is_named(read, png):
    with pytest.raises(CalibrantError, match='"prompt"'):
        read(png(), x=BYTES, prompt=("float32", ["N", 2]))
