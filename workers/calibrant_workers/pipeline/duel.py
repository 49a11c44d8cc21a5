"""Running a champion's graphs beside a job's, each fed as its own callers feed it."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from calibrant.manifest import Engine, Manifest
from calibrant.store.preprocessing import changed_preprocessing, compact_inputs_of, preprocess_of
from calibrant.store.succession import is_same_model
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch, take
from calibrant_workers.evaluation.challenge import Ruling, Showing, contest, showing
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import Simulation
from calibrant_workers.graph.files import load_model
from calibrant_workers.pipeline.champion import calling
from calibrant_workers.pipeline.earlier_job import graph_name, published_model
from calibrant_workers.pipeline.samples import evaluation_samples, metric_config, read_shards
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import StoredModel, Task

_ALIKE_DB = 20
_NEEDS_LABELS = "give eval_data with labels, and for an uncommon task a metric"


class Duel:
    """The truth is the labels; or the float model, if both have the same; or else the champion's answers."""

    def __init__(self, task: Task, state: FlowState, champion: Manifest) -> None:
        self._task, self._state, self._champion = task, state, champion
        self._is_fed_alike = not any(changed_preprocessing(champion.provenance, calling(task, state.plan)))
        self._is_same = self._is_fed_alike and is_same_model(state.plan.provenance, champion.provenance)
        self._own = functools.cache(self._own_showing)
        self._unlike_db: float | None = None
        self.rulings = [ruling for pair in self._pairs() for ruling in self._rule(*pair)]

    @property
    def doubt(self) -> str | None:
        """Why the job is not shown to be as good."""
        if self._is_same:  # Then only calibration differs, which its own gate has judged.
            return next((each.words for each in self.rulings if not each.figure.passed), None)
        if doubt := next(filter(None, (each.doubt for each in self.rulings)), None):
            return doubt
        if self._unlike_db is not None:
            return f"its outputs differ from that job's, at {self._unlike_db:.1f} dB; {_NEEDS_LABELS}"
        return None if self.rulings or self._is_fed_alike else f"nothing compares them; {_NEEDS_LABELS}"

    def _rule(self, theirs: StoredModel, own: StoredModel) -> Iterable[Ruling]:
        limits, ours = self._task.spec.quality, self._own(own.model_dump_json())
        if self._is_same:
            return contest(self._showing(theirs, self._run(theirs)), ours, limits)
        if ours.labelled.figures:
            runs = self._run(theirs) if self._is_fed_alike else self._run_as_in_production(theirs)
            return contest(self._showing(theirs, runs), ours.labelled, limits)
        if not self._is_fed_alike:
            return []
        comparison = Comparison(metric_config(self._task, self._state))
        for (batch, truth), (_, actual) in zip(self._run(theirs), self._run(own), strict=True):
            comparison.add(replace(batch, outputs=truth, truths={}), actual)
        # Only a certain task's figure speaks for a whole output.
        if not self._has_task and (db := comparison.sqnr_db or 0) < _ALIKE_DB:
            self._unlike_db = db
        return contest(*showing(own.name, comparison).against_baseline(theirs.name), limits)

    @property
    def _has_task(self) -> bool:
        limits, defaults = self._task.spec.quality, self._state.plan.default_limits
        return bool(limits.metrics or limits.max_baseline_drop is not None or (defaults and defaults.drops))

    def _own_showing(self, stored: str) -> Showing:
        model = StoredModel.model_validate_json(stored)
        return self._showing(model, self._run(model))

    def _showing(self, model: StoredModel, runs: Iterable[tuple[ReferenceBatch, Arrays]]) -> Showing:
        comparison = Comparison(metric_config(self._task, self._state))
        for batch, actual in runs:
            comparison.add(batch, actual)
        return showing(model.name, comparison)

    def _simulation(self, model: StoredModel) -> Simulation:
        task = self._task
        return Simulation(load_model(task.fetch_model(model)), task.settings, task.scratch)

    def _run(self, model: StoredModel) -> Iterator[tuple[ReferenceBatch, Arrays]]:
        return self._simulation(model).run(evaluation_samples(self._task, self._state))

    def _run_as_in_production(self, model: StoredModel) -> Iterator[tuple[ReferenceBatch, Arrays]]:
        """The same draw, read again. Only figures on labels count, so it is its own float model."""
        task, state, known = self._task, self._state, self._champion.provenance
        source = state.evaluation or state.calibration
        assert source is not None
        options = task.spec.model_copy(
            update={"preprocess": preprocess_of(known), "inputs": compact_inputs_of(known)}
        )
        drawn = read_shards(task, state, source, state.reference_drawn, state.plan.labels, options)
        outputs = next(iter(evaluation_samples(task, state))).outputs
        batches = (replace(each, outputs=outputs) for each in take(drawn, sum(state.reference_samples), None))
        for batch, actual in self._simulation(model).run(batches):
            yield replace(batch, outputs=actual), actual

    def _pairs(self) -> list[tuple[StoredModel, StoredModel]]:
        """For each engine, the graph of the champion's most like it, and its own."""
        state, champion = self._state, self._champion
        graphs = {
            each.model.name: each.model
            for graph in state.graphs.values()
            for each in (graph, *graph.variants.values())
        }
        theirs = [engine for engine in champion.engines if engine.path]
        names: set[tuple[str, str]] = set()
        for engine in (each for each in state.engines if each.path):
            rival = max(theirs, key=functools.partial(_likeness, engine))
            names.add(
                (rival.details.get("graph") or graph_name(champion, rival.precision), engine.details["graph"])
            )
        if not names:
            passed = next(graph for graph in state.graphs.values() if graph.quality.passed is not False)
            names.add((graph_name(champion, theirs[0].precision), passed.model.name))
        return [(published_model(champion, old), graphs[new]) for old, new in sorted(names)]


def _likeness(one: Engine, other: Engine) -> tuple[bool, ...]:
    return one.target == other.target, one.runtime == other.runtime, one.precision == other.precision
