"""Published engines, and which of them fits a deployer's machine."""

import posixpath
from collections.abc import Iterable
from datetime import datetime
from typing import Any, get_args
from urllib.parse import quote

from pydantic import ConfigDict, Field

from calibrant.errors import CalibrantError
from calibrant.hardware.gpu_names import card_of
from calibrant.hardware.targets import Precision, Runtime, is_of_version
from calibrant.manifest import ManifestFile, QualityReport
from calibrant.record import Open, Problem, Record, Sha256, is_absent

INDEX_FORMAT = 1
ALL_PARTS = "*"
_MOST_LISTED = 20
_AMPERE = 80
_COMPARED_VERSIONS = 3


class Verification(Record):
    """How an engine did on a GPU, after it was published."""

    model_config = ConfigDict(str_max_length=10_000, allow_inf_nan=False)

    job: str
    sha256: Sha256  # The engine's.
    gpu: str = Field(max_length=200)  # The card, as its driver names it.
    driver: str | None = Field(None, max_length=100)
    runtime: Open[Runtime]
    runtime_version: str = Field(max_length=100)
    passed: bool
    misses: list[str] = Field([], max_length=1000)
    samples: int = 0  # Of reference.npz. With none, it is only shown to run.
    sqnr_db: float | None = None
    latency_ms: float | None = None  # At the first profile's `opt` shapes.
    speedup: float | None = None  # Over FP16.
    no_speedup_because: str | None = None
    time: datetime | None = None  # The server sets these two.
    submitted_by: str | None = None

    def __str__(self) -> str:
        facts = [
            f"{'passed' if self.passed else 'failed'} on {self.gpu}",
            self.driver and f"driver {self.driver}",
            f"{self.runtime} {self.runtime_version}",
            self.sqnr_db is not None and f"{self.sqnr_db:.1f} dB on {self.samples} samples",
            self.latency_ms is not None and f"{self.latency_ms:.3g} ms",
            self.speedup and f"{self.speedup:.2f} times FP16's speed",
        ]
        return ", ".join(each for each in facts if isinstance(each, str))


class PublishedEngine(ManifestFile):
    job: str
    created_at: str
    part: str | None = Field(None, exclude_if=is_absent)
    target: str
    gpu: str
    precision: Open[Precision]
    runtime: Open[Runtime]
    runtime_version: str | None = None
    os: str | None = None
    architecture: str | None = None
    hardware_compatibility: str | None = None
    executed: bool = False
    speedup: dict[str, Any] | None = None  # As in the manifest.

    @property
    def is_portable(self) -> bool:
        return self.hardware_compatibility == "ampere_plus"

    @property
    def kind(self) -> str:
        system = " ".join(filter(None, [self.os, self.architecture]))
        kind = f"{self.target} {self.precision} for {self.runtime} {self.runtime_version} on {system}"
        return f"{quote(self.part)}, {kind}" if self.part else kind


class ChosenEngine(PublishedEngine):
    """The answer to a deployer."""

    alias: str | None = None  # By which it was asked for.
    withdrawn: bool = False
    parts: list[PublishedEngine] = Field([], exclude_if=is_absent)  # Where all were asked for.


class IndexEntry(Record):
    format: int = INDEX_FORMAT
    name: str
    job: str
    created_at: str
    engines: list[PublishedEngine]


class Version(IndexEntry):
    """A job that published engines, with what its manifest and the model's releases say of it."""

    submitted_at: datetime | None = None
    submitted_by: str | None = None
    state: str | None = None
    labels: dict[str, str] = {}
    quality: QualityReport | None = None  # Without its figures for each output.
    aliases: list[str] = []
    withdrawn: bool = False
    verifications: list[Verification] = []  # Of its engines, newest first.

    def verdicts(self, engine: PublishedEngine) -> list[Verification]:
        """The latest on each card."""
        own = (each for each in reversed(self.verifications) if each.sha256 == engine.sha256)
        return list({each.gpu: each for each in own}.values())


class ModelSummary(Record):
    name: str
    versions: int
    latest: Version  # The newest that is not withdrawn, unless all are.
    aliases: dict[str, str] = {}  # The job that each names.
    error: Problem | None = None  # Its releases cannot be read, so the aliases are not known.


