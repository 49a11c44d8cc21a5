import numpy as np
import onnx_ir as ir
import pytest

from calibrant_workers.graph.rewrites.shapes import infer_shapes
from calibrant_workers.graph.splitting import cut_into_parts, keep_outputs, skip_unchosen, split_off_front
from tests.support.models import normal, parse_model, run_model

BRANCHES = """y = If(on) <
    then_branch = t () => (float[2,4] t) { t = Neg(a) },
    else_branch = e () => (float[2,4] e) { e = Abs(b) }>"""


@pytest.mark.parametrize(
    ("rest", "handed", "left"),
    [
        ("y = Where(on, a, b)", ["a", "b"], ["Where"]),
        ("v = Neg(w)  c = Where(on, b, x)  y = MatMul(c, v)", ["b"], ["Neg", "Where", "MatMul"]),
        (BRANCHES, ["a", "b"], ["If"]),
        ("c, d = Split(a)  e = Where(on, c, d)  y = Add(e, b)", ["b", "c", "d"], ["Where", "Add"]),
        (
            "s = SequenceConstruct(a, x)  i = Cast<to=7>(on)  y = SequenceAt(s, i)",
            ["a", "b"],
            ["SequenceConstruct", "Cast", "SequenceAt"],
        ),
    ],
    ids=["plain", "constants stay", "read in a branch", "several outputs", "no tensor"],
)
@pytest.mark.parametrize("on", [False, True])
def test_the_two_parts_give_what_the_whole_does(rest, handed, left, on):
    graph = f"""g (float[2,4] x, bool on) => (float[2,4] y, float[2,4] b) {{
        a = MatMul(x, w)  b = Relu(a)  {rest} }}"""
    whole, feeds = parse_model(graph, w=normal(4, 4)), {"x": normal(2, 4, seed=1), "on": np.array(on)}
    expected = run_model(whole, **feeds)
    infer_shapes(back := ir.from_proto(whole))
    front = split_off_front(back, ["on"])

    names = [value.name for value in front.graph.outputs]
    assert (sorted(names), [node.op_type for node in back.graph]) == (handed, left)
    given = dict(zip(names, run_model(ir.to_proto(front), **feeds), strict=True))
    np.testing.assert_array_equal(run_model(ir.to_proto(back), **feeds, **given), expected)


@pytest.mark.parametrize(
    "groups", [[["x", "a"], ["b"], ["c", "y"]], [["c"], ["x", "a"], ["y"]], [["a"], ["a"], ["y"]], [["y"]]]
)
def test_parts_carry_forward_what_later_ones_need_and_run_each_product_once(groups):
    graph = f"""g (float[2,4] x, bool on) => (float[2,4] z) {{
        a = MatMul(x, w)  b = MatMul(a, w)  c = Add(b, x)  {BRANCHES}  z = MatMul(y, w) }}"""
    feeds = {"x": normal(2, 4, seed=1), "on": np.array(True)}
    infer_shapes(model := ir.from_proto(parse_model(graph, w=normal(4, 4))))

    def values(of, names, given):
        keep_outputs(of, names := sorted({*names}))
        return dict(zip(names, run_model(ir.to_proto(of), **given), strict=True))

    expected, products = values(model.clone(), ["x", "a", "b", "c", "y"], feeds), 0
    for names, (part, handed) in zip(groups, cut_into_parts(model, groups), strict=True):
        seen = values(part, [*names, *handed], feeds)
        feeds = {name: seen[name] for name in handed}
        products += sum(node.op_type == "MatMul" for node in part.graph)
        np.testing.assert_array_equal([seen[name] for name in names], [expected[name] for name in names])
    assert (products, feeds) == (2, {})


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("n = Neg(a)  p = MatMul(n, w)  q = Abs(a)  y = Where(on, p, q)", ["Relu", "If"]),
        ("n = Neg(a)  y = Where(on, n, a)", ["Relu", "If"]),
        ("n = Neg(a)  p = Abs(n)  c = Where(on, p, a)  y = Add(c, n)", ["Relu", "Neg", "If", "Add"]),
        ("n = Neg(a)  c = Where(on, n, a)  p = Abs(c)  y = Where(on, p, c)", ["Relu", "If", "If"]),
        ("n = Neg(a)  c = Where(on, n, a)  y = Where(on, c, x)", ["Relu", "If"]),
        ("m = Less(a, x)  y = Where(m, a, x)", ["Relu", "Less", "Where"]),
    ],
)
@pytest.mark.parametrize("on", [False, True])
def test_what_only_one_side_of_a_switch_needs_goes_into_its_branch(body, left, on):
    graph = f"g (float[2,4] x, bool on) => (float[2,4] y) {{ a = Relu(x)  {body} }}"
    whole, feeds = parse_model(graph, w=normal(4, 4)), {"x": normal(2, 4, seed=1), "on": np.array(on)}
    expected = run_model(whole, **feeds)[0]
    infer_shapes(model := ir.from_proto(whole))
    skip_unchosen(model, ["on"])
    assert [node.op_type for node in model.graph] == left
    np.testing.assert_array_equal(run_model(ir.to_proto(model), **feeds)[0], expected)
