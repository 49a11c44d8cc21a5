"""Real engines on this machine's GPU and classic TensorRT, up to 10.x: Calibrant's beside the usual ways.

    python -m benchmarks.engines WORKLOAD... --out DIR [--peers PYTHON] [--step STEP] [--rival NAME]

A WORKLOAD holds model.onnx and the .npz shards calib/, tune/ and test/. `job` is `calibrant run` with its
defaults. `build` makes each rival's engine with that job's profile and kernel timings. `measure` runs them on
test/ and times them in turn, so it needs the GPU to itself. DIR keeps what each step made, to run them apart.
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import accuracy, timing
from benchmarks.weak_builds import weakly_typed_plan
from calibrant.errors import CalibrantError
from calibrant.runtime.device import device_memory
from calibrant.runtime.runner import EngineRunner
from calibrant.spec.build import BuilderOptions
from calibrant.spec.shapes import ShapeRange
from calibrant.store.folder import FolderStore
from calibrant.system.settings import Settings
from calibrant_workers.engines.builder import build_engine
from calibrant_workers.engines.inspection import inspect_engine
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.probe import this_host
from calibrant_workers.engines.products import completed, products_of
from calibrant_workers.engines.roofline import card_for, estimate_seconds
from calibrant_workers.evaluation.simulation import open_model, simulated
from calibrant_workers.graph.files import load_model
from calibrant_workers.pipeline.timing_caches import load_timings
from calibrant_workers.resources import thread_count
from calibrant_workers.thread_pool import side_by_side

ROUNDS = 15
RIVALS = {
    "fp16": "FP16",
    "calibrator": "TensorRT's calibrator",
    "modelopt": "Model Optimizer",
    "entropy": "Calibrant, --method entropy",
    "int8": "Calibrant, INT8",
    "own-fp16": "Calibrant, FP16",
}
OURS = ("entropy", "int8", "own-fp16")


def job_engine(out):
    (engine,) = accuracy.read_manifest(out / "default").engines
    return engine, {name: ShapeRange(**each) for name, each in engine.details["profiles"][0].items()}


def batches(folder, profile):
    """At the `opt` shapes, with token sequences cut or padded to that length."""

    def fitted(array, shape):
        return np.pad(array, [(0, 0), (0, shape[1])])[:, : shape[1]] if array.dtype.kind == "i" else array

    shards, size = timing.load_shards(folder), next(iter(profile.values())).opt[0]
    arrays = {
        name: np.concatenate([fitted(s[name], each.opt) for s in shards]) for name, each in profile.items()
    }
    return [each for each in timing.batches_of([arrays], size) if len(next(iter(each.values()))) == size]


def job_timings(out):
    for folder in (out / "default-home").rglob("timing-caches"):
        store = FolderStore(folder.parent)
        for item in store.list("timing-caches/"):
            return load_timings(store, item.key)
    return b""


def run_job(workload, out, *options):
    command = [*accuracy.calibrant_command(workload, out), "--runtime", "tensorrt", *options]
    accuracy.run(command, accuracy.fresh_environment(out.with_name(f"{out.name}-home")))


def graph_of(rival, workload, out):
    def form(folder):
        return next(folder.glob("model.int8-fp16.tensorrt.onnx"), folder / "model.int8-fp16.onnx")

    return {
        "modelopt": out / "modelopt.onnx",
        "entropy": form(out / "entropy"),
        "int8": form(out / "default"),
        "own-fp16": out / "default/model.fp16.onnx",
    }.get(rival, workload / "model.onnx")


def build(library, rival, workload, out, peers):
    engine, profile = job_engine(out)
    if rival == "entropy" and not (out / rival).exists():
        run_job(workload, out / rival, "--method", "entropy", "--precision", "int8", "--min-sqnr-db", "-20")
    if rival == "modelopt" and peers:
        accuracy.run(accuracy.peer_command(peers, "Model Optimizer", workload, out / "modelopt.onnx"), None)
    graph, timings, threads = graph_of(rival, workload, out), job_timings(out), thread_count(Settings())
    with tempfile.TemporaryDirectory() as folder:
        if graph == out / "default" / engine.details["graph"]:
            return (out / "default" / engine.path).read_bytes()
        if rival in OURS:
            arguments = library, graph, this_host().gpu.capability, [profile], BuilderOptions(), timings
            return build_engine(*arguments, scratch=Path(folder), threads=threads).plan
        given = batches(workload / "calib", profile) if rival == "calibrator" else None
        return weakly_typed_plan(library, graph, profile, given, timings, Path(folder), threads)


def simulate(graph, feeds):
    """As the gate does it, with FP16 rounded."""
    with tempfile.TemporaryDirectory() as folder:
        session = open_model(simulated(load_model(graph), Settings()), Settings(), Path(folder))
        return side_by_side(lambda each: session.run(None, each)[0], feeds)


def kernel_times(library, runner, feeds):
    """Microseconds by kernel, from TensorRT's own profiler."""
    times = {}

    class Profiler(library.trt.IProfiler):
        def report_layer_time(self, name, ms):
            times.setdefault(name, []).append(1000 * ms)

    runner._context.profiler = _kept = Profiler()
    for _ in range(20):
        runner.run(feeds)
    return {name: round(statistics.median(each), 1) for name, each in times.items()}


