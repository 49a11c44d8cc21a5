"""The fields of a job."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from calibrant.errors import SpecError
from calibrant.hardware.targets import QUANTIZED, Precision, Runtime, WantedPrecision, candidates
from calibrant.spec import uris
from calibrant.spec.build import BuilderOptions, Target, check_targets
from calibrant.spec.data import DataOptions
from calibrant.spec.fields import AnyCase, AsList, AsText, AsWords, Source, Text
from calibrant.spec.names import check_alias, check_name, name_from_location
from calibrant.spec.quality import Method, Quality, Search
from calibrant.spec.shapes import Profile
from calibrant.system import limits
from calibrant.system.paths import side_file_path

__all__ = ["Export", "JobSpec", "Target"]

Export = Literal["trt-cache", "ort-table", "triton"]


def _check_label_key(key: str) -> str:
    if not re.fullmatch(r"\w[\w./-]{0,127}", key):
        raise ValueError("a label's key has up to 128 letters, digits, dots, dashes, slashes and underscores")
    return key


def _check_webhook(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\s\\\x00-\x1f]", url):
        raise ValueError("a webhook is an http:// or https:// URL")
    if parts.username is not None or parts.port == 0:
        raise ValueError("a webhook's URL takes a host and perhaps a port, but no user name or password")
    return url


def _check_alias(text: str, info: ValidationInfo) -> str:
    try:
        return check_alias(text)
    except SpecError as error:
        raise SpecError(error.code, f"{info.field_name}: {error}") from None


Shards = Annotated[list[Source], AsList]
Alias = Annotated[str, AfterValidator(_check_alias)]
LabelKey = Annotated[Text, AfterValidator(_check_label_key)]
LabelValue = Annotated[str, Field(max_length=256), AsText]


class JobSpec(DataOptions):
    name: Annotated[Text, AfterValidator(check_name)] | None = Field(
        None, description="What deployers ask for; by default, from the model's file name"
    )
    model: Source
    model_files: dict[Annotated[str, AfterValidator(side_file_path)], Source] = Field(
        {}, description="Where external weights are, if not beside the model"
    )
    data: Shards = []
    eval_data: Shards = []
    calib: Source | None = Field(None, description="A TensorRT calibration cache to take the scales from")
    class_names: Annotated[list[Text], Field(max_length=limits.MAX_CLASSES)] | Source | None = Field(
        None, description="For labels that are words: a list, or a file of them"
    )
    precision: Annotated[WantedPrecision, AnyCase] | None = Field(
        None, description="By default INT8 where that is worth having, and otherwise FP16"
    )
    method: Method = "auto"
    observe: Annotated[Literal["quantized", "all"], AnyCase] = "quantized"
    keep_float: Annotated[list[Text], Field(max_length=limits.MAX_PATTERNS), AsList] = []
    quality: Quality = Quality()
    search: Search = Search()
    targets: Annotated[list[Target], Field(max_length=limits.MAX_TARGETS), AsWords] = []
    keep_engines: Annotated[list[Text], Field(max_length=limits.MAX_TARGETS), AsList] | None = Field(
        None, description="With job://, the paths of that job's engines to publish again as they are"
    )
    runtime: Annotated[Runtime, AnyCase] | None = None
    profiles: Annotated[list[Profile], Field(max_length=limits.MAX_PROFILES), AsList] = []
    context_length: int | None = Field(
        None,
        ge=2,
        le=1 << 24,
        description="The most tokens that a decoder's engines take",
    )
    builder: BuilderOptions = BuilderOptions()
    exports: Annotated[list[Annotated[Export, AnyCase]], AsWords] = []
    reference: bool = Field(True, description="Publish a few evaluation samples, to verify engines on")
    labels: dict[LabelKey, LabelValue] = Field({}, max_length=limits.MAX_LABELS)
    webhook: Annotated[str, Field(max_length=2048), AfterValidator(_check_webhook)] | None = None
    deadline_seconds: float = Field(86_400, gt=0, le=30 * 86_400)
    baseline: Alias | None = Field(None, description="An alias whose job this one has to be as good as")
    promote: Alias | None = Field(None, description="An alias to move to this job if it succeeds")

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None or k not in cls.model_fields}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if any(uri.startswith(uris.JOB) for uri in self.sources[1:]):
            raise ValueError("job:// names an earlier job's model, so only `model` can have it")
        check_targets(self.targets, self.precision, self.runtime, self.builder)
        if self.keep_engines is not None and not self.model.startswith(uris.JOB):
            raise ValueError(
                "keep_engines: only an earlier job has engines to keep; give a job:// as the model"
            )
        if self.promote and not self.has_engines:
            raise ValueError("promote: only a job with engines can be promoted; give targets")
        if self.quality.max_baseline_drop is not None and not self.baseline:
            raise ValueError("quality.max_baseline_drop: there is nothing to compare with; give a baseline")
        if self.baseline and (self.model.startswith(uris.JOB) or not (self.data or self.eval_data)):
            raise ValueError("baseline: the comparison needs an ONNX model and samples; give eval_data")
        return self

    @property
    def has_engines(self) -> bool:
        return bool(self.targets or self.keep_engines)

    @property
    def precisions(self) -> set[Precision]:
        """Every precision that the job may write a graph for."""
        wanted = [(each.precision or self.precision, each.capability) for each in self.targets]
        built = {each for pair in wanted or [(self.precision, 0)] for each in candidates(*pair)}
        return built | {"fp16"} if self.named_precisions & {None, "int8"} else built

    @property
    def required_precisions(self) -> set[Precision]:
        """Those that the job cannot do without."""
        return {
            each or "int8"
            for each in self.named_precisions
            if each != "auto" and (each or not self.yields_to_fp16)
        }

    @property
    def named_precisions(self) -> set[WantedPrecision | None]:
        """With None where the default applies."""
        return {target.precision or self.precision for target in self.targets} or {self.precision}

    @property
    def asks_for_quantization(self) -> bool:
        return bool(self.named_precisions & {None, *QUANTIZED})

    @property
    def writes_fp16_in_reserve(self) -> bool:
        """Whether its FP16 graph is only for a default target to fall back on, or for a later job."""
        return bool(self.named_precisions & {None, "int8"}) and not self.named_precisions & {"fp16", "auto"}

    @property
    def yields_to_fp16(self) -> bool:
        """Whether a default target takes FP16 if there is no good INT8 graph. A user's own limit fails it."""
        return self.has_engines and None in self.named_precisions and not self.quality.sets_limit

    @property
    def main_precision(self) -> Precision:
        return "int8" if self.precision is None or self.precision == "auto" else self.precision

    @property
    def exports_ranges(self) -> bool:
        return bool({"trt-cache", "ort-table"} & set(self.exports))

    @property
    def model_name(self) -> str:
        return self.name or name_from_location(self.model)

    @property
    def sources(self) -> list[str]:
        """Everything that the job reads, the model first."""
        single = [each for each in (self.calib, self.class_names) if isinstance(each, str)]
        labels = [uri for metric in self.quality.metrics for uri in metric.sources.values()]
        steps = self.preprocess.sources.values() if self.preprocess else ()
        return [self.model, *self.model_files.values(), *self.data, *self.eval_data, *single, *labels, *steps]

    @property
    def metric_label_keys(self) -> list[str]:
        return [key for metric in self.quality.metrics for key in metric.label_keys(self.label_key)]

    @property
    def local_paths(self) -> list[Path]:
        return [Path(uri) for uri in self.sources if uris.is_local(uri)]

    def with_sources(self, change: Callable[[str], str]) -> Self:
        metrics = [
            metric.model_copy(update={field: change(uri) for field, uri in metric.sources.items()})
            for metric in self.quality.metrics
        ]
        changed = {
            "model": change(self.model),
            "model_files": {path: change(uri) for path, uri in self.model_files.items()},
            "data": [change(uri) for uri in self.data],
            "eval_data": [change(uri) for uri in self.eval_data],
            "calib": self.calib and change(self.calib),
            "class_names": isinstance(self.class_names, str) and change(self.class_names),
            "preprocess": (steps := self.preprocess)
            and steps.model_copy(update={field: change(uri) for field, uri in steps.sources.items()}),
            "quality": metrics and self.quality.model_copy(update={"metrics": metrics}),
        }
        return self.model_copy(update={field: value for field, value in changed.items() if value})
