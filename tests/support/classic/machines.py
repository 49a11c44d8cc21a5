"""Giving the stand-in and a GPU to this process, or to those that a test starts."""

import importlib.machinery
import os
import subprocess
import sys
from types import SimpleNamespace

from calibrant.hardware.machine import Gpu
from calibrant_workers.engines import probe
from tests.support.classic.bindings import Checked, real_api
from tests.support.classic.host_cuda import HostCuda
from tests.support.classic.stand_in import TensorRT
from tests.support.fleet import ROOT
from tests.support.kubernetes import program

V100 = "Tesla V100-SXM2-16GB"
_DRIVER = """
    #include <string.h>
    int cuInit(int flags) { return 0; }
    int cuDeviceGetCount(int *count) { *count = 1; return 0; }
    int cuDeviceGet(int *device, int number) { *device = 0; return 0; }
    int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Tesla V100-SXM2-16GB"); return 0; }
    int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 7 : 0; return 0; }
    int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)16 << 30; return 0; }
    int cuDriverGetVersion(int *version) { *version = 12060; return 0; }
"""
_SHIM = "import sys\nfrom tests.support.classic.{} as Thing\nsys.modules[__name__] = Thing({})\n"


def equip(monkeypatch, version="10.4", name="Tesla T4", capability=75):
    """Return the stand-in."""
    stand_in, cuda = TensorRT(version), HostCuda(name, capability)
    stand_in.checked = Checked(stand_in, real_api(version))
    pycuda = SimpleNamespace(driver=cuda, __spec__=importlib.machinery.ModuleSpec("pycuda", None))
    for module_name, module in {
        "tensorrt": stand_in.checked,
        "pycuda": pycuda,
        "pycuda.driver": cuda,
    }.items():
        monkeypatch.setitem(sys.modules, module_name, module)
    gpu = Gpu(name=name, capability=capability, memory_mib=16_000, cuda_version="13.0")
    monkeypatch.setattr(probe, "find_gpus", lambda: [gpu])
    return stand_in


def v100_with(folder, version):
    """Return the environment of such a machine, whose driver only names the card."""
    (folder / "pycuda").mkdir(parents=True)
    (folder / "pycuda" / "__init__.py").touch()
    (folder / "pycuda" / "driver.py").write_text(_SHIM.format("host_cuda import HostCuda", f"{V100!r}, 70"))
    (folder / "tensorrt.py").write_text(_SHIM.format("stand_in import TensorRT", repr(version)))
    compile_driver = [program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(compile_driver, input=_DRIVER.encode(), check=True)
    paths = [str(folder), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": os.pathsep.join(paths)}
