"""Run each as `python -m benchmarks.NAME`; docs/benchmarks.md has the commands."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
