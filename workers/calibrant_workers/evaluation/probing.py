"""What running the float model shows: its activations' peaks, and the work that each layer does."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.system.settings import Settings
from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.parts import add_part_numbers, collapsed
from calibrant_workers.evaluation.rounding import round_if_quantized
from calibrant_workers.evaluation.seeding import seed_random_nodes
from calibrant_workers.evaluation.simulation import stays_mapped
from calibrant_workers.graph.files import save_to_run
from calibrant_workers.graph.plugins import runnable_part
from calibrant_workers.graph.runtime import load_once
from calibrant_workers.graph.tensors import float_activations, is_op
from calibrant_workers.inference.collector import ModelFailedError, explain_failure
from calibrant_workers.inference.session import batches_and_threads, open_session
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.quantization.layers import find_layers, multiply_adds
from calibrant_workers.quantization.rewriter import Rewriter, name_of, peak
from calibrant_workers.thread_pool import in_order

# Their output reaches no further than their input.
_BOUNDED = {"Flatten", "Identity", "MaxPool", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def _least_sizes(pool: ir.Node) -> Array:
    kernel = np.array(pool.attributes.get_ints("kernel_shape"))
    if pool.attributes.get_string("auto_pad", "").startswith("SAME"):
        return np.ones_like(kernel)
    reach = (kernel - 1) * np.array(pool.attributes.get_ints("dilations", [1])) + 1
    return np.asarray(reach - np.reshape(pool.attributes.get_ints("pads", [0, 0]), (2, -1)).sum(0))


class Probe:
    """Runs a model and takes notes on the way. Activations are reduced inside the graph."""

    def __init__(
        self, model: ir.Model, settings: Settings, scratch: Path, outputs: Sequence[str] = ()
    ) -> None:
        """`outputs` are those that batches are given, if not all."""
        model = runnable_part(model)
        self._path = scratch / "probe.onnx"
        self._outputs = list(outputs) or [name_of(value) for value in model.graph.outputs]
        self._peaks: dict[str, float] = {}
        self._multiply_adds: dict[str, int] = {}
        self._bounded_by: dict[str, str] = {}
        self._extremes: dict[str, list[str]] = {}
        self._sizes: dict[str, tuple[str, int]] = {}
        self._pooled: dict[str, Array] = {}
        self._exposed: set[str] = set()
        self._lock = threading.Lock()

        probed = model.clone()
        rewriter = Rewriter(probed)
        self._parts = add_part_numbers(rewriter)
        values = ir.convenience.create_value_mapping(probed.graph)

        def report(op: str, tensor: str, dtype: ir.DataType, **attributes: Any) -> str:
            probed.graph.outputs.append(
                rewriter.add(op, [values[tensor]], f"{tensor}_{op}", dtype, **attributes)
            )
            return name_of(probed.graph.outputs[-1])

        self._layers = {layer.name for layer in find_layers(model)}
        counted: dict[str, dict[str, int]] = {}
        for node, tensor, per_value in multiply_adds(model):
            counted.setdefault(tensor, {})[node] = per_value
        # ONNX Runtime runs the last output's nodes first. In this order no activation waits for its probes.
        for name in reversed(float_activations(model)):
            producer = values[name].producer()
            if producer and producer.op_type in _BOUNDED:
                self._bounded_by[name] = name_of(producer.inputs[0])
            elif values[name].dtype == ir.DataType.FLOAT:
                ops = ("ReduceMin", "ReduceMax")
                self._extremes[name] = [report(op, name, ir.DataType.FLOAT, keepdims=0) for op in ops]
            for node, per_value in counted.get(name, {}).items():
                self._sizes[node] = report("Size", name, ir.DataType.INT64), per_value
            for pool in values[name].consumers():
                if is_op(pool, "AveragePool", "LpPool", "MaxPool") and pool.graph is probed.graph:
                    self._pooled[report("Shape", name, ir.DataType.INT64)] = _least_sizes(pool)
        round_if_quantized(probed)
        seed_random_nodes(probed)
        save_to_run(probed, self._path)
        self._concurrency, self._threads = batches_and_threads(settings)
        self._open = partial(
            open_session, self._path, settings, threads=self._threads, mapped=stays_mapped(model)
        )
        self._session = self._open()

    def _run(self, batch: ReferenceBatch) -> ReferenceBatch:
        """Several threads may call this at once."""
        session, inputs = self._session, batch.inputs
        names = [output.name for output in session.get_outputs()]
        try:
            outputs = session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise explain_failure(error) from error
        results = inputs | dict(zip(names, outputs, strict=True))
        extremes = {name: np.array([results[key] for key in keys]) for name, keys in self._extremes.items()}
        # An infinity hides the finite extreme, so such a tensor has to be looked at whole.
        hidden = {
            name for name, pair in extremes.items() if name not in results and not np.isfinite(pair).all()
        }
        if hidden:
            self._expose(hidden)
            return self._run(batch)
        with self._lock:
            for name, pair in extremes.items():
                self._peaks[name] = max(self._peaks.get(name, 0), peak(results.get(name, pair)))
            for layer, (key, per_value) in self._sizes.items():
                self._multiply_adds[layer] = self._multiply_adds.get(layer, 0) + int(results[key]) * per_value
        parts = {name: collapsed(results[key]) for name, key in self._parts.items() if results[key].size}
        return replace(batch, outputs={name: results[name] for name in self._outputs}, parts=parts)

    def run(self, batches: Iterable[ReferenceBatch]) -> Iterator[ReferenceBatch]:
        """Give each batch its outputs."""
        try:
            yield from in_order(self._run, batches, self._concurrency)
        except ModelFailedError as error:
            message = f"the model fails on the evaluation data: {error}"
            raise CalibrantError("data_mismatch", message) from error

    def can_run(self, feeds: Arrays) -> bool:
        """Tried on the CPU, where a shape that does not fit raises an error and spoils nothing."""
        names = [*self._outputs, *self._pooled]
        try:
            results = dict(zip(names, self._trial_session.run(names, feeds), strict=True))
        except Exception:  # ONNX Runtime's errors share no base class.
            return False
        # It also pools what is smaller than the window, which other runtimes refuse.
        fills_windows = all((results[name][2:] >= least).all() for name, least in self._pooled.items())
        return fills_windows and all(results[name].size for name in self._outputs)

    @cached_property
    def _trial_session(self) -> Any:
        return load_once(self._path, self._concurrency * self._threads)

    def _expose(self, names: set[str]) -> None:
        with self._lock:
            if not names <= self._exposed:
                self._exposed |= names
                self._session = self._open(expose=sorted(self._exposed))

    @property
    def profile(self) -> ActivationProfile:
        peaks = dict(self._peaks)
        for name, source in reversed(self._bounded_by.items()):
            peaks[name] = peaks.get(source, 0)
        work = {name: count for name, count in self._multiply_adds.items() if name in self._layers}
        other = sum(self._multiply_adds.values()) - sum(work.values())
        return ActivationProfile(peaks=peaks, multiply_adds=work, other_multiply_adds=other)
