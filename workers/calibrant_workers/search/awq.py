"""Fitting weights in blocks to samples of the calibration data: scales by activation, clipping and GPTQ."""

from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np

from calibrant.system.settings import MIB
from calibrant_workers.inference.device import choose_device
from calibrant_workers.quantization.algorithms.block_tuning import BlockTuner, unit_bytes
from calibrant_workers.quantization.algorithms.smoothing import Rescaling
from calibrant_workers.quantization.algorithms.tuning import Unit, find_units
from calibrant_workers.quantization.fp16 import is_fp16
from calibrant_workers.quantization.rewriter import nodes_by_name
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.recipe import Candidate, Recipe
from calibrant_workers.search.tuned_file import Tuned, save_tuned
from calibrant_workers.search.tuning_pass import draw_tuning_samples, in_groups, tuning_pass

_GROUP_BYTES = {"cpu": 256 * MIB, "cuda": 1024 * MIB}
_SIZED_ON = 8  # A decoder's step is large by its caches, and gives only one row.


@step("tune")
def awq_and_gptq(bench: Bench, best: Candidate) -> list[Recipe]:
    """Each layer's codes go to a file at once, and are read only when a graph is written."""
    model, placement = best.quantizer.model, best.quantizer.placement
    if not (units := find_units(model, placement)) or bench.calibration is None:
        return []
    nodes, shrink_only = nodes_by_name(model), is_fp16(model)
    rows_a_batch = -(-Thresholds.block_rows // len(draw_tuning_samples(bench, _SIZED_ON).sizes))
    tuned, blocks, layer_db = Tuned(), dict[str, Path](), dict[str, float]()

    def watch(unit: Unit, xp: ModuleType) -> BlockTuner:
        return BlockTuner(unit, nodes, best.recipe.format, rows_a_batch, xp)

    def finish(unit: Unit, tuner: BlockTuner) -> None:
        divisors, fitted = tuner.fit(shrink_only=shrink_only)
        if unit.region and divisors is not None:
            tuned.rescalings[unit.region.name] = Rescaling(divisors)
        for layer, each in fitted.items():
            blocks[layer.name] = path = bench.scratch / f"blocks-{placement.layers.index(layer)}.npz"
            np.savez(path, codes=each.codes, clipping=each.clipping)
            layer_db[layer.name] = round(each.db, 1)

    groups = in_groups(units, unit_bytes, _GROUP_BYTES[choose_device(bench.settings)])
    list(tuning_pass(bench, model, groups, watch, finish))
    save_tuned(tuned, path := bench.scratch / "divisors.safetensors")
    in_order = {each.name: layer_db[each.name] for each in placement.layers if each.name in layer_db}
    return [
        replace(best.recipe, method="AWQ, clipping and GPTQ", tuned=(path,), blocks=blocks, layer_db=in_order)
    ]
