"""What calling `Engine` adds to an engine's own time, on this machine's GPU.

    python -m benchmarks.engine_call PLAN [--batch 64] [--calls 300]

The bare engine has its buffers bound once, and each of its calls is a launch and a wait. All ways take turns.
"""

import argparse
import importlib
import math
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks import timing
from calibrant.runtime import Engine
from calibrant.runtime.device import device_memory
from calibrant.runtime.library import RuntimeLibrary
from calibrant.runtime.plans import runtime_for
from calibrant.runtime.runner import LoadedPlan

BARE = "The bare engine"


def bare_call(loaded, memory, engine, feeds):
    context = loaded.context
    for name, array in feeds.items():
        context.set_input_shape(name, array.shape)
        context.set_tensor_address(name, memory.upload(name, array))
    for name, tensor in engine.outputs.items():
        size = math.prod(context.get_tensor_shape(name)) * tensor.dtype.itemsize
        context.set_tensor_address(name, memory.reserve(name, size))

    def call():
        assert context.execute_async_v3(memory.stream)
        memory.synchronize()

    return call


def given_as(feeds, memory):
    """The inputs in each kind of array that this environment has."""

    def plain(name, array):
        data = memory.upload(name, array), False
        described = {"shape": array.shape, "typestr": array.dtype.str, "data": data, "version": 3}
        return SimpleNamespace(__cuda_array_interface__=described)

    kinds = {
        "Engine, CuPy": lambda name, array: importlib.import_module("cupy").asarray(array),
        "Engine, torch": lambda name, array: importlib.import_module("torch").from_numpy(array).cuda(),
        "Engine, another device array in, NumPy out": plain,
        "Engine, NumPy": lambda name, array: array,
    }
    for kind, convert in kinds.items():
        with suppress(ImportError):
            yield kind, {name: convert(name, array) for name, array in feeds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--calls", type=int, default=300)
    args = parser.parse_args()
    plan, generator = args.plan.read_bytes(), np.random.default_rng(0)
    with Engine.load(args.plan) as engine, device_memory() as memory:
        feeds = {
            name: generator.random((args.batch, *ends.opt[1:])).astype(engine.inputs[name].dtype)
            for name, ends in engine.profiles[0].items()
        }
        loaded = LoadedPlan(library := RuntimeLibrary(runtime_for(plan)), plan)
        calls = {BARE: bare_call(loaded, memory, engine, feeds)}
        calls |= {kind: lambda given=given: engine(given) for kind, given in given_as(feeds, memory)}
        # Its long copies let the GPU's clock fall, so it has its turns apart.
        copying = {"Engine, NumPy": calls.pop("Engine, NumPy")}
        timing.median_seconds(calls, args.calls // 10 + 1)
        seconds = timing.median_seconds(calls, args.calls) | timing.median_seconds(
            copying, args.calls // 10 + 1
        )
        print(f"{library} on {memory.device}, batch {args.batch}")
    rows = [[kind, f"{1000 * each:.3f}", f"{each / seconds[BARE]:.3f}"] for kind, each in seconds.items()]
    timing.print_table(["Call", "ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
