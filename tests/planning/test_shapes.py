"""Dynamic shapes: profiles from flags, from the spec and from the data."""

import numpy as np
import pytest

from calibrant.errors import CalibrantError, SpecError
from calibrant.spec.shapes import ShapeRange, parse_shapes, profiles_from_flags
from calibrant_workers.graph.profiles import resolve_profiles
from calibrant_workers.signature import ShapeSpan, TensorSpec
from tests.support.models import normal, parse_model
from tests.support.pipeline import calibrate, read_ranges, refusal, run_job

TOKENS = [TensorSpec(name=name, dtype="int64", shape=["N", "T"]) for name in ("ids", "mask")]


def picture_model():
    graph = "g (float[N,16,H,W] x) => (float[N,16,?,?] y) { y = Conv(x, w) }"
    return parse_model(graph, w=normal(16, 16, 3, 3))


def text_model(batch="N"):
    return parse_model(
        f"""g (float[{batch},T,16] x) => (float[T,{batch},16] y) {{
            s = Shape<start=1, end=2>(x) p = Slice(positions, zero, s) a = Add(x, p)
            t = Transpose<perm=[1,0,2]>(a) y = MatMul(t, w) }}""",
        w=normal(16, 16),
        positions=normal(32, 16),
        zero=[0],
    )


def test_trtexec_grammar():
    assert parse_shapes("input:0:1x3X8,'a,b:c':4, s p:scalar") == {
        "input:0": [1, 3, 8],
        "a,b:c": [4],
        "s p": [],
    }


def test_repeated_flags_make_profiles_and_one_shape_stands_for_three():
    first, second = profiles_from_flags(["x:1x2", "x:3x4"], [], ["x:5x6", "x:7x8"])
    assert (first["x"].opt, second["x"].min) == ([5, 6], [3, 4])
    assert profiles_from_flags([], ["x:2"], []) == [{"x": ShapeRange(min=[2], opt=[2], max=[2])}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((["1x3"], [], []), '"1x3".*name:1x3x224x224'),
        (([""], [], []), '"".*name:1x3x224x224'),
        ((["x:1x-3"], [], []), '"x".*"1x-3"'),
        ((["x:1,x:2"], [], []), '"x".*twice'),
        ((["x:1"], ["x:1"], []), '"x".*--max-shapes'),
        ((["x:4"], ["x:2"], ["x:8"]), "order.*axis 0"),
        ((["x:1x1"], ["x:2"], ["x:8"]), "number of axes"),
        ((["x:1", "x:2"], ["x:2"], ["x:8"]), "2 of --min-shapes"),
    ],
)
def test_wrong_flags_are_explained(flags, message):
    with pytest.raises(SpecError, match=message) as raised:
        profiles_from_flags(*flags)
    assert raised.value.code == "invalid_profile"


def test_an_input_left_out_of_a_profile_follows_the_axes_of_the_same_name():
    given = ShapeRange(min=[1, 4], opt=[8, 32], max=[32, 128])
    spans = {"mask": ShapeSpan(min=[1, 9], max=[2, 9])}
    assert resolve_profiles([{"ids": given}], TOKENS, spans) == [{"ids": given, "mask": given}]


def test_inputs_may_not_disagree_on_an_axis():
    profile = {"ids": ShapeRange.model_validate("1x4"), "mask": ShapeRange.model_validate("1x5")}
    with pytest.raises(CalibrantError, match='axis "T"'):
        resolve_profiles([profile], TOKENS, {})


def test_one_set_of_scales_serves_a_landscape_and_a_portrait_profile(tmp_path):
    landscape, portrait = normal(2, 16, 6, 12), normal(2, 16, 12, 6, seed=1, scale=2)
    profiles = [{"x": {"min": f"1x16x{size}", "max": f"4x16x{size}"}} for size in ("6x12", "12x6")]
    manifest, folder = calibrate(
        tmp_path, picture_model(), {"x": landscape}, {"x": portrait}, profiles=profiles, targets=["t4"]
    )
    assert (manifest.state, manifest.quality.quantized_layers) == ("succeeded", 1)
    assert [p["x"]["max"] for p in manifest.engines[0].details["profiles"]] == [
        [4, 16, 6, 12],
        [4, 16, 12, 6],
    ]
    assert read_ranges(folder)["x"]["amax"] == abs(portrait).max()


def test_an_int8_job_with_no_int8_layer_fails(tmp_path):
    with pytest.raises(CalibrantError, match=r'"y_node".*keep_float') as raised:
        calibrate(tmp_path, picture_model(), {"x": normal(2, 16, 6, 6)}, keep_float="*")
    assert raised.value.code == "nothing_to_quantize"


def test_every_length_counts_once_and_sets_the_default_profile(tmp_path):
    shards = [{"x": normal(5, length, 16, seed=length)} for length in (3, 7, 20)]
    manifest, folder = calibrate(tmp_path, text_model(), *shards, targets=["t4"])
    assert read_ranges(folder)["t"]["count"] == 5 * 30 * 16
    assert manifest.engines[0].details["profiles"] == [
        {"x": {"min": [1, 1, 16], "opt": [5, 20, 16], "max": [5, 20, 16]}}
    ]


