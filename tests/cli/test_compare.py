import json
import shutil

import numpy as np
import pytest

from calibrant.cli import main
from tests.support.models import conv_model, normal, parse_model, write_conv_shards
from tests.support.pipeline import calibrate, run_job


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """A job, one whose first layer was retrained to twice the size, and one by another method."""
    root = tmp_path_factory.mktemp("compare")
    data = write_conv_shards(root / "calib")
    doubled = conv_model(w1=normal(16, 16, 3, 3, seed=1, scale=0.2), b1=normal(16, seed=2, scale=0.2))
    specs = (conv_model(), "max"), (doubled, "max"), (conv_model(), "percentile:99")
    return [str(run_job(root, model=model, data=data, method=method)[1]) for model, method in specs]


def test_it_names_the_ranges_that_drifted(jobs, capsys):
    assert main(["compare", jobs[0], jobs[1]]) == 0
    printed = capsys.readouterr().out
    assert all(fact in printed for fact in ("1 of 2", "by max", " 5%"))
    assert printed.splitlines()[-1].split()[::3] == ["r1", "+100.0%"]


def test_another_method_is_a_change_of_quality_but_no_drift(jobs, capsys):
    assert main(["compare", jobs[0], jobs[2], "--json", "--max-drift", "0"]) == 0
    drift = json.loads(capsys.readouterr().out)
    assert (drift["basis"], {tensor["percent"] for tensor in drift["tensors"]}) == ("peak", {0})
    assert drift["outputs"][0]["change_db"] < -5


@pytest.mark.parametrize(
    ("later", "limit", "told"), [(1, "--max-drift", "1 of 2"), (2, "--max-drop-db", '"y" lost')]
)
def test_a_pipeline_can_stop_on_a_limit(jobs, capsys, later, limit, told):
    assert main(["compare", jobs[0], jobs[later], limit, "3"]) == 1
    assert told in capsys.readouterr().err


def test_jobs_on_a_server_go_by_their_ids(jobs, api, capsys):
    ids = [job.rpartition("/")[2] for job in jobs[:2]]
    for folder, job in zip(jobs, ids, strict=False):
        shutil.copytree(folder, api.store.root / "jobs" / job)
    assert main(["compare", *ids, "--url", api.url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"][0]["percent"] == 100


def test_a_folder_without_a_job(jobs, tmp_path, capsys):
    assert main(["compare", jobs[0], str(tmp_path)]) == 1
    assert "manifest.json" in capsys.readouterr().err


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    """The same model on labels of which 0, 2 and 60 in 64 are wrong, and on none."""
    root, x = tmp_path_factory.mktemp("classifiers"), np.eye(32, dtype="f")[np.arange(64) % 32]
    model = parse_model("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=np.eye(32, dtype="f"))
    shards = [{"x": x, "labels": (x.argmax(1) + (np.arange(64) < wrong)) % 32} for wrong in (0, 2, 60)]
    return [
        str(calibrate(root, model, shard, quality={"min_sqnr_db": 10})[1]) for shard in (*shards, {"x": x})
    ]


@pytest.mark.parametrize(
    ("later", "flags", "status"),
    [
        (1, "", 0),
        (1, "--max-drop 3", 1),
        (2, "", 1),
        (2, "--max-drop 95", 0),
        (3, "", 0),
        (3, "--max-drop 9", 1),
    ],
)
def test_accuracy_that_fell_stops_a_pipeline(classifiers, capsys, later, flags, status):
    assert main(["compare", classifiers[0], classifiers[later], *flags.split()]) == status
    printed = capsys.readouterr().out
    assert printed.index("accuracy") < printed.index(" dB")


def test_a_task_metric_is_compared_too(tmp_path, capsys):
    spec = {"quality": {"metrics": "segmentation", "min_sqnr_db": 0}}
    data = {"x": normal(32, 16, 8, 8)}
    jobs = [calibrate(tmp_path, conv_model(), data, method=each, **spec) for each in ("max", "percentile:80")]
    assert main(["compare", *(str(out) for _, out in jobs), "--json"]) == 1
    (metric,) = json.loads(capsys.readouterr().out)["metrics"]
    assert [metric["before"], metric["after"]] == [manifest.quality.metrics[0].value for manifest, _ in jobs]
