"""The workers: everything that reads models and data."""

import os

# ONNX Runtime otherwise reports to Microsoft on the models that it loads. It reads this once, when imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
