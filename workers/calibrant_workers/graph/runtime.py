"""ONNX Runtime on the CPU, as the judge of whether a graph loads and what it computes."""

import re
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

# Refusals that tell what ONNX Runtime lacks, and nothing of the model.
NO_KERNEL = "Could not find an implementation"
UNKNOWN_OPSET = "only *guarantees* support"

_NO_MEMORY = re.compile(r"bad_alloc|Failed to allocate memory")
_NOISE = re.compile(
    "|".join(
        [
            r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
            r"Load model from \S+ failed:|This is an invalid model\. ",
            r"\[\w+InferenceError\] |Inference error\(s\): ",
            r"\S+:\d+: \w+: Assertion `.*` failed: ",
            r"\S+\.(?:cc|h|cpp):\d+:? (?:.*?\)(?: const)? |\w+: )?",
        ]
    )
)
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message:"
)


class RuntimeRefusalError(Exception):
    """ONNX Runtime's own errors share no base class."""


def load_once(model: Path | bytes, threads: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        return onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=0
        )
    except Exception as error:
        raise _refusal(error) from error


def run_once(model: Path | bytes, feeds: dict[str, NDArray[Any]]) -> list[Any]:
    session = load_once(model)
    try:
        return list(session.run(None, feeds))
    except Exception as error:
        raise _refusal(error) from error


def _refusal(error: Exception) -> Exception:
    is_memory = isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
    return (MemoryError if is_memory else RuntimeRefusalError)(first_line(error))


def first_line(error: BaseException) -> str:
    """Return the cause in a native error, without its source file and status code."""
    line = _FAILED_NODE.sub(r'node "\2" (\1):', str(error).strip().partition("\n")[0])
    return _NOISE.sub("", line).strip().rstrip(".")[:500]
