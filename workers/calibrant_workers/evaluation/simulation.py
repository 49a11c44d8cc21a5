"""Running a graph in ONNX Runtime, as a stand-in for its engine."""

import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx_ir as ir
from onnxruntime import InferenceSession

from calibrant.system.settings import MIB, Settings
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.integer_products import multiply_as_integers
from calibrant_workers.evaluation.rounding import round_fp16_values
from calibrant_workers.evaluation.seeding import seed_random_nodes
from calibrant_workers.graph.files import save_to_run
from calibrant_workers.graph.plugins import cut_at_plugins
from calibrant_workers.graph.splitting import keep_outputs, skip_unchosen, split_off_front
from calibrant_workers.graph.tensors import FLOAT_TYPES, is_op
from calibrant_workers.inference.device import choose_device
from calibrant_workers.inference.device_arrays import run_on_device
from calibrant_workers.inference.session import batches_and_threads, open_session
from calibrant_workers.thread_pool import in_order

_MOST_COPIED_BYTES = 512 * MIB


def simulated(model: ir.Model, settings: Settings) -> ir.Model:
    """Rewrite in place into the graph that stands in for it."""
    cut_at_plugins(model)
    round_fp16_values(model, sums=True)
    seed_random_nodes(model)
    if choose_device(settings) == "cpu":
        multiply_as_integers(model)
    _dequantize_late(model.graph)
    return model


def _dequantize_late(graph: ir.Graph) -> None:
    """ONNX Runtime computes a node's latest input first, so a weight that comes first is restored last."""
    others = [
        node
        for node in graph
        if not (
            is_op(node, "DequantizeLinear") and all(each.is_initializer() for each in node.inputs if each)
        )
    ]
    graph.remove(others)
    graph.extend(others)


def stays_mapped(model: ir.Model) -> bool:
    """Whether copies of its weights, as floats that are packed for speed, would take too much memory."""
    weights = [each.const_value for each in model.graph.initializers.values() if each.const_value is not None]
    floats = sum(each.nbytes for each in weights if each.dtype in FLOAT_TYPES)
    return floats > _MOST_COPIED_BYTES or any(each.dtype == ir.DataType.INT4 for each in weights)


def open_model(
    model: ir.Model, settings: Settings, scratch: Path, *, mapped: bool = False
) -> InferenceSession:
    """Through a file, since ONNX Runtime maps weights that it would copy from memory."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        save_to_run(model, path := Path(folder, "model.onnx"))
        return open_session(path, settings, threads=batches_and_threads(settings)[1], mapped=mapped)


class Simulation:
    def __init__(self, model: ir.Model, settings: Settings, scratch: Path) -> None:
        """The model is spoilt on the way."""
        self._concurrency = batches_and_threads(settings)[0]
        self._session = open_model(simulated(model, settings), settings, scratch, mapped=stays_mapped(model))

    def run(
        self, batches: Iterable[ReferenceBatch], switches: Arrays | None = None
    ) -> Iterator[tuple[ReferenceBatch, Arrays]]:
        return in_order(lambda each: (each, each.run(self._session, switches)), batches, self._concurrency)


class SwitchedSimulation:
    """For many positions of a graph's switches on one batch. What comes before them all runs only once."""

    def __init__(self, model: ir.Model, switches: Collection[str], settings: Settings, scratch: Path) -> None:
        front = split_off_front(simulated(model, settings), switches)
        skip_unchosen(model, switches)
        self._handed = [str(value.name) for value in front.graph.outputs]
        self._concurrency = batches_and_threads(settings)[0]
        self._back = open_model(model, settings, scratch, mapped=stays_mapped(model))
        if self._handed:
            self._front = open_model(front, settings, scratch, mapped=stays_mapped(front))

    def run_each(self, batch: ReferenceBatch, positions: Sequence[Arrays]) -> Iterator[Arrays]:
        results = self._front.run(self._handed, batch.inputs | positions[0]) if self._handed else []
        handed = dict(zip(self._handed, results, strict=True))
        return in_order(lambda each: batch.run(self._back, handed | each), positions, self._concurrency)


def activations(
    model: ir.Model,
    names: list[str],
    batches: Iterable[ReferenceBatch],
    settings: Settings,
    scratch: Path,
    xp: ModuleType = np,
) -> Iterator[Arrays]:
    """Run only as much of the model as these tensors need."""
    keep_outputs(front := model.clone(), names)
    seed_random_nodes(front)
    session, concurrency = open_model(front, settings, scratch), batches_and_threads(settings)[0]
    feeds = (batch.inputs for batch in batches)
    if xp is not np:
        return run_on_device(session, names, feeds)
    return in_order(lambda each: dict(zip(names, session.run(names, each), strict=True)), feeds, concurrency)
