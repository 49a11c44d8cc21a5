"""100 less the word error rate, after Whisper's normaliser: all edits over all reference words."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import LabelError, Scorer

TEXT = "text"  # What stands for an output, since only all parts together give it.


class Transcription(Scorer):
    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[str]:
        if outputs[self.metric.output].dtype.kind != "U":
            raise self.misfit(
                outputs, "it decodes through an encoder and a decoder; give their folder as the model"
            )
        return list(outputs[self.metric.output].tolist())

    def answer(self, result: str) -> str:
        return result

    def truth(self, label: Array, result: str) -> str:
        if label.size != 1:
            raise LabelError(f"it has {label.size} values, where one text is needed")
        text = label.item()
        return text.decode(errors="replace") if isinstance(text, bytes) else str(text)

    def count(self, result: str, truth: str) -> Array:
        import jiwer  # Most jobs never need it.

        found = jiwer.process_words(self._normalize(truth), self._normalize(result))
        return np.array([found.hits - found.insertions, len(found.references[0])])

    def distance(self, expected: str, actual: str) -> float:
        right, words = self.count(actual, expected)
        return float((words - right) / max(words, 1))

    def words(self, answer: str) -> str:
        return answer.strip()

    @cached_property
    def _normalize(self) -> Callable[[str], str]:
        from whisper_normalizer.basic import BasicTextNormalizer
        from whisper_normalizer.english import EnglishTextNormalizer

        normalizer = EnglishTextNormalizer() if self.spec.language == "en" else BasicTextNormalizer()
        return lambda text: " ".join(normalizer(text).split())
