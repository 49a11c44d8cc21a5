import subprocess
import sys


def test_onnx_runtimes_telemetry_is_off_before_any_worker_module_can_import_it(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    shown = "os.getenv('ORT_DISABLE_TELEMETRY'), 'onnxruntime' in sys.modules"
    code = f"import os, sys, calibrant_workers; print({shown})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "False"]
