"""How ranges are chosen, and how good the result has to be."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from calibrant.record import Options
from calibrant.spec.fields import AsList, Percent
from calibrant.spec.metrics import Metric

_DEFAULT_SQNR_DB = 10
_ALWAYS_WRITTEN = {
    "min_sqnr_db",
    "min_agreement",
    "min_accuracy",
    "outputs",
    "min_quantized_share",
    "samples",
}
_MAX_METRICS = 16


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
    min_sqnr_db: float = _DEFAULT_SQNR_DB
    min_agreement: Percent | None = None
    min_accuracy: Percent | None = None
    outputs: dict[str, Gate] = {}
    min_quantized_share: float = Field(
        0.5, ge=0, le=1, description="Of multiply-adds, when layers stay in FP16"
    )
    samples: int | None = Field(None, ge=1, le=100_000, description="To evaluate; by default 512 or 128 MiB")
    metrics: Annotated[list[Metric], AsList] = Field([], max_length=_MAX_METRICS)
    min_speedup: float | None = Field(None, gt=0, le=100, description="Of each quantized engine, over FP16")
    max_baseline_drop: Percent | None = Field(None, description="The most points under the baseline's")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({metric.group for metric in self.metrics} - {None}) > 1:
            raise ValueError("the samples are drawn by one `group`; give all metrics the same")
        return self

    @property
    def group(self) -> str | None:
        """The array or column whose groups of samples stay whole."""
        return next((metric.group for metric in self.metrics if metric.group), None)

    @property
    def sets_sqnr(self) -> bool:
        """A spec that is written out whole, as a job's record has it, only repeats the default."""
        is_whole = self.model_fields_set >= _ALWAYS_WRITTEN
        return self.min_sqnr_db != _DEFAULT_SQNR_DB or (
            "min_sqnr_db" in self.model_fields_set and not is_whole
        )

    @property
    def sets_limit(self) -> bool:
        """Whether the user asked for anything beyond the default."""
        return self.sets_sqnr or self.gates_task or self._sets("min_sqnr_db", *self.outputs.values())

    @property
    def gates_task(self) -> bool:
        return self.gates_top1 or any(metric.has_limit for metric in self.metrics)

    @property
    def gates_top1(self) -> bool:
        return self.gates_accuracy or self._sets("min_agreement", self, *self.outputs.values())

    @property
    def gates_accuracy(self) -> bool:
        return self._sets("min_accuracy", self, *self.outputs.values())

    @staticmethod
    def _sets(limit: str, *gates: Options) -> bool:
        return any(getattr(gate, limit) is not None for gate in gates)


class Search(Options):
    max_candidates: int = Field(32, ge=1, le=1000, description="The most whole-model candidates `auto` tries")
    samples: int | None = Field(None, ge=1, le=10_000, description="Calibration samples that tune the layers")
