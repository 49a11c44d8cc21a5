"""GPU names as people write them, and the compute capabilities they stand for."""

import difflib
import re
from typing import Literal

from calibrant.errors import SpecError

Runtime = Literal["tensorrt", "tensorrt-rtx"]
Precision = Literal["int8", "fp8", "fp16", "fp32"]

_GPUS = {
    70: ("v100",),
    75: ("t4", "rtx20xx", "rtx2060", "rtx2070", "rtx2080"),
    80: ("a100", "a30"),
    86: ("rtx30xx", "rtx3050", "rtx3060", "rtx3070", "rtx3080", "rtx3090", "a10", "a40"),
    89: ("rtx40xx", "rtx4060", "rtx4070", "rtx4080", "rtx4090", "l4", "l40", "l40s"),
    90: ("h100", "h200"),
    120: ("rtx50xx", "rtx5060", "rtx5070", "rtx5080", "rtx5090"),
}
_CAPABILITIES = {name: capability for capability, names in _GPUS.items() for name in names}


def parse_gpu(text: str) -> int:
    """Return a GPU's compute capability as major * 10 + minor: 86 for "RTX 3080", "sm_86" or "8.6"."""
    name = re.sub(r"nvidia|geforce|tesla|[\s_-]", "", text.lower())
    if name in _CAPABILITIES:
        return _CAPABILITIES[name]
    if (number := re.fullmatch(r"(?:sm)?(\d{1,2})\.?(\d)", name)) and int(number[1] + number[2]) in _GPUS:
        return int(number[1] + number[2])
    nearest = difflib.get_close_matches(name, _CAPABILITIES, n=1, cutoff=0)[0]
    raise SpecError("unknown_gpu", f'unknown GPU "{text}"; did you mean "{nearest}"?')
