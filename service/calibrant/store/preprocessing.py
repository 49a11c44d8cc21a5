"""How a job's callers prepare its inputs, which is as much its interface as their shapes are."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from calibrant.spec.data import CompactInput, Preprocess

# Where the samples come from, and how they are batched, is nothing to a caller.
_INCIDENTAL = {"column", "encoding", "max_length", "padding"}
_AS_THE_MODEL_HAS = {"size", "layout"}


def preprocess_of(provenance: Mapping[str, Any]) -> Preprocess | None:
    """None for a job that was given tensors. An earlier release recorded only the spec's own words."""
    fields = provenance.get("preprocess", provenance.get("spec", {}).get("preprocess"))
    return None if fields is None else Preprocess.model_validate(fields)


def compact_inputs_of(provenance: Mapping[str, Any]) -> dict[str, CompactInput]:
    given = provenance.get("compact_inputs", provenance.get("spec", {}).get("inputs", {}))
    return {name: CompactInput.model_validate(each) for name, each in given.items()}


def changed_preprocessing(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    old_inputs, new_inputs = compact_inputs_of(before), compact_inputs_of(after)
    for name in old_inputs.keys() & new_inputs.keys():
        yield from _changes(f"inputs.{name}", dict(old_inputs[name]), dict(new_inputs[name]))
    # An earlier release kept only the address of a config or a tokenizer, so then addresses are compared.
    by_address = any("preprocess" not in each and _has_files(each) for each in (before, after))
    jobs = [{"spec": each.get("spec", {})} if by_address else each for each in (before, after)]
    old, new = (preprocess_of(each) or (None if "preprocess" in each else Preprocess()) for each in jobs)
    if old is None or new is None:
        return
    was, now = _effective(old, jobs[0]), _effective(new, jobs[1])
    unsaid = {field for field in _AS_THE_MODEL_HAS if None in (was[field], now[field])}
    yield from _changes("preprocess", {key: was[key] for key in was.keys() - unsaid - _INCIDENTAL}, now)


def _has_files(provenance: Mapping[str, Any]) -> bool:
    return bool((steps := preprocess_of(provenance)) and steps.sources)


def _effective(steps: Preprocess, provenance: Mapping[str, Any]) -> dict[str, Any]:
    channels = "bgr" if steps.channels == "bgr" else "rgb or grey"
    return dict(steps) | {
        "channels": channels,
        "tokenizer": provenance.get("tokenizer_sha256", steps.tokenizer),
    }


def _changes(where: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for field, old in sorted(before.items()):
        if not _is_same(old, new := after[field]):
            is_file = field in ("tokenizer", "config")
            yield f"{where}.{field} " + ("is another" if is_file else f"was {old} and is {new}")


def _is_same(old: Any, new: Any) -> bool:
    if (
        isinstance(old, list) and isinstance(new, list) and old and new
    ):  # One number stands for every channel.
        count = max(len(old), len(new))
        return all(_is_same(old[n % len(old)], new[n % len(new)]) for n in range(count))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-3)
    return bool(old == new)
