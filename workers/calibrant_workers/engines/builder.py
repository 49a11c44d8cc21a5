"""One build, the same for classic TensorRT and for TensorRT-RTX.

Every precision is written in the graph, and the network is strongly typed. Only TensorRT 8.6 has to be told.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.runtime.library import gist, name_in_model
from calibrant.spec.build import BuilderOptions
from calibrant.spec.shapes import Profile
from calibrant_workers.engines.kernels import Kernel, from_log
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.lowering import Lowered, lower
from calibrant_workers.graph.files import load_model, save_model


@dataclass(frozen=True)
class Built:
    plan: memoryview
    timing_cache: bytes | None
    warnings: list[Problem]
    logged: list[Kernel] | None  # Its kernels, with -1 for the sizes that vary.
    lowered: Path | None  # The file that was built, where that is not the one given.


def build_engine(
    library: Library,
    model: Path,
    capability: int,
    profiles: Sequence[Profile],
    options: BuilderOptions,
    timing_cache: bytes | None = None,
    *,
    scratch: Path | None = None,
    is_sparse: bool = False,
    threads: int = 1,
) -> Built:
    """Classic TensorRT builds for the GPU that is present; pass it `b""` to start a timing cache.

    A lowered graph is left in `scratch`, or else beside the model.
    """
    trt = library.trt
    library.errors.clear()
    library.kernel_lines.clear()
    lowered = None
    if library.is_weakly_typed:
        lowered = lower(graph := load_model(model))
        save_model(graph, model := Path(tempfile.mkdtemp(dir=scratch or model.parent), "model.onnx"))
    builder, kinds = library.builder, trt.NetworkDefinitionCreationFlag
    network = builder.create_network(1 << int(kinds.EXPLICIT_BATCH if lowered else kinds.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)  # It owns the weights, so it must outlive the build.
    if not parser.parse_from_file(str(model)):
        raise _parse_error(library, parser, lowered)

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Lets the kernels be read.
    if lowered:
        _constrain(trt, network, config, lowered)
    if is_sparse:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    warnings = _apply_options(library, config, options)
    for profile in profiles:
        _add_profile(library, builder, network, config, profile)
    cache = None
    if library.runtime == "tensorrt-rtx":
        config.num_compute_capabilities = 1
        chosen = _member(library, trt.ComputeCapability, f"SM{capability}", "target")
        if not config.set_compute_capability(chosen, 0):
            raise library.failure("build_failed", f"cannot target sm{capability}")
    else:
        builder.max_threads = threads  # Compiling the kernels that it tries is most of a build.
        if timing_cache is not None and (cache := _attach(library, config, timing_cache)) is None:
            raise library.failure("timing_cache_refused", "refused the timing cache")

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.failure("build_failed", f"could not build for sm{capability}")
    timings = None if cache is None else bytes(cache.serialize())
    return Built(
        memoryview(plan), timings, warnings, from_log(library.kernel_lines), model if lowered else None
    )


def _attach(library: Library, config: Any, timings: bytes) -> Any:
    logged = len(library.log)
    cache = config.create_timing_cache(timings)
    if cache is None or not config.set_timing_cache(cache, False):
        return None
    # TensorRT 8.6.0 says of every cache that it will not be used, and then uses all but Myelin's part.
    del library.log[logged:], library.errors[:]
    return cache


def _constrain(trt: Any, network: Any, config: Any, lowered: Lowered) -> None:
    """Allow FP16 and INT8, and hold the graph's FP32 nodes."""
    flags, fp32 = trt.BuilderFlag, trt.DataType.FLOAT
    if lowered.has_fp16:
        config.set_flag(flags.FP16)
    if lowered.has_int8:
        config.set_flag(flags.INT8)
    # Told to obey constraints, even none, it stops at an INT8 convolution whose residual sum stays float.
    if any(lowered.stays_fp32.values()):
        config.set_flag(flags.PREFER_PRECISION_CONSTRAINTS)
    layers, stays_fp32 = [network.get_layer(index) for index in range(network.num_layers)], False
    # A node's layers come in a row, and only the last one's output is sure to have the node's name for it.
    for layer in reversed(layers):
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        stays_fp32 = lowered.stays_fp32.get(outputs[0].name, stays_fp32) if outputs else False
        floats = [index for index, tensor in enumerate(outputs) if tensor.dtype == fp32]
        compares = layer.type == trt.LayerType.ELEMENTWISE and layer.get_input(0).dtype == fp32
        if stays_fp32 and (floats or compares):
            layer.precision = fp32
            for index in floats:
                layer.set_output_type(index, fp32)
    # JIT convolutions take over ten minutes a build, and only plugins use cuBLAS and cuDNN.
    has_plugins = any(layer.type == trt.LayerType.PLUGIN_V2 for layer in layers)
    sources = ["EDGE_MASK_CONVOLUTIONS", *["CUBLAS", "CUBLAS_LT", "CUDNN"] * has_plugins]
    config.set_tactic_sources(sum(1 << int(getattr(trt.TacticSource, name)) for name in sources))


