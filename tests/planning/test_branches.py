"""Models with their layers in the branches of an If."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibrant_workers.graph.normalize import normalize
from calibrant_workers.graph.rewrites.branch_layers import lift_layers, restore_branches
from calibrant_workers.quantization.baseline import quantized_layers
from calibrant_workers.quantization.layers import find_layers
from tests.support.graphs import normalized
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import calibrate, read_ranges, refusal, run_job, write_shards

X = normal(8, 16, 8, 8)
W = normal(16, 16, 3, 3, seed=1, scale=0.1)
BUILD = {"targets": ["rtx3080"]}


NESTED = """narrow = Equal(rate, low)
    out = If(narrow) <
        then_branch = c () => (float[N,16,8,8] p) { [narrow1] p = Conv<pads=[1,1,1,1]>(r, w) },
        else_branch = d () => (float[N,16,8,8] q) { [other1] q = Conv<pads=[1,1,1,1]>(r, v) }
    >"""


def by_rate(otherwise="[narrow1] out = Conv<pads=[1,1,1,1]>(r, w)"):
    """Both branches use the same names and the same outer weight."""
    return parse_model(
        f"""g (float[N,16,8,8] x, int64 rate) => (float[N,16,8,8] y) {{
            wide = Equal(rate, high)
            y = If(wide) <
                then_branch = a () => (float[N,16,8,8] out) {{
                    [wide1] c = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(c)
                    [wide2] d = Conv<pads=[1,1,1,1]>(r, v)  out = Add(d, x) }},
                else_branch = b () => (float[N,16,8,8] out) {{ r = Neg(x)  {otherwise} }}
            >
        }}""",
        w=W,
        v=W[::-1].copy(),
        high=np.int64(16000),
        low=np.int64(8000),
    )


def by_height(height):
    return parse_model(
        f"""g (float[N,16,{height},W] x) => (float[N,16,?,?] y) {{
            sizes = Shape(x)  height = Gather(sizes, two)  is_tall = Greater(height, two)
            y = If(is_tall) <
                then_branch = a () => (float[N,16,?,?] tall) {{
                    [first] c = Conv<pads=[1,1,1,1]>(x, w)
                    own = Shape(c)  rank = Size(own)  is_flat = Equal(rank, two)
                    tall = If(is_flat) <
                        then_branch = c () => (float[N,16,?,?] p) {{ p = Neg(c) }},
                        else_branch = d () => (float[N,16,?,?] q) {{
                            [second] q = Conv<pads=[1,1,1,1]>(c, w) }}
                    > }},
                else_branch = b () => (float[N,16,?,?] low) {{ [third] low = Conv<pads=[1,1,1,1]>(x, w) }}
            >
        }}""",
        w=W,
        two=np.int64(2),
    )


def heights(least, most):
    return [{"x": {"min": [1, 16, least, 8], "opt": [8, 16, most, 8], "max": [8, 16, most, 8]}}]


def codes(manifest):
    return {warning.code for warning in manifest.warnings}


def layers_in_int8(folder):
    return set(quantized_layers(ir.load(folder / "model.int8-fp16.onnx")))


def assert_close(folder, model, least_db=28, **feeds):
    for name in ("model.int8.onnx", "model.int8-fp16.onnx"):
        assert sqnr_db(run_model(model, **feeds)[0], run_model(folder / name, **feeds)[0]) > least_db


def test_each_branch_is_calibrated_on_its_own_samples_and_quantized_in_place(tmp_path):
    shards = [{"x": X * scale, "rate": np.array(rate)} for scale, rate in ((1, 16000), (4, 8000), (0.25, 1))]
    fixed = [{"x": dict.fromkeys(("min", "opt", "max"), X.shape)}]
    manifest, folder = calibrate(tmp_path, model := by_rate(NESTED), *shards, profiles=fixed, **BUILD)

    assert (manifest.state, "unsupported_model" in codes(manifest)) == ("succeeded", False)
    assert manifest.provenance["conversion"]["sqnr_db"] == 200
    assert layers_in_int8(folder) == {"wide1", "wide2", "narrow1", "other1"}
    peaks = [each["amax"] / np.abs(X).max() for each in read_ranges(folder).values()]
    assert sorted(np.round(peaks, 3))[::3] == [0.25, 4]
    assert read_ranges(folder)["x_taken"]["amax"] == pytest.approx(np.abs(X).max())
    built = ir.load(folder / "model.int8-fp16.onnx")
    assert [node.op_type for node in built.graph if node.op_type != "DequantizeLinear"] == ["Equal", "If"]
    assert sum(node.op_type == "If" for node in built.graph.all_nodes()) == 2
    relu = next(node for node in built.graph.all_nodes() if node.op_type == "Relu")
    assert [node.op_type for node in relu.outputs[0].consumers()] == ["QuantizeLinear"]
    onnx.checker.check_model(folder / "model.int8-fp16.onnx", full_check=True)
    for shard in shards:
        assert_close(folder, model, **shard)


def test_nested_branches_with_a_range_of_shapes_are_named_at_planning(tmp_path):
    batches = [{"x": {"min": [1, 16, 8, 8], "max": [8, 16, 8, 8]}}]
    error = refusal(tmp_path, model=by_rate(NESTED), precision="fp16", profiles=batches, **BUILD)
    assert (error.code, '"If_out"' in error.message) == ("unsupported_model", True)
    assert run_job(tmp_path, model=by_rate(NESTED), precision="fp16", **BUILD)[0].state == "succeeded"


def test_branches_that_share_a_weight_both_build_in_int8(tmp_path):
    shards = [{"x": X, "rate": rate} for rate in (16000, 8000)]
    manifest, folder = calibrate(tmp_path, by_rate(), *shards, **BUILD)

    assert (manifest.state, layers_in_int8(folder)) == ("succeeded", {"wide1", "wide2", "narrow1"})
    assert manifest.engines[0].details["kernels"]["products"] == {"int8": 3}


def test_a_branch_that_no_sample_takes_stays_right_and_is_named(tmp_path):
    model = by_rate()
    manifest, folder = calibrate(tmp_path, model, {"x": X, "rate": 16000}, method="auto", **BUILD)

    assert (manifest.state, layers_in_int8(folder)) == ("succeeded", {"wide1", "wide2"})
    (warning,) = (each.message for each in manifest.warnings if each.code == "branch_not_taken")
    assert ("narrow1" in warning, "wide1" in warning) == (True, False)
    assert_close(folder, model, 100, x=X * 1e5, rate=np.array(8000))


def test_fixed_sizes_fold_at_every_depth():
    folded = normalized(model := by_height(8))
    assert [node.name for node in folded.graph.node] == ["first", "second"]
    assert sqnr_db(run_model(model, x=X)[0], run_model(folded, x=X)[0]) > 100


def test_a_constant_folds_and_a_branch_may_give_one_value_twice():
    model = parse_model(
        """g (float[4] x) => (float[4] y, float[4] z, float[4] k) {
            off = Not(on)
            y, z, k = If(off) <
                then_branch = a () => (float[4] p, float[4] q, float[4] r) {
                    p = Abs(x) q = Abs(x) r = Abs(x) },
                else_branch = b () => (float[4] s, float[4] s, float[4] t) {
                    s = Neg(x)  t = Constant<value=float[4]{1,2,3,4}>() }
            >
        }""",
        on=np.True_,
    )
    folded, x = normalized(model), normal(4)
    assert "If" not in {node.op_type for node in folded.graph.node}
    np.testing.assert_array_equal(run_model(folded, x=x), [-x, -x, [1, 2, 3, 4]])


def test_a_size_that_the_profile_fixes_folds_and_is_then_the_only_one_taken(tmp_path):
    model = by_height("H")
    manifest, folder = calibrate(tmp_path, model, {"x": X}, profiles=heights(8, 8), **BUILD)

    assert (manifest.state, layers_in_int8(folder)) == ("succeeded", {"first", "second"})
    assert manifest.provenance["inputs"][0]["shape"] == ["N", 16, 8, "W"]
    assert "shape_pinned" in codes(manifest)
    assert_close(folder, model, x=X)
    assert (
        refusal(tmp_path, model=f"job://{manifest.job}", profiles=heights(2, 8), **BUILD).code
        == "invalid_profile"
    )
    low = write_shards(tmp_path / "low", {"x": X[:, :, :2]})
    error = refusal(tmp_path, model=model, data=low, profiles=heights(8, 8))
    assert (error.code, "decide an If" in error.message) == ("data_mismatch", True)


def test_a_size_that_varies_keeps_both_branches(tmp_path):
    model, shards = by_height("H"), [{"x": X}, {"x": X[:, :, :2].copy()}]
    manifest, folder = calibrate(tmp_path, model, *shards, profiles=heights(1, 8), **BUILD)

    assert (manifest.state, layers_in_int8(folder)) == ("succeeded", {"first", "second", "third"})
    assert not codes(manifest) & {"shape_pinned", "branch_not_taken"}
    for shard in shards:
        assert_close(folder, model, **shard)


@pytest.mark.parametrize(
    ("layer", "x", "w"),
    [
        ("Conv<dilations=[3], group=2, strides=[2]>(s, w)", (2, 8, 20), (6, 4, 3)),
        ("ConvTranspose<pads=[2,2], strides=[2]>(s, w)", (2, 8, 20), (8, 4, 2)),
        ("Gemm<transA=1>(s, w)", (5, 3), (5, 7)),
        ("Gemm<transB=1>(s, w)", (3, 5), (7, 5)),
        ("Gemm<transA=1, transB=1>(w, s)", (3, 5), (5, 7)),
        ("MatMul(w, s)", (2, 5, 3), (7, 5)),
        ("MatMul(s, w)", (2, 4, 3, 5), (4, 5, 7)),
        ("MatMul(s, w)", (5,), (5, 7)),
    ],
)
def test_lifting_and_restoring_keep_the_results_of_both_branches(layer, x, w):
    """The branch that is not taken would fail on its index."""
    model = parse_model(
        f"""g (float{list(x)} x, int64 index) => (float y) {{
            is_inside = Less(index, two)
            y = If(is_inside) <
                then_branch = a () => (float p) {{
                    row = Gather(x, index)  most = ReduceMax<keepdims=0>(row)  s = Mul(x, most)
                    [layer] t = {layer}  u = Mul(t, most)  p = ReduceSum<keepdims=0>(u) }},
                else_branch = b () => (float q) {{ q = ReduceMin<keepdims=0>(x) }}
            >
        }}""",
        w=normal(*w, seed=1),
        two=np.int64(2),
    )
    changed = normalize(ir.from_proto(onnx.load_from_string(model.SerializeToString())))
    for change, layers in ((lift_layers, ["layer"]), (restore_branches, [])):
        change(changed)
        assert [each.name for each in find_layers(changed)] == layers
        for index in (1, 99):
            feeds = {"x": normal(*x), "index": np.array(index)}
            (actual,), (expected,) = (run_model(each, **feeds) for each in (ir.to_proto(changed), model))
            assert actual == pytest.approx(expected, rel=1e-4)
