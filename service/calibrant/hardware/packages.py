"""ONNX Runtime's builds are packages of different names that write the same files."""

from importlib import metadata

ONE_ONNX_RUNTIME = (
    "for a GPU, run `pip uninstall onnxruntime onnxruntime-gpu` and then install only calibrant[local-gpu], "
    "or calibrant[gpu] on a fleet's worker"
)


def onnx_runtimes() -> list[str]:
    return [name for name in ("onnxruntime", "onnxruntime-gpu") if any(metadata.distributions(name=name))]
