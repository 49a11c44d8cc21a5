"""What tuning found for a group of layers, as one safetensors file for each variant of smoothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from calibrant_workers.quantization.algorithms.smoothing import Rescaling
from calibrant_workers.quantization.grids import Grid
from calibrant_workers.quantization.scheme import TunedLayer

_OF = "\0"  # Between a region's name and a tensor's, which may hold any other character.


@dataclass
class Tuned:
    rescalings: dict[str, Rescaling] = field(default_factory=dict)
    layers: dict[str, TunedLayer] = field(default_factory=dict)


def save_tuned(tuned: Tuned, path: Path) -> None:
    arrays = {}
    for name, rescaling in tuned.rescalings.items():
        arrays[f"divisors:{name}"] = rescaling.divisors
        if rescaling.centres is not None:
            arrays[f"centres:{name}"] = rescaling.centres
        arrays |= {f"shift:{name}{_OF}{tensor}": np.array(each) for tensor, each in rescaling.shifts.items()}
    for name, layer in tuned.layers.items():
        arrays |= {
            f"codes:{name}": layer.codes.view(np.int8),
            f"mean:{name}": layer.mean,
            f"rows:{name}": layer.rows,
        }
        if layer.fed_mean is not None:
            arrays[f"fed mean:{name}"] = layer.fed_mean
    save_file({key: np.ascontiguousarray(array) for key, array in arrays.items()}, path)


def load_tuned(paths: Iterable[Path], grid: Grid) -> Tuned:
    """A later file's layer replaces an earlier one's."""
    tuned = Tuned()
    for path in paths:
        arrays = load_file(path)
        for key, array in arrays.items():
            kind, _, name = key.partition(":")
            if kind == "divisors":
                lead = f"shift:{name}{_OF}"
                shifts = {
                    each.removeprefix(lead): arrays[each].item() for each in arrays if each.startswith(lead)
                }
                tuned.rescalings[name] = Rescaling(array, arrays.get(f"centres:{name}"), shifts)
            elif kind == "codes":
                codes = array.view(grid.dtype.numpy())
                tuned.layers[name] = TunedLayer(
                    codes, arrays[f"mean:{name}"], arrays[f"rows:{name}"], arrays.get(f"fed mean:{name}")
                )
    return tuned
