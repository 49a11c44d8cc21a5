"""The zoo benchmark's own measurements, and the rows that it gives a tool which fails."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import scores
from benchmarks.int8_share import int8_share
from tests.support.models import conv_model, normal, parse_model, write_conv_shards, write_model


def one_hot(*rows):
    return [[np.eye(4)[list(rows)]]]


def test_the_scores_of_known_mistakes():
    assert scores.top_one([{}], one_hot(0, 1, 2, 3), one_hot(0, 1, 2, 2)) == 75
    assert scores.ctc([{}], one_hot([1, 1, 0, 1, 2, 3]), one_hot([1, 0, 1, 1, 2, 2])) == 75
    masks = ([[np.float32([values])]] for values in ([1, 1, 0, 0], [1, 0, 0, 0]))
    assert scores.mean_iou([{}], *masks) == pytest.approx(100 * (1 / 2 + 2 / 3) / 2)
    shards = [{"attention_mask": np.int64([[1, 1, 0]])}]
    assert scores.cosine(shards, one_hot([0, 1, 2]), one_hot([0, 3, 2])) == pytest.approx(50)


def test_the_share_weighs_products_by_their_work_and_needs_both_operands(tmp_path):
    graph = """
        mixed (float[N,4,6,6] x) => (float[N,5] y) {
            q = QuantizeLinear(x, scale)
            restored = DequantizeLinear(q, scale)
            turned = Transpose<perm=[0,1,3,2]>(restored)
            filters = DequantizeLinear(w1, scale)
            c = Conv<group=2>(turned, filters)
            flat = Flatten(c)
            matrix = DequantizeLinear(w2, scale)
            y = MatMul(flat, matrix)
        }"""
    weights = {"w1": np.ones((8, 2, 3, 3), np.int8), "w2": np.ones((128, 5), np.int8)}
    path = write_model(parse_model(graph, scale=np.array(0.1, np.float32), **weights), tmp_path / "m.onnx")
    convolution, product = (8 * 4 * 4) * (2 * 3 * 3), 128 * 5
    share = int8_share(path, {"x": normal(3, 4, 6, 6)})
    assert share == pytest.approx(100 * convolution / (convolution + product))


@pytest.fixture
def run_zoo(tmp_path):
    """Runs it on one small workload, with a shell script in place of the peers' Python."""
    folder = tmp_path / "zoo/conv"
    write_model(conv_model(), folder / "model.onnx")
    for number, split in enumerate(("calib", "tune", "test")):
        write_conv_shards(folder / split, shards=2, seed=10 * number)
    (folder / "task.txt").write_text("classification\n")

    def run(script, *options):
        (peers := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        peers.chmod(0o755)
        command = [sys.executable, "-m", "benchmarks.zoo", folder.parent, "--peers", peers, *options]
        result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        lines = [line.split("|")[1:-1] for line in result.stdout.splitlines() if line.startswith("|")]
        header, _, *rows = [[cell.strip() for cell in line] for line in lines]
        return {row[1]: dict(zip(header, row, strict=True)) for row in rows}

    return run


def test_each_tool_has_a_row_whatever_becomes_of_it(run_zoo):
    rows = run_zoo("""case $2 in
        NNCF) echo 'out of memory' >&2; exit 1;;
        Model*) echo nonsense > "$5";;
        ONNX*) cp "$3" "$5";;
    esac""")
    ours, unchanged = rows["Calibrant"], rows["ONNX Runtime"]
    assert (ours["INT8, %"], ours["Note"]) == ("100.0", "")
    assert 25 < float(ours["dB"].split()[0]) < 60
    assert min(int(ours["Kernels"]), int(unchanged["Kernels"])) >= 2
    assert (unchanged["Percent"], unchanged["dB"], unchanged["INT8, %"]) == ("100.00", "inf", "0.0")
    assert rows["NNCF"]["Note"] == "failed: out of memory"
    assert rows["Model Optimizer"]["Note"].startswith("its graph cannot be scored")


def test_a_tool_is_stopped_at_the_limit_with_its_children(run_zoo):
    rows = run_zoo("sleep 1000 & wait", "--tool", "NNCF", "--limit", "0.5")
    assert {tool: row["Note"] for tool, row in rows.items()} == {"NNCF": "stopped at the limit of 0.5 s"}
