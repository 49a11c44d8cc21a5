import subprocess
import sys

SCRIPT = """
import sys
from calibrant_workers.fleet.lazy_imports import import_lazily
import_lazily()
import calibrant_workers.pipeline.stages.quantize, onnx_ir
size = onnx_ir.Shape(["batch", 3])[0]
print("sympy.core" in sys.modules, (size + size).simplify().value, "sympy.core" in sys.modules)
"""


def test_sympy_loads_only_for_arithmetic_on_sizes():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert printed.split() == ["False", "2*batch", "True"]
