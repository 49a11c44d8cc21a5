"""Champion and challenger, on classifiers whose accuracy is known."""

import numpy as np
import pytest

from calibrant.errors import CalibrantError
from calibrant.store.folder import FolderStore
from calibrant.store.registry import Registry
from calibrant.store.releasing import Releaser, expecting
from tests.support.messages import lacks
from tests.support.models import parse_model
from tests.support.pipeline import InProcessJob, write_shards

CLASSES, SAMPLES = 20, 200


def classifier(mistaken=0, takes="x"):
    """It is wrong about that many classes, each of which is 5% of the samples."""
    weights = np.eye(CLASSES, dtype=np.float32)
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


def test_without_labels_it_says_that_nothing_was_shown(pipeline):
    pipeline.run(classifier())
    assert codes(pipeline.run(classifier(), eval_data=pipeline.unlabelled)) == []
    assert codes(pipeline.run(classifier(mistaken=5), eval_data=pipeline.unlabelled)) == [
        "baseline_unlabelled"
    ]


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
