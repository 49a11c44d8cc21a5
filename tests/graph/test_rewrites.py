"""Operators that TensorRT lacks, misreads or cannot quantize, each rewritten with its results kept."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from calibrant_workers.graph.rewrites.attention_steps import spell_out_attention
from calibrant_workers.quantization.fp16 import convert_to_fp16
from tests.support.graphs import builds, interface, normalized, op_types
from tests.support.models import normal, parse_model, run_model


def typed(*shape):
    return f"float[{','.join(map(str, shape))}]"


def assert_same(model, result, **feeds):
    for expected, actual in zip(run_model(model, **feeds), run_model(result, **feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("equation", "operands", "shape", "weight", "is_rewritten"),
    [
        ("bth,oh->bto", "x, w", (2, 3, 4), (5, 4), True),
        ("oh, bth -> obt", "w, x", (2, 3, 4), (5, 4), True),
        ("...d,dhk->...hk", "x, w", (2, 3, 4), (4, 5, 6), True),
        ("bthk,khd->btd", "x, w", (2, 3, 4, 5), (5, 4, 6), True),
        ("bchw,oc->bohw", "x, w", (2, 3, 4, 5), (6, 3), True),
        ("bk,ak", "x, w", (2, 3), (5, 3), True),
        ("bthd,hde->bthe", "x, w", (2, 3, 4, 5), (4, 5, 6), False),
        ("bth,oh->bo", "x, w", (2, 3, 4), (5, 4), False),
        ("bhh,ho->bo", "x, w", (2, 4, 4), (4, 5), False),
        ("bh,ho->bo", "x, w", (2, 4), (1, 5), False),
    ],
)
def test_an_einsum_with_a_weight_becomes_a_matmul(equation, operands, shape, weight, is_rewritten):
    x, w = normal(*shape), normal(*weight, seed=1)
    rank = np.einsum(equation, *((x, w) if operands == "x, w" else (w, x))).ndim
    model = parse_model(
        f"""g ({typed("N", *shape[1:])} x) => ({typed(*"?" * rank)} y) {{
            y = Einsum<equation="{equation}">({operands}) }}""",
        w=w,
    )
    result = normalized(model)
    assert_same(model, result, x=x)
    (product,) = (node for node in result.graph.node if node.name == "y_node")
    assert product.op_type == ("MatMul" if is_rewritten else "Einsum")
    assert not is_rewritten or product.input[1] in {each.name for each in result.graph.initializer}


@pytest.mark.parametrize(
    ("width", "rank", "body"),
    [
        (7, 2, "s = SplitToSequence<axis=-1>(x, three)  y = SequenceAt(s, last)"),
        ("W", 2, "s = SplitToSequence<axis=1>(x, three)  y = SequenceAt(s, two)"),
        ("W", 2, "s = SplitToSequence<axis=1>(x, sizes)  y = SequenceAt(s, last)"),
        ("W", 1, "s = SplitToSequence<axis=1, keepdims=0>(x)  y = SequenceAt(s, two)"),
        (7, 2, "s = SplitToSequence<axis=1, keepdims=0>(x)  y = ConcatFromSequence<axis=0, new_axis=1>(s)"),
        (
            "W",
            2,
            """shape = Shape(x)  w = Gather(shape, last)  half = Div(w, two)
            s = SplitToSequence<axis=1>(x, half)  y = SequenceAt(s, two)""",
        ),
        (
            "W",
            2,
            """n = Neg(x)  a = Abs(x)  e = SequenceEmpty()  s = SequenceInsert(e, x)  t = SequenceInsert(s, n)
            u = SequenceInsert(t, a, last)  v = SequenceErase(u)  y = ConcatFromSequence<axis=1>(v)""",
        ),
    ],
)
def test_a_sequence_of_fixed_length_is_rewritten_away(width, rank, body):
    numbers = {"two": 2, "three": 3, "last": -1, "sizes": [2, 5]}
    graph = f"g ({typed('N', width)} x) => ({typed(*'?' * rank)} y) {{ {body} }}"
    model = parse_model(graph, **{name: np.int64(each) for name, each in numbers.items()})
    result = normalized(model)
    assert_same(model, result, x=normal(4, 7))
    assert not [op for op in op_types(result) if "Sequence" in op]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrence_gives_the_same_without_its_lengths(op, gates, direction):
    ways, states = 1 + (direction == "bidirectional"), ["h", "c"][: 1 + (op == "LSTM")]
    given, kept = (", ".join(f"{typed(ways, 'N', 6)} {each}{end}" for each in states) for end in ("0", ""))
    model = parse_model(
        f"""g (float[T,N,5] x, int32[N] lengths, {given}) => ({typed("T", ways, "N", 6)} y, {kept}) {{
            y, {", ".join(states)} = {op}<hidden_size=6, direction="{direction}">(
                x, w, r, b, lengths, {", ".join(f"{each}0" for each in states)}) }}""",
        w=normal(ways, 6 * gates, 5, seed=1),
        r=normal(ways, 6 * gates, 6, seed=2, scale=0.4),
        b=normal(ways, 12 * gates, seed=3),
    )
    result = normalized(model)
    starts = {f"{each}0": normal(ways, 4, 6, seed=ord(each)) for each in states}
    assert_same(model, result, x=normal(7, 4, 5), lengths=np.int32([7, 1, 0, 4]), **starts)
    nodes = [node for node in result.graph.node if node.op_type == op]
    assert [node.input[4] for node in nodes] == [""] * ways
    assert nodes[0].name == "y_node"


def test_slopes_of_opset_6_stay_on_the_channels():
    slopes, x = np.float32([0, 0.25, 0.5]), normal(2, 3, 3, 3)
    model = parse_model(
        "g (float[N,3,3,3] x) => (float[N,3,3,3] y) { y = PRelu(x, slopes) }", 6, slopes=slopes
    )
    expected = np.where(x < 0, x * slopes.reshape(3, 1, 1), x)
    np.testing.assert_array_equal(run_model(normalized(model), x=x)[0], expected)


@pytest.mark.parametrize(
    ("mode", "last", "opset", "written"),
    [("linear", "Gelu", 20, []), ("cubic", "Relu", 19, [b"bicubic"]), ("cubic", "Gelu", 20, [b"cubic"])],
)
def test_a_grid_sample_has_a_mode_that_older_parsers_know(mode, last, opset, written):
    graph = f"""g (float[N,2,5,5] x, float[N,3,3,2] grid) => (float[N,2,3,3] y) {{
        s = GridSample<mode="{mode}">(x, grid)  y = {last}(s) }}"""
    result = normalized(model := parse_model(graph, 20))
    assert_same(model, result, x=normal(2, 2, 5, 5), grid=normal(2, 3, 3, 2, scale=0.5))
    assert [each.s for each in result.graph.node[0].attribute] == written
    assert result.opset_import[0].version == opset


def test_bfloat16_is_widened_only_for_a_model_that_has_to_run():
    w, x = normal(32, 32).astype(ml_dtypes.bfloat16), normal(2, 32)
    graph = "g (float[N,32] x) => (bfloat16[N,32] y) { b = Cast<to=16>(x)  y = MatMul(b, w) }"
    result = normalized(model := parse_model(graph, w=w), without_bfloat16=True)
    np.testing.assert_allclose(run_model(result, x=x)[0], x @ np.float32(w), atol=1e-5)
    assert interface(normalized(model))["y"] == "bfloat16"


@pytest.mark.parametrize(
    ("is_flat", "heads", "operands", "causal"),
    [
        (False, 2, "q, k, v, , pk, pv", 0),
        (False, 1, "q, k, v, , pk, pv", 1),
        (True, 1, "q, k, v, flags, pk, pv", 1),
        (True, 2, "q, k, v, added, pk, pv", 1),
        (True, 2, "q, k, v", 1),
    ],
)
def test_attention_gives_its_cache_to_concat(tmp_path, is_flat, heads, operands, causal):
    def shape(count):
        return (2, 3, count * 16) if is_flat else (2, count, 3, 16)

    feeds = {"q": normal(*shape(2)), "k": normal(*shape(heads), seed=1), "v": normal(*shape(heads), seed=2)}
    feeds |= {name: normal(2, heads, 5, 16, seed=seed) for seed, name in enumerate(("pk", "pv"), 3)}
    counts = f", q_num_heads=2, kv_num_heads={heads}" * is_flat
    model = parse_model(
        f"""g ({", ".join(f"{typed(*each.shape)} {name}" for name, each in feeds.items())})
            => ({typed(*shape(2))} y, float[2,{heads},?,16] nk, float[2,{heads},?,16] nv) {{
            y, nk, nv = Attention<is_causal={causal}{counts}>({operands}) }}""",
        23,
        flags=np.arange(24).reshape(3, 8) % 5 != 1,
        added=normal(3, 8),
    )
    result = normalized(model)
    assert [(node.name, len(node.output)) for node in result.graph.node if node.op_type == "Attention"] == [
        ("y_node", 1)
    ]
    assert_same(model, result, **feeds)
    convert_to_fp16(half := ir.from_proto(result), ())  # TensorRT-RTX has no Attention in FP32.
    assert builds(ir.to_proto(half), tmp_path)


@pytest.mark.parametrize("mask", ["", ", flags", ", added"])
@pytest.mark.parametrize(
    ("is_flat", "heads", "options"),
    [(False, 4, "is_causal=0"), (False, 2, "is_causal=1"), (True, 2, "scale=0.5"), (True, 4, "is_causal=1")],
)
def test_attention_is_spelt_out(tmp_path, is_flat, heads, options, mask):
    def shape(count, length):
        return (2, length, count * 16) if is_flat else (2, count, length, 16)

    feeds = {
        "q": normal(*shape(4, 3)),
        "k": normal(*shape(heads, 5), seed=1),
        "v": normal(*shape(heads, 5), seed=2),
    }
    counts = f", q_num_heads=4, kv_num_heads={heads}" * is_flat
    model = parse_model(
        f"""g ({", ".join(f"{typed(*each.shape)} {name}" for name, each in feeds.items())})
            => ({typed(*shape(4, 3))} y) {{ y = Attention<{options}{counts}>(q, k, v{mask}) }}""",
        23,
        flags=np.arange(15).reshape(3, 5) % 9 > 4,
        added=normal(3, 5),
    )
    result = ir.from_proto(normalized(model))
    spell_out_attention(result, list(result.graph))
    assert result.graph.node("y_node").op_type == "Softmax"
    assert_same(model, ir.to_proto(result), **feeds)
    assert builds(ir.to_proto(result), tmp_path)


@pytest.mark.parametrize("operands", ["x, one, three", "x, one, three, , one", "x, one, three, zero"])
def test_a_slice_gets_the_axes_and_steps_that_it_leaves_out(tmp_path, operands):
    graph = f"g (float[4,5] x) => (float[2,5] y) {{ y = Slice({operands}) }}"
    model = parse_model(graph, one=np.int32([1]), three=np.int32([3]), zero=np.int32([0]))
    assert_same(model, result := normalized(model), x=normal(4, 5))
    assert builds(result, tmp_path)
