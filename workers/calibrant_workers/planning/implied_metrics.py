"""The metrics that a job gets unasked, and which of them hold once the float model has been scored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from calibrant.errors import CalibrantError
from calibrant.manifest import AppliedLimits
from calibrant.record import Problem, Record
from calibrant.spec import JobSpec
from calibrant.spec.metrics import Metric
from calibrant.spec.quality import Gate
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.default_limits import default_limits
from calibrant_workers.evaluation.labels.charset import METADATA_KEY, one_a_line
from calibrant_workers.evaluation.metrics.base import JOB_LABELS, Figure, PlannedMetric, Signature
from calibrant_workers.evaluation.metrics.class_names import ClassNames
from calibrant_workers.evaluation.noise import is_categorical
from calibrant_workers.evaluation.task_tally import TaskTally
from calibrant_workers.planning.metric_defaults import shown_by_model, with_void
from calibrant_workers.planning.tasks import certain_tasks, is_embedding
from calibrant_workers.signature import OutputSpec
from calibrant_workers.wording import listing

_TASKS_BY_RANK = {3: ("tokens", "ctc", "segmentation"), 4: ("segmentation",)}


class LabelFacts(Record):
    """What planning found out about the job's own labels, which no metric names."""

    were_seen: bool = False
    classes: ClassNames = ClassNames()
    unused_folders: list[str] = []  # Those of loose files, where label_key does not make them classes.


@dataclass(frozen=True)
class Settled:
    metrics: list[PlannedMetric]
    defaults: AppliedLimits | None
    warnings: list[Problem]


