"""Ultralytics' exports and datasets, YOLO's label files, and lists of paths."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from calibrant.errors import CalibrantError
from calibrant.sources import datasets
from calibrant.sources.uploads import StoreUploader, upload_sources
from calibrant.spec import JobSpec
from calibrant.store.folder import FolderStore
from calibrant.system.settings import Settings
from tests.pipeline.test_detector_layouts import class_weights, yolo
from tests.support.messages import lacks
from tests.support.models import normal, parse_model, write_model
from tests.support.pipeline import read_ranges, refusal, run_job

METADATA = {"task": "detect", "stride": "8", "imgsz": "[32, 48]", "names": "{0: 'red', 1: 'green'}"}
PLAIN = "train: images/train\nval: images/val\nnames: [red, green]\n"


def box(kind, x, y):
    return f"{kind} {x} {y} {1 / 6} 0.5"


def outline(kind, x, y):
    return f"{kind} {x - 1 / 12} {y - 0.25} {x + 1 / 12} {y - 0.25} {x} {y + 0.25}"


def write_split(images, labels, row=box, names=None):
    """Pictures of 96 x 32, which the letterbox halves and puts between bars. The last has no object."""
    for number, name in enumerate(names or map("a_jpg.rf.{}f".format, range(9))):
        left, top, pixels = 16 * (number % 6), 16 * (number % 2), np.zeros((32, 96, 3), np.uint8)
        for folder in (images, labels):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if number < 8:
            pixels[top : top + 16, left : left + 16, number % 2] = 255
            text = row(number % 2, (left + 8) / 96, (top + 8) / 32)
            (labels / f"{name}.txt").write_text(f"\ufeff{text}\r\n\r\n{text}")
        pixels[0, 0, 2] = len(str(images)) + number
        Image.fromarray(pixels).save(images / f"{name}.png")


def dataset(root, text=PLAIN, **options):
    for split in ("train", "val"):
        write_split(root / "images" / split, root / "labels" / split, **options)
    (root / "data.yaml").write_text(text)
    return root / "data.yaml"


def float_map(tmp_path, data, model=None, **spec):
    manifest, _ = run_job(tmp_path, model=model or yolo(**METADATA), data=data, precision="fp32", **spec)
    (result,) = manifest.quality.metrics
    assert result.against == "labels"
    return result.float_value


def test_an_export_and_its_dataset_need_nothing_else(tmp_path):
    data = dataset(tmp_path / "set", PLAIN + "download: |\n  raise SystemExit\n")
    manifest, _ = run_job(tmp_path, model=yolo(**METADATA), data=data, method="max", targets="t4")
    quality, known = manifest.quality, manifest.provenance
    assert (manifest.state, quality.held_out, quality.metrics[0].float_value) == ("succeeded", True, 100)
    assert [(each.type, each.against, each.max_drop) for each in quality.limits.drops] == [
        ("detection", "labels", 1)
    ]
    assert (known["metadata"], known["preprocess"]["resize"]) == (METADATA, "letterbox")
    assert (known["metrics"][0]["float_value"], known["metrics"][0]["samples"]) == (100, 9)
    again, _ = run_job(tmp_path, model=f"job://{manifest.job}", targets="rtx3080")
    assert again.provenance["metadata"] == METADATA


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("set/data.yaml", "train: ../images/train\nval: ../images/val\nnc: 2"),
        ("set/data.yml", "path: /content/gone\ntrain: [images/train]\nvalidation: images\\val"),
        ("cfg/own.yaml", "path: ../set\ntrain: images/train\nval: images/val/"),
        ("cfg/own.yaml", "path: set\ntrain: not/downloaded\nval: val.txt"),
        ("set/data.yaml", "train: set/images/train\nval: set/images/val"),
        ("set/data.yaml", "train: /content/set/images/train\nval: C:\\sets\\images\\val"),
        ("set/data.yaml", "train: unfetched.txt\nval: moved.txt"),
        ("own.yaml", "val: {root}/set/images/val\nnames: {{0: other, 1: words}}"),
    ],
)
def test_paths_are_found_as_people_write_them(tmp_path, place, text):
    dataset(tmp_path / "set")
    for name, folder in {
        "val": "./images/val",
        "moved": "data/images/val",
        "unfetched": "images/all",
    }.items():
        (tmp_path / f"set/{name}.txt").write_text("".join(f"{folder}/a_jpg.rf.{n}f.png\n" for n in range(9)))
    (path := tmp_path / place).parent.mkdir(exist_ok=True)
    path.write_text(text.format(root=tmp_path))
    assert float_map(tmp_path, path) == 100


@pytest.mark.parametrize(
    ("row", "task", "more"),
    [
        (outline, "segment", ""),
        (lambda *each: box(*each) + " 0.9 0.9 0.1 0.1", "pose", ""),
        (lambda *each: box(*each) + " 0.9 0.9 2 0.1 0.1 0", "detect", "kpt_shape: [2, 3]"),
        (lambda *each: box(*each) + " 0.87", "detect", ""),
    ],
)
def test_outlines_and_keypoints_give_their_boxes(tmp_path, row, task, more):
    model = yolo(prototypes=task == "segment", **METADATA | {"task": task})
    assert float_map(tmp_path, dataset(tmp_path / "set", PLAIN + more, row=row), model) == 100


def test_classes_go_by_name_where_the_dataset_has_the_models_in_another_order(tmp_path):
    text = PLAIN.replace("red, green", "Green, red")
    assert float_map(tmp_path, dataset(tmp_path / "set", text, row=lambda k, *at: box(1 - k, *at))) == 100


def test_objects_of_a_class_that_the_model_lacks_do_not_count(tmp_path):
    def row(kind, *at):
        return f"{box(0, 0.5, 0.5)}\n{box(kind + 1, *at)}"

    assert float_map(tmp_path, dataset(tmp_path / "set", PLAIN.replace("[", "[blue, "), row=row)) == 100


def test_frames_of_one_name_keep_their_own_labels(tmp_path):
    names = [f"clip{number}/frame" for number in range(9)]
    assert float_map(tmp_path, dataset(tmp_path / "set", names=names)) == 100


def listing_model(last, inputs="", **metadata):
    """It gives each cell as a detection: its box, score and class, and then three more numbers."""
    cells = np.stack(np.meshgrid(np.arange(6), np.arange(4)), -1).reshape(1, 24, 2).astype("f") * 8
    model = parse_model(
        f"""g (float[1,3,32,48] x{inputs}) => (float[1,24,?] y) {{
            c = Conv<strides=[8,8]>(x, w, b)  f = Reshape(c, rows)  t = Transpose<perm=[0,2,1]>(f)
            p = Sigmoid(t)  score = ReduceMax<axes=[2]>(p)  best = ArgMax<axis=2>(p)
            kind = Cast<to=1>(best)  {last} }}""",
        rows=np.int64([1, 2, 24]),
        corners=np.concatenate([cells, cells + 8], -1),
        centres=np.concatenate([cells + 4, cells * 0 + 8], -1),
        size=np.float32([48, 32] * 2),
        more=normal(1, 24, 3),
        **class_weights(2, 0),
    )
    onnx.helper.set_model_props(model, METADATA | metadata)
    return model


@pytest.mark.parametrize(
    "model",
    [
        listing_model("y = Concat<axis=2>(corners, score, kind, more)", task="pose", end2end="True"),
        listing_model(
            "y = Concat<axis=2>(corners, score, kind, more)",
            task="segment",
            end2end="False",
            args="{'nms': True}",
        ),
        listing_model("y = Concat<axis=2>(corners, score, kind, more)", task="pose", args="{'nms': True}"),
        listing_model("u = Div(centres, size)  y = Concat<axis=2>(u, score, kind)", head="RTDETRDecoder"),
        listing_model(
            """s = Cast<to=1>(orig_target_sizes)  both = Concat<axis=1>(s, s)  u = Div(corners, size)
            own = Mul(u, both)  y = Concat<axis=2>(own, score, kind)""",
            ", int64[1,2] orig_target_sizes",
        ),
    ],
)
def test_exports_that_list_their_detections(tmp_path, model):
    assert float_map(tmp_path, dataset(tmp_path / "set"), model, preprocess={"resize": "letterbox"}) == 100


def test_a_metric_with_a_limit_gets_the_labels_and_other_pictures_may_calibrate(tmp_path):
    spec = {
        "eval_data": dataset(tmp_path / "set"),
        "quality": {"metrics": [{"type": "detection", "min": 99}]},
    }
    assert float_map(tmp_path, tmp_path / "set/images/train", **spec) == 100


def test_a_preprocess_that_loses_the_letterbox_is_named(tmp_path):
    write_split(tmp_path / "images", tmp_path / "labels")
    spec = {"data": tmp_path / "images", "preprocess": {"size": [32, 48]}, "precision": "fp32"}
    manifest, _ = run_job(tmp_path, model=yolo(**METADATA), **spec)
    assert any("`resize: letterbox`" in each.message for each in manifest.warnings)


def test_only_so_many_pictures_are_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "PICTURES", 4)
    spec = {"data": dataset(tmp_path / "set"), "method": "max", "quality": {"samples": 6}}
    manifest, _ = run_job(tmp_path, model=yolo(**METADATA), **spec)
    assert (manifest.provenance["calibration"]["samples"], manifest.quality.samples) == (4, 6)


def sent(tmp_path, **spec):
    spec = JobSpec(
        model=write_model(yolo(**METADATA), tmp_path / "m.onnx"), **json.loads(json.dumps(spec, default=str))
    )
    fields = upload_sources(spec, StoreUploader(FolderStore(tmp_path / "store")))
    settings = Settings(home=tmp_path / "home", store_url=str(tmp_path / "store"), threads=1)
    return fields.model_dump(mode="json", exclude_defaults=True) | {"settings": settings}


def test_a_dataset_is_uploaded_with_what_it_names_or_read_where_it_is_stored(tmp_path):
    spec = sent(tmp_path, data=dataset(tmp_path / "set"))
    assert float_map(tmp_path, **spec) == 100
    dataset(tmp_path / "store/sets/own", "path: /etc\n" + PLAIN)
    assert float_map(tmp_path, **spec | {"data": "store://sets/own/data.yaml"}) == 100


@pytest.mark.parametrize(
    "text", [PLAIN, "path: /gone\ntrain: ../images/train\nval: val.txt\nnames: [Red, green]"]
)
def test_a_datasets_folder_stands_for_its_file(tmp_path, text):
    folder = dataset(tmp_path / "store/set", text).parent
    (folder / "val.txt").write_text("".join(f"./images/val/a_jpg.rf.{n}f.png\n" for n in range(9)))
    uploaded = sent(tmp_path, data=folder)
    for spec in ({"model": yolo(**METADATA), "data": folder}, uploaded, uploaded | {"data": "store://set/"}):
        manifest, _ = run_job(tmp_path, method="max", **spec)
        quality, calibrated = manifest.quality, manifest.provenance["calibration"]["samples"]
        assert (calibrated, quality.samples, quality.held_out) == (9, 9, True)
        assert [(each.against, each.float_value) for each in quality.metrics] == [("labels", 100)]


@pytest.mark.parametrize("own", ["preprocess", "labels"])
def test_a_job_that_says_how_to_read_pictures_gets_the_folder_loose_and_the_fix(tmp_path, own):
    folder = dataset(tmp_path / "set").parent
    spec = {
        "preprocess": {"preprocess": {"resize": "letterbox"}},
        "labels": {"quality": {"metrics": [{"type": "detection", "labels": folder / "labels"}]}},
    }
    manifest, _ = run_job(tmp_path, model=yolo(**METADATA), data=folder, method="max", **spec[own])
    assert (manifest.state, manifest.provenance["calibration"]["samples"]) == ("succeeded", 18)
    (warning,) = (each for each in manifest.warnings if each.code == "labels_unused")
    assert not lacks(warning.message, f"own {own}", "name data.yaml")


def test_a_folder_with_pictures_elsewhere_or_two_datasets_is_refused(tmp_path):
    dataset(tmp_path / "set")
    (folder := tmp_path / "cfg").mkdir()
    (folder / "args.yaml").write_text("epochs: 3")
    for name, fact in {"a.yaml": "name a.yaml in place", "b.yaml": "2 datasets"}.items():
        (folder / name).write_text(f"path: ../set\n{PLAIN}")
        error = refusal(tmp_path, model=yolo(**METADATA), data=folder)
        assert (error.code, lacks(error.message, fact)) == ("invalid_dataset", [])


def test_relative_paths_stay_in_their_bucket():
    files, asked = ["s3://own/valid/images/a.jpg", "s3://own/valid/labels/a.txt"], []

    def find(place):
        asked.append(place)
        return [each for each in files if each.startswith(f"{place}/")]

    named = datasets.NamedFiles(find, lambda _: b"path: ../../gone\nval: ../valid/images")
    found = named.of("s3://own/data.yaml", JobSpec(model="m.onnx"))
    assert [found["val/a.jpg"], found["labels/val/a.txt"]] == files
    assert all(each.startswith("s3://own/") for each in asked)


def test_a_stored_dataset_reads_none_of_the_workers_own_files(tmp_path):
    spec = sent(tmp_path, data=dataset(tmp_path / "set"))
    (tmp_path / "store/own.yaml").write_text(f"path: {tmp_path / 'set'}\n{PLAIN}")
    assert refusal(tmp_path, **spec | {"data": "store://own.yaml"}).code == "invalid_dataset"


@pytest.mark.parametrize("labels", ["labels", "images"])
def test_a_folder_of_labels_may_lie_apart_or_among_the_pictures(tmp_path, labels):
    write_split(tmp_path / "images", tmp_path / labels)
    (tmp_path / labels / "classes.txt").write_text("red\ngreen\n")
    spec = {
        "data": tmp_path / "images",
        "quality": {"metrics": [{"type": "detection", "labels": tmp_path / labels}]},
    }
    assert float_map(tmp_path, **spec) == float_map(tmp_path, **sent(tmp_path, **spec)) == 100


@pytest.mark.parametrize(
    ("text", "row", "code", "facts"),
    [
        ("model: m.onnx", box, "invalid_dataset", ["data.yaml", "`val`"]),
        ("val: gone/images", box, "invalid_dataset", ["gone/images", "`path`"]),
        ("val: images/test", box, "invalid_dataset", ["images/test", "`path`"]),
        (PLAIN, lambda *_: "0 24 16 8 8", "invalid_labels", [".txt", "line 1", "0 24 16 8 8"]),
        (PLAIN, lambda *_: "red 0.5 0.5 0.1 0.1", "invalid_labels", ["line 1", "red 0.5"]),
        (PLAIN, lambda _, *at: box(2, *at), "label_mismatch", ["val/a_jpg.rf.", "class 2"]),
    ],
)
def test_a_fault_is_named(tmp_path, text, row, code, facts):
    error = refusal(tmp_path, model=yolo(**METADATA), data=dataset(tmp_path / "set", text, row=row))
    assert (error.code, lacks(error.message, *facts), ".tar" in error.message) == (code, [], False)


def test_labels_of_other_pictures_are_refused_and_none_at_all_are_named(tmp_path):
    write_split(tmp_path / "set/images/val", tmp_path / "unused")
    write_split(tmp_path / "others", tmp_path / "labels", names="abcdefghi")
    quality = {"metrics": [{"type": "detection", "labels": tmp_path / "labels"}]}
    assert (
        refusal(tmp_path, model=yolo(**METADATA), data=tmp_path / "set", quality=quality).code
        == "label_mismatch"
    )
    (path := tmp_path / "set/data.yaml").write_text(PLAIN)
    manifest, _ = run_job(tmp_path, model=yolo(**METADATA), data=path, precision="fp32")
    assert {"labels_unused", "not_held_out"} <= {each.code for each in manifest.warnings}


@pytest.mark.parametrize("line", ["{root}/set/{}.png", "..\\{}.png", '"set/{}.png"\r'])
def test_a_list_gives_only_the_pictures_that_it_names(tmp_path, line):
    (tmp_path / "set/lists").mkdir(parents=True)
    for level in (51, 102, 255):
        Image.new("RGB", (48, 32), (level,) * 3).save(tmp_path / f"set/{level}.png")
    path = tmp_path / "set/lists/calibration.txt"
    path.write_text("".join(line.format(level, root=tmp_path) + "\n" for level in (51, 102)))
    for spec in ({"model": yolo(**METADATA), "data": path}, sent(tmp_path, data=path)):
        assert read_ranges(run_job(tmp_path, method="max", observe="all", **spec)[1])["x"][
            "amax"
        ] == pytest.approx(0.4)

    path.write_text(path.read_text() + line.format(7, root=tmp_path))
    assert refusal(tmp_path, model=yolo(**METADATA), data=path).code == "not_found"
    with pytest.raises(CalibrantError, match=r"7\.png"):
        sent(tmp_path, data=path)
