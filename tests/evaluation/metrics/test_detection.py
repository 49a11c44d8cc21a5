import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from calibrant_workers.evaluation.metrics.layouts import detection_format, find_output
from calibrant_workers.signature import OutputSpec
from tests.support.scoring import measured, one_hot

PICTURE = {"x": np.zeros((1, 3, 100, 200), np.float32)}


def sized(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def test_map_equals_that_of_pycocotools_on_the_whole_set():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 100, (40, 6, 2))
    objects = np.dstack([corners, corners + rng.uniform(10, 60, (40, 6, 2)), rng.integers(-1, 5, (40, 6))])
    labels = np.dstack([objects, rng.random((40, 6)) < 0.1])
    near = objects[:, rng.integers(0, 6, 30)]
    classes = np.where(rng.random((40, 30)) < 0.8, near[..., 4].clip(0), rng.integers(0, 7, (40, 30)))
    scores = rng.integers(1, 50, (40, 30)) / 64  # With many ties.
    found = np.dstack([near[..., :4] + rng.normal(0, 2, (40, 30, 4)), scores, classes])

    truth = COCO()
    rows = [(image, row) for image, own in enumerate(labels.tolist()) for row in own if row[4] >= 0]
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(40)],
        "categories": [{"id": number} for number in range(7)],
        "annotations": [
            {
                "id": n,
                "image_id": image,
                "category_id": row[4],
                "bbox": sized(row),
                "area": 1,
                "iscrowd": row[5],
            }
            for n, (image, row) in enumerate(rows, 1)
        ],
    }
    truth.createIndex()
    results = [
        {"image_id": image, "category_id": row[5], "bbox": sized(row), "score": row[4]}
        for image, own in enumerate(found.tolist())
        for row in own
    ]
    whole = COCOeval(truth, truth.loadRes(results), "bbox")
    whole.evaluate(), whole.accumulate(), whole.summarize()

    result = measured({"type": "detection", "format": "nms", "labels": "coco.json"}, found, found, labels)
    assert 10 < result.value == round(100 * whole.stats[0], 3)
    assert result.interval[0] < result.value < result.interval[1]


def layouts(boxes, scores, classes):
    """Three classes, and each box a second time with a lower score where NMS is still to come."""
    boxes, scores, classes = np.float32(boxes), np.float32(scores), np.array(classes)
    centred = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    by_class = one_hot(classes, 3) * scores[:, None]
    anchors = np.vstack([np.hstack([centred, by_class]), np.hstack([centred + 0.5, by_class * 0.99])])
    chances = np.hstack([by_class, 1 - scores[:, None]]).clip(1e-9)
    relative, table = centred[None] / [200, 100, 200, 100], np.column_stack([boxes, scores, classes])
    named = {"boxes": "b", "scores": "s"}
    return [
        ({"format": "yolo"}, {"y": anchors.T[None]}),
        ({"format": "yolo"}, {"y": np.pad(anchors, ((0, 8400), (0, 0)))[None]}),
        ({"format": "yolov5"}, {"y": np.insert(anchors * [1, 1, 1, 1, 2, 2, 2], 4, 0.5, 1)[None]}),
        ({"format": "detr"} | named, {"s": np.log(chances)[None], "b": relative}),
        ({"format": "rt-detr"} | named, {"s": np.log(chances / (1 - chances))[None, :, :3], "b": relative}),
        ({"format": "ssd"} | named, {"s": anchors[None, :, 4:], "b": np.vstack([boxes, boxes + 0.5])[None]}),
        ({"format": "nms"}, {"y": np.pad(table, ((0, 5), (0, 0)))[None]}),
        ({"format": "nms"}, {"y": np.column_stack([0 * scores, boxes, classes, scores])}),
        ({"format": "nms", "classes": "c"} | named, {"b": boxes, "s": scores, "c": classes}),
        ({"format": "nms", "boxes": "b", "classes": "c"}, {"b": table[None, :, :5], "c": classes[None]}),
        (
            {"format": "nms", "classes": "c", "count": "n"} | named,
            {"n": np.array([[len(boxes)]])}
            | {
                key: np.concatenate([each, each])[None]
                for key, each in zip("bsc", (boxes, scores, classes), strict=True)
            },
        ),
    ]


@pytest.mark.parametrize("number", range(11))
def test_every_layout_gives_the_same_detections(number):
    boxes = [[10, 10, 50, 50], [100, 20, 180, 90], [60, 60, 80, 90]]
    options, expected = layouts(boxes, [0.9, 0.6, 0.8], [0, 0, 2])[number]
    # The last has an IoU of 0.77 now, and so misses 4 of the 10 thresholds.
    actual = layouts([boxes[1], boxes[0], [60, 60, 80, 83]], [0.6, 0.9, 0.8], [0, 0, 2])[number][1]
    metric, labels = (
        {"type": "detection"} | options,
        [[[*box, c] for box, c in zip(boxes, [0, 0, 2], strict=True)]],
    )
    for truth in (None, labels):
        result = measured(metric, expected, actual, truth, PICTURE, rows=1)
        assert (result.value, result.float_value) == (80, 100)


def test_a_detector_whose_scores_are_zero_finds_nothing():
    expected = layouts([[10, 10, 50, 50]], [0.9], [1])[0][1]["y"]
    silent = expected * np.float32([1, 1, 1, 1, 0, 0, 0])[:, None]
    assert measured({"type": "detection", "format": "yolo"}, expected, silent).value == 0
    assert measured({"type": "detection", "format": "yolo"}, silent, silent) is None


def filled(*shape, value=0.0):
    return np.full(shape, value, np.float32)


BOXES = filled(1, 9, 4)


@pytest.mark.parametrize(
    ("outputs", "layout", "boxes", "scores"),
    [
        ({"y": filled(1, 8400, 7, value=0.001)}, "yolo", None, "y"),
        ({"y": filled(1, 8400, 7, value=0.5)}, "yolov5", None, "y"),
        ({"boxes": BOXES, "scores": filled(1, 9, 3)}, "ssd", "boxes", "scores"),
        ({"logits": filled(1, 9, 3, value=-4), "b": BOXES}, "rt-detr", "b", "logits"),
        ({"sigmoid": BOXES, "l": BOXES + np.float32([-4, -4, -4, 5])}, "detr", "sigmoid", "l"),
        ({"boxes": BOXES, "scores": filled(1, 9, 1), "classes": filled(1, 9, 1)}, "nms", "boxes", "scores"),
        (
            {"multiclass_scores": filled(1, 9, 3), "boxes": BOXES, "scores": filled(1, 9)},
            "nms",
            "boxes",
            "scores",
        ),
    ],
)
def test_the_layout_is_told_from_names_shapes_and_values(outputs, layout, boxes, scores):
    specs = [
        OutputSpec(name=name, dtype="float32", shape=each.shape, last_op=name.title())
        for name, each in outputs.items()
    ]
    assert detection_format(specs, specs[0], outputs, {}) == layout
    assert [getattr(find_output(specs, role), "name", None) for role in ("boxes", "scores")] == [
        boxes,
        scores,
    ]