def by_layer(times, graph):
    """Each kernel under the first product that it names, and the rest together."""
    products, sums = products_of(load_model(graph)), Counter()
    for kernel, spent in times.items():
        named = (part for part in kernel.split(" + ") if part in products)
        sums[next(named, "kernels with no product")] += spent
    return sums


def measure(library, workload, out):
    feeds, card = batches(workload / "test", job_engine(out)[1]), card_for(this_host().gpu.name)
    plans = {rival: path.read_bytes() for rival in RIVALS if (path := out / f"{rival}.plan").exists()}
    expected = accuracy.first_outputs(workload / "model.onnx", feeds)
    shapes = {name: list(each.shape) for name, each in feeds[0].items()}
    with ExitStack() as stack:
        runners = {
            rival: stack.enter_context(EngineRunner(library, plan, stack.enter_context(device_memory())))
            for rival, plan in plans.items()
        }
        results = {
            rival: [next(iter(each.run(x).values())) for x in feeds] for rival, each in runners.items()
        }
        rounds = [{rival: each.latency_ms() for rival, each in runners.items()} for _ in range(ROUNDS)]
        kernels = {rival: kernel_times(library, each, feeds[0]) for rival, each in runners.items()}
    ms = {rival: statistics.median(each[rival] for each in rounds) for rival in plans}
    (out / "kernels.json").write_text(json.dumps(kernels, indent=1))

    def estimate(rival):
        products = products_of(load_model(graph_of(rival, workload, out)))
        return estimate_seconds(completed(inspect_engine(library, plans[rival], shapes), products), card)

    for rival in plans:
        graph, ratio = graph_of(rival, workload, out), ms["fp16"] / ms[rival]
        simulation = (
            "" if graph.parent == workload else f"{accuracy.decibels(expected, simulate(graph, feeds)):.1f}"
        )
        own, plain = estimate(rival), estimate("fp16")
        guess = f"{plain / own:.2f} ({plain / own / ratio - 1:+.0%})" if own and plain else "unknown"
        decibels = f"{accuracy.decibels(expected, results[rival]):.1f}"
        yield [workload.name, RIVALS[rival], f"{ms[rival]:.3f}", f"{ratio:.2f}", guess, decibels, simulation]
    if ms.get("int8", 0) > ms.get("entropy", np.inf):
        ours, plain = (by_layer(kernels[each], graph_of(each, workload, out)) for each in ("int8", "entropy"))
        costs = ", ".join(f"{name} {spent:+.0f}" for name, spent in (ours - plain).most_common(3))
        print(f"{workload.name}, microseconds more than with entropy: {costs}")


def job_row(library, workload, out):
    manifest = accuracy.read_manifest(out / "default")
    (engine,) = manifest.engines
    details, ran = engine.details, engine.details["execution"]
    shape = "x".join(map(str, next(iter(details["profiles"][0].values()))["opt"]))
    speedup = f"{details['speedup']['value']:.2f} {details['speedup']['basis']}"
    seconds = f"{manifest.provenance['seconds']['build']:.0f}"
    feeds = timing.load_shards(workload / "tune")
    expected = accuracy.first_outputs(workload / "model.onnx", feeds)
    with device_memory() as memory:
        plan = (out / "default" / engine.path).read_bytes()
        with EngineRunner(library, plan, memory) as runner:
            real = [next(iter(runner.run(each).values())) for each in feeds]
    figures = (
        accuracy.decibels(expected, each)
        for each in (real, simulate(out / "default" / details["graph"], feeds))
    )
    cells = [engine.precision, shape, f"{ran['profiles'][0]['latency_ms']:.3f}", speedup]
    return [workload.name, *cells, *(f"{each:.1f}" for each in figures), seconds, details.get("reason", "")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peers", type=Path, help="the Python of an environment made from peers.txt")
    parser.add_argument("--step", choices=("job", "build", "measure"), action="append", help="only these")
    parser.add_argument("--rival", choices=RIVALS, action="append", help="build only these")
    args = parser.parse_args()
    steps, jobs, rows = args.step or ("job", "build", "measure"), [], []
    library = Library("tensorrt")
    for workload in args.workloads:
        (out := args.out / workload.name).mkdir(parents=True, exist_ok=True)
        if "job" in steps:
            run_job(workload, out / "default", "--target", this_host().gpu.name)
        for rival in (args.rival or RIVALS) if "build" in steps else ():
            try:
                (out / f"{rival}.plan").write_bytes(build(library, rival, workload, out, args.peers))
            except (CalibrantError, OSError) as error:
                print(workload.name, rival, error, flush=True)
        if "measure" in steps:
            jobs += [job_row(library, workload, out)]
            rows += measure(library, workload, out)
    if rows:
        print(f"{library} on {this_host().gpu.name}")
        header = ["Model", "Engine", "opt", "ms", "Speed", "dB", "Simulated", "Build, s", "Reason"]
        timing.print_table(header, jobs)
        timing.print_table(["Model", "Engine", "ms", "Speed", "Estimate", "dB", "Simulated"], rows)


if __name__ == "__main__":
    main()
