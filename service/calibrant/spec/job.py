"""The fields of a job."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from calibrant.spec.build import BuilderOptions, Target
from calibrant.spec.data import DataOptions
from calibrant.spec.quality import Method, Quality, Search
from calibrant.spec.shapes import Profile
from calibrant.targets import Precision, Runtime

__all__ = ["Export", "JobSpec", "Target"]

Export = Literal["trt-cache", "ort-table", "triton"]


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


Strings = Annotated[list[str], BeforeValidator(_as_list)]


class JobSpec(DataOptions):
    name: str | None = None
    model: str
    model_files: dict[str, str] = Field({}, description="Where external weights are, if not beside the model")
    data: Strings = []
    eval_data: Strings = []
    calib: str | None = Field(None, description="A TensorRT calibration cache to take the scales from")
    precision: Precision = "int8"
    method: Method = "auto"
    observe: Literal["quantized", "all"] = "quantized"
    keep_float: Strings = []
    quality: Quality = Quality()
    search: Search = Search()
    targets: list[Target] = []
    runtime: Runtime | None = None
    profiles: list[Profile] = []
    builder: BuilderOptions = BuilderOptions()
    exports: list[Export] = []
    labels: dict[str, str] = {}
    webhook: str | None = None
    deadline_seconds: float = Field(86_400, gt=0)

    @property
    def precisions(self) -> set[Precision]:
        """Every precision that the job has to write a graph for."""
        return {target.precision or self.precision for target in self.targets} or {self.precision}
