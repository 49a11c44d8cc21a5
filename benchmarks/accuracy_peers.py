"""Other tools' INT8 models, for the accuracy benchmark. It imports nothing of Calibrant's.

Run by the Python of the peers' environment: accuracy_peers.py NAME MODEL SHARDS OUTPUT
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from speed_peers import Reader


def model_optimizer(model, shards, output):
    """Its defaults, but with the rest left in FP32, which can only help it."""
    from modelopt.onnx.quantization import quantize

    options = {"calibration_eps": ["cpu"], "high_precision_dtype": "fp32"}
    quantize(model, calibration_data_reader=Reader(shards), output_path=output, **options)


def onnx_runtime(model, shards, output):
    """Its best settings that TensorRT accepts: percentile, symmetric, and only the inputs of products."""
    products = ["Conv", "Gemm", "MatMul"]
    options = {
        "ActivationSymmetric": True,
        "CalibStridedMinMax": 1,
        "OpTypesToExcludeOutputQuantization": products,
        "QuantizeBias": False,
    }
    with tempfile.NamedTemporaryFile(suffix=".onnx") as converted:
        loaded = onnx.load(model)
        if loaded.opset_import[0].version < 13:  # The first with a scale for each channel.
            loaded = onnx.version_converter.convert_version(loaded, 13)
        onnx.save(loaded, converted.name)
        quantization.quantize_static(
            converted.name,
            output,
            Reader(shards),
            op_types_to_quantize=products,
            per_channel=True,
            calibrate_method=quantization.CalibrationMethod.Percentile,
            extra_options=options,
        )


def nncf(model, shards, output):
    """Its defaults, and its mode for transformers where that fits. It may use unsigned activations."""
    os.environ["NNCF_CI"] = "1"  # No telemetry.
    import nncf

    batches = [dict(np.load(shard)) for shard in shards]
    reads_text = all(array.dtype.kind == "i" for array in batches[0].values())
    loaded = onnx.load(model)
    is_transformer = reads_text or any(node.op_type == "LayerNormalization" for node in loaded.graph.node)
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    onnx.save(nncf.quantize(loaded, nncf.Dataset(batches), model_type=kind), output)


if __name__ == "__main__":
    name, model, shards, output = sys.argv[1:]
    tool = {"Model Optimizer": model_optimizer, "NNCF": nncf, "ONNX Runtime": onnx_runtime}[name]
    tool(model, sorted(Path(shards).glob("*.npz")), output)
