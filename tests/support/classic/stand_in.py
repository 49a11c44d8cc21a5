"""Classic TensorRT acted out with ONNX Runtime. Tensors pass through whichever `pycuda.driver` is loaded."""

import ctypes
import importlib
import json
from enum import IntEnum
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from tests.support.classic import inspected
from tests.support.models import run_model

Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)
_TYPES = {"float32": "FLOAT", "float16": "HALF"}


class ILogger:
    CALLBACKS = ("log",)


class IOutputAllocator:
    CALLBACKS = ("reallocate_output", "notify_shape")


class TensorRT:
    """The module. A test reads `builds` and `runs`, and sets `distort` to make an engine go wrong."""

    ILogger, Logger, IOutputAllocator = ILogger, ILogger, IOutputAllocator
    BuilderFlag = IntEnum("BuilderFlag", "FP16 INT8 PREFER_PRECISION_CONSTRAINTS SPARSE_WEIGHTS")
    NetworkDefinitionCreationFlag = IntEnum("Flag", "EXPLICIT_BATCH STRONGLY_TYPED", start=0)
    ProfilingVerbosity = IntEnum("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED", start=0)
    LayerInformationFormat = IntEnum("LayerInformationFormat", "ONELINE JSON", start=0)
    TensorIOMode = IntEnum("TensorIOMode", "NONE INPUT OUTPUT", start=0)
    TensorLocation = IntEnum("TensorLocation", "DEVICE HOST", start=0)

    def __init__(self, version="10.4.0"):
        self.__version__ = version
        self.builds, self.runs, self.plugins = [], [], []
        self.distort = lambda array, profile: array
        self.on_run = lambda model: None
        self.Builder = lambda logger: Builder(self, logger)
        self.OnnxParser = Parser
        self.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=partial(self._load, logger))

    def _load(self, logger, plan):
        if bytes(plan[:1]) == b"[":
            return Engine(self, plan)
        return logger.log(Severity.ERROR, "Serialization assertion magicTagRead == kMAGIC_TAG failed")

    @staticmethod
    def nptype(dtype):
        return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(dtype.name, dtype.name.lower()))

    def init_libnvinfer_plugins(self, logger, namespace):
        return True

    def get_plugin_registry(self):
        return SimpleNamespace(load_library=lambda path: self.plugins.append(path) or object())


def _tensors(values, model):
    shape_inputs = {node.input[1] for node in model.graph.node if node.op_type in ("Reshape", "Expand")}
    return [
        SimpleNamespace(
            name=value.name,
            shape=tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim),
            dtype=onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
            is_shape_tensor=value.name in shape_inputs,
        )
        for value in values
    ]


