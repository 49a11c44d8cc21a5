"""The form for a new job, in a headless Chromium."""

import hashlib
import re

import pytest

from calibrant.sources.reader import Sources
from tests.support.browser import overflow, shows, sign_in


def files(*names, size=1):
    return [{"name": name, "mimeType": "", "buffer": name.encode() * size} for name in names]


def submit(page):
    """Return the id of the job."""
    page.get_by_role("button", name="Submit job").click()
    page.wait_for_url("**/#/jobs/*")
    return page.url.rpartition("/")[2]


def shard_names(api, job):
    spec = api.ledger.get(job).spec
    return sorted(shard.name for shard in Sources(api.store, api.settings).expand(spec["data"]))


def test_a_job_is_edited_and_submitted_again_with_its_uploads(page, api):
    page.goto(f"{api.url}/#/submit")
    page.set_input_files("#model_files", files("net.onnx", "net.onnx.data"))
    page.set_input_files("#data_files", files("0.npz"))
    page.get_by_label("Target GPUs").fill("t4, rtx3080")
    page.get_by_label("Precision").select_option("auto")
    page.get_by_label("Other spec fields").fill(
        "method: percentile:99.5\nlabels: {run: 007, v: 1.0}\nbatch_size: 4"
    )
    first = submit(page)
    page.get_by_role("button", name="Cancel job").click()
    page.get_by_role("link", name="Edit and resubmit").click()
    shows(page, "Already uploaded")
    assert page.locator("#model").input_value() == "net.onnx"
    page.set_input_files("#data_files", files("1.npz"))
    second = submit(page)

    before, after = (api.ledger.get(job).spec for job in (first, second))
    assert [name for name in before if before[name] != after[name]] == ["data"]
    assert (after["precision"], after["labels"], len(after["model_files"])) == (
        "auto",
        {"run": "007", "v": "1.0"},
        1,
    )
    assert shard_names(api, second) == ["data/1.npz"]


def test_what_no_field_can_hold_survives_editing(page, api):
    data, targets = ["store://a/", "store://b, c/"], ["t4", {"gpu": "l4", "precision": "fp8"}]
    first = api.submit(data=data, targets=targets, quality={"min_sqnr_db": 1e-7}, labels={"a": "é: #1"})
    page.goto(f"{api.url}/#/submit?from={first}")
    shows(page, "One sm89 engine for l4: FP8")
    assert api.ledger.get(submit(page)).spec == api.ledger.get(first).spec


