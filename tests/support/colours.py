"""Plain pictures in class folders, and a model that names their colour."""

import numpy as np
import onnx
from PIL import Image

from tests.support.models import parse_model

COLOURS = {"blue": (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}


def colour_model(channels=(2, 1, 0), **metadata):
    """`channels` are those in which it looks for blue, green and red."""
    graph = """g (float[N,3,8,8] x) => (float[N,3] y) {
        mean = ReduceMean<axes=[2,3], keepdims=0>(x)  y = MatMul(mean, w) }"""
    model = parse_model(graph, w=np.eye(3, dtype="f")[list(channels)].T.copy())
    onnx.helper.set_model_props(model, metadata)
    return model


def write_colours(root, folders, each=4):
    """`folders` maps a folder's name to its pictures' colour."""
    for folder, colour in folders.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            Image.new("RGB", (8, 8), tuple(np.add(COLOURS[colour], number).tolist())).save(
                root / folder / f"{number}.png"
            )
    return root
