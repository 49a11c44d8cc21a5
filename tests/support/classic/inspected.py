"""Layers as TensorRT 8.6's engine inspector lists them. The fields and words are those of real engines."""

INT8 = "Thirty-two wide channel vectorized row major Int8 format"
FP16 = "Channel major FP16 format where channel % 8 == 0"
FP32, INT32 = "Row major linear FP32", "Row major linear Int32"
DYNAMIC = "N/A due to dynamic shapes"


def layer(kind, nodes, inputs, outputs, **more):
    def tensors(listed):
        return [
            {"Name": "t", "Location": "Device", "Dimensions": list(shape), "Format/Datatype": words}
            for shape, words in listed
        ]

    return {
        "Name": " + ".join(nodes),
        "LayerType": kind,
        "Inputs": tensors(inputs),
        "Outputs": tensors(outputs),
        "StreamId": 0,
        "Metadata": "\x1e".join(f"[ONNX Layer: {node}]" for node in nodes),
    } | more