def test_the_last_choice_wins_and_a_folder_keeps_its_layout(page, api, tmp_path):
    for name in ("a/0.npz", "b/0.npz", ".cache/1.npz", "notes.md"):
        (path := tmp_path / "calib" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    page.goto(f"{api.url}/#/submit")
    slow = page.context.new_cdp_session(page)
    slow.send("Network.enable")
    limits = {"offline": False, "latency": 0, "downloadThroughput": -1}
    slow.send("Network.emulateNetworkConditions", limits | {"uploadThroughput": 200_000})
    page.set_input_files("#model_files", files("old.onnx", size=5_000_000))
    page.get_by_role("progressbar", name="Upload of model").wait_for()
    page.get_by_role("button", name="Submit job").click()
    page.set_input_files("#data_folder", tmp_path / "calib")
    page.set_input_files("#model_files", files("new.onnx"))
    page.wait_for_url("**/#/jobs/*")
    (job,) = (each.id for each in api.ledger.list_jobs().jobs)
    assert api.ledger.get(job).spec["model"].endswith(f"{hashlib.sha256(b'new.onnx').hexdigest()}/new.onnx")
    assert shard_names(api, job) == ["calib/a/0.npz", "calib/b/0.npz"]


def test_the_form_and_the_job_say_what_is_built(page, api):
    page.goto(f"{api.url}/#/submit")
    shows(page, "Without a target GPU, no engine is built")
    page.get_by_label("Target GPUs").fill("rtx3080, a10")
    shows(page, "One sm86 engine for rtx3080 and a10")
    api.submit()
    page.goto(f"{api.url}/#/jobs/{api.finish().job}")
    shows(page, "built no engine")


@pytest.mark.parametrize(
    ("control", "text", "label"),
    [
        ("targets", "rtx3800", "Target GPUs"),
        ("name", "my model!", "Name"),
        ("data", "/srv/calib", "Calibration data"),
        ("data", "ftp://host/calib", "Calibration data"),
        ("promote", "production", "Promote to"),
        ("baseline", "a b", "Baseline"),
        ("more", "batch_size: 0", "Other spec fields, in YAML"),
        ("more", "trgets: t4", "Other spec fields, in YAML"),
        ("more", "name: [", "Other spec fields, in YAML"),
        ("more", "model: store://other.onnx", "Other spec fields, in YAML"),
        ("more", "preprocess: {max_length: long}", "Other spec fields, in YAML"),
        ("preprocess", "colum: review", "Other preprocess fields"),
        ("preprocess", "max_length: long", "Other preprocess fields"),
        ("preprocess", "column: [review", "Other preprocess fields"),
        ("promote", "store://net.onnx", "Promote to"),
    ],
)
def test_a_fault_is_shown_at_its_field(page, api, control, text, label):
    page.goto(f"{api.url}/#/submit")
    page.fill("#model", "store://net.onnx")
    page.fill(f"#{control}", text)
    page.get_by_role("button", name="Submit job").click()
    page.locator(f".field:has(#{control}) .fault").wait_for()
    message = page.locator(".notice.bad p").inner_text()
    assert message.startswith(f"{label}: ")
    assert "--" not in message
    assert set(re.findall(r"line (\d+)", message)) <= {"1"}


def test_a_failed_upload_gives_its_real_cause_and_is_tried_again(page, start_api, tmp_path):
    api = start_api(max_upload_size=1000, token="secret")
    page.goto(f"{api.url}/#/submit")
    sign_in(page, "secret")
    page.set_input_files("#model_files", files("large.onnx", size=1000))
    shows(page, "large.onnx is over this server's limit of 1000 bytes")

    (model := tmp_path / "net.onnx").write_text("model")
    page.route("**/v1/uploads?*", lambda route: route.abort("connectionreset"))
    page.set_input_files("#model_files", model)
    shows(page, "The server is up, but this request was cut off")
    page.unroute_all()
    model.unlink()
    page.get_by_role("button", name="Submit job").click()
    shows(page, "net.onnx has changed or gone", "[role=alert]")

    page.route("**/v1/uploads?*", lambda route: route.fulfill(status=413, body="<h1>nginx</h1>"), times=1)
    page.set_input_files("#model_files", files("net.onnx"))
    shows(page, "such as a proxy, answered 413")
    assert api.ledger.get(submit(page)).submitted_by == "token"


@pytest.mark.parametrize(
    ("names", "field", "file", "steps"),
    [
        (["reviews.tsv"], "tokenizer", "tokenizer.json", {"column": ["review"], "max_length": 64}),
        (["no/0.wav", "yes/0.flac"], "config", "preprocessor_config.json", {"normalize": False}),
    ],
)
def test_raw_data_is_submitted_with_what_prepares_it_and_survives_editing(
    page, api, tmp_path, names, field, file, steps
):
    for name in names:
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    page.goto(f"{api.url}/#/submit")
    page.set_input_files("#model_files", files("net.onnx"))
    page.set_input_files("#data_folder", tmp_path / "set")
    page.set_input_files(f"#{field}_files", files(file))
    page.get_by_label("Other preprocess fields").fill(", ".join(f"{k}: {v}" for k, v in steps.items()))
    page.get_by_label("Each class has a folder").check()
    spec = api.ledger.get(first := submit(page)).spec

    assert shard_names(api, first) == [f"set/{name}" for name in names]
    assert spec["preprocess"][field].endswith(f"{hashlib.sha256(file.encode()).hexdigest()}/{file}")
    assert ({name: spec["preprocess"][name] for name in steps}, spec["label_key"]) == (steps, "folder")
    page.goto(f"{api.url}/#/submit?from={first}")
    shows(page, "Already uploaded")
    assert page.locator(f"#{field}").input_value() == file
    assert api.ledger.get(submit(page)).spec == spec


@pytest.mark.parametrize("width", [1280, 360])
def test_a_task_metric_and_its_label_file_are_set_and_survive_editing(page, api, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{api.url}/#/submit")
    page.fill("#model", "store://net.onnx")
    page.set_input_files("#labels_files", files("instances.json"))
    page.get_by_label("Most it may drop").fill("much")
    page.get_by_label("Other spec fields").fill("quality: {min_sqnr_db: 12}")
    page.get_by_role("button", name="Submit job").click()
    page.locator(".field:has(#metric) .fault").wait_for()
    page.get_by_label("Task metric").select_option("detection")
    page.get_by_role("button", name="Submit job").click()
    page.locator(".field:has(#max_drop) .fault").wait_for()
    assert overflow(page) == 0
    page.get_by_label("Most it may drop").fill("0.5")
    spec = api.ledger.get(first := submit(page)).spec
    (metric,) = spec["quality"]["metrics"]
    assert (metric["type"], metric["max_drop"], spec["quality"]["min_sqnr_db"]) == ("detection", 0.5, 12)
    assert metric["labels"].endswith("/instances.json")

    found = {"type": "detection", "output": "y", "value": 41.6, "float_value": 42, "against": "labels"}
    limits = {
        "source": "given",
        "min_sqnr_db": 12,
        "others": {"metrics": [{"type": "detection", "max_drop": 0.5}]},
    }
    api.finish(quality={"precision": "int8", "measured": True, "metrics": [found], "limits": limits})
    shows(page, "a drop of 0.40 points from the float model's 42.00%, where it may drop 0.5")
    page.get_by_role("link", name="Edit and resubmit").click()
    shows(page, "Already uploaded")
    assert [page.input_value(f"#{each}") for each in ("metric", "max_drop")] == ["detection", "0.5"]
    assert api.ledger.get(submit(page)).spec == api.ledger.get(first).spec


def test_ranking_gets_its_group(page, api):
    page.goto(f"{api.url}/#/submit")
    page.fill("#model", "store://net.onnx")
    page.get_by_label("Task metric").select_option("ranking")
    page.get_by_label("Query column").fill("qid")
    (metric,) = api.ledger.get(submit(page)).spec["quality"]["metrics"]
    assert (metric["type"], metric["group"]) == ("ranking", "qid")


def test_the_form_and_its_uploads_outlast_going_back_and_a_stray_key(page, api):
    page.goto(f"{api.url}/#/submit")
    page.set_input_files("#model_files", files("net.onnx"))
    page.set_input_files("#data_files", files("0.npz"))
    page.get_by_label("Target GPUs").fill("t4")
    page.locator("#model").press("x")
    page.get_by_role("link", name="Fleet").click()
    shows(page, "No workers")
    page.go_back()
    page.locator(".field:has(#data)").get_by_role("button", name="Remove").click()
    page.fill("#data", "store://calib/")
    spec = api.ledger.get(first := submit(page)).spec
    assert (spec["model"].endswith("/net.onnx"), spec["data"]) == (True, ["store://calib/"])
    assert spec["targets"][0]["gpu"] == "t4"
    page.go_back()
    assert submit(page) == first
    page.get_by_role("link", name="New job").click()
    shows(page, "Without a target GPU")
    assert page.input_value("#model") == ""
