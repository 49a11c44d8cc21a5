"""Greedy decoding with a job's graphs, as they are simulated, beside its float model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.manifest import QualityReport
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.changes import MostChanged
from calibrant_workers.evaluation.default_limits import default_limits, with_defaults
from calibrant_workers.evaluation.gate import Verdict, judge
from calibrant_workers.evaluation.generation import transcription_of
from calibrant_workers.evaluation.generator import Generator
from calibrant_workers.evaluation.labels.files import read_bytes
from calibrant_workers.evaluation.metrics.base import PlannedMetric, Signature
from calibrant_workers.evaluation.metrics.transcription import TEXT, Transcription
from calibrant_workers.evaluation.scoring import BatchScores
from calibrant_workers.evaluation.simulation import open_model, simulated
from calibrant_workers.evaluation.task_tally import TaskTally
from calibrant_workers.graph.files import load_model
from calibrant_workers.inference.session import batches_and_threads
from calibrant_workers.pipeline.samples import read_shards
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import StoredModel, Task
from calibrant_workers.report.samples import ChangedSample, show
from calibrant_workers.thread_pool import in_order

_DEFAULT_SAMPLES = 128
_PROMPT_TOKENS, _NEW_TOKENS = 16, 16


class Decoding:
    """Models are given in the order of `parts`."""

    def __init__(self, task: Task, parts: Sequence[FlowState]) -> None:
        assert parts[0].plan.generation is not None
        self._task, self._parts, self._generation = task, parts, parts[0].plan.generation
        self._float = [each.plan.model for each in parts]
        self._texts: dict[str, list[str]] = {}

    def transcribed(
        self, models: Sequence[StoredModel], report: QualityReport
    ) -> tuple[Verdict, list[ChangedSample]]:
        """Add the transcription metric to `report`, and hold it to the job's limits."""
        limits, (starts, expected) = self._task.spec.quality, self._of_float
        spoken = Counter(
            name for name, token in self._generation.languages.items() for each in starts if token in each
        )
        # A recogniser that knows no languages is one for English.
        usual = "en" if "input_features" in self._samples[0].inputs else None
        spec = transcription_of(self._task.spec)
        language = spec.language or next((name for name, _ in spoken.most_common(1)), usual)
        metric = PlannedMetric(spec=spec, output=TEXT, found={"language": language})
        scorer = Transcription(metric, Signature([], []))
        tally, of_float = (TaskTally(scorer, closely=False) for _ in range(2))
        changed = MostChanged(scorer)
        for batch, wanted, got in zip(self._samples, expected, self._transcripts(models), strict=True):
            batch = replace(batch, outputs={TEXT: np.array([wanted])})
            of_float.add(batch, batch.outputs, batch.truths.get(0))
            changed.add(
                batch, BatchScores([], [tally.add(batch, {TEXT: np.array([got])}, batch.truths.get(0))])
            )
        if of_float.is_by_chance:
            raise CalibrantError(of_float.suspicion.code, of_float.suspicion.message)
        results = [result] if (result := tally.result(with_interval=True)) else []
        defaults = None if limits.sets_limit else default_limits([(each.type, each) for each in results])
        if defaults:  # Each part has met its own.
            defaults = defaults.replace(min_sqnr_db=limits.min_sqnr_db)
        own = limits.model_copy(update={"metrics": [spec]})
        verdict = judge(report.replace(metrics=results, samples=len(expected)), with_defaults(own, defaults))
        return verdict, [show(each, scorer, report.precision) for each in changed.changes]

    def continued(
        self, models: Sequence[StoredModel], shown: list[ChangedSample], precision: str
    ) -> list[ChangedSample]:
        """Give each of these samples its first words, and how both models go on from them."""
        state, names = self._parts[0], {each.name for each in shown}
        texts = {
            batch.names[0]: ids[0].tolist()
            for batch in self._draw(state.reference_drawn)
            if batch.names[0] in names and (ids := batch.inputs.get("input_ids")) is not None and ids.size > 1
        }
        prompts = {name: ids[: min(len(ids) // 2 + 1, _PROMPT_TOKENS)] for name, ids in texts.items()}

        def go_on(generator: Generator, prompt: list[int]) -> str:
            return self._words(generator.continuation(prompt, {}, _NEW_TOKENS))

        columns = {"Prompt": [self._words(each) for each in prompts.values()]}
        for whose, own in {"Float": self._float, precision.upper(): models}.items() if prompts else ():
            columns[whose] = self._each(own, go_on, list(prompts.values()))
        rows = {
            name: {whose: each[row] for whose, each in columns.items()} for row, name in enumerate(prompts)
        }
        return [each.replace(texts=rows[each.name]) for each in shown if each.name in rows]

    @cached_property
    def _samples(self) -> list[ReferenceBatch]:
        return self._draw(self._task.spec.quality.samples or _DEFAULT_SAMPLES)

    def _draw(self, samples: int) -> list[ReferenceBatch]:
        state = self._parts[0]
        source = state.evaluation or state.calibration
        assert source is not None
        return list(read_shards(state.own(self._task), state, source, samples, state.plan.transcripts))

    @cached_property
    def _of_float(self) -> tuple[list[list[int]], list[str]]:
        """Each sample's first tokens, so that every model is told the same language, and its text."""
        found = self._each(self._float, self._transcribe, [(each, None) for each in self._samples])
        return [start for start, _ in found], [text for _, text in found]

    def _transcripts(self, models: Sequence[StoredModel]) -> list[str]:
        if (key := repr(models)) not in self._texts:
            samples = list(zip(self._samples, self._of_float[0], strict=True))
            self._texts[key] = [text for _, text in self._each(models, self._transcribe, samples)]
        return self._texts[key]

    def _transcribe(
        self, generator: Generator, sample: tuple[ReferenceBatch, list[int] | None]
    ) -> tuple[list[int], str]:
        known = generator.encode(sample[0].inputs)
        start = sample[1] or generator.start(known)
        return start, self._words(generator.continuation(start, known, self._generation.context - len(start)))

    def _each(
        self, models: Sequence[StoredModel], work: Callable[[Generator, Any], Any], items: list[Any]
    ) -> list[Any]:
        task, names = self._task, [each.plan.part or self._generation.prompt for each in self._parts]
        sessions: Mapping[str, Any] = {
            name: open_model(
                simulated(load_model(task.fetch_model(model)), task.settings), task.settings, task.scratch
            )
            for name, model in zip(names, models, strict=True)
        }
        inputs = {name: each.plan.inputs for name, each in zip(names, self._parts, strict=True)}
        generator, results = Generator(self._generation, inputs, sessions.__getitem__), []
        for result in in_order(partial(work, generator), items, batches_and_threads(task.settings)[0]):
            results.append(result)
            task.progress(len(results) / len(items))
        return results

    def _words(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    @cached_property
    def _tokenizer(self) -> Any:
        from calibrant_workers.raw.text import open_tokenizer  # Most jobs never need its library.

        file = self._generation.tokenizer
        assert file is not None
        return open_tokenizer(read_bytes(self._task.sources, file, self._task.scratch), file.name)[1]
