"""Other tools doing the same work, for the speed benchmarks. It imports nothing of Calibrant's.

Run by the Python of the peers' environment; the last line of output is the seconds that the work took:

    speed_peers.py calibrate NAME MODEL SHARDS TENSORS.json
    speed_peers.py quantize NAME MODEL SHARDS
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import calibrate

# The class, and whether it is fed a batch at a time, as the option CalibStridedMinMax=1 does.
CALIBRATORS = {
    "ONNX Runtime entropy, defaults": (calibrate.EntropyCalibrater, False),
    "ONNX Runtime entropy, strided": (calibrate.EntropyCalibrater, True),
    "ONNX Runtime percentile, strided": (calibrate.PercentileCalibrater, True),
}
QUANTIZERS = ("ONNX Runtime entropy, strided", "Model Optimizer entropy")


class Reader(quantization.CalibrationDataReader):
    """Takes batches, or the files that hold them."""

    def __init__(self, batches):
        self._batches = batches
        self.rewind()

    def __len__(self):
        return len(self._batches)

    def set_range(self, start_index, end_index):
        self._waiting = iter(self._batches[start_index:end_index])

    def rewind(self):
        self.set_range(0, None)

    def get_first(self):
        return _loaded(self._batches[0])

    def get_next(self):
        return _loaded(next(self._waiting, None))


def time_calibrator(name, model, tensors, batches, providers):
    """Time the histograms alone, on exactly `tensors`, with the session loaded and warm."""
    onnxruntime.set_default_logger_severity(3)
    kind, strided = CALIBRATORS[name]

    class OnTheseTensors(kind):
        def select_tensors_to_calibrate(self, model):
            return set(tensors), super().select_tensors_to_calibrate(model)[1]

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        calibrator = OnTheseTensors(model, augmented_model_path=f"{scratch}/augmented.onnx")
        calibrator.augment_graph()
        calibrator.set_execution_providers(providers)
        calibrator.infer_session.run(None, _loaded(batches[0]))
        start = time.perf_counter()
        for part in [[batch] for batch in batches] if strided else [batches]:
            calibrator.collect_data(Reader(part))
        return time.perf_counter() - start


def time_quantizer(name, model, batches):
    """Time the one call that calibrates and writes a Q/DQ model."""
    if name.startswith("Model Optimizer"):
        from modelopt.onnx.quantization import quantize

    with tempfile.TemporaryDirectory() as scratch:
        output, start = f"{scratch}/quantized.onnx", time.perf_counter()
        if name.startswith("Model Optimizer"):
            options = {
                "calibration_method": "entropy",
                "calibration_eps": ["cpu"],
                "high_precision_dtype": "fp32",
            }
            quantize(str(model), calibration_data_reader=Reader(batches), output_path=output, **options)
        else:
            quantization.quantize_static(
                model,
                output,
                Reader(batches),
                op_types_to_quantize=["Conv", "Gemm", "MatMul"],
                per_channel=True,
                calibrate_method=quantization.CalibrationMethod.Entropy,
                extra_options={"CalibStridedMinMax": 1, "ActivationSymmetric": True},
            )
        return time.perf_counter() - start


def _loaded(batch):
    return dict(np.load(batch)) if isinstance(batch, Path) else batch


if __name__ == "__main__":
    task, name, model, shards, *rest = sys.argv[1:]
    files = sorted(Path(shards).glob("*.npz"))
    if task == "calibrate":
        names = json.loads(Path(rest[0]).read_text())
        print(time_calibrator(name, Path(model), names, files, ["CPUExecutionProvider"]))
    else:
        print(time_quantizer(name, Path(model), files))
