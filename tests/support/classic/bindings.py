"""Hold each use of the stand-in against the names and signatures in NVIDIA's real bindings."""

import enum
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.servers import missing

FOLDER = Path(__file__).parents[3] / ".tools" / "tensorrt-bindings"
VERSIONS = ["8.6", "10.4", "11.4"]
_ENTRY_POINTS = """
    createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry
    getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins
    _ZN11nvuffparser15createUffParserEv _ZN11nvuffparser8FieldMapC1EPKcPKvNS_9FieldTypeEi
    _ZN14nvcaffeparser117createCaffeParserEv _ZN14nvcaffeparser123shutdownProtobufLibraryEv"""
# Where a signature gives a C++ type, or none, for what is returned.
_RESULTS = {"get_error": "ParserError", "get_plugin_registry": "IPluginRegistry"}
_RESULTS |= {"create_engine_inspector": "EngineInspector"}
_PLAIN = {"int": int, "SupportsInt": int, "bool": bool, "str": str, "tuple": tuple, "list": list}


@functools.cache
def real_api(version):
    """The bindings import beside empty libraries that define only their C entry points."""
    describe = [sys.executable, Path(__file__).with_name("describe.py")]
    if version == "rtx":
        return json.loads(subprocess.check_output([*describe, "tensorrt_rtx"]))
    if not (FOLDER / version / "tensorrt_bindings").is_dir() or not shutil.which("cc"):
        missing(f"a C compiler, or the Python bindings of TensorRT {version},")
    with tempfile.TemporaryDirectory() as libraries:
        source = "".join(f"void *{name}(void) {{ return 0; }}" for name in _ENTRY_POINTS.split())
        empty = Path(libraries, "empty.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", empty], input=source.encode(), check=True)
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser", "nvparsers"):
            Path(libraries, f"lib{name}.so.{version.split('.')[0]}").symlink_to(empty)
        environment = {"LD_LIBRARY_PATH": libraries, "PYTHONPATH": str(FOLDER / version)}
        return json.loads(
            subprocess.check_output([*describe, "tensorrt_bindings"], env=os.environ | environment)
        )


class Checked:
    """The stand-in, or an object from it, which refuses whatever the real one's bindings would refuse."""

    def __init__(self, target, api, kind=None, used=None):
        vars(self).update(_target=target, _api=api, _kind=kind, used=set() if used is None else used)

    def __getattr__(self, name):
        if name == "__version__":
            return self._api["version"]
        if name.startswith("__"):
            raise AttributeError(name)
        member = self._member(name)
        if "enum" in member:
            return _RecordingEnum(_real_enum(name, **member["enum"]), self.used)
        actual = getattr(self._target, name)
        if "get" in member:
            return self._result(name, actual, member["get"][0])
        if member == {"call": []}:  # Written in Python, as nptype is.
            return actual
        if "call" in member:
            return functools.partial(self._call, name, actual, member["call"], [self] if self._kind else [])
        if name in ("ILogger", "IOutputAllocator"):  # These are subclassed, and called by TensorRT.
            assert all(callback in json.dumps(member) for callback in actual.CALLBACKS)
            return actual
        return functools.partial(self._construct, name, actual, member["members"]["__init__"]["call"])

    def __setattr__(self, name, value):
        _match(name, self._member(name)["set"], [self, value])
        setattr(self._target, name, _unwrap(value))

    def _member(self, name):
        members = self._api["members"][self._kind]["members"] if self._kind else self._api["members"]
        assert name in members, f"TensorRT {self._api['version']} has no {self._kind or 'tensorrt'}.{name}"
        self.used.add(name)
        return members[name]

    def _call(self, name, function, overloads, receiver, *arguments):
        signature = _match(name, overloads, [*receiver, *arguments])
        return self._result(name, function(*map(_unwrap, arguments)), signature)

    def _construct(self, name, constructor, overloads, *arguments):
        _match(name, overloads, [Checked(None, self._api, name), *arguments])
        return Checked(constructor(*map(_unwrap, arguments)), self._api, name, self.used)

    def _result(self, name, value, signature):
        kind = _RESULTS.get(name, _last_name(signature["result"]))
        real = {} if kind in _PLAIN else self._api["members"].get(kind, {})
        if "enum" in real:
            return _real_enum(kind, **real["enum"])[value.name]
        if "members" in real and value is not None and kind not in ("Dims", "IHostMemory"):
            return Checked(value, self._api, kind, self.used)
        assert kind not in _PLAIN or isinstance(value, _PLAIN[kind]), f"{name} really returns {kind}"
        return value


class _RecordingEnum:
    def __init__(self, members, used):
        self._members, self._used = members, used

    def __getattr__(self, name):
        self._used.add(name)
        return getattr(self._members, name)


@functools.cache
def _real_enum(kind, **members):
    return enum.IntEnum(kind, members)


def _last_name(annotation):
    return re.split(r"\.|::", annotation)[-1]


def _unwrap(value):
    return value._target if isinstance(value, Checked) else value


def _match(name, overloads, arguments):
    for overload in overloads:
        given, rest = overload["parameters"][: len(arguments)], overload["parameters"][len(arguments) :]
        complete = len(given) == len(arguments) and all(parameter["optional"] for parameter in rest)
        if complete and all(
            _fits(a, parameter["type"]) for a, parameter in zip(arguments, given, strict=True)
        ):
            return overload
    raise AssertionError(f"{name}{tuple(map(type, arguments))} fits none of {overloads}")


def _fits(value, annotation):
    kind = _last_name(annotation)
    if kind == "Dims" or re.search(r"(List|Sequence)\[.*[iI]nt\]$", annotation):
        return isinstance(value, list | tuple) and all(type(item) is int for item in value)
    if kind in _PLAIN:
        return isinstance(value, _PLAIN[kind])
    if kind.lower() == "buffer":
        return isinstance(value, bytes | memoryview)
    if kind.lower().startswith("capsule"):  # A bare pointer, which any of TensorRT's objects converts to.
        kind = "ILogger"
    if isinstance(value, Checked):
        return kind in (value._kind, f"I{value._kind}")
    return any(base.__name__ == kind for base in type(value).__mro__)
