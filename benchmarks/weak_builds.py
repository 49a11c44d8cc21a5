"""Engines as trtexec builds them: with the FP16 and INT8 flags, and no layer held to a type."""

from calibrant.runtime.device import device_memory
from calibrant_workers.engines.lowering import lower
from calibrant_workers.graph.files import load_model, save_model
from calibrant_workers.graph.normalize import normalize


def entropy_calibrator(trt, memory, batches):
    class Calibrator(trt.IInt8EntropyCalibrator2):
        def get_batch_size(self):
            return 1  # The batch is an axis of the network.

        def get_batch(self, names):
            batch = next(left, None)
            narrowed = (batch[name].astype("i4" if batch[name].dtype.kind == "i" else "f4") for name in names)
            return batch and list(map(memory.upload, names, narrowed))

        def read_calibration_cache(self):
            return None

        def write_calibration_cache(self, cache):
            pass

    left = iter(batches)
    return Calibrator()


def weakly_typed_plan(library, graph, ranges, calibration, timings, scratch, threads):
    """TensorRT's own calibrator reads `calibration`, if that is given."""
    trt, model = library.trt, normalize(load_model(graph))
    is_quantized = lower(model).has_int8
    save_model(model, path := scratch / "model.onnx")
    builder = library.builder
    builder.max_threads = threads
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(path)):
        raise library.failure("build_failed", "cannot read it")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, each in ranges.items():
        profile.set_shape(name, each.min, each.opt, each.max)
    config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.set_tactic_sources(1 << int(trt.TacticSource.EDGE_MASK_CONVOLUTIONS))  # As Calibrant's have.
    config.set_timing_cache(_cache := config.create_timing_cache(timings), False)
    config.set_flag(trt.BuilderFlag.FP16)
    if is_quantized or calibration:
        config.set_flag(trt.BuilderFlag.INT8)
    with device_memory() as memory:
        if calibration:
            config.int8_calibrator = _kept = entropy_calibrator(trt, memory, calibration)
            config.set_calibration_profile(profile)
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.failure("build_failed", "could not build it")
    return bytes(plan)
