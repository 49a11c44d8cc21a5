"""What a job has found out so far, and what it asks for next. Each stage returns a new copy."""

import posixpath
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal, Self

from calibrant.hardware.targets import Precision
from calibrant.manifest import AppliedLimits, BaselineReport, Engine, QualityReport
from calibrant.record import Problem, Record, StoredFile
from calibrant.spec.data import Preprocess
from calibrant.spec.engines import EngineRequest
from calibrant.spec.shapes import Profile
from calibrant_workers.collection.collected import Collected, Selection
from calibrant_workers.evaluation.generation import Generation, own_spec
from calibrant_workers.evaluation.metrics.base import PlannedMetric
from calibrant_workers.pipeline.task import Order, StoredModel, Task
from calibrant_workers.planning.implied_metrics import LabelFacts
from calibrant_workers.signature import OutputSpec, ShapeSpan, TensorSpec, join_spans


class Plan(Record):
    name: str
    part: str | None = None  # Which of several graphs this is.
    generation: Generation | None = None
    model: StoredModel  # Normalised, with the user's tensor and node names.
    inputs: list[TensorSpec]
    outputs: list[OutputSpec]
    measured_outputs: list[OutputSpec] | None = None  # In their place, where the model is cut at a plugin.
    precisions: list[Precision]  # To write graphs for, in this order.
    not_tried: dict[Precision, str] = {}  # Candidates that get no engine, with the reason.
    profiles: list[Profile]
    preprocess: Preprocess | None = None  # With what its config says.
    held_out: bool = False  # There are evaluation shards, and none is a calibration shard too.
    observed: list[str] = []
    already_quantized: bool = False  # It gets no new Q/DQ.
    imported_ranges: dict[str, float] | None = None  # amax by tensor, from a calibration cache.
    random_nodes: list[str] = []
    metrics: list[PlannedMetric] = []
    labels: StoredFile | None = None  # A LabelPlan.
    transcripts: StoredFile | None = None  # Another, of an encoder's samples, for all parts together.
    label_facts: LabelFacts = LabelFacts()
    default_limits: AppliedLimits | None = None  # Known once the samples are.
    has_baseline: bool = False
    provenance: dict[str, Any] = {}


class BuildableGraph(Record):
    model: StoredModel
    quality: QualityReport
    fp32_products: list[str] = []  # Matrix products left in FP32, which TensorRT-RTX refuses for sm75.
    variants: dict[str, "BuildableGraph"] = {}  # Written for one kind of builder, by the variant's name.
    attention: int = 0  # Its quantized attention blocks.
    float_layers: dict[str, str] = {}  # Those that only this variant leaves in float, with the reason.


class CollectRequest(Record):
    into: Literal["calibration", "evaluation"]  # The field of the state that gets the result.
    model: StoredModel
    shards: StoredFile  # A ShardList.
    tensors: list[str] = []  # With none, the shards are only screened and ordered by content.


class MergeRequest(Record):
    keys: list[str]  # Of CollectedGroups until the shards are screened, and from then of statistics.
    selection: Selection | None = None


class Publication(Order):
    """Every task format has it in this form, since a later release finishes a publication as it is."""

    manifest: StoredFile | None = None  # None where the store is known to have it.
    files: dict[str, StoredFile] = {}  # By the path they are published under.


class Together(Record):
    """What decoding through all graphs showed."""

    quality: QualityReport | None = None
    changed: StoredFile | None = None  # A SearchRecord with only those samples.
    problem: Problem | None = None  # The job's error if `quality` did not pass, and otherwise a warning.


class FlowState(Record):
    plan: Plan
    calibration: Collected | None = None  # The calibration data through `plan.model`.
    evaluation: Collected | None = None  # The evaluation data, screened.
    spans: dict[str, ShapeSpan] = {}  # What a default profile takes: the data's, and more.
    reference: StoredFile | None = None  # Evaluation batches with the float model's outputs.
    reference_drawn: int = 0  # The size of the draw, which its bytes may have cut short.
    reference_samples: list[int] = []  # The number in each of those batches.
    reference_sides: list[bool] = []  # The half that each is in, where groups decide that.
    activation_profile: StoredFile | None = None  # What running the float model on them showed.
    graphs: dict[Precision, BuildableGraph] = {}
    misses: list[Problem] = []  # Of those that missed the gate.
    engines: list[Engine] = []
    baseline: BaselineReport | None = None
    artifacts: dict[str, StoredFile] = {}  # By the path they are published under.
    search_record: StoredFile | None = None  # How the quantization was chosen, for the report.
    warnings: list[Problem] = []
    error: Problem | None = None  # A failure that still publishes its report, such as a missed gate.
    seconds: dict[str, float] = {}  # By stage, and by step of the search, over all tasks.

    # A folder's graphs take turns. All that is above is of the one whose turn it is.
    parts: list["FlowState"] = []  # Each as its last turn left it.
    is_built: bool = False
    together: Together | None = None

    # Work for parallel tasks. Whoever takes in their results clears it.
    to_collect: list[CollectRequest] = []
    to_merge: MergeRequest | None = None
    to_build: list[EngineRequest] = []  # For cards that turned out to need a plan each.

    @property
    def data_spans(self) -> dict[str, ShapeSpan]:
        return join_spans(each.spans for each in (self.calibration, self.evaluation) if each)

    @property
    def to_challenge(self) -> bool:
        return self.plan.has_baseline and self.error is None

    def own(self, task: Task) -> Task:
        """With the spec as it holds for this graph."""
        return replace(task, spec=own_spec(task.spec, self.plan.part, self.plan.generation))

    def keeping(self, folders: Collection[str], held: Problem) -> Self:
        """With only the engines in these folders. With none, only ranges, logs and the report stay."""

        def stays(path: str) -> bool:
            if path.startswith("engines/"):
                return posixpath.dirname(path) in folders
            return bool(folders) or not path.startswith("model.")

        engines = [
            each
            if each.path and stays(each.path)
            else each.replace(state="failed", path=None, error=each.error or held)
            for each in self.engines
        ]
        return self.replace(
            engines=engines, artifacts={p: file for p, file in self.artifacts.items() if stays(p)}
        )

    def timed(self, stage: str, seconds: float) -> Self:
        return self.replace(seconds=self.seconds | {stage: round(self.seconds.get(stage, 0) + seconds, 2)})

    def warn(self, *warnings: Problem) -> Self:
        return self.replace(warnings=[*self.warnings, *(w for w in warnings if w not in self.warnings)])
