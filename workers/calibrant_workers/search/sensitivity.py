"""What each layer costs: the output's quality with that layer alone quantized."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from calibrant_workers.evaluation.batches import take
from calibrant_workers.evaluation.noise import DB_LIMIT
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import SwitchedSimulation
from calibrant_workers.evaluation.switches import switchable_graph
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.scheme import Quantizer
from calibrant_workers.search.bench import Bench, step

_LAYERS_A_SESSION = 14
_VALUES_A_SAMPLE = 250


@step("sensitivity")
def rank_layers(
    bench: Bench, quantizer: Quantizer, samples: int, least_samples: int, only: Collection[str] | None = None
) -> dict[str, float]:
    """Each layer's dB, the worst first. Those not among `only` keep what they had."""
    layers = [each for each in quantizer.placement.layers if only is None or each.name in only]
    known = {} if only is None else bench.notes.sensitivity
    figures = {name: (db, db) for name, db in known.items()}
    for start in range(0, len(layers), _LAYERS_A_SESSION):
        figures |= _measure(
            bench, quantizer, layers[start : start + _LAYERS_A_SESSION], samples, least_samples
        )
    return {name: figures[name][1] for name in sorted(figures, key=lambda name: (figures[name], name))}


def _measure(
    bench: Bench, quantizer: Quantizer, layers: list[Layer], most: int, least: int
) -> dict[str, tuple[float, float]]:
    """The closeness in what the missed figures rest on, or else the dB; and the dB."""
    model, switches = switchable_graph(quantizer, layers)
    simulation = SwitchedSimulation(model, switches.values(), bench.settings, bench.scratch)
    positions = [{switch: np.array(switch == on) for switch in switches.values()} for on in switches.values()]
    measures = bench.metric_config if bench.missed else replace(bench.metric_config, metrics=[])
    comparisons, samples, values = {name: Comparison(measures, closely=True) for name in switches}, 0, 0
    for batch in take(bench.samples.choosing(), most, None):
        # A ratio rests on the number of output values behind it, so wide outputs need few samples.
        if samples >= least and values >= most * _VALUES_A_SAMPLE:
            break
        samples, values = samples + batch.samples, values + min(each.size for each in batch.outputs.values())
        for comparison, actual in zip(
            comparisons.values(), simulation.run_each(batch, positions), strict=True
        ):
            comparison.add(batch, actual)
    figures = {}
    for name, comparison in comparisons.items():
        db, closeness = comparison.sqnr_db, comparison.closeness(bench.missed)
        db = DB_LIMIT if db is None else db
        figures[name] = db if closeness is None else closeness, db
    return figures
