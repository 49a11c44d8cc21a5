"""What is said at submission, and by `check`, where the spec and the fleet show it."""

import pytest

from calibrant.cli import main
from tests.support.api import SPEC
from tests.support.browser import shows
from tests.support.desk import Desk, worker_record
from tests.support.messages import lacks
from tests.support.models import conv_model, write_model

RTX = {"runtime": "tensorrt-rtx"}


def said(api, route, **spec):
    answer = api.http.post(route, json=SPEC | spec)
    body = answer.json()
    return body["code"] if answer.is_error else [warning["code"] for warning in body["warnings"]]


@pytest.mark.parametrize("route", ["/v1/jobs", "/v1/jobs/preview"])
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (RTX | {"targets": ["h100"]}, "unsupported_target"),
        (RTX | {"targets": ["h100", "t4"]}, ["unsupported_target"]),
        (RTX | {"targets": ["t4"], "exports": ["triton"]}, "unsupported_export"),
        ({"exports": ["triton"]}, "unsupported_export"),
        (
            RTX | {"targets": ["t4", {"gpu": "h100", "runtime": "tensorrt"}], "exports": ["triton"]},
            ["export_skipped"],
        ),
        ({"runtime": "tensorrt", "targets": ["h100"], "exports": ["triton"]}, []),
        ({"data": []}, ["no_data"]),
        ({"data": [], "precision": "fp16"}, []),
        ({"quality": {"metrics": ["bleu"]}}, ["unknown_metric"]),
    ],
)
def test_the_spec_alone(api, route, spec, expected):
    assert said(api, route, **spec) == expected
    assert len(api.ledger.list_jobs().jobs) == (route == "/v1/jobs" and isinstance(expected, list))


def test_a_metric_that_no_worker_has_is_refused(api):
    Desk(api.ledger).announce(worker_record(queues=["control"]).replace(metrics=["bleu"]))
    assert said(api, "/v1/jobs", quality={"metrics": ["bleu"]}) == []
    answer = api.http.post("/v1/jobs", json=SPEC | {"quality": {"metrics": ["map"]}})
    assert (answer.status_code, lacks(answer.text, "unknown_metric", "detection", "bleu")) == (422, [])


def test_submit_prints_the_warnings(api, capsys):
    flags = ["--url", api.url, "--runtime", "tensorrt-rtx", "--target", "t4,v100", "--precision", "fp16"]
    assert main(["submit", SPEC["model"], *flags]) == 0
    assert not lacks(capsys.readouterr().err, "warning", "v100", "[unsupported_target]")


def test_the_form_says_it_while_it_is_filled_in(page, api):
    page.goto(f"{api.url}/#/submit")
    shows(page, "no calibration data")
    page.get_by_label("Target GPUs").fill("h100")
    shows(page, "TensorRT-RTX cannot build for sm90")


@pytest.mark.parametrize(
    ("flags", "status", "code"),
    [
        (["--target", "h100"], 1, "unsupported_target"),
        (["--target", "t4", "--precision", "fp16", "--export", "triton"], 1, "unsupported_export"),
        (["--precision", "int8"], 1, "no_data"),
        (["--target", "t4"], 0, "no_data"),
        (["--metric", "bleu"], 1, "unknown_metric"),
    ],
)
def test_check(tmp_path, capsys, flags, status, code):
    model = write_model(conv_model(), tmp_path / "model.onnx")
    assert main(["check", str(model), "--runtime", "tensorrt-rtx", *flags]) == status
    assert f"[{code}]" in "".join(capsys.readouterr())
