"""The number of the class that a word, or a folder's name, stands for."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from calibrant.record import Record
from calibrant_workers.wording import listing

_METADATA_KEYS = ("id2label", "names", "class_names")
_ADVICE = "give class_names, in the order of the model's classes"


class ClassNameError(Exception):
    pass


class ClassNames(Record):
    given: list[str] = []  # By the spec.
    own: list[str] = []  # By the model.
    folders: list[str] = []  # Of the evaluation samples, if those are their labels.
    calibration_folders: list[str] = []

    def numbers(self, classes: int | None) -> dict[str, int]:
        """By each name's `key`. Empty where nothing names the classes."""
        if self.given and classes and len(self.given) != classes:
            raise ClassNameError(f"class_names has {len(self.given)} names for the model's {classes} classes")
        named = _numbered(self.given or self.own)
        if self.given or not self.folders or all(key(each) in named for each in self.folders):
            return named
        return self._by_folder(classes)

    def _by_folder(self, classes: int | None) -> dict[str, int]:
        """Training numbers folders in sorted order, which shows only where every class has one."""
        own = sorted(self.folders)
        if len({*map(key, own)}) < len(own):
            raise ClassNameError(f"some of the folders {listing(own)} differ only in spelling; join them")
        others = [each for each in self.calibration_folders if key(each) not in map(key, own)]
        are_classes = len(others) < len(self.calibration_folders)  # And not months, say.
        names = own if len(own) == classes or not are_classes else sorted([*own, *others])
        is_whole = len(names) == (classes or max(len(names), 2))
        if all(map(str.isdecimal, names)):
            if not is_whole:
                return {key(each): int(each) for each in names}
            if names != sorted(names, key=int):
                raise ClassNameError(
                    f"the folders may be numbered by their names or in sorted order; {_ADVICE}"
                )
        if not is_whole:
            raise ClassNameError(
                f"the model has {classes or 'several'} classes, and there are folders for {len(names)} "
                f"({listing(names, 3)}); give each class a folder, or {_ADVICE}"
            )
        return {key(name): number for number, name in enumerate(names)}


def key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def unknown_name(word: str, numbers: Mapping[str, int]) -> str:
    if not numbers:
        return f'it is the word "{word[:100]}", and nothing says which class that is; {_ADVICE}'
    return f'"{word[:100]}" is not the name of one class, as {listing(list(numbers), 3)} are; {_ADVICE}'


def _numbered(names: list[str]) -> dict[str, int]:
    """ImageNet's classes list their synonyms. A name that two classes share stands for neither."""
    pairs = {
        (key(each), number) for number, name in enumerate(names) for each in (name, *name.split(", ")) if each
    }
    counts = Counter(name for name, _ in pairs)
    return {name: number for name, number in sorted(pairs, key=lambda pair: pair[::-1]) if counts[name] == 1}


def in_metadata(metadata: Mapping[str, str]) -> list[str]:
    """As JSON, or in Python's notation, which Ultralytics writes."""
    for text in filter(None, map(metadata.get, _METADATA_KEYS)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return in_order(ast.literal_eval(text))
    return []


def in_json(text: str) -> list[str]:
    """A list, or an `id2label` alone or in a Hugging Face config. Raises ValueError or TypeError."""
    found = json.loads(text)
    return in_order(found.get("id2label", found) if isinstance(found, dict) else found)


def in_order(names: Any) -> list[str]:
    if isinstance(names, dict):
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number.get(number) for number in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
        raise ValueError(names)
    return names
