"""ONNX Runtime sessions that run a graph as it is written, and the same way every time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from calibrant.system.settings import Settings
from calibrant_workers.graph.files import load_model, save_to_run, weights_path
from calibrant_workers.inference.device import CUDA_PROVIDER, choose_device, cuda_unavailable
from calibrant_workers.resources import thread_count

# The default search picks convolution algorithms by timing them, so it can differ from run to run.
CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "1"}
_LEAN = {
    # Otherwise each branch of every If gets a stream, with handles for cuBLAS and cuDNN: some 60 MiB in all.
    "use_ep_level_unified_stream": "1",
    "arena_extend_strategy": "kSameAsRequested",  # By default each new block is twice the last.
}
_FATAL_ONLY = 4
_MOST_AT_ONCE = 4  # Batches. Each holds its activations.
# These drop a clamp in front of a QuantizeLinear, which is wrong for FP8.
_WRONG_REWRITES = ("ReluQuantRewrite", "ClipQuantRewrite")


def open_session(
    model: Path | bytes,
    settings: Settings,
    *,
    threads: int | None = None,
    expose: Sequence[str] = (),
    stream: int | None = None,
    mapped: bool = False,
) -> onnxruntime.InferenceSession:
    """Open a model on the worker's device, with Q/DQ pairs left unfused.

    On the CPU the last bits of a result can depend on `threads`. `expose` names inner tensors to add to the
    outputs, and `stream` is the handle of a CUDA stream to compute on. With `mapped`, weights stay in their
    file and are dequantized for each run, so that memory does not follow the model.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.use_deterministic_compute = True
    options.enable_mem_pattern = False  # It takes a second block of memory beside the first run's.
    options.intra_op_num_threads = threads or thread_count(settings)
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    on_gpu = choose_device(settings) == "cuda"
    providers: list[Any] = ["CPUExecutionProvider"]
    if mapped:
        options.add_session_config_entry("session.disable_prepacking", "1")
    # A GPU dequantizes the weights for each batch in less time than the CPU takes to do it once.
    if on_gpu or mapped:
        options.add_session_config_entry("session.disable_qdq_constant_folding", "1")
    if on_gpu:
        own_stream = {"has_user_compute_stream": "1", "user_compute_stream": str(stream)} if stream else {}
        providers.insert(0, (CUDA_PROVIDER, CUDA_OPTIONS | _LEAN | own_stream))

    with tempfile.TemporaryDirectory() as scratch:
        source = _with_outputs(model, expose, options, Path(scratch)) if expose else model
        session = onnxruntime.InferenceSession(
            source, options, providers=providers, enable_fallback=False, disabled_optimizers=_WRONG_REWRITES
        )
    if on_gpu and CUDA_PROVIDER not in session.get_providers():  # It falls back with only a log line.
        raise cuda_unavailable(
            "ONNX Runtime could not load its CUDA provider; check CUDA's and cuDNN's versions"
        )
    return session


def batches_and_threads(settings: Settings) -> tuple[int, int]:
    """Q/DQ, casts and reductions use one core each, so batches side by side beat one batch on all cores."""
    cores = thread_count(settings)
    concurrency = 1 if choose_device(settings) == "cuda" else min(cores, _MOST_AT_ONCE)
    return concurrency, cores // concurrency


def _with_outputs(
    model: Path | bytes, names: Sequence[str], options: onnxruntime.SessionOptions, scratch: Path
) -> bytes:
    """Protobuf merges concatenated messages, so outputs can be added without parsing the graph."""
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    addition: bytes = onnx.ModelProto(graph=onnx.GraphProto(output=outputs)).SerializeToString()
    if isinstance(model, bytes):
        return model + addition
    if not weights_path(model).exists():  # A session holds on to its bytes.
        save_to_run(load_model(model), model := scratch / model.name)
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(model.parent)
    )
    return model.read_bytes() + addition
