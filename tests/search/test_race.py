import json
import math
import re

import numpy as np
import pytest

from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.race import drops_out, rounds
from calibrant_workers.search.recipe import Standing
from tests.support.models import normal, parse_model
from tests.support.pipeline import InProcessJob, run_job
from tests.support.quantizing import pictures, residual_model, write_shards


def standing(sqnr_db, passed=True):
    return Standing((passed, 0, float(np.mean(sqnr_db))), (*sqnr_db,))


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [([2] * 16, [4, 4, 8]), ([32] * 5, [2, 2, 1]), ([1] * 9, [8, 1]), ([3], [1]), ([], [])],
)
def test_rounds_double_and_cover_every_batch(sizes, lengths):
    assert rounds(sizes) == lengths


def test_only_a_lead_beyond_chance_ends_a_race_early():
    hardness, luck = normal(16, scale=10), np.tile([6, -6], 8)
    leader = standing(hardness)
    assert drops_out(standing(hardness - 1 + luck / 10), leader, math.inf)
    assert not drops_out(standing(hardness - 1 + luck), leader, math.inf)
    assert not drops_out(standing(hardness[:4] - 9), standing(hardness[:4]), math.inf)
    assert not drops_out(standing(hardness - 9), standing(hardness, passed=False), math.inf)


def test_in_the_end_the_leader_gives_way_only_to_a_clear_lead():
    hardness, luck = normal(16, scale=10), np.tile([6, -6], 8)
    leader = standing(hardness)
    assert drops_out(standing(hardness + 1 + luck), leader, 16)
    assert not drops_out(standing(hardness + 3 + luck), leader, 16)
    assert not drops_out(standing(hardness + 0.1), leader, 16)
    assert not drops_out(standing(hardness - 9), standing(hardness, passed=False), 16)


def searched(tmp_path, model, make, **spec):
    data = {split: write_shards(tmp_path / split, make, 16) for split in ("data", "eval_data")}
    job = InProcessJob(tmp_path, model=model, **data, **spec)
    return job, *job.finish()


def untunable():
    return parse_model("g (float[N,64,8] x) => (float[N,32,8] y) { y = MatMul(w, x) }", w=normal(32, 64))


def test_losers_are_dropped_and_the_winner_has_seen_every_choosing_sample(tmp_path):
    job, _, out = searched(tmp_path, untunable(), lambda seed: {"x": normal(16, 64, 8, seed=seed) ** 3})
    rows = re.findall(r'<td class="number">(\d+)\s+<td>(chosen|dropped)', (out / "report.html").read_text())
    assert [samples for samples, fate in rows if fate == "chosen"] == ["128"]
    assert min(int(samples) for samples, fate in rows if fate == "dropped") < 128
    assert (job.steps.count("evaluate"), "sensitivity" in job.steps) == (1, False)


def test_with_nothing_to_tune_the_best_range_method_wins(tmp_path):
    model = untunable()
    data = write_shards(tmp_path / "data", lambda seed: {"x": normal(32, 64, 8, seed=seed) ** 3}, 1)
    figures = {
        method: run_job(tmp_path, model=model, data=data, method=method, quality={"min_sqnr_db": 0})[
            0
        ].quality.sqnr_db
        for method in ("auto", *Thresholds.methods)
    }
    assert len(set(figures.values())) > 1
    assert figures["auto"] == pytest.approx(max(figures.values()), abs=0.5)


def test_exported_ranges_are_by_the_method_that_is_best_without_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(Thresholds, "methods", ("percentile:90", "max"))
    _, manifest, out = searched(
        tmp_path, residual_model(), pictures, exports=["trt-cache"], quality={"min_sqnr_db": 0}
    )
    assert ("tuned" in manifest.quality.method, json.loads((out / "ranges.json").read_text())["method"]) == (
        True,
        "max",
    )


@pytest.mark.parametrize(("tuning_samples", "collections"), [(32, 1), (31, 2)])
def test_all_shards_are_read_again_only_if_tuning_saw_few(tmp_path, tuning_samples, collections):
    _, manifest, _ = searched(tmp_path, residual_model(), pictures, search={"samples": tuning_samples})
    assert manifest.provenance["calibration"]["rounds"] == collections


def page(seed):
    """The background lies just under a step, and in FP16 on it."""
    x = np.full((8, 16, 32, 32), 31.499 / 128, np.float32)
    x[:, :, :16] = np.random.default_rng(seed).integers(-127, 128, (8, 16, 16, 32)) / 128
    x[:, :, :2] = 127 / 128
    return {"x": x}


def summing():
    text = "g (float[N,16,32,32] x) => (float[N,16,32,32] y) { y = Conv(x, w) }"
    return parse_model(text, w=np.ones((16, 16, 1, 1), np.float32))


def test_smoothing_puts_a_background_on_the_grid(tmp_path):
    assert searched(tmp_path, summing(), page)[1].quality.sqnr_db > 50
