"""Detectors whose outputs hold more than boxes in pixels and classes. Each finds every square."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support.models import normal, parse_model
from tests.support.pipeline import run_job

CELLS = np.stack(np.meshgrid(np.arange(6), np.arange(4))).reshape(2, -1).astype("f") * 8
SIZE = np.float32([48, 32] * 2)


@pytest.fixture
def score(tmp_path):
    (tmp_path / "pictures").mkdir()
    images, boxes = [], []
    for number in range(8):
        left, top = CELLS[:, 3 * number].astype(int).tolist()
        pixels = np.zeros((32, 48, 3), np.uint8)
        pixels[top : top + 8, left : left + 8, number % 2] = 255
        Image.fromarray(pixels).save(tmp_path / f"pictures/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
        boxes.append({"image_id": number, "category_id": number % 2 + 1, "bbox": [left, top, 8, 8]})
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1}, {"id": 2}]}
    (tmp_path / "coco.json").write_text(json.dumps(coco))

    def score(model, **fields):
        metric = {"type": "detection", "labels": str(tmp_path / "coco.json"), **fields}
        spec = {"eval_data": tmp_path / "pictures", "precision": "fp32", "quality": {"metrics": [metric]}}
        return run_job(tmp_path, model=model, preprocess={}, **spec)[0].quality.metrics[0].float_value

    return score


def class_weights(count, first):
    w, b = np.zeros((count, 3, 8, 8), "f"), np.zeros(count, "f")
    w[first, 0] = w[first + 1, 1] = 10 / 64
    b[first : first + 2] = -7
    return {"w": w, "b": b}


def yolo(prototypes=False, joined=True, scale=1, **metadata):
    """After its two classes come four rows of large numbers."""
    parts = "boxes, p, more" if joined else "boxes, rest"
    graph = f"""g (float[N,3,32,48] x) => (float[N,10,24] y{", float[N,4,8,12] masks" * prototypes}) {{
        c = Conv<strides=[8,8]>(x, w, b)  f = Reshape(c, rows)  d, l, m = Split<axis=1>(f, parts)
        boxes = Add(d, anchors)  p = Sigmoid(l)  more = Add(m, five)  both = Concat<axis=1>(p, more)
        rest = Abs(both)  y = Concat<axis=1>({parts})  masks = Conv<strides=[4,4]>(x, wp) }}"""
    anchors = np.vstack([CELLS + 4, np.full((2, 24), 8, "f")]) / np.float32(scale).reshape(-1, 1)
    shapes = {"rows": np.int64([0, 10, 24]), "parts": np.int64([4, 2, 4])}
    model = parse_model(
        graph, anchors=anchors, five=np.float32(5), wp=normal(4, 3, 4, 4), **shapes, **class_weights(10, 4)
    )
    onnx.helper.set_model_props(model, metadata)
    return model


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (yolo(joined=False, names="{0: 'red', 1: 'green'}"), {}),
        (yolo(joined=False, prototypes=True), {}),
        (yolo(), {}),
        (yolo(scale=SIZE), {}),
        (yolo(joined=False), {"class_count": 2}),
    ],
)
def test_what_follows_yolos_classes_is_no_class(score, model, fields):
    assert score(model, format="yolo", **fields) == 100


@pytest.mark.parametrize("scale", [1, SIZE])
@pytest.mark.parametrize(
    ("count", "first", "last"), [(2, 0, "Sigmoid"), (3, 1, "Softmax"), (3, 0, "Softmax")]
)
def test_ssds_boxes_may_run_from_0_to_1_and_a_class_may_be_the_background(score, scale, count, first, last):
    graph = f"""g (float[N,3,32,48] x) => (float[N,24,{count}] scores, float[N,24,4] boxes) {{
        c = Conv<strides=[8,8]>(x, w, b)  f = Reshape(c, rows)  t = Transpose<perm=[0,2,1]>(f)
        d, l = Split<axis=2>(t, parts)  boxes = Add(d, priors)  scores = {last}(l) }}"""
    shapes = {"rows": np.int64([0, 4 + count, 24]), "parts": np.int64([4, count])}
    priors = np.hstack([CELLS.T, CELLS.T + 8]) / np.float32(scale)
    assert score(parse_model(graph, priors=priors, **shapes, **class_weights(4 + count, 4 + first))) == 100
