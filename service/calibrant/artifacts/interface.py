"""What a deployer's code relies on in an engine, and how that differs from one job to another."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from calibrant.manifest import Engine, Manifest

_AMPERE = 80
Profiles = Sequence[Mapping[str, Mapping[str, list[int]]]]  # By input, its min, opt and max.


def changed_tensors(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Each has the `inputs` and `outputs` of a manifest's provenance."""
    for kind in ("input", "output"):
        old, new = ({each["name"]: each for each in job.get(f"{kind}s", [])} for job in (before, after))
        for name in old | new:
            if name not in old or name not in new:
                yield f'{kind} "{name}" is {"gone" if name in old else "new"}'
            elif not _is_alike(old[name], new[name]):
                yield f'{kind} "{name}" was {_shown(old[name])} and is {_shown(new[name])}'


def profiles_of(engines: Sequence[Engine]) -> Profiles:
    """With parts, each input is named PART/INPUT."""
    by_part = {
        each.part: each.details["profiles"] for each in reversed(engines) if "profiles" in each.details
    }
    if None in by_part:
        return list(by_part[None])
    return [
        {f"{part}/{name}": ends for part, own in zip(by_part, row, strict=True) for name, ends in own.items()}
        for row in zip_longest(*by_part.values(), fillvalue={})
    ]


def narrowed_profiles(before: Profiles, after: Profiles) -> Iterator[str]:
    """Deployers choose a profile by its number, so each has to take all that it took."""
    for number, old in enumerate(before):
        if number >= len(after):
            yield f"profile {number + 1} is gone"
            continue
        for name, was in old.items():
            now = after[number].get(name, was)
            ends = zip(now["min"], was["min"], was["max"], now["max"], strict=False)
            if not all(low <= least and most <= high for low, least, most, high in ends):
                yield (
                    f'profile {number + 1} took "{name}" from {was["min"]} to {was["max"]}, '
                    f"and takes it from {now['min']} to {now['max']}"
                )


def dropped_engines(before: Manifest, after: Manifest) -> list[str]:
    """An engine loads only with its own version of its runtime."""
    offered = [each for each in after.engines if each.path]
    lost = (each for each in before.engines if each.path and not any(_serves(new, each) for new in offered))
    return list(
        dict.fromkeys(f"{each.gpu} ({each.target}, {each.runtime} {each.runtime_version})" for each in lost)
    )


def _serves(new: Engine, old: Engine) -> bool:
    def needs(engine: Engine) -> tuple[object, ...]:
        system = engine.runtime == "tensorrt" and (engine.os, engine.details.get("architecture"))
        return engine.runtime, engine.runtime_version, system

    is_portable, was_portable = (
        each.details.get("hardware_compatibility") == "ampere_plus" for each in (new, old)
    )
    fits = int(old.target[2:]) >= _AMPERE if is_portable else new.target == old.target and not was_portable
    return fits and needs(new) == needs(old)


def _is_alike(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """The names of dynamic axes mean nothing to a caller, and an unknown rank is no evidence."""
    is_known = old["shape"] is not None and new["shape"] is not None
    return _shown(old) == _shown(new) if is_known else bool(old["dtype"] == new["dtype"])


def _shown(tensor: Mapping[str, Any]) -> str:
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in tensor["shape"] or ())
    return f"{tensor['dtype']} [{sizes}]"
