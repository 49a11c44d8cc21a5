"""Champion and challenger, on classifiers whose accuracy is known."""

import numpy as np
import pytest

from calibrant.errors import CalibrantError
from calibrant.store.folder import FolderStore
from calibrant.store.registry import Registry
from calibrant.store.releasing import Releaser, expecting
from tests.support.colours import COLOURS, colour_model, write_colours
from tests.support.messages import lacks
from tests.support.models import parse_model
from tests.support.pipeline import InProcessJob, write_shards

CLASSES, SAMPLES = 20, 200


def classifier(mistaken=0, takes="x", scale=1):
    """It is wrong about that many classes, each of which is 5% of the samples."""
    weights = np.eye(CLASSES, dtype=np.float32) * scale
    weights[:mistaken] = weights[-1]
    return parse_model(f"g (float[N,20] {takes}) => (float[N,20] y) {{ y = MatMul({takes}, w) }}", w=weights)


class Pipeline:
    def __init__(self, root):
        self.root, self.registry = root, Registry(FolderStore(root / "store"))
        labels = np.arange(SAMPLES) % CLASSES
        samples = np.eye(CLASSES, dtype=np.float32)[labels]
        self.labelled = write_shards(root / "labelled", {"x": samples, "labels": labels})
        self.unlabelled = write_shards(root / "unlabelled", {"x": samples})

    def start(self, model, **spec):
        usual = {"name": "net", "eval_data": self.labelled, "precision": "fp16", "targets": ["rtx3080"]}
        return InProcessJob(self.root, model=model, **usual | {"baseline": "prod", "promote": "prod"} | spec)

    def run(self, model, **spec):
        return self.start(model, **spec).finish()[0]

    @property
    def named(self):
        return self.registry.model("net").standing.named.get("prod")


@pytest.fixture
def pipeline(tmp_path):
    return Pipeline(tmp_path)


def codes(manifest):
    return [warning.code for warning in manifest.warnings if "baseline" in warning.code]


def test_a_better_model_is_promoted_and_a_worse_one_publishes_no_engine(pipeline):
    first = pipeline.run(classifier(mistaken=2))
    assert (pipeline.named, codes(first)) == (first.job, ["no_baseline"])

    better = pipeline.run(classifier())
    assert [(each.type, each.baseline_value, each.value) for each in better.baseline.figures] == [
        ("accuracy", 90, 100)
    ]
    assert (pipeline.named, better.baseline.job, codes(better)) == (better.job, first.job, [])

    worse = pipeline.run(classifier(mistaken=1), quality={"metrics": "classification"})
    assert (worse.state, worse.error.code, pipeline.named) == ("failed", "baseline_gate", better.job)
    assert not lacks(worse.error.message, better.job, "100.00%", "95.00%")
    assert [file.path for file in worse.files if file.path.startswith(("engines/", "model."))] == []
    assert worse.job not in pipeline.registry.model("net").keys

    assert pipeline.run(classifier(mistaken=1), quality={"max_baseline_drop": 5}).job == pipeline.named


def refusal(pipeline, model, **spec):
    """Why a job that succeeded was not promoted."""
    job = pipeline.start(model, **spec)
    while job.step.stage != "promote":
        job.advance()
    ending = job.run_step(job.step).ending
    assert (ending.state, pipeline.named == job.id) == ("succeeded", False)
    return ending.promotion.error


@pytest.mark.parametrize("baseline", ["prod", None])
def test_without_labels_the_baselines_answers_are_the_truth(pipeline, baseline):
    spec = {"eval_data": pipeline.unlabelled, "baseline": baseline}
    pipeline.run(classifier())
    assert pipeline.run(classifier(), **spec).job == pipeline.named
    error = refusal(pipeline, classifier(mistaken=5), **spec)
    assert (error.code, lacks(error.message, "75.00%", "give labels")) == ("quality_unproven", [])
    assert pipeline.run(classifier(scale=1.01), **spec).job == pipeline.named
    assert "dB" in refusal(pipeline, classifier(scale=3), **spec).message


def test_a_limit_on_the_baseline_holds_without_labels_too(pipeline):
    pipeline.run(classifier())
    spec = {"eval_data": pipeline.unlabelled, "quality": {"max_baseline_drop": 10}}
    assert pipeline.run(classifier(mistaken=3), **spec).error.code == "baseline_gate"
    assert pipeline.run(classifier(mistaken=2), **spec).job == pipeline.named


def test_promote_alone_compares_too_and_without_samples_cannot(pipeline):
    pipeline.run(classifier(mistaken=1))
    assert "90.00%" in refusal(pipeline, classifier(mistaken=2), baseline=None).message
    assert "not compared" in refusal(pipeline, classifier(), baseline=None, eval_data=None).message
    assert pipeline.run(classifier(), baseline=None).job == pipeline.named