class ImpliedMetrics:
    def __init__(
        self,
        spec: JobSpec,
        signature: Signature,
        metadata: Mapping[str, str],
        facts: LabelFacts,
        run: ReferenceBatch,
    ) -> None:
        self._spec, self._limits, self._facts, self._run = spec, spec.quality, facts, run
        self._declared, self._signature, self._metadata = signature, signature.as_run(run), metadata
        self._outputs = {each.name: each for each in self._signature.outputs}
        self._certain = {(each.type, each.output or "") for each in certain_tasks(self._signature, metadata)}

    def candidates(self, given: list[PlannedMetric]) -> list[PlannedMetric]:
        """The spec's own, and after them all that may fit."""
        tasks = given or list(self._tasks())
        return [*tasks, *self._figures(tasks)]

    def _tasks(self) -> Iterator[PlannedMetric]:
        has_labels, wanted = self._facts.were_seen, set() if self._limits.sets_limit else {*self._certain}
        for each in self._declared.outputs:
            if len(each.shape or ()) == 2 and is_embedding(each, by_width=not has_labels):
                wanted.add(("embedding", each.name))
        wanted = {(kind, name) for kind, name in wanted if kind != "classification"}  # That is `agreement`.
        order = list(self._outputs)
        for kind, name in sorted(wanted, key=lambda pair: order.index(pair[1])):
            if has_labels and kind != "embedding":
                yield self._planned(kind, name, "labels")
            yield self._planned(kind, name, "float")
        if has_labels and not (wanted or self._limits.sets_limit):  # Labels that fit show the task.
            for kind in _TASKS_BY_RANK.get(len(self._outputs[order[0]].shape or ()), ()):
                yield self._planned(kind, order[0], "labels")

    def _figures(self, tasks: list[PlannedMetric]) -> Iterator[PlannedMetric]:
        """Top-1 says little of an embedding, a sequence or a map, so those get it only on request."""
        vectors = {each.output for each in tasks if each.spec.type == "embedding"}
        vectors -= {each.output for each in tasks if each.spec.type != "embedding"}
        ranks = {name: rank for name in self._outputs if (rank := self._decision_rank(name))}
        classifiers = {name for name, rank in ranks.items() if rank == 2} - vectors
        for name, output in self._outputs.items():
            is_asked = self._limits.outputs.get(name, Gate()).min_agreement is not None or (
                not classifiers and self._limits.min_agreement is not None
            )
            if name in classifiers or (is_asked and name in ranks):
                yield self._planned("classification", name, "float", "agreement")
            if _has_one_decision(output) and (name not in vectors or self._limits.gates_accuracy):
                yield self._planned("classification", name, "labels", "accuracy")

    def _decision_rank(self, name: str) -> int | None:
        """2 for [N, classes] and for indices. None where there is nothing to choose among."""
        shape = self._run.outputs[name].shape
        if is_categorical(self._run.outputs[name]):
            return 2
        while len(shape) > 2 and shape[-1] == 1:
            shape = shape[:-1]
        return len(shape) if len(shape) > 1 and shape[1 if len(shape) > 3 else -1] > 1 else None

    def _planned(self, kind: str, output: str, against: str, figure: Figure | None = None) -> PlannedMetric:
        spec = Metric(type=kind, output=output)
        metric = PlannedMetric(
            spec=spec,
            output=output,
            found=shown_by_model(spec, self._signature, self._outputs[output], self._run, self._metadata),
            charset=one_a_line(self._metadata.get(METADATA_KEY, "")) * (kind == "ctc"),
            classes=self._facts.classes if figure == "accuracy" else ClassNames(),
            implied=against,
            figure=figure,
        )
        return with_void(metric, self._run.truths.get(JOB_LABELS, []))

    def settle(self, tallies: list[TaskTally], label_fault: str | None, *, has_rival: bool) -> Settled:
        """`tallies` have the float model's answers for `candidates`. A rival shows if labels are good."""
        labelled = [each for each in tallies if each.scorer.metric.implied == "labels"]
        fitting = [each for each in labelled if each.trials and not each.fault and not each.is_by_chance]
        fitting = [each for each in fitting if each.scorer.metric.figure or each is fitting[0]]
        own = [each for each in tallies if not each.scorer.metric.implied and each.against == "labels"]
        warnings = [self._suspect(each, has_rival) for each in own if each.is_by_chance]
        if not fitting and not own:
            fitting, warnings = self._unfitting(labelled, label_fault, has_rival)
        replaced = {(each.scorer.spec.type, each.scorer.metric.output) for each in fitting}
        kept = [
            each
            for each in tallies
            if not (metric := each.scorer.metric).implied
            or each in fitting
            or (
                metric.implied == "float"
                and each.estimate()
                and not each.fault
                and (metric.figure or (metric.spec.type, metric.output) not in replaced)
            )
        ]
        return Settled([each.scorer.metric for each in kept], self._defaults(kept), warnings)

    def _defaults(self, tallies: list[TaskTally]) -> AppliedLimits | None:
        if self._limits.sets_limit:
            return None
        labelled = [each for each in tallies if each.against == "labels" and not each.is_by_chance]
        labelled = [each for each in labelled if not each.scorer.metric.implied] or labelled
        unlabelled = [
            each
            for each in tallies
            if each.against == "float"
            and (
                not each.scorer.metric.implied
                or (each.scorer.spec.type, each.scorer.metric.output) in self._certain
            )
        ]
        # A few labels among many samples would hold the model to next to nothing.
        deciding = labelled + unlabelled * all(each.unlabelled > each.samples for each in labelled)
        results = [
            (each.scorer.spec.type, each.result(with_interval=False))
            for each in deciding
            if each.has_interval
        ]
        return default_limits([(task, result) for task, result in results if result])

    def _unfitting(
        self, tallies: list[TaskTally], label_fault: str | None, has_rival: bool
    ) -> tuple[list[TaskTally], list[Problem]]:
        """Labels that were given and fit no output. It is an error where a classifier contradicts them."""
        spec, limits = self._spec, self._limits
        if any(each.against == "float" for each in limits.metrics) and not limits.gates_accuracy:
            return [], []
        classifiers = [
            each
            for each in tallies
            if each.scorer.metric.figure
            and (limits.gates_accuracy or _chooses_a_class(self._outputs[each.scorer.metric.output]))
        ]
        if suspects := [each for each in classifiers if each.trials and not each.fault]:
            return suspects, [self._suspect(suspects[0], has_rival)]
        faults = [each.fault for each in (*classifiers, *tallies) if each.fault]
        cause = label_fault or (str(faults[0]) if faults else None)
        is_contrary = (
            any(each.fault and each.fault.is_contrary for each in classifiers) and self._labels_decide
        )
        if cause and (is_contrary or limits.gates_accuracy or (spec.label_key and classifiers)):
            raise CalibrantError("label_mismatch", cause)
        if not cause and spec.label_key and not self._facts.were_seen and not any(t.trials for t in tallies):
            raise CalibrantError(
                "label_mismatch", f'label_key is "{spec.label_key}", but no sample has such a label'
            )
        if not cause and self._facts.were_seen:
            cause = (
                "they fit no output as classes, tokens, a transcript or a mask; give a metric that reads them"
            )
        elif not cause and classifiers and (folders := self._facts.unused_folders):
            cause = f"if folders such as {listing(folders, 2)} are the classes, set label_key: folder"
        return [], [Problem(code="labels_unused", message=f"no labels are used: {cause}")] * bool(cause)

    @property
    def _labels_decide(self) -> bool:
        return not self._limits.sets_limit or bool(self._spec.baseline or self._spec.promote)

    def _suspect(self, tally: TaskTally, has_rival: bool) -> Problem:
        problem = tally.suspicion
        if self._labels_decide and not has_rival:
            raise CalibrantError(problem.code, problem.message)
        return problem


def _has_one_decision(output: OutputSpec) -> bool:
    sizes = [size for size in (output.shape or ())[1:] if size != 1]
    return output.entries_axis is None and len(sizes) <= output.dtype.startswith("float")


def _chooses_a_class(output: OutputSpec) -> bool:
    """One number may as well be a measurement, and many an embedding."""
    is_float = output.dtype.startswith("float")
    return not is_float or (any(size != 1 for size in (output.shape or ())[1:]) and not is_embedding(output))
