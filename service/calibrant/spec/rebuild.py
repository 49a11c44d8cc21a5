"""A change to the targets of what an alias names, and the spec of the job that makes it."""

from collections.abc import Iterator, Sequence
from posixpath import dirname
from typing import Annotated, Any, Self, get_args

from pydantic import Field, model_validator

from calibrant.catalog import EngineQuery, PublishedEngine
from calibrant.errors import SpecError
from calibrant.hardware.gpu_names import card_of
from calibrant.hardware.targets import Runtime, WantedPrecision, candidates, incompatibility, is_of_version
from calibrant.manifest import Manifest
from calibrant.record import Options, Problem, Record
from calibrant.spec import uris
from calibrant.spec.build import Target, Version
from calibrant.spec.fields import AnyCase, AsList, AsWords
from calibrant.system import limits

_CARRIED = ("precision", "builder", "exports", "labels", "reference")

Targets = Annotated[list[Target], Field(max_length=limits.MAX_TARGETS), AsWords]


class Rebuild(Options):
    name: str | None = Field(
        None, max_length=200, description="NAME@ALIAS; the alias is production by default"
    )
    all: bool = Field(False, description="Every alias of every model, in place of `name`")
    add_targets: Targets = []
    drop_targets: Targets = []
    precision: Annotated[WantedPrecision, AnyCase] | None = Field(None, description="For the added targets")
    runtime: Annotated[Runtime, AnyCase] | None = None
    version: Version | None = Field(None, description="For the added targets or, with none, for all")
    drop_versions: Annotated[list[Version], Field(max_length=limits.MAX_TARGETS), AsList] = []
    promote: bool = Field(False, description="Move each alias once all of its targets are built")
    dry_run: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.all == bool(self.name):
            raise ValueError("name one alias, or ask for all")
        if not (self.add_targets or self.drop_targets or self.runtime or self.version or self.drop_versions):
            raise ValueError("there is nothing to change; give a target to add or drop, or a version")
        return self


class AliasRebuild(Record):
    """With nothing to build or drop, the alias is as it was asked to be."""

    name: str
    alias: str | None  # None for a model whose releases cannot be read.
    from_job: str | None = None
    keep: list[PublishedEngine] = []
    drop: list[PublishedEngine] = []
    build: list[Target] = []
    warnings: list[Problem] = []
    job: str | None = None  # The one that does it, once there is one.
    error: Problem | None = None

    @property
    def changes(self) -> bool:
        return bool(self.build or self.drop) and not self.error


def plan_rebuild(
    wanted: Rebuild, alias: str, manifest: Manifest, engines: Sequence[PublishedEngine]
) -> AliasRebuild:
    # The parts of a model share a folder, and go together.
    gone = {dirname(each.path) for each in engines if _is_dropped(each, manifest, wanted.drop_targets)}
    keep = [each for each in engines if dirname(each.path) not in gone]
    build, warnings = [], []
    targets = [*(_added(wanted, manifest) if wanted.add_targets else _renewed(wanted, manifest, keep))]
    for target in targets:
        assert target.runtime is not None
        reason = incompatibility(target.runtime, target.capability, target.version)
        if reason and not wanted.add_targets:  # As a V100 stays with TensorRT 10.4.
            warnings.append(
                Problem(code="unsupported_target", message=f"{target.gpu} stays as it is: {reason}")
            )
        elif target not in build and not _is_served(target, keep):
            _require_graph(target, manifest)
            build.append(target)
    if warnings and len(warnings) == len(targets):
        raise SpecError("unsupported_target", "; ".join(each.message for each in warnings))
    old = [e for e in keep if any(is_of_version(e.runtime_version, each) for each in wanted.drop_versions)]
    served = {f"sm{each.capability}" for each in build} | {each.target for each in keep if each not in old}
    keep = [each for each in keep if each not in old or each.target not in served]  # No GPU loses its last.
    if not (keep or build):
        raise SpecError(
            "invalid_target", f"{manifest.name}@{alias} would have no engine left; unalias it instead"
        )
    drop = [each for each in engines if each not in keep]
    return AliasRebuild(
        name=manifest.name,
        alias=alias,
        from_job=manifest.job,
        keep=keep,
        drop=drop,
        build=build,
        warnings=warnings,
    )


