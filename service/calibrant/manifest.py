"""manifest.json: what a job published, and what was and was not checked."""

from typing import Any, Literal

from pydantic import Field

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Precision, Runtime
from calibrant.record import Open, Problem, Record, is_absent

MANIFEST_FORMAT = 1


class ManifestFile(Record):
    path: str
    sha256: str
    size: int


Interval = tuple[float, float]  # 95% confidence, for other samples like these.


class OutputQuality(Record):
    sqnr_db: float
    agreement: float | None = None
    accuracy: float | None = None
    float_accuracy: float | None = None
    intervals: dict[str, Interval] = {}  # Of the figures above, by their names, and of `accuracy_drop`.
    parts: dict[str, float] = {}  # The dB of each tensor that it joins; `sqnr_db` is then the worst.
    categorical: bool = False  # It holds indices or flags.
    is_list: bool = False  # Of selected entries, such as detections.
    non_finite: int = 0  # Values that are finite in the float model's output.


class MetricResult(Record):
    """In percent, higher being better."""

    type: str
    output: str
    value: float
    float_value: float
    against: Open[Literal["labels", "float"]]
    interval: Interval | None = None
    drop_interval: Interval | None = None  # Of `float_value` less `value`.
    unlabelled: int = 0  # Samples that do not count, since they have no label.
    details: dict[str, float] = Field({}, exclude_if=is_absent)  # Such as the perplexities behind a ratio.


class Tolerance(Record):
    """The points that a figure may lie under the float model's, beyond what chance explains."""

    type: str  # A task metric's, or `accuracy` or `agreement`.
    output: str
    against: Open[Literal["labels", "float"]]
    max_drop: float


class AppliedLimits(Record):
    source: Open[Literal["default", "given"]]
    min_sqnr_db: float
    drops: list[Tolerance] = []  # The default ones.
    others: dict[str, Any] = {}  # The given ones, as in the spec.


class QualityReport(Record):
    """A graph that gets built, against the float model. The top-level figures are the worst output's."""

    precision: Open[Precision]
    measured: bool
    reason: str | None = None
    passed: bool | None = None
    limits: AppliedLimits | None = None
    sqnr_db: float | None = None
    agreement: float | None = None
    accuracy: float | None = None
    intervals: dict[str, Interval] = {}  # Of those three, by their names.
    outputs: dict[str, OutputQuality] = {}
    metrics: list[MetricResult] = []
    samples: int = 0
    held_out: bool = False
    chosen_on_same_samples: bool = False
    method: str | None = None
    layers: int = 0
    quantized_layers: int = 0
    quantized_share: float | None = None

    def result_of(
        self, kind: str, output: str | None = None, against: str | None = None
    ) -> MetricResult | None:
        """The first task metric of this type, and of this output and truth where they are given."""
        fitting = (each for each in self.metrics if each.type == kind and output in (None, each.output))
        return next((each for each in fitting if against in (None, each.against)), None)


class Engine(Record):
    part: str | None = Field(None, exclude_if=is_absent)
    target: str
    gpu: str
    state: Open[Literal["succeeded", "failed"]]
    path: str | None = None
    precision: Open[Precision]
    runtime: Open[Runtime]
    runtime_version: str | None = None
    os: str | None = None
    executed: bool = False
    error: Problem | None = None
    details: dict[str, Any] = {}


class BaselineFigure(Record):
    """One figure of two graphs on the same samples, in percent."""

    type: str  # A task metric's, or `accuracy` or `agreement`.
    output: str
    against: Open[Literal["labels", "float", "baseline"]]
    graph: str
    value: float
    baseline_graph: str
    baseline_value: float
    drop_interval: Interval | None = None  # Of `baseline_value` less `value`.
    passed: bool


class BaselineReport(Record):
    """The job against the one that an alias named."""

    alias: str
    job: str | None = None  # None where the alias did not exist yet.
    passed: bool
    doubt: str | None = None  # Why a job that passed is still not shown to be as good.
    samples: int = 0
    figures: list[BaselineFigure] = []


class Part(Record):
    """One graph of several, as a job of its own would describe it. Its files are under `parts/NAME/`."""

    quality: QualityReport
    quality_by_precision: dict[Open[Precision], QualityReport]
    provenance: dict[str, Any]


def part_path(part: str | None, path: str) -> str:
    """Where a part has the file that a job with one graph has at `path`."""
    if part and path.startswith("engines/") and path.endswith(".plan"):
        return f"{path.rpartition('/')[0]}/{part}.plan"
    return f"parts/{part}/{path}" if part else path


class Manifest(Record):
    format: int = MANIFEST_FORMAT
    job: str
    name: str
    state: Open[Literal["succeeded", "partial", "failed"]]
    created_at: str
    submitted_by: str | None = None
    error: Problem | None = None
    files: list[ManifestFile]
    engines: list[Engine]
    quality: QualityReport
    quality_by_precision: dict[Open[Precision], QualityReport] = {}
    parts: dict[str, Part] = Field({}, exclude_if=is_absent)  # With these, `quality` is of them together.
    baseline: BaselineReport | None = None
    warnings: list[Problem]
    provenance: dict[str, Any]

    def file(self, path: str) -> ManifestFile:
        for file in self.files:
            if file.path == path:
                return file
        known = ", ".join(dict.fromkeys(file.path.partition("/")[0] for file in self.files))
        raise CalibrantError("not_found", f"job {self.job} has no file {path[:200]!r}; it has {known}")

    def files_under(self, folder: str) -> list[ManifestFile]:
        if not (folder := folder.strip("/")):
            return self.files
        return [file for file in self.files if file.path.startswith(f"{folder}/")] or [self.file(folder)]

    def quality_of(self, engine: Engine) -> QualityReport:
        """Of the graph that it was built from."""
        if own := engine.details.get("quality"):
            return QualityReport.model_validate(own)
        graphs = self.parts[engine.part] if engine.part else self
        return graphs.quality_by_precision.get(engine.precision, graphs.quality)
