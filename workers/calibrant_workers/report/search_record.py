"""How a job's graph was chosen, kept for its report."""

from calibrant.hardware.targets import Precision
from calibrant.manifest import QualityReport
from calibrant.record import Record, StoredFile
from calibrant_workers.report.samples import ChangedSample, show
from calibrant_workers.search.bench import Notes
from calibrant_workers.search.final_graph import Graph


class Tried(Record):
    label: str
    quality: QualityReport
    fate: str


class SearchRecord(Record):
    precision: Precision | None = None
    trials: list[Tried] = []
    layers: dict[str, str] = {}  # The quantized ones, each with the tensor that it reads.
    sensitivity: dict[str, float] = {}
    layer_db: dict[str, float] = {}  # Estimated, at each tuned layer's own output.
    multiply_adds: dict[str, int] = {}
    float_layers: dict[str, str] = {}  # The reason, by node name.
    fp32_nodes: dict[str, str] = {}
    smoothed: StoredFile | None = None  # Statistics after smoothing, by each tensor's name before it.
    changed: list[ChangedSample] = []


def record_search(graph: Graph, notes: Notes, smoothed: StoredFile | None) -> SearchRecord:
    precision = graph.verdict.quality.precision
    changed = [show(each, graph.changed.scorer, precision) for each in graph.changed.changes]
    record = SearchRecord(fp32_nodes=graph.fp32_nodes, changed=changed)
    if (best := graph.candidate) is None:
        return record
    placement, original = best.quantizer.placement, {new: old for old, new in best.quantizer.renamed.items()}
    trials = []
    for each in (*notes.trials, *notes.recovery):
        fate = "dropped" if each.dropped else "" if each.passed else "under the gate"
        trials.append(
            Tried(
                label=each.recipe.label, quality=each.quality, fate="chosen" if each is best.trial else fate
            )
        )
    return record.replace(
        precision=precision,
        trials=trials,
        layers={layer.name: original.get(layer.input, layer.input) for layer in placement.layers},
        sensitivity=notes.sensitivity,
        layer_db=dict(best.recipe.layer_db),
        multiply_adds=graph.profile.multiply_adds,
        float_layers=placement.float_layers,
        smoothed=smoothed,
    )
