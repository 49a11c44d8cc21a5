"""Filling in the report's template. Everything that comes from a user's files is escaped."""

import math
from dataclasses import dataclass

import jinja2

from calibrant.artifacts.figures import baseline_facts, engine_facts, headline
from calibrant.artifacts.ranges import Ranges, TensorRange
from calibrant.manifest import Manifest
from calibrant.spec.quality import Quality
from calibrant_workers.collection.collected import Collected
from calibrant_workers.evaluation.gate import checks_of
from calibrant_workers.quantization.grids import GRIDS
from calibrant_workers.report import charts
from calibrant_workers.report.search_record import SearchRecord
from calibrant_workers.stats.histogram import Statistics, TensorStats


@dataclass(frozen=True)
class _Tensor:
    name: str
    range: TensorRange
    chart: charts.Chart | None
    shows_smoothed: bool


@dataclass(frozen=True)
class _Layer:
    name: str
    output_db: float | None
    own_db: float | None
    input_db: float | None
    share: float | None
    quantized: bool


def render(
    manifest: Manifest,
    gate: Quality,
    search_record: SearchRecord,
    ranges: Ranges | None,
    statistics: Statistics,
    smoothed: Statistics,
    calibration: Collected | None,
) -> str:
    """`smoothed` holds the statistics after smoothing, by each tensor's name before it."""
    tensors = _tensors(search_record, ranges, statistics, smoothed) if ranges else {}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = lambda value, form, unit="": (
        "" if value is None else f"{value:{form}}{unit}"
    )
    return environment.get_template("page.html").render(
        manifest=manifest,
        gate=gate,
        headline=headline,
        engine_facts=engine_facts,
        baseline_facts=baseline_facts,
        checks_of=checks_of,
        search_record=search_record,
        calibration=calibration,
        tensors=list(tensors.values()),
        non_finite=[
            each for each in tensors.values() if each.range.nan or each.range.posinf or each.range.neginf
        ],
        layers=_layers(search_record, tensors),
        bars=charts.BARS,
        height=charts.HEIGHT,
    )


def _tensors(
    search_record: SearchRecord, ranges: Ranges, statistics: Statistics, smoothed: Statistics
) -> dict[str, _Tensor]:
    grid, tensors = GRIDS.get(search_record.precision or ""), {}
    for name, entry in ranges.tensors.items():
        stats, clip = statistics.get(name, TensorStats()), entry.amax
        shows_smoothed = entry.smoothing is not None and name in smoothed
        applies = entry.quantized and (shows_smoothed or entry.smoothing is None)
        if shows_smoothed:
            stats = smoothed[name]
        if applies and grid and entry.scale:
            clip = entry.scale * grid.limit
        tensors[name] = _Tensor(
            name, entry, charts.chart(stats, clip, grid if applies else None), shows_smoothed
        )
    return tensors


def _layers(search_record: SearchRecord, tensors: dict[str, _Tensor]) -> list[_Layer]:
    """The most sensitive first: by the output where that was measured, or else by the layer's own figures."""
    total, layers = sum(search_record.multiply_adds.values()), []
    for name in search_record.sensitivity | search_record.layers:
        tensor = tensors.get(search_record.layers.get(name, ""))
        layers.append(
            _Layer(
                name,
                search_record.sensitivity.get(name),
                search_record.layer_db.get(name),
                tensor.chart.sqnr_db if tensor and tensor.chart else None,
                search_record.multiply_adds.get(name, 0) / total if total else None,
                name in search_record.layers,
            )
        )
    if search_record.sensitivity:
        return layers
    return sorted(
        layers, key=lambda each: next(db for db in (each.own_db, each.input_db, math.inf) if db is not None)
    )
