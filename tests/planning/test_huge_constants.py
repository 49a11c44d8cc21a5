"""A small file can describe a huge tensor. `calibrant check` answers without making it."""

import json
import os
import re
import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support.fleet import calibrant_command
from tests.support.graphs import normalized, op_types
from tests.support.models import normal, parse_model, write_model
from tests.support.pipeline import refusal

SIDE = 26_000  # A square of floats is then 2.5 GiB.
ONE = np.ones((1, 1), np.float32)
MOST_BYTES = 1.5 * 2**30


def making(nodes, opset=19, **weights):
    """The nodes make `big`, which is then added up."""
    graph = (
        f"g (float[N,4] x) => (float[N,4] y) {{ {nodes}\n s = ReduceSum<keepdims=0>(big)\n y = Add(x, s) }}"
    )
    return parse_model(graph, opset, **weights)


def doubling(name, times):
    return "\n".join(f"{name}{n + 1} = Concat<axis=0>({name}{n}, {name}{n})" for n in range(times))


def nested_functions():
    model = making("big = own.f40(x)")
    model.opset_import.append(helper.make_opsetid("own", 1))
    for n in range(41):
        step = f"own.f{n - 1}" if n else "Neg"
        text = f"f{n} (a) => (c) {{ b = {step}(a) c = {step}(b) }}"
        model.functions.append(
            onnx.parser.parse_function(f'<domain: "own", opset_import: ["": 19, "own": 1]> {text}')
        )
    return model


HUGE = {
    "Pad": making("big = Pad(one, pads)", one=ONE, pads=[0, 0, SIDE, SIDE]),
    "Pad, converted": making(f"big = Pad<pads=[0, 0, {SIDE}, {SIDE}]>(one)", 10, one=ONE),
    "Expand": making("big = Expand(one, sizes)", one=ONE, sizes=[SIDE, SIDE]),
    "Tile": making("big = Tile(one, sizes)", one=ONE, sizes=[SIDE, SIDE]),
    "ConstantOfShape": making("big = ConstantOfShape(sizes)", 12, sizes=[SIDE, SIDE]),
    "Range": making("r = Range(a, b, c)\n big = Cast<to=1>(r)", a=0, b=SIDE**2, c=1),
    "Resize": making('big = Resize(one, "", scales)', one=ONE, scales=np.float32([SIDE, SIDE])),
    "broadcast": making("big = Add(a, b)", a=normal(SIDE, 1), b=normal(1, SIDE)),
    "MatMul": making("big = MatMul(a, b)", a=normal(SIDE, 1), b=normal(1, SIDE)),
    "Gather": making("big = Gather(a, b)", a=normal(1, SIDE), b=np.zeros(SIDE, np.int32)),
    "Concat": making(doubling("c", 30) + "\n big = Neg(c30)", c0=ONE),
    "computed pads": making(
        "p = Abs(pads)\n big = Pad(one, p)", one=ONE, pads=np.array([0, 0, -SIDE, -SIDE])
    ),
    "a long shape": making("c0 = Shape(x)\n" + doubling("c", 28) + "\n big = Cast<to=1>(c28)"),
    "functions": nested_functions(),
}
TOO_LARGE_TO_RUN = {
    "an input's Pad": making(f"big = Pad<pads=[0, 0, {SIDE}, {SIDE}]>(x)", 10),
    "an input": parse_model(f"g (float[{SIDE},{SIDE}] x) => (float[{SIDE},{SIDE}] y) {{ y = Relu(x) }}", 10),
}


def checked(model, tmp_path):
    """Return what the command printed, and the most memory that it held."""
    command = calibrant_command(
        "check", write_model(model, tmp_path / "model.onnx"), "--precision", "fp16", "--json"
    )
    environment = os.environ | {"CALIBRANT_HOME": str(tmp_path / "home")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        printed = process.stdout.read()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
    return json.loads(printed), peak


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_constant_is_refused_in_bounded_memory(name, tmp_path):
    result, peak = checked(HUGE[name], tmp_path)
    assert result["error"]["code"] == "unsupported_model"
    assert peak < MOST_BYTES


def test_the_refusal_names_the_node_and_its_shape(tmp_path):
    error = refusal(tmp_path, model=HUGE["Pad"], precision="fp16")
    assert re.search(r'"big_node" \(Pad\).*26001', error.message)


@pytest.mark.parametrize("name", TOO_LARGE_TO_RUN)
def test_a_conversion_too_large_to_try_is_left_unchecked(name, tmp_path):
    result, peak = checked(TOO_LARGE_TO_RUN[name], tmp_path)
    assert "conversion_unchecked" in [warning["code"] for warning in result["warnings"]]
    assert peak < MOST_BYTES


@pytest.mark.parametrize(("side", "is_folded"), [(1024, True), (9000, False)])
def test_a_product_of_thin_weights_is_folded_unless_it_is_vast(side, is_folded):
    model = parse_model(
        f"g (float[N,{side}] x) => (float[N,{side}] y) {{ w = MatMul(a, b) y = MatMul(x, w) }}",
        a=normal(side, 2),
        b=normal(2, side),
    )
    assert op_types(normalized(model)) == ["MatMul"] * (1 if is_folded else 2)
