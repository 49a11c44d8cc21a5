"""100 less the character error rate of greedy CTC decoding: all edits over all reference characters."""

import unicodedata

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import LabelError, Scorer, class_numbers
from calibrant_workers.evaluation.metrics.scores import class_count, decide, divergence

Text = str | list[int]  # Class numbers stand for the characters where no transcript has to be read.


class Ctc(Scorer):
    takes = "scores [N, steps, classes] or [steps, N, classes]"

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Array]:
        rows = self.rows(batch, outputs)
        if rows.ndim != 3 or rows.dtype.kind != "f" or rows.shape[2] < 2:
            raise self.misfit(outputs)
        classes, characters = rows.shape[2], len(self.metric.charset)
        if not -classes <= self.spec.blank < classes:
            raise self.misfit(outputs, f"blank is {self.spec.blank}, but there are {classes} classes")
        if self.spec.charset and not classes - 2 <= characters <= classes:
            raise self.misfit(outputs, f"charset has {characters} characters for {classes} classes")
        self._blank, self._characters = self.spec.blank % classes, self._by_class(classes)
        return list(rows)

    def _by_class(self, classes: int) -> list[str]:
        """PaddleOCR's lists leave out the blank, and a space that comes last."""
        characters = list(self.metric.charset)
        if len(characters) == classes - 2:
            characters.append(" ")
        if len(characters) == classes - 1:
            characters.insert(self.spec.blank % classes, "")
        return characters if len(characters) == classes else []

    def answer(self, result: Array) -> list[int]:
        best = decide(result)
        return [int(each) for each in best[(np.diff(best, prepend=-1) != 0) & (best != self._blank)]]

    def truth(self, label: Array, result: Array) -> Text:
        label = label if label.ndim else label.astype(str)  # A transcript of digits is read as a number.
        if label.dtype.kind not in "US":
            numbers = class_numbers(label.ravel(), class_count(result))
            return [int(each) for each in numbers[(numbers >= 0) & (numbers != self._blank)]]
        if not self._characters:
            raise LabelError("it is text, and nothing says which character each class is; give `charset`")
        text = label.item() if label.size == 1 else None
        if text is None:
            raise LabelError(f"it has {label.size} texts, where one is needed")
        return _tidy(text.decode(errors="replace") if isinstance(text, bytes) else text)

    def count(self, result: Array, truth: Text) -> Array:
        answer = self.answer(result)
        from rapidfuzz.distance import Levenshtein  # Most jobs never need it.

        edits = Levenshtein.distance(self.words(answer) if isinstance(truth, str) else answer, truth)
        return np.array([len(truth) - edits, len(truth)])

    def distance(self, expected: Array, actual: Array) -> float:
        return divergence(expected, actual)

    def words(self, answer: Text) -> str:
        if isinstance(answer, str):
            return answer
        if not self._characters:
            return " ".join(map(str, answer))
        return _tidy("".join(self._characters[number] for number in answer))


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
