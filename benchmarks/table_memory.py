"""The peak memory of planning on a CSV, and on one of ten times the size."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.models import normal, parse_model, write_model

_GRAPH = "g (int64[N,T] ids) => (float[N,T,32] y) { e = Gather(table, ids)  y = MatMul(e, table) }"
_TOKENIZER = {
    "version": "1.0",
    "model": {"type": "WordLevel", "vocab": {"[UNK]": 0, "good": 1}, "unk_token": "[UNK]"},
    "pre_tokenizer": {"type": "Whitespace"},
}
# The rows of the smaller file, and the words in each one's text and in its unused column.
_KINDS = {"its bulk in an unused column": (1000, 10, 2000), "its bulk in the texts": (2000, 1000, 1)}


def peak_mib(folder: Path, rows: int, used: int, unused: int) -> tuple[float, float]:
    """With the file's size."""
    with (table := folder / "table.csv").open("w") as file:
        file.write("text,page\n")
        file.writelines(f"{'good ' * used},{'film ' * unused}\n" for _ in range(rows))
    flags = "check model.onnx --data table.csv --tokenizer tokenizer.json --set preprocess.max_length=16"
    with subprocess.Popen(
        [sys.executable, "-m", "calibrant", *flags.split()], cwd=folder, stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return table.stat().st_size / 2**20, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_model(parse_model(_GRAPH, table=normal(32, 32)), (folder := Path(name)) / "model.onnx")
        (folder / "tokenizer.json").write_text(json.dumps(_TOKENIZER))
        for kind, (rows, *words) in _KINDS.items():
            (small, least), (large, most) = (peak_mib(folder, rows * times, *words) for times in (1, 10))
            sizes = f"{least:.0f} MiB for {small:.0f}, {most:.0f} MiB for {large:.0f}"
            print(f"{kind}: {sizes}: {most / least:.2f} times")


if __name__ == "__main__":
    main()