@pytest.mark.parametrize(("mistaken", "fact"), [(3, "75.00%"), (0, "too few")])
def test_twelve_samples_are_no_evidence(pipeline, mistaken, fact):
    few = write_shards(pipeline.root / "few", {"x": np.eye(CLASSES, dtype="f")[:12], "label": np.arange(12)})
    pipeline.run(classifier(), eval_data=few)
    assert fact in refusal(pipeline, classifier(mistaken, scale=2), eval_data=few).message


def test_an_untrained_model_falls_short_and_labels_that_fit_neither_model_are_an_error(pipeline):
    first = pipeline.run(classifier())
    assert pipeline.run(classifier(mistaken=20)).error.code == "baseline_gate"
    shifted = {"x": np.eye(CLASSES, dtype="f"), "label": np.roll(np.arange(CLASSES), 1)}
    with pytest.raises(CalibrantError) as raised:
        pipeline.run(classifier(mistaken=2), eval_data=write_shards(pipeline.root / "shifted", shifted))
    assert (raised.value.code, pipeline.named) == ("labels_suspect", first.job)


def test_each_model_is_fed_its_own_way_and_that_is_part_of_its_interface(pipeline):
    pictures = write_colours(pipeline.root / "pictures", {name: name for name in COLOURS}, each=20)
    spec = {"eval_data": pictures, "label_key": "folder", "preprocess": {}}
    pipeline.run(colour_model(), **spec)
    spec["preprocess"] = {"channels": "bgr"}
    worse = pipeline.run(colour_model((0, 0, 2)), **spec)
    (figure,) = worse.baseline.figures
    assert (worse.error.code, figure.baseline_value, round(figure.value)) == ("baseline_gate", 100, 67)
    error = refusal(pipeline, colour_model((0, 1, 2)), **spec)
    assert (error.code, lacks(error.message, "channels", "bgr")) == ("interface_changed", [])
    assert "as good" not in error.message


def test_a_build_from_an_earlier_job_keeps_its_standing_and_its_withdrawal(pipeline):
    first = pipeline.run(classifier(mistaken=1))
    better = pipeline.run(classifier(), promote=None)
    again = {"eval_data": None, "baseline": None, "model": f"job://{better.job}"}
    assert refusal(pipeline, targets=["t4"], **again).code == "targets_dropped"
    assert pipeline.run(targets=["t4", "rtx3080"], **again).job == pipeline.named
    releaser = Releaser(pipeline.registry, "net", None)
    releaser.rollback("prod", expecting(None), force=True)
    releaser.withdraw(better.job)
    assert refusal(pipeline, **again).code == "not_promotable"
    assert list(pipeline.registry.model("net").offered) == [first.job]
    with pytest.raises(CalibrantError, match="withdrawn"):
        pipeline.run(name="other", **again)


def test_other_inputs_are_refused_at_planning_and_a_narrower_profile_fails(pipeline):
    first = pipeline.run(classifier(), profiles={"x": {"min": "1x20", "max": "8x20"}})
    job = pipeline.start(classifier(takes="pixels"))
    with pytest.raises(CalibrantError, match='"pixels" is new') as raised:
        job.run()
    assert (raised.value.code, job.stages) == ("interface_changed", ["plan"])
    narrow = pipeline.run(classifier(), profiles={"x": {"min": "1x20", "max": "4x20"}})
    assert (narrow.error.code, lacks(narrow.error.message, "[8, 20]", "[4, 20]")) == ("baseline_gate", [])
    assert pipeline.named == first.job
    assert pipeline.run(classifier(), profiles={"x": {"min": "1x20", "max": "16x20"}}).job == pipeline.named


def test_a_job_with_a_target_unbuilt_is_not_promoted(pipeline):
    assert pipeline.run(classifier(), targets=["rtx3080", "v100"]).state == "partial"
    assert pipeline.named is None


def test_an_alias_that_moved_after_the_comparison_stays_and_so_does_a_rollback(pipeline):
    first = pipeline.run(classifier())
    slow, quick = pipeline.start(classifier()), pipeline.start(classifier())
    for job in (slow, quick):
        while job.step.stage != "promote":
            job.advance()
    assert quick.run_step(quick.step).ending.promotion.release.previous == first.job
    ending = slow.run_step(slow.step).ending
    assert (ending.state, ending.promotion.error.code, pipeline.named) == (
        "succeeded",
        "alias_moved",
        quick.id,
    )

    Releaser(pipeline.registry, "net", "ada").rollback("prod", expecting(None))
    quick.run_step(quick.step)
    assert pipeline.named == first.job