def _layers(model):
    """One for each node. Of a tensor's type, they know only whether it is FP32."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    described = (*inferred.input, *inferred.value_info, *inferred.output)
    floats = {each.name for each in described if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}

    def tensors(names):
        return [
            SimpleNamespace(name=n, dtype=SimpleNamespace(name="FLOAT" if n in floats else "INT32"))
            for n in names
        ]

    def layer(node):
        types, outputs = {}, tensors(node.output)
        return SimpleNamespace(
            name=node.name,
            type=SimpleNamespace(name="ELEMENTWISE"),
            precision=None,
            num_outputs=len(outputs),
            get_input=tensors(node.input).__getitem__,
            get_output=outputs.__getitem__,
            set_output_type=types.__setitem__,
            output_types=types,
        )

    return list(map(layer, model.graph.node))


class Parser:
    def __init__(self, network, logger):
        self.network, self.num_errors = network, 0

    def parse_from_file(self, path):
        model = self.network.model = onnx.load(Path(path))
        inputs = _tensors(model.graph.input, model)
        self.network.num_inputs, self.network.get_input = len(inputs), inputs.__getitem__
        outputs = [SimpleNamespace(name=each.name) for each in model.graph.output]
        self.network.num_outputs, self.network.get_output = len(outputs), outputs.__getitem__
        self.network.layers = layers = _layers(model)
        self.network.num_layers, self.network.get_layer = len(layers), layers.__getitem__
        self.unknown = [(number, node) for number, node in enumerate(model.graph.node) if node.domain]
        self.num_errors = len(self.unknown)
        return not self.unknown

    def get_error(self, index):
        number, node = self.unknown[index]
        return SimpleNamespace(
            node=lambda: number,
            node_name=lambda: node.name,
            node_operator=lambda: node.op_type,
            desc=lambda: "Plugin not found",
        )


class Profile(dict):
    def set_shape(self, name, low, usual, high):
        self[name] = [low, usual, high]

    set_shape_input = set_shape


class Config:
    def __init__(self, builder):
        self.builder = builder
        self.profiles, self.cache, self.timings_given, self.flags = [], None, None, set()

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def set_memory_pool_limit(self, pool, size):
        self.workspace = size

    def set_tactic_sources(self, mask):
        self.tactic_sources = mask
        return True

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return len(self.profiles) - 1

    def create_timing_cache(self, timings):
        self.timings_given = bytes(timings)
        if timings and self.builder.trt.__version__.startswith("8."):
            self.builder.logger.log(Severity.ERROR, "4: The timing cache will not be used!")  # Yet it is.
        return SimpleNamespace(serialize=lambda: self.timings_given + b"timed;")

    def set_timing_cache(self, cache, ignore_mismatch):
        return not self.timings_given.replace(b"timed;", b"")


class Builder:
    def __init__(self, trt, logger):
        self.trt, self.logger = trt, logger
        self.create_builder_config, self.create_optimization_profile = lambda: Config(self), Profile

    def create_network(self, flags):
        return SimpleNamespace(flags=flags)

    def build_serialized_network(self, network, config):
        config.network_flags, config.layers = network.flags, network.layers
        self.trt.builds.append(config)
        self.logger.log(Severity.INFO, "Engine generation completed")
        return json.dumps(config.profiles).encode() + b"\n" + network.model.SerializeToString()


class Engine:
    def __init__(self, trt, plan):
        profiles, _, model = bytes(plan).partition(b"\n")
        self.trt, self.profiles, self.model = trt, json.loads(profiles), onnx.load_from_string(model)
        self.inputs = {tensor.name: tensor for tensor in _tensors(self.model.graph.input, self.model)}
        self.outputs = {tensor.name: tensor for tensor in _tensors(self.model.graph.output, self.model)}
        self.tensors = self.inputs | self.outputs
        self.num_io_tensors, self.num_optimization_profiles = len(self.tensors), len(self.profiles) or 1
        for tensor in self.tensors.values():
            tensor.in_model = tensor.dtype
            if trt.__version__.startswith("8.") and tensor.dtype == np.int64:
                tensor.dtype = np.dtype(np.int32)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return TensorRT.TensorIOMode["INPUT" if name in self.inputs else "OUTPUT"]

    def get_tensor_location(self, name):
        return TensorRT.TensorLocation["HOST" if self.tensors[name].is_shape_tensor else "DEVICE"]

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_profile_shape(self, name, index):
        return self.profiles[index][name]

    def get_tensor_profile_values(self, index, name):
        return self.profiles[index][name]

    def get_tensor_dtype(self, name):
        dtype = self.tensors[name].dtype.name
        return SimpleNamespace(name=_TYPES.get(dtype, dtype.upper()))

    def create_runtime_config(self):
        return SimpleNamespace()

    def create_execution_context(self, config=None):
        self.trt.runtime_config = config
        return Context(self)

    def create_engine_inspector(self):
        inspector = SimpleNamespace(execution_context=None)
        inspector.get_engine_information = lambda form: json.dumps({"Layers": self._layers(inspector)})
        return inspector

    def _layers(self, inspector):
        """One for each product, with the fields and formats of 8.6's. All have the first input's shape."""
        quantized = {node.output[0] for node in self.model.graph.node if node.op_type == "DequantizeLinear"}
        name, tensor = next(iter(self.inputs.items()))
        context = inspector.execution_context
        shape = context.inferred.get(name, tensor.shape) if context else tensor.shape

        def layer(node):
            words = inspected.INT8 if quantized.intersection(node.input[:1]) else inspected.FP16
            tensors = [(shape, inspected.DYNAMIC if -1 in shape else words)]
            return inspected.layer("CaskConvolution", [node.name], tensors, tensors)

        return [layer(node) for node in self.model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]


class Context:
    def __init__(self, engine):
        self.engine, self.cuda = engine, importlib.import_module("pycuda.driver")
        self.profile, self.shapes, self.addresses, self.allocators = 0, {}, {}, {}
        self.known, self.inferred = (None, None), {}

    def set_optimization_profile_async(self, index, stream):
        self.profile, self.shapes = index, {}
        return True

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        tensor = self.engine.inputs[name]
        if -1 not in tensor.shape:
            return tuple(shape) == tensor.shape
        low, _, high = self.engine.profiles[self.profile][name]
        return all(least <= size <= most for least, size, most in zip(low, shape, high, strict=True))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address != 0 and (self.engine.tensors[name].is_shape_tensor or address % 256 == 0)

    def get_tensor_address(self, name):
        return self.addresses[name]

    def infer_shapes(self):
        self.inferred = dict(self.shapes)
        if not self.addresses:  # Only a run can tell here, and nothing is bound for one.
            return []
        try:
            self._compute()
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise RuntimeError("infer_shapes error code: -1") from error
        return []

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator
        return True

    def get_tensor_shape(self, name):
        selects = any(
            node.op_type == "NonZero" and name in node.output for node in self.engine.model.graph.node
        )
        return self.engine.outputs[name].shape if selects else self._compute()[name].shape

    def execute_async_v3(self, stream):
        self.infer_shapes()
        self.engine.trt.on_run(self.engine.model)
        self.engine.trt.runs.append((self.profile, dict(self.shapes)))
        for name, array in self._compute().items():
            array = np.asarray(self.engine.trt.distort(array, self.profile), self.engine.outputs[name].dtype)
            if allocator := self.allocators.get(name):
                self.addresses[name] = allocator.reallocate_output_async(name, 0, array.nbytes, 256, stream)
                allocator.notify_shape(name, array.shape)
            if array.size:
                self.cuda.memcpy_htod(self.addresses[name], np.frombuffer(array.tobytes(), np.uint8))
        return True

    def _compute(self):
        feeds = {name: np.empty(self.shapes[name], t.dtype) for name, t in self.engine.inputs.items()}
        for name, array in feeds.items():
            if self.engine.inputs[name].is_shape_tensor:
                ctypes.memmove(array.ctypes.data, self.addresses[name], array.nbytes)
            elif array.size:
                self.cuda.memcpy_dtoh(array.reshape(-1).view(np.uint8), self.addresses[name])
        seen = [(array.shape, array.tobytes()) for array in feeds.values()]
        if seen != self.known[0]:
            feeds = {name: array.astype(self.engine.inputs[name].in_model) for name, array in feeds.items()}
            self.known = (
                seen,
                dict(zip(self.engine.outputs, run_model(self.engine.model, **feeds), strict=True)),
            )
        return self.known[1]