class EngineQuery(Record):
    """What is left out matches anything."""

    capability: int
    card: str | None = None  # Among a job's plans for one model of GPU each, its own comes first.
    runtime: Runtime | None = None
    version: str | None = None
    os: str | None = None
    architecture: str | None = None
    precision: Precision | None = None

    @property
    def targets(self) -> set[str]:
        return {f"sm{self.capability}", *["ampere_plus"] * (self.capability >= _AMPERE)}

    def fits(self, engine: PublishedEngine) -> bool:
        return (
            not self.targets.isdisjoint([engine.target, *["ampere_plus"] * engine.is_portable])
            and self.runtime in (None, engine.runtime)
            and self.precision in (None, engine.precision)
            and is_of_version(engine.runtime_version, self.version)
            and (self.os in (None, engine.os) or engine.runtime == "tensorrt-rtx")  # Those are portable.
            and (self.architecture is None or engine.architecture in (None, self.architecture))
        )

    def is_for_another_card(self, engine: PublishedEngine) -> bool:
        is_bound = engine.runtime == "tensorrt" and not engine.hardware_compatibility
        return bool(self.card) and is_bound and card_of(engine.gpu) not in (None, self.card)

    def __str__(self) -> str:
        system = self.os and f"on {self.os}"
        return " ".join(
            filter(
                None,
                [
                    f"sm{self.capability}",
                    self.precision,
                    self.runtime,
                    self.version,
                    system,
                    self.architecture,
                ],
            )
        )


class EngineChoiceError(CalibrantError):
    """No engine fits, or it is not clear which runtime is meant. `available` has the newest of each kind."""

    def __init__(self, code: str, reason: str, available: list[PublishedEngine]) -> None:
        listed = "; ".join(f"{engine.kind} ({engine.gpu})" for engine in available[:_MOST_LISTED])
        super().__init__(code, f"{reason}. Published: {listed}")
        self.available = available


def choose_parts(engine: PublishedEngine, entry: IndexEntry, part: str | None) -> list[PublishedEngine]:
    """Of the engines that were gated together with this one, that of `part`, or all."""
    folder = posixpath.dirname(engine.path)
    together = [each for each in entry.engines if posixpath.dirname(each.path) == folder]
    if chosen := [each for each in together if part in (ALL_PARTS, each.part)]:
        return chosen
    names = ", ".join(each.part for each in together if each.part)
    if part:
        cause = f'"{entry.name}" has no part {part!r}; it has {names or "one graph"}'
        raise EngineChoiceError("not_found", cause, together)
    cause = (
        f'"{entry.name}" has the parts {names}; name one as `part`, or fetch all with `calibrant download`'
    )
    raise EngineChoiceError("ambiguous_part", cause, together)


def choose_engine(
    name: str,
    entries: Iterable[IndexEntry],
    query: EngineQuery,
    built: Iterable[tuple[str, str]] | None = None,
) -> PublishedEngine:
    """Return the first engine that fits among `entries`, which come newest first.

    `built` has the runtimes and targets to be expected among them, which saves reading all in search of
    another runtime. The first release kept no such list, so a few more are read in any case.
    """
    expected = (
        set(get_args(Runtime))
        if built is None
        else {runtime for runtime, target in built if target in query.targets}
    )
    compared = 0
    newest: dict[str, PublishedEngine] = {}
    fitting: dict[Runtime, PublishedEngine] = {}
    for entry in entries:
        for engine in sorted(entry.engines, key=query.is_for_another_card):
            newest.setdefault(engine.kind, engine)
            if query.fits(engine):
                fitting.setdefault(engine.runtime, engine)
                if query.runtime:
                    return engine
        compared += bool(fitting)
        if len(fitting) > 1 or (compared >= _COMPARED_VERSIONS and expected <= fitting.keys()):
            break
    if len(fitting) > 1:
        # Neither runtime loads the other's engines, so the newest of the two would be a guess.
        reason = f'"{name}" has engines for {query} in both runtimes; ask for tensorrt or tensorrt-rtx'
        raise EngineChoiceError("ambiguous_runtime", reason, list(fitting.values()))
    if not fitting:
        raise EngineChoiceError("no_engine", f'no engine of "{name}" fits {query}', list(newest.values()))
    return next(iter(fitting.values()))
