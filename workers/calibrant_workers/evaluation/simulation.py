"""Running a graph in ONNX Runtime, as a stand-in for its engine."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import onnx_ir as ir

from calibrant.system.settings import Settings
from calibrant_workers.evaluation.batches import Arrays, ReferenceBatch
from calibrant_workers.evaluation.integer_products import multiply_as_integers
from calibrant_workers.evaluation.rounding import round_fp16_values
from calibrant_workers.evaluation.seeding import seed_random_nodes
from calibrant_workers.graph.files import save_model
from calibrant_workers.graph.plugins import cut_at_plugins
from calibrant_workers.inference.device import choose_device
from calibrant_workers.inference.session import open_session
from calibrant_workers.inference.sharing import batches_and_threads
from calibrant_workers.thread_pool import in_order


def save_simulated(model: ir.Model, scratch: Path, settings: Settings) -> Path:
    """Write the graph that stands in for this one, which is spoilt on the way."""
    cut_at_plugins(model)
    round_fp16_values(model)
    seed_random_nodes(model)
    if choose_device(settings) == "cpu":
        multiply_as_integers(model)
    save_model(model, path := scratch / "simulated.onnx", apart=True)
    return path


class Simulation:
    def __init__(self, simulated: Path, settings: Settings) -> None:
        self._concurrency, threads = batches_and_threads(settings)
        self._session = open_session(simulated, settings, threads=threads)

    def run(
        self, batches: Iterable[ReferenceBatch], switches: Arrays | None = None
    ) -> Iterator[tuple[ReferenceBatch, Arrays]]:
        return in_order(lambda each: (each, each.run(self._session, switches)), batches, self._concurrency)

    def run_each(self, batch: ReferenceBatch, positions: Iterable[Arrays]) -> Iterator[Arrays]:
        """One batch, for each position of the graph's switches."""
        return in_order(partial(batch.run, self._session), positions, self._concurrency)