def rebuild_spec(plan: AliasRebuild, manifest: Manifest, *, promote: bool) -> dict[str, Any]:
    earlier = manifest.provenance.get("spec", {})
    return {name: earlier[name] for name in _CARRIED if name in earlier} | {
        "model": uris.JOB + manifest.job,
        "targets": [each.model_dump(exclude_none=True) for each in plan.build],
        "keep_engines": [each.path for each in plan.keep],
        "quality": {"min_speedup": earlier.get("quality", {}).get("min_speedup")},
        "promote": plan.alias if promote else None,
    }


def _added(wanted: Rebuild, manifest: Manifest) -> Iterator[Target]:
    """In the job's own runtime where that can build for the GPU, and at the one version that it pins."""
    own = [each.runtime for each in manifest.engines if each.path]
    pins = {each.get("version") for each in manifest.provenance.get("spec", {}).get("targets", [])}
    pin = pins.pop() if len(pins) == 1 else None
    for target in wanted.add_targets:
        version = target.version or wanted.version
        able = (
            each
            for each in (*own, *get_args(Runtime))
            if not incompatibility(each, target.capability, version)
        )
        runtime = target.runtime or wanted.runtime or next(able, own[0])
        if not version and not incompatibility(runtime, target.capability, pin):
            version = pin
        yield Target(
            gpu=target.gpu, precision=target.precision or wanted.precision, runtime=runtime, version=version
        )


def _renewed(wanted: Rebuild, manifest: Manifest, keep: Sequence[PublishedEngine]) -> Iterator[Target]:
    for engine in keep if wanted.version or wanted.runtime else ():
        # An engine that is FP16 only since its INT8 graph gave little is left to be decided again.
        precision = engine.precision if engine.precision in manifest.quality_by_precision else None
        for gpu in _gpus_of(engine, manifest):
            yield Target(
                gpu=gpu, precision=precision, runtime=wanted.runtime or engine.runtime, version=wanted.version
            )


def _require_graph(target: Target, manifest: Manifest) -> None:
    if target.precision is None:
        return
    for part in manifest.parts or [""]:
        own = manifest.parts.get(part) or manifest
        usable = [
            precision for precision, each in own.quality_by_precision.items() if each.passed is not False
        ]
        if {*usable}.isdisjoint(wanted := candidates(target.precision, target.capability)):
            others = f"set the precision to {' or '.join(usable)}, or " * bool(usable)
            raise SpecError(
                "invalid_source",
                f"job {manifest.job} published no {' or '.join(wanted)} graph{f' of {part}' * bool(part)}, "
                f"and a rebuild makes none; {others}run a job from the ONNX file in that precision",
            )


def _is_served(target: Target, engines: Sequence[PublishedEngine]) -> bool:
    query = EngineQuery(
        capability=target.capability,
        card=card_of(target.gpu),
        runtime=target.runtime,
        version=target.version,
        precision=None if target.precision == "auto" else target.precision,
    )
    return any(query.fits(each) and not query.is_for_another_card(each) for each in engines)


def _is_dropped(engine: PublishedEngine, manifest: Manifest, dropped: Sequence[Target]) -> bool:
    """An engine stays while it is for a card that does, unless its whole compute capability goes."""
    cards = {
        card_of(each.gpu)
        for each in dropped
        if f"sm{each.capability}" == engine.target
        and each.runtime in (None, engine.runtime)
        and each.precision in (None, engine.precision)
        and is_of_version(engine.runtime_version, each.version)
    }
    own = {card for gpu in _gpus_of(engine, manifest) if (card := card_of(gpu))}
    return bool(cards) and (None in cards or own <= cards)


def _gpus_of(engine: PublishedEngine, manifest: Manifest) -> list[str]:
    details = next(each.details for each in manifest.engines if each.path == engine.path)
    return [engine.gpu, *details.get("also_for", [])]
