"""What the real TensorRT-RTX is asked at planning, and that each remedy builds."""

import json

import ml_dtypes
import numpy as np
import pytest

from calibrant.cli import main
from tests.support.messages import lacks
from tests.support.models import normal, parse_model, write_model
from tests.support.pipeline import InProcessJob, calibrate, refusal, run_job, write_shards

W = normal(16, 16, 1, 1, scale=0.3)
X = normal(1, 16, 8, 8)
BOTH = {"targets": ["t4", "rtx3080"]}


def summing():
    """Only the parser knows that it needs constant axes."""
    graph = """g (float[1,16,8,8] x, int64[1] axes) => (float[1,?,?,?] y) {
        c = Conv(x, w)  y = ReduceSum(c, axes) }"""
    return parse_model(graph, w=W)


def check(tmp_path, capsys, model, *flags):
    status = main(["check", str(write_model(model, tmp_path / "m.onnx")), *map(str, flags), "--json"])
    out, err = capsys.readouterr()
    assert status == ("error: " in err)
    return json.loads(out)


def test_a_node_that_only_the_parser_refuses_ends_the_job_at_planning(tmp_path, capsys):
    error = refusal(tmp_path, model=summing(), precision="fp16", **BOTH)
    assert (error.code, lacks(error.message, '"y_node" (ReduceSum)', "runtime: tensorrt")) == (
        "unsupported_model",
        [],
    )
    assert [each["node"] for each in check(tmp_path, capsys, summing())["refused"]] == ["y_node"]


@pytest.mark.parametrize(("others", "warnings"), [([], []), (["rtx3080"], ["unsupported_model"])])
def test_a_classic_target_is_not_refused_for_it(tmp_path, others, warnings):
    targets = [{"gpu": "t4", "runtime": "tensorrt"}, *others]
    job = InProcessJob(tmp_path, model=summing(), precision="fp16", targets=targets)
    assert [each.code for each in job.run(until="sample").warnings] == warnings


