"""Running a graph in ONNX Runtime, as a stand-in for its engine."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from calibrant.system.settings import Settings
from calibrant_workers.evaluation.batches import Arrays, ReferenceBatch
from calibrant_workers.evaluation.integer_products import multiply_as_integers
from calibrant_workers.evaluation.rounding import round_fp16_values
from calibrant_workers.evaluation.seeding import seed_random_nodes
from calibrant_workers.graph.files import save_model
from calibrant_workers.graph.plugins import cut_at_plugins
from calibrant_workers.graph.splitting import split_off_front
from calibrant_workers.inference.device import choose_device
from calibrant_workers.inference.session import open_session
from calibrant_workers.inference.sharing import batches_and_threads
from calibrant_workers.thread_pool import in_order


def save_simulated(model: ir.Model, scratch: Path, settings: Settings) -> Path:
    """Write the graph that stands in for this one, which is spoilt on the way."""
    _simulate(model, settings)
    save_model(model, path := scratch / "simulated.onnx", apart=True)
    return path


def _simulate(model: ir.Model, settings: Settings) -> None:
    cut_at_plugins(model)
    round_fp16_values(model)
    seed_random_nodes(model)
    if choose_device(settings) == "cpu":
        multiply_as_integers(model)


class Simulation:
    def __init__(self, simulated: Path, settings: Settings) -> None:
        self._concurrency, threads = batches_and_threads(settings)
        self._session = open_session(simulated, settings, threads=threads)

    def run(
        self, batches: Iterable[ReferenceBatch], switches: Arrays | None = None
    ) -> Iterator[tuple[ReferenceBatch, Arrays]]:
        return in_order(lambda each: (each, each.run(self._session, switches)), batches, self._concurrency)


class SwitchedSimulation:
    """For many positions of a graph's switches on one batch. What comes before them all runs only once."""

    def __init__(self, model: ir.Model, switches: Collection[str], scratch: Path, settings: Settings) -> None:
        _simulate(model, settings)
        front = split_off_front(model, switches)
        self._handed = [str(value.name) for value in front.graph.outputs]
        self._concurrency, threads = batches_and_threads(settings)
        save_model(model, path := scratch / "simulated.onnx", apart=True)
        self._back = open_session(path, settings, threads=threads)
        if self._handed:
            save_model(front, path := scratch / "front.onnx", apart=True)
            self._front = open_session(path, settings, threads=threads)

    def run_each(self, batch: ReferenceBatch, positions: Sequence[Arrays]) -> Iterator[Arrays]:
        results = self._front.run(self._handed, batch.inputs | positions[0]) if self._handed else []
        handed = dict(zip(self._handed, results, strict=True))
        return in_order(lambda each: batch.run(self._back, handed | each), positions, self._concurrency)
