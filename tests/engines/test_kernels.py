import json

import pytest

from calibrant_workers.engines.kernels import Kernel, Tensor, from_inspector, from_log, not_quantized, summary
from calibrant_workers.engines.roofline import card_for, estimate_seconds, multiply_adds


def logged(name, kind, *groups, layers=()):
    inputs, constants, outputs = (
        ", ".join(
            f"{{ Name: t, Dimensions: [{sizes}], Datatype: {dtype}, Format: x }}" for sizes, dtype in group
        )
        for group in groups
    )
    metadata = "\x1f".join(f"[ONNX Layer: {layer}]" for layer in layers)
    lists = f"Inputs: [{inputs}], Constants: [{constants}], Outputs: [{outputs}]"
    return f"Name: {name}, LayerType: {kind}, {lists}, TacticName: , StreamId: 0, Metadata: {metadata}"


MIB = "1024,1024"
LINES = [
    logged("mha/q", "gemm", [(MIB, "Int8")], [(MIB, "Int8")], [(MIB, "Half")], layers=["q[0]", "k"]),
    logged("wait", "wait", [], [], []),
    logged("_gemm_mha_v2", "kgen", [(MIB, "Half")], [], [(MIB, "Half")]),
    logged("o", "runtime_fusion", [(MIB, "Half")], [], [(MIB, "Float")], layers=["o"]),
]


def test_a_log_gives_counts_bytes_and_the_layers_that_lost_their_precision():
    kernels = from_log(LINES)
    counts = {"total": 3, "products": {"int8": 1, "fp16": 1}, "attention": {"fp16": 1}, "other": 0}
    assert summary(kernels) == counts | {"mib_moved": 14}
    assert not_quantized(["q[0]", "k", "o", "never named"], kernels, "int8") == ["o"]


@pytest.mark.parametrize(
    "lines",
    [
        [],
        [*LINES, "Name: cut, LayerType: gemm, Inputs: ["],
        [LINES[0].replace("Half", "Posit")],
        [LINES[0].replace("Dimensions", "Shape")],
    ],
)
def test_a_log_that_is_not_wholly_understood_is_unknown(lines):
    assert summary(from_log(lines)) == "unknown"


def test_sizes_that_depend_on_the_data_give_no_bytes_and_no_estimate():
    kernels = from_log([LINES[0].replace(MIB, "-1,1024")])
    assert (summary(kernels)["mib_moved"], estimate_seconds(kernels, card_for("t4"))) == (None, None)


def test_the_inspectors_account():
    def layer(name, kind, given, **more):
        tensor = {"Dimensions": [8, 128, 32, 32], "Format/Datatype": given}
        return {"Name": name, "LayerType": kind, "Inputs": [tensor], "Outputs": [tensor]} | more

    weights = {"OutMaps": 128, "Weights": {"Type": "Int8", "Count": 128 * 128 * 9}}
    layers = [
        layer("copy", "Reformat", "Row major linear FP32"),
        layer(
            "a + b", "CaskConvolution", "Thirty-two wide channel vectorized row major Int8 format", **weights
        ),
        layer("a + b [profile 1]", "CaskConvolution", "Half"),
        layer("view", "NoOp", "Half"),
    ]
    kernels = from_inspector(json.dumps({"Layers": layers}))
    assert summary(kernels) == {
        "total": 2,
        "products": {"int8": 1},
        "attention": {},
        "other": 1,
        "mib_moved": 10,
    }
    assert multiply_adds(kernels[1]) == 8 * 128 * 32 * 32 * 128 * 9
    assert [from_inspector(text) for text in ("", '{"Layers": ["a name"]}')] == [None, None]


def kernel(kind, inputs, constants, output, dtype="fp16"):
    tensors = ([Tensor(shape, dtype) for shape in group] for group in (inputs, constants, [output]))
    return Kernel(kind, *tensors, [])


@pytest.mark.parametrize(
    ("kind", "inputs", "constants", "output", "expected"),
    [
        ("product", [(100, 30)], [(30, 70), (1,)], (100, 70), 100 * 30 * 70),
        ("product", [(100, 30), (100, 30)], [(30, 30), (1, 30)], (100, 30), 100 * 30 * 30),
        ("product", [(1, 30, 1)], [(1, 30, 30)], (1, 1, 30), 30 * 30),
        ("product", [(1, 1, 1), (1, 1, 30)], [(1, 30, 10)], (1, 1, 30), 30 * 10),
        ("product", [(1, 8, 10), (1, 8, 40)], [(1, 1, 10), (1, 40, 10)], (1, 8, 10), 8 * 40 * 10),
        ("product", [(6, 10, 4), (6, 4, 10)], [(1,)], (6, 10, 10), 6 * 10 * 4 * 10),
        (
            "product",
            [(2, 8, 9, 9), (2, 16, 9, 9)],
            [(16, 8, 3, 3), (1, 16, 1, 1)],
            (2, 16, 9, 9),
            2 * 16 * 81 * 72,
        ),
        ("product", [(2, 8, 9, 9)], [(8, 1, 3, 3)], (2, 8, 9, 9), 2 * 8 * 81 * 9),
        ("attention", [(6, 10, 4), (6, 4, 20), (6, 20, 4)], [], (6, 10, 4), 2 * 6 * 10 * 20 * 4),
    ],
)
def test_multiply_adds_follow_from_the_sizes(kind, inputs, constants, output, expected):
    assert multiply_adds(kernel(kind, inputs, constants, output)) == pytest.approx(expected)


def test_a_kernel_takes_a_launch_and_the_longer_of_arithmetic_and_traffic():
    square, t4 = (4096, 4096), card_for("Tesla T4")
    for dtype, rate in ("fp16", 65e12), ("int8", 130e12):
        seconds = estimate_seconds([kernel("product", [square], [square], square, dtype)], t4)
        assert seconds == pytest.approx(5e-6 + 2 * 4096**3 / rate)
    lookup = kernel("other", [], [(10**6, 4096)], square)
    assert estimate_seconds([lookup], t4) == pytest.approx(5e-6 + 4 * 4096**2 / 320e9)


@pytest.mark.parametrize(
    ("gpu", "card"), [("NVIDIA L4", "L4"), ("sm86", "RTX 3080"), ("rtx2060", "T4"), ("gb10", "RTX 5090")]
)
def test_a_card_without_rates_takes_those_of_its_architecture(gpu, card):
    assert card_for(gpu).name == card