def _parse_error(library: Library, parser: Any, lowered: Lowered | None) -> CalibrantError:
    faults = []
    for index in range(parser.num_errors):
        fault = parser.get_error(index)
        if lowered:
            name, operator = dict(enumerate(lowered.nodes)).get(fault.node(), ("", ""))
        else:
            name, operator = fault.node_name(), fault.node_operator()
        faults.append((f'node "{name}" ({operator}): ' if name else "") + fault.desc().strip())
    message = f"{library} cannot read the model: {gist(faults or library.errors) or 'it gave no reason'}"
    if library.runtime == "tensorrt-rtx" and "plugin" in message.lower():
        message += " TensorRT-RTX lacks some operators that classic TensorRT has; try runtime: tensorrt"
    return CalibrantError("build_failed", message)


def _apply_options(library: Library, config: Any, options: BuilderOptions) -> list[Problem]:
    trt = library.trt
    if options.workspace_mib is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.tactic_sources is not None:
        sources = {
            _member(library, trt.TacticSource, name, "tactic source") for name in options.tactic_sources
        }
        if not config.set_tactic_sources(sum(1 << int(source) for source in sources)):
            raise library.failure("unsupported_option", "refused these tactic sources")
    if options.hardware_compatibility is None:
        return []
    if library.runtime == "tensorrt-rtx":
        message = "hardware_compatibility is for classic TensorRT; a TensorRT-RTX engine is built for one GPU"
        return [Problem(code="option_ignored", message=message)]
    config.hardware_compatibility_level = _member(
        library, trt.HardwareCompatibilityLevel, options.hardware_compatibility, "hardware compatibility"
    )
    return []


def _member(library: Library, choices: Any, name: str, kind: str) -> Any:
    members = choices.__members__
    if name.upper() not in members:
        known = ", ".join(member.lower() for member in members)
        raise CalibrantError(
            "unsupported_option", f'{library} has no {kind} "{name.lower()}"; it has {known}'
        )
    return members[name.upper()]


def _add_profile(library: Library, builder: Any, network: Any, config: Any, profile: Profile) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    varying = [tensor for tensor in inputs if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    if not varying:
        return
    outputs = {network.get_output(index).name for index in range(network.num_outputs)}
    bounds = builder.create_optimization_profile()
    for tensor in varying:
        span = profile.get(name_in_model(tensor.name, outputs))
        if span is None:
            what = "values, since shapes are computed from it" if tensor.is_shape_tensor else "shapes"
            raise CalibrantError(
                "invalid_profile", f'each profile must give input "{tensor.name}" its min, opt and max {what}'
            )
        try:
            if tensor.is_shape_tensor:
                bounds.set_shape_input(tensor.name, span.min, span.opt, span.max)
            else:
                bounds.set_shape(tensor.name, span.min, span.opt, span.max)
        except RuntimeError as error:
            raise CalibrantError(
                "invalid_profile", f'the profile of input "{tensor.name}": {error}'
            ) from None
    if config.add_optimization_profile(bounds) < 0:
        raise library.failure("invalid_profile", "refused a profile")
