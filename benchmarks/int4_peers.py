"""Other tools' INT4 models, symmetric, in blocks of 64, and with the output layer left in float.

It imports nothing of Calibrant's. Run by the peers' Python: int4_peers.py NAME MODEL SHARDS OUTPUT
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
from speed_peers import Reader

BLOCK = 64


def output_layer(model):
    products = [node.name for node in model.graph.node if node.op_type in ("Gemm", "MatMul")]
    return products[-1:] if model.graph.output[0].name == "logits" else []


def model_optimizer(model, shards):
    """AWQ's scales and clipping. It takes samples of only one shape, so they are cut to the shortest."""
    from modelopt.onnx.quantization.int4 import quantize

    samples = [dict(np.load(shard)) for shard in shards]
    cuts = {name: (*map(slice, np.min([each[name].shape for each in samples], 0)),) for name in samples[0]}
    reader = Reader([{name: each[name][cut] for name, cut in cuts.items()} for each in samples])
    options = {"block_size": BLOCK, "nodes_to_exclude": output_layer(model), "calibration_eps": ["cpu"]}
    options |= {"use_external_data_format": False, "enable_fast_path_using_high_sysram": True}
    model = onnx.version_converter.convert_version(model, 21)
    return quantize(model, "awq_full", reader, awqlite_fuse_nodes=False, **options)  # Fusing needs CuPy.


def onnx_runtime(model, shards):
    """It rounds to nearest. Its GPTQ writes only MatMulNBits, which TensorRT does not read."""
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"block_size": BLOCK, "nodes_to_exclude": output_layer(model), "is_symmetric": True}
    (quantizer := MatMulNBitsQuantizer(model, quant_format=QuantFormat.QDQ, **options)).process()
    return quantizer.model.model


def nncf(model, shards):
    """AWQ with scale estimation. It refuses GPTQ on ONNX."""
    os.environ["NNCF_CI"] = "1"  # No telemetry.
    import nncf

    return nncf.compress_weights(
        onnx.version_converter.convert_version(model, 21),
        mode=nncf.CompressWeightsMode.INT4_SYM,
        group_size=BLOCK,
        dataset=nncf.Dataset([dict(np.load(shard)) for shard in shards]),
        awq=True,
        scale_estimation=True,
        all_layers=True,
        ignored_scope=nncf.IgnoredScope(types=["Gather"], names=output_layer(model)),
    )


if __name__ == "__main__":
    name, model, shards, output = sys.argv[1:]
    tool = {"Model Optimizer": model_optimizer, "NNCF": nncf, "ONNX Runtime": onnx_runtime}[name]
    onnx.save(tool(onnx.load(model), sorted(Path(shards).glob("*.npz"))), output)
