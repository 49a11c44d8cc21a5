"""Fitting a job's task metrics to its model and labels, and trying its whole gate on a few samples."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from calibrant.errors import CalibrantError
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec import JobSpec
from calibrant.spec.metrics import Metric
from calibrant.spec.parsing import nearest
from calibrant.spec.quality import Quality
from calibrant.system.settings import Settings
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.gate import judge
from calibrant_workers.evaluation.labels.charset import METADATA_KEY, one_a_line, read_charset
from calibrant_workers.evaluation.labels.files import read_bytes
from calibrant_workers.evaluation.labels.finding import InShards, LabelPlace, LabelPlan, Labels, no_label
from calibrant_workers.evaluation.labels.folders import ClassFolders
from calibrant_workers.evaluation.labels.lists import OrderedList
from calibrant_workers.evaluation.labels.yolo import OwnClasses, YoloBoxes
from calibrant_workers.evaluation.metrics.base import JOB_LABELS, LabelError, PlannedMetric, Signature
from calibrant_workers.evaluation.metrics.choosing import scorer_for
from calibrant_workers.evaluation.metrics.ranking import ranks_vectors
from calibrant_workers.evaluation.probing import Probe
from calibrant_workers.evaluation.scoring import Comparison, MetricConfig
from calibrant_workers.planning.class_labels import job_labels
from calibrant_workers.planning.data import is_picture
from calibrant_workers.planning.implied_metrics import ImpliedMetrics, LabelFacts
from calibrant_workers.planning.metric_defaults import shown_by_model, with_void
from calibrant_workers.planning.survey import Survey
from calibrant_workers.shards.batch import Batch
from calibrant_workers.shards.errors import UnreadableShard
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.wording import listing

_TRIED_SHARDS = 3


@dataclass(frozen=True)
class Measures:
    metrics: list[PlannedMetric]  # The spec's own.
    labels: LabelPlan
    facts: LabelFacts
    transcripts: LabelPlan | None = None


class MetricSurvey:
    def __init__(
        self, survey: Survey, spec: JobSpec, sources: Sources, settings: Settings, scratch: Path
    ) -> None:
        self._survey, self._spec, self._sources, self._scratch = survey, spec, sources, scratch
        self._settings = settings.replace(device="cpu")
        self._data = survey.eval_data if spec.eval_data else survey.data
        self._reader = (
            ShardReader(
                survey.inputs, spec.reading_with(survey.preprocess), traces=True, group=spec.quality.group
            )
            if self._data.shards
            else None
        )

    def plan(self) -> Measures:
        survey, limits = self._survey, self._spec.quality
        self._check_names()
        self._facts, self._own_place = job_labels(survey, self._spec, self._sources, self._scratch)
        tried = list(self._first_batches()) if limits.metrics or limits.gates_top1 else []
        plan = LabelPlan(places={JOB_LABELS: self._own_place}, group=limits.group)
        if not tried:
            return Measures(
                [self._fitted(each, survey.signature, None) for each in limits.metrics], plan, self._facts
            )
        probe = Probe(survey.model, self._settings, self._scratch)
        runs = list(probe.run(ReferenceBatch(each.arrays, each.samples, each.padding) for _, each in tried))
        metrics = [
            self._fitted(metric, survey.signature.as_run(runs[0]), runs[0]) for metric in limits.metrics
        ]
        self._require_pairs_read_right(runs[0])
        places = dict(self._places(metrics, [batch for _, batch in tried], runs[0]))
        plan = self._with_every_label(plan.replace(places=plan.places | places))
        labels = Labels(plan, self._sources, self._scratch)
        labelled = [
            replace(labels.attach([shard], batch), outputs=run.outputs, parts=run.parts)
            for (shard, batch), run in zip(tried, runs, strict=True)
        ]
        metrics = [
            with_void(metric, (label for each in labelled for label in each.truths.get(number, ())))
            for number, metric in enumerate(metrics)
        ]
        implied = ImpliedMetrics(
            self._spec, survey.signature, survey.model.metadata_props, self._facts, labelled[0]
        )
        comparison = Comparison(MetricConfig(survey.signature, limits, implied.candidates(metrics)))
        for batch in labelled:
            comparison.add(batch, batch.outputs)
        # A few samples show whether a limit can have a figure, but not whether there is anything to count.
        if (report := comparison.report(self._spec.main_precision, with_intervals=False)).measured:
            may_have_labels = limits.gates_accuracy and (self._facts.were_seen or self._spec.label_key)
            judge(report, Quality() if may_have_labels else limits.model_copy(update={"metrics": []}))
        return Measures(metrics, plan, self._facts)

    def transcripts(self, metric: Metric) -> LabelPlan:
        """Of an encoder's samples, for the metric of all parts together. Each has to have its own."""
        origins = [origin for _, batch in self._first_batches() for origin in batch.origins]
        keys, steps = list(metric.label_keys(self._spec.label_key)), self._survey.preprocess
        place = LabelPlace(spec=metric, keys=keys, example=origins[0].name, encoding=steps and steps.encoding)
        if metric.labels:
            place = place.replace(files=self._sources.expand([metric.labels]))
        elif not (len(keys) == 1 or metric.against == "labels" or any(each.labels for each in origins)):
            return LabelPlan()
        plan = self._with_every_label(LabelPlan(places={0: place} if keys or metric.labels else {}))
        labels = Labels(plan, self._sources, self._scratch)
        assert self._reader is not None
        for shard in self._data.shards if metric.labels else ():
            with self._sources.open(shard, self._scratch) as file:
                for batch in self._reader.read(file, shard.name):
                    labels.attach([shard], batch)
        return plan

    def _check_names(self) -> None:
        outputs, inputs = (
            [each.name for each in side] for side in (self._survey.signature.outputs, self._survey.inputs)
        )
        named = [("quality.outputs", name, outputs) for name in self._spec.quality.outputs]
        for metric in self._spec.quality.metrics:
            fields = dict.fromkeys(("output", "boxes", "scores", "classes", "count"), outputs) | {
                "mask": inputs
            }
            named += [
                (f"`{key}` of metric {metric.type}", getattr(metric, key), own) for key, own in fields.items()
            ]
        for field, name, known in named:
            if name is not None and name not in known:
                likeliest_first = sorted(known, key=lambda each: each != nearest(name, known))
                raise CalibrantError(
                    "invalid_spec", f'{field} names "{name}", but the model has {listing(likeliest_first)}'
                )
        pairs = [(metric.type, metric.output or outputs[0]) for metric in self._spec.quality.metrics]
        if twice := next((pair for pair in pairs if pairs.count(pair) > 1), None):
            raise CalibrantError(
                "invalid_spec", f'metric {twice[0]} is given twice for output "{twice[1]}"; keep one'
            )

    def _require_pairs_read_right(self, run: ReferenceBatch) -> None:
        """They were joined or parted by the width that the output declares."""
        signature, steps = self._survey.signature, self._survey.preprocess
        declared, real = (
            ranks_vectors(self._spec.quality.metrics, each.outputs)
            for each in (signature, signature.as_run(run))
        )
        if steps and steps.tokenizer and steps.column[1:] and declared != real:
            cause = "the output's width is not declared, so it is ambiguous whether the model reads pairs"
            raise CalibrantError("metric_mismatch", f"metric ranking: {cause}; export it with that width")

    def _first_batches(self) -> Iterator[tuple[SourceFile, Batch]]:
        shards = self._data.shards
        for shard in shards[:: -(-len(shards) // _TRIED_SHARDS) or 1]:
            assert self._reader is not None
            with (
                suppress(UnreadableShard),
                self._sources.open(shard, self._scratch, whole=False) as file,
                closing(iter(self._reader.read(file, shard.name))) as batches,
            ):
                if batch := next(batches, None):
                    yield shard, batch

    def _fitted(self, metric: Metric, signature: Signature, run: ReferenceBatch | None) -> PlannedMetric:
        output = next(each for each in signature.outputs if metric.output in (None, each.name))
        found = shown_by_model(metric, signature, output, run, self._survey.model.metadata_props)
        charset = one_a_line(self._survey.model.metadata_props.get(METADATA_KEY, "")) * (metric.type == "ctc")
        if metric.charset:
            file = self._sources.pin(metric.charset)
            charset, blank = read_charset(read_bytes(self._sources, file, self._scratch), file)
            found |= {"blank": blank} if blank else {}
        found = {
            key: value
            for key, value in found.items()
            if getattr(metric, key) == Metric.model_fields[key].default
        }
        fitted = PlannedMetric(
            spec=metric, found=found, output=output.name, charset=charset, classes=self._facts.classes
        )
        scorer_for(fitted, signature)
        return fitted

    def _places(
        self, metrics: list[PlannedMetric], batches: list[Batch], run: ReferenceBatch
    ) -> Iterator[tuple[int, LabelPlace]]:
        origins = [origin for each in batches for origin in each.origins]
        arrays = {key for origin in origins for key in origin.labels}
        for number, metric in enumerate(metrics):
            spec, scorer = metric.spec, scorer_for(metric, self._survey.signature)
            scorer.results(run, run.outputs)
            keys = list(spec.label_keys(self._spec.label_key))
            if spec.labels:
                files, classes = self._survey.label_files[spec.labels], getattr(scorer, "classes", None)
                names, steps = self._facts.classes, self._survey.preprocess
                has_keypoints = self._survey.model.metadata_props.get("task") == "pose"
                place = LabelPlace(
                    spec=scorer.spec,
                    files=files,
                    classes=classes,
                    example=origins[0].name,
                    encoding=steps and steps.encoding,
                    own=OwnClasses(names=names.given or names.own, has_keypoints=has_keypoints),
                )
                yield number, place
            elif keys == self._own_place.keys and self._own_place.folders:
                yield number, self._own_place
            elif keys and (arrays & {*keys} or len(keys) == 1 or spec.against == "labels"):
                if not arrays & {*keys} and not self._data.is_raw:  # A table's first rows may be unlabelled.
                    raise no_label(self._data.shards[0].name, LabelError(f'it has no array "{keys[-1]}"'))
                yield number, LabelPlace(spec=spec, keys=keys)

    def _with_every_label(self, plan: LabelPlan) -> LabelPlan:
        """See that each loose picture has a label, and that a list in order has one for each sample."""
        for number, finder in Labels(plan, self._sources, self._scratch).finders.items():
            if isinstance(finder, OrderedList):
                plan = plan.replace(starts=self._starts(len(finder.rows), plan.places[number].files[0].name))
            elif isinstance(finder, YoloBoxes):
                self._require_a_match(finder, plan.places[number])
            elif not isinstance(finder, InShards | ClassFolders):
                for file in filter(is_picture, self._data.files):
                    try:
                        finder.by_name.find(file.name)
                    except LabelError as error:
                        raise no_label(file.name, error) from None
        return plan

    def _require_a_match(self, finder: YoloBoxes, place: LabelPlace) -> None:
        """A picture with no label file has no objects, so labels of another dataset would pass unseen."""
        pictures = [file.name for file in self._data.files if is_picture(file)]
        with suppress(LabelError):
            if pictures and not any(map(finder.file_for, pictures)):
                cause = f"no file is named as a picture is; they are such as {place.files[0].name}"
                raise no_label(pictures[0], LabelError(cause))

    def _starts(self, labels: int, where: str) -> dict[str, int]:
        shards = sorted(self._data.shards, key=lambda shard: shard.name)
        names = [file.name for shard in shards for file in self._data.files_in(shard)]
        by_number = sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        if moved := next((pair for pair in zip(names, by_number, strict=True) if pair[0] != pair[1]), None):
            raise CalibrantError(
                "label_mismatch",
                f"{where} goes by the order of the samples, and it is ambiguous whether {moved[0]} "
                f"comes before {moved[1]}; pad the shards' numbers with zeros, or begin each line with "
                "a file's name",
            )
        starts = [0]
        for end in accumulate(map(self._count, shards)):
            starts.append(end)
            if end > labels:
                break
        if starts[-1] != labels:
            samples = f"{'at least ' * (len(starts) <= len(shards))}{starts[-1]:,}"
            raise CalibrantError(
                "label_mismatch",
                f"{where} has {labels:,} labels, but the evaluation data has {samples} samples; give one "
                "for each, in the order of the shards' names",
            )
        return {shard.uri: start for shard, start in zip(shards, starts, strict=False)}

    def _count(self, shard: SourceFile) -> int:
        assert self._reader is not None
        if is_picture((files := self._data.files_in(shard))[0]):
            return len(files)
        with self._sources.open(shard, self._scratch) as file:
            return self._reader.read(file, shard.name).count()
