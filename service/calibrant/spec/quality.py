"""How ranges are chosen, and how good the result has to be."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from calibrant.record import Options

Percent = Annotated[float, Field(ge=0, le=100)]


def _check_method(text: str) -> str:
    method = text.strip().lower()
    if method in ("auto", "max", "mse", "entropy"):
        return method
    percentile = re.fullmatch(r"percentile(?::(\d+(?:\.\d+)?))?", method)
    if percentile and 0 < (level := float(percentile[1] or 99.99)) <= 100:
        return f"percentile:{level:.12g}"
    raise ValueError(
        f'unknown method "{text}"; use auto, max, mse, entropy or percentile:P with P above 0 and up to 100'
    )


Method = Annotated[str, AfterValidator(_check_method)]


class Gate(Options):
    """Limits for one output; a limit left out is the job's."""

    min_sqnr_db: float | None = None
    min_agreement: Percent | None = None
    min_accuracy: Percent | None = None


class Quality(Options):
    min_sqnr_db: float = 10
    min_agreement: Percent | None = None
    min_accuracy: Percent | None = None
    outputs: dict[str, Gate] = {}
    min_quantized_share: float = Field(0.5, ge=0, le=1, description="Of multiply-adds, for recovery")
    samples: int | None = Field(None, ge=1, le=100_000, description="To evaluate; by default 512 or 128 MiB")


class Search(Options):
    max_candidates: int = Field(32, ge=1, le=1000, description="The most whole-model candidates `auto` tries")
    samples: int = Field(256, ge=1, le=10_000, description="Calibration samples that tune the layers")
