"""Asking TensorRT-RTX itself whether it takes a graph, for which it needs no GPU.

It runs in a process of its own, which starts while planning does other work, may abort, and gives all its
memory back.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir as ir

from calibrant.spec.shapes import Profile, ShapeRange
from calibrant_workers.graph.branches import SIDES, branch_of, conditionals
from calibrant_workers.graph.files import outline, save_model
from calibrant_workers.graph.rewrites.branch_layers import restore_branches
from calibrant_workers.graph.support import Refusal
from calibrant_workers.graph.tensors import is_op

_NOISE = re.compile(r"Invalid Node - .*|\[\w+\.\w+::.*?\] |Error Code \d+: | ?In \w+ at /\S+?:\d+")


class NoAnswerError(Exception):
    """TensorRT-RTX is not installed, or has aborted or taken too long."""


class Rtx:
    def __init__(self, process: "subprocess.Popen[bytes]", scratch: Path) -> None:
        self._process, self._scratch = process, scratch

    def refusal(self, model: ir.Model, profiles: list[Profile]) -> Refusal | None:
        """Its parser stops at the first node. Only a model with a doubtful `If` is built too."""
        if conditionals(model):
            restore_branches(model := model.clone())
        if fault := self._fault(model):
            said = next(filter(None, map(str.strip, _NOISE.sub("", fault.reason).splitlines())), "")
            advice = "export the model without that step, or try `runtime: tensorrt`"
            return fault.replace(reason=f"TensorRT-RTX cannot read it ({said}); {advice}")
        for node, cause in list(doubtful_ifs(model))[:1]:
            if any(self._fails_for_its_range(model, profile) for profile in profiles):
                reason = (
                    f"TensorRT-RTX cannot build {cause} for a range of shapes; give profiles whose min and "
                    "max are equal, or export each branch as a model of its own"
                )
                return Refusal(node=node.name or "", op="If", reason=reason, runtime="tensorrt-rtx")
        return None

    def _fails_for_its_range(self, model: ir.Model, profile: Profile) -> bool:
        """In its compiler, since a range of the data's may still be mended, and a float graph narrowed."""
        fixed = {name: ShapeRange(min=each.opt, opt=each.opt, max=each.opt) for name, each in profile.items()}
        fault = profile != fixed and self._fault(model, profile)
        return bool(fault and "Myelin" in fault.reason and not self._fault(model, fixed))

    def _fault(self, model: ir.Model, profile: Profile | None = None) -> Refusal | None:
        """Without its weights a model is quick to read. Some layers need them, so faults must recur."""
        (path := self._scratch / "asked.onnx").write_bytes(outline(model).SerializeToString())
        if not self._ask(path, profile):
            return None
        save_model(model, path)
        return self._ask(path, profile)

    def _ask(self, path: Path, profile: Profile | None) -> Refusal | None:
        questions, answers = self._process.stdin, self._process.stdout
        assert questions
        assert answers
        ends = {name: [each.min, each.opt, each.max] for name, each in (profile or {}).items()}
        with suppress(BrokenPipeError):
            questions.write(json.dumps({"path": str(path), "profile": ends}).encode() + b"\n")
        if not (line := answers.readline()):
            raise NoAnswerError
        return Refusal(**fault, runtime="tensorrt-rtx") if (fault := json.loads(line)) else None


@contextmanager
def start_rtx(scratch: Path) -> Iterator[Rtx]:
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("rtx_main.py")],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # A context would take seconds, and the GPU's memory.
    ) as process:
        try:
            yield Rtx(process, scratch)
        finally:
            process.kill()


def doubtful_ifs(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Those of the kinds that are known to fail for a range of shapes, with the kind."""
    for node in conditionals(model):
        one, other = (branch_of(node, side) for side in SIDES)
        yield from ((each, "an If inside another") for each in (*one, *other) if is_op(each, "If"))
        if any(
            a.shape is None or a.shape != b.shape for a, b in zip(one.outputs, other.outputs, strict=True)
        ):
            yield node, "an If whose branches give different shapes"
