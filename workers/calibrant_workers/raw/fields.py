"""Refusing the fields of `preprocess` that a job's data gives nothing to do."""

from collections.abc import Collection

from calibrant.errors import CalibrantError
from calibrant.spec.data import Preprocess

_SCALING = {"config", "scale", "mean", "std"}
_LENGTHS = {"max_length", "padding"}
_SIZES = {"size", "resize", "shorter_side", "longer_side", "stretch_to", "multiple_of", "rounding"}
_FIELDS = {
    "pictures": _SCALING
    | _SIZES
    | {"interpolation", "antialias", "anchor", "fill", "background", "channels", "layout"},
    "sound": _SCALING | _LENGTHS | {"sample_rate", "normalize", "log_mel"},
    "text": _LENGTHS | {"tokenizer", "first_position"},
    "tables": {"column", "encoding"},
    "label lists": {"encoding"},
}


def refuse_idle_fields(steps: Preprocess, kinds: Collection[str]) -> None:
    """Not done as a spec is read, since stored ones have to open and only the data shows its kind."""
    applied = {name for kind in kinds for name in _FIELDS[kind]}
    if not (idle := [name for name in steps.given if name not in applied]):
        return
    data = (
        " and ".join(kind for kind in kinds if "encoding" not in _FIELDS[kind])
        or "arrays, which are fed as they are"
    )
    meant = [kind for kind, fields in _FIELDS.items() if fields & {*idle}]
    raise CalibrantError(
        "invalid_preprocess",
        f"the data is {data}, but preprocess has {', '.join(idle)}, for {' or '.join(meant)}; "
        f"remove {'those' if idle[1:] else 'it'}, or give such data",
    )