def test_with_no_answer_check_says_so(tmp_path, capsys, monkeypatch):
    (tmp_path / "tensorrt_rtx.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = check(tmp_path, capsys, summing())
    assert (found["ok"], sum("TensorRT-RTX" in each for each in found["unknown"])) == (True, 1)


def test_a_layer_that_needs_its_weights_is_not_refused_for_their_absence(tmp_path, capsys):
    graph = """g (float[1,512,4,4] x) => (float[1,512,4,4] y) {
        n = InstanceNormalization(x, s, s)  d = DequantizeLinear(codes, scale)  y = Conv(n, d) }"""
    weights = {"s": normal(512), "codes": np.ones((512, 512, 1, 1), np.int8), "scale": np.float32(0.1)}
    assert check(tmp_path, capsys, parse_model(graph, **weights))["ok"]


def resizing(kind):
    return parse_model(
        f"""g (float[1,16,8,8] x, {kind}[2] size) => (float[1,16,?,?] y) {{
            c = Conv(x, w)  i = Cast<to=7>(size)  s = Concat<axis=0>(front, i)  y = Resize(c, , , s) }}""",
        w=W,
        front=np.int64([1, 16]),
    )


@pytest.mark.parametrize("runtime", ["tensorrt", "tensorrt-rtx"])
def test_a_float_that_gives_a_size_is_named(tmp_path, runtime):
    error = refusal(tmp_path, model=resizing("float"), precision="fp16", runtime=runtime, targets="t4")
    assert (error.code, lacks(error.message, '"y_node"', '"size"', "int64")) == ("unsupported_model", [])


def test_the_size_builds_as_integers(tmp_path):
    shards = [{"x": X, "size": np.int64(size)} for size in ([12, 16], [20, 10])]
    assert calibrate(tmp_path, resizing("int64"), *shards, **BOTH)[0].state == "succeeded"


def decoder(last):
    """With `last` as Identity, the branch with a cache gives a longer output."""
    return parse_model(
        f"""g (float[N,T,32] x, float[N,P,32] past, bool[1] cached) => (float[N,?,32] y) {{
            [merge] y = If(cached) <
                then_branch = a () => (float[N,?,32] p) {{
                    [later] k = MatMul(x, w)  all = Concat<axis=1>(past, k)
                    most = ReduceMax<axes=[1]>(all)  p = {last} }},
                else_branch = b () => (float[N,?,32] q) {{ [first] q = MatMul(x, w) }}
            > }}""",
        w=normal(32, 32, scale=0.2),
    )


def steps(*sizes):
    return [{"x": normal(2, t, 32), "past": normal(2, p, 32), "cached": [t < 4]} for t, p in sizes]


def test_branches_of_different_shapes_are_refused_for_a_range_and_build_without(tmp_path, capsys):
    model, data = decoder("Identity(all)"), write_shards(tmp_path / "data", *steps((8, 1), (1, 8)))
    error = refusal(tmp_path, model=model, data=data, **BOTH)
    assert (error.code, lacks(error.message, '"merge"', "min and max")) == ("unsupported_model", [])
    assert check(tmp_path, capsys, model, "--data", data)["error"]["message"] == error.message

    fixed = [{"x": [2, t, 32], "past": [2, p, 32]} for t, p in ((8, 1), (1, 8))]
    assert (
        run_job(tmp_path, model=model, data=data, method="max", profiles=fixed, **BOTH)[0].state
        == "succeeded"
    )


def test_branches_that_only_look_different_are_built(tmp_path):
    assert (
        calibrate(tmp_path, decoder("Add(k, most)"), *steps((8, 1), (2, 8)), **BOTH)[0].state == "succeeded"
    )


def test_without_data_check_counts_the_layers_of_branches_and_says_what_it_cannot_know(tmp_path, capsys):
    found = check(tmp_path, capsys, decoder("Identity(all)"))
    assert (found["ok"], {each["node"] for each in found["quantized"]}) == (True, {"first", "later"})
    assert not lacks(" ".join(found["unknown"]), "--data", "branches", '"merge"')


def test_bfloat16_is_widened_only_for_a_gpu_that_lacks_it(tmp_path):
    graph = "g (bfloat16[1,16,8,8] x) => (bfloat16[1,16,8,8] y) { y = Conv(x, w) }"
    model = parse_model(graph, 22, w=W.astype(ml_dtypes.bfloat16))
    for target, dtype in (("t4", "float32"), ("rtx3080", "bfloat16")):
        manifest, _ = run_job(tmp_path, model=model, precision="fp16", targets=target)
        assert (manifest.state, manifest.provenance["inputs"][0]["dtype"]) == ("succeeded", dtype)


@pytest.mark.parametrize(
    ("op", "gates", "in_branch"), [("GRU", 3, False), ("LSTM", 4, False), ("LSTM", 4, True)]
)
def test_a_recurrent_layer_after_a_power_builds_for_a_t4(tmp_path, op, gates, in_branch):
    layer = f"all = {op}<hidden_size=16>(p, W, R)"
    if in_branch:
        layer = f"""all = If(on) <
            then_branch = a () => (float[4,1,1,16] u) {{ {layer.replace("all", "u")} }},
            else_branch = b () => (float[4,1,1,16] v) {{ v = Unsqueeze(p, one) }} >"""
    model = parse_model(
        f"""g (float[4,1,16] x{", bool on" * in_branch}) => (float[4,1,1,16] y) {{
            m = MatMul(x, w)  p = Pow(m, two)  {layer}  y = MatMul(all, w) }}""",
        w=normal(16, 16, scale=0.2),
        two=np.float32(2),
        one=np.int64([1]),
        W=normal(1, 16 * gates, 16, scale=0.2),
        R=normal(1, 16 * gates, 16, scale=0.1),
    )
    shards = [{"x": normal(4, 1, 16, seed=seed), "on": True} for seed in range(3)]
    assert calibrate(tmp_path, model, *shards, targets="t4")[0].state == "succeeded"


@pytest.mark.parametrize("has_data", [True, False])
def test_a_plugin_in_the_default_domain_reaches_the_builder(tmp_path, has_data):
    graph = "g (float[1,16,8,8] x) => (float[1,16,8,8] y) { c = Conv(x, w)  p = Own_TRT(c)  y = Conv(p, w) }"
    spec = {"data": write_shards(tmp_path / "data", {"x": X})} if has_data else {"precision": "fp16"}
    manifest, _ = run_job(tmp_path, model=parse_model(graph, w=W), runtime="tensorrt", **spec)
    assert manifest.state == "succeeded"


@pytest.mark.parametrize(
    ("batch", "longest"), [("N", "ReduceMax<keepdims=0>(lengths)"), ("batch", "Gather(lengths, start)")]
)
def test_a_batch_stays_whole_if_its_lengths_size_its_mask(tmp_path, batch, longest):
    model = parse_model(
        f"""g (float[{batch},T,32] x, int64[{batch}] lengths) => (float[{batch},32] logits) {{
            a = MatMul(x, w)  most = {longest}  r = Range(start, most, step)  l = Unsqueeze(lengths, one)
            m = Less(r, l)  valid = Unsqueeze(m, two)  k = Where(valid, a, zero)
            logits = ReduceMax<axes=[1], keepdims=0>(k) }}""",
        w=np.eye(32, dtype="f"),
        **{"start": np.int64(0), "step": np.int64(1), "one": np.int64([1]), "two": np.int64([2])},
        zero=np.float32(0),
    )
    shards = [
        {
            "x": normal(4, t, 32, scale=0.1) + np.eye(32, dtype="f")[t : t + 4, None],
            "lengths": [t, t - 1, 3, 2],
        }
        | {"label": np.arange(t, t + 4)}
        for t in (6, 9, 12, 16)
    ]
    manifest, _ = calibrate(tmp_path, model, *shards, batch_size=2, quality={"samples": 7}, **BOTH)
    assert (manifest.error, manifest.quality.accuracy, manifest.quality.samples % 4) == (None, 100, 0)


@pytest.mark.parametrize("is_given", [False, True])
def test_attention_under_a_mask_of_the_least_float_builds_unless_all_is_to_be_fp32(
    tmp_path, capsys, is_given
):
    kept, least = np.arange(16) < np.arange(24).reshape(24, 1, 1, 1) % 12, np.finfo(np.float32).min
    kept = kept.repeat(16, 2)  # Two samples are all padding.
    model = parse_model(
        f"""g (float[N,16,64] x, {"float" if is_given else "bool"}[N,1,16,16] mask) => (float[N,16,64] y) {{
            q = MatMul(x, w)  added = {"Identity(mask)" if is_given else "Where(mask, zero, least)"}
            y = Attention<q_num_heads=2, kv_num_heads=2>(q, x, x, added) }}""",
        23,
        w=normal(64, 64, scale=0.1),
        zero=np.float32(0),
        least=least,
    )
    data = {"x": normal(24, 16, 64), "mask": np.where(kept, np.float32(0), least) if is_given else kept}
    manifest, _ = calibrate(tmp_path, model, data, **BOTH)
    assert (manifest.state, manifest.quality_by_precision["fp16"].sqnr_db > 50) == ("succeeded", True)
    error = check(tmp_path, capsys, model, "--precision", "fp32", "--target", "rtx3080")["error"]
    assert (error["code"], lacks(error["message"], "y_node", "another precision")) == (
        "unsupported_model",
        [],
    )