def test_a_picture_with_no_batch_axis_is_never_cut_along_its_height(tmp_path):
    model = parse_model(
        """g (float[H,W,16] x) => (float[1,16,?,?] y) {
            t = Transpose<perm=[2,0,1]>(x) u = Unsqueeze(t, zero) y = Conv(u, w) }""",
        w=normal(16, 16, 3, 3),
        zero=[0],
    )
    shards = [{"x": normal(height, 5, 16)} for height in (70, 90)]
    manifest, folder = calibrate(tmp_path, model, *shards, targets=["t4"], observe="all")
    assert (manifest.quality.samples, read_ranges(folder)["y"]["count"]) == (2, 16 * (68 + 88) * 3)
    assert manifest.engines[0].details["profiles"] == [
        {"x": {"min": [70, 5, 16], "opt": [90, 5, 16], "max": [90, 5, 16]}}
    ]


def test_one_name_for_axes_of_different_sizes_is_dropped(tmp_path):
    graph = "g (float[any,16,any,any] x) => (float[any,16,any,any] y) { y = Conv(x, w) }"
    model = parse_model(graph, w=normal(16, 16, 3, 3))
    manifest, _ = calibrate(tmp_path, model, {"x": normal(2, 16, 6, 9)}, targets=["t4"])
    assert manifest.state == "succeeded"
    assert manifest.engines[0].details["profiles"][0]["x"]["min"] == [1, 16, 6, 9]


def test_padding_that_completes_a_fixed_batch_never_counts(tmp_path):
    x = normal(10, 3, 16)
    x[9, 0, 0] = 6
    options = {"method": "percentile:90", "observe": "all", "quality": {"min_sqnr_db": 0}}
    manifest, fixed = calibrate(tmp_path, text_model(batch=4), {"x": x}, **options)
    _, dynamic = calibrate(tmp_path, text_model(), {"x": x}, **options)

    assert manifest.quality.samples == 10
    assert (read_ranges(fixed)["x"]["count"], read_ranges(fixed)["x"]["max"]) == (x.size, 6)
    assert read_ranges(fixed)["t"] == read_ranges(dynamic)["t"]


@pytest.mark.parametrize(
    ("model", "profile", "facts"),
    [
        (picture_model, {"y": "1x16x8x8"}, ['"y"', '"x"']),
        (picture_model, {"x": "1x3x8x8"}, ["[1, 3, 8, 8]", "[N, 16, H, W]"]),
        (picture_model, {"x": "16x8x8"}, ["[16, 8, 8]", "[N, 16, H, W]"]),
        (picture_model, {"x": {"min": "1x16x1x1", "max": "1x16x8x8"}}, ["min x:1x16x1x1", "y_node"]),
        (text_model, {"x": {"min": "1x2x16", "max": "1x33x16"}}, ["max x:1x33x16", "a_node"]),
    ],
)
def test_profiles_are_checked_against_the_model_at_planning(tmp_path, model, profile, facts):
    error = refusal(tmp_path, model=model(), precision="fp16", profiles=[profile])
    assert error.code == "invalid_profile"
    assert all(fact in error.message for fact in facts)


def test_adding_a_row_of_indices_to_a_column_as_transformers_do_is_no_fault(tmp_path):
    model = parse_model(
        """g (float[N,T] x) => (float[N,T] y) {
            s = Shape(x) n = Gather(s, zero) t = Gather(s, one)
            rows = Range(zero, n, one) columns = Range(zero, t, one)
            u = Unsqueeze(rows, last) a = Add(u, columns) c = Cast<to=1>(a) y = Mul(x, c) }""",
        zero=0,
        one=1,
        last=[1],
    )
    assert run_job(tmp_path, model=model, precision="fp32", profiles=[{"x": "4x9"}])[0].state == "succeeded"


def test_a_conversion_is_checked_on_shapes_that_follow_a_partial_profile(tmp_path):
    model = parse_model("g (float[N,T] x, float[N,T] mask) => (float[N,T] y) { y = Mul(x, mask) }", 11)
    manifest, _ = run_job(tmp_path, model=model, precision="fp32", profiles=[{"x": "2x3"}])
    assert manifest.provenance["conversion"]["on"] == "noise"


def test_an_input_of_unknown_rank_takes_the_datas(tmp_path):
    model = picture_model()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert calibrate(tmp_path, model, {"x": normal(2, 16, 6, 6)}, targets=["t4"])[0].state == "succeeded"


def test_without_data_only_the_batch_has_a_default(tmp_path):
    assert refusal(tmp_path, model=text_model(), precision="fp16", targets=["t4"]).code == "missing_profile"
    (profile,) = resolve_profiles([], [TensorSpec(name="x", dtype="float32", shape=["N", 3])], {})
    np.testing.assert_array_equal(profile["x"].max, [1, 3])
