"""What each step of the search gains, and each part of tuning, on samples that the search never sees.

    python -m benchmarks.ablation steps WORKLOAD...
    python -m benchmarks.ablation parts WORKLOAD... [--only PART...]
    python -m benchmarks.ablation int4 WORKLOAD...

A WORKLOAD holds model.onnx and the .npz shards calib/, tune/ and test/. `steps` runs the default job and
scores its best candidate after each step. `parts` tunes once as it is, and once more without each part.
Figures are the worst output's dB on the first 64 samples of test/, with the rest in FP32.

`int4` takes a decoder's workload, as benchmarks.generative does, and gives the KL divergence on its test text
as each part of tuning is added.
"""

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import timing
from benchmarks.greedy import Model, Reference
from calibrant.system.settings import Settings
from calibrant_workers.evaluation.batches import ReferenceBatch, take
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import open_model
from calibrant_workers.graph.files import save_model
from calibrant_workers.pipeline import driver
from calibrant_workers.pipeline.search_inputs import bench_for
from calibrant_workers.quantization import scheme
from calibrant_workers.quantization.algorithms import backgrounds, gptq, tuning
from calibrant_workers.quantization.algorithms.block_tuning import BlockTuner
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search import optimize
from calibrant_workers.search.awq import awq_and_gptq
from calibrant_workers.search.range_methods import first_ranges
from calibrant_workers.search.tune import smooth_quant_and_gptq
from tests.support.pipeline import InProcessJob

SAMPLES = 64
WITHOUT = {
    "smoothing": patch.object(tuning.Tuner, "choose", lambda self: self._least),
    "centring": patch.object(tuning.Unit, "can_centre", False),
    "shifting": patch.object(tuning, "shift_and_range", lambda amax: (0.0, amax)),
    "backgrounds": patch.object(backgrounds.Backgrounds, "aligned", lambda _, rescaling, amax: rescaling),
    "gptq": patch.object(gptq, "_factor", side_effect=np.linalg.LinAlgError),
    "bias-correction": patch.object(scheme, "rounded_mean", lambda layer, mean, errors: mean),
    "clipping-estimate": patch.object(Thresholds, "overshoots_together", (0, 0)),
    "input-peaks": patch.object(tuning.Unit, "weighs_weights", True),
}
INT4_WITHOUT = {
    "Clipping": patch.object(Thresholds, "block_clippings", (1,)),
    "GPTQ": WITHOUT["gptq"],
    "AWQ": patch.object(BlockTuner, "_divisors", lambda *_: None),
}


def job_on(workload, root, **spec):
    settings = Settings(home=root, store_url=str(root / "store"), allow_local_paths=True)
    usual = {"model": workload / "model.onnx", "data": workload / "calib", "eval_data": workload / "tune"}
    return InProcessJob(root, settings, **usual | spec)


def bench_of(job):
    job.run(until="sample")
    task, order = job.task(), job.run_step(job.step, job.results).parallel[0]
    state = driver.read_state(task, order, [])
    return bench_for(state.own(task), state)


def scorer(bench, workload):
    session = open_model(bench.model.clone(), bench.settings, bench.scratch)
    names, batches = [each.name for each in session.get_outputs()], []
    for shard in timing.load_shards(workload / "test"):
        inputs = {each.name: shard[each.name] for each in session.get_inputs()}
        batches.append(ReferenceBatch(inputs, len(next(iter(inputs.values())))))
    batches = [
        replace(each, outputs=dict(zip(names, session.run(names, each.inputs), strict=True)))
        for each in take(batches, SAMPLES, None)
    ]

    def score(quantizer):
        comparison = Comparison(replace(bench.metric_config, metrics=[]))
        for batch, actual in bench.simulate(quantizer.graph()).run(batches):
            comparison.add(batch, actual)
        return comparison.sqnr_db

    return score


def steps(workload, root, _):
    leaders = {}

    def watched(number, step):
        def run(bench, best):
            leaders[number] = bench, best
            return step(bench, best)

        return run

    job, count = job_on(workload, root), len(optimize.STEPS)
    with patch.object(
        optimize, "STEPS", [watched(*each) for each in enumerate([*optimize.STEPS, lambda *_: []])]
    ):
        quality = job.finish()[0].quality
    bench = replace(leaders[0][0], scratch=root)
    score, figures = scorer(bench, workload), []
    for number in range(count + 1):
        is_same = number and leaders[number][1] is leaders[number - 1][1]
        figures.append(figures[-1] if is_same else score(leaders[number][1].quantizer))
    gains = [f"{gain:+.1f}" if gain else "" for gain in np.diff(figures)]
    verdict = f"{quality.precision} {'passed' if quality.passed else 'missed'}, {quality.sqnr_db:.1f} dB"
    return [f"{figures[0]:.1f}", *gains, f"{figures[-1]:.1f}", verdict]


def parts(workload, root, names):
    bench = bench_of(job_on(workload, root))
    score, plain = scorer(bench, workload), first_ranges(bench, "int8")

    def tuned():
        return score(bench.quantizer(smooth_quant_and_gptq(bench, plain)[0]))

    row = [f"{(whole := tuned()):.1f}"]
    for name in names:
        with WITHOUT[name]:
            row.append(f"{whole - tuned():+.1f}")
    return row


def int4(workload, root, _):
    texts = {"data": workload / "calib.txt", "eval_data": workload / "tune.txt"}
    bench = bench_of(job_on(workload, root, model=workload / "model", precision="int4", **texts))
    reference, plain = Reference(workload / "model", workload / "test.txt"), first_ranges(bench, "int4")

    def divergence(quantizer):
        save_model(quantizer.graph(), path := root / "int4.onnx")
        return f"{reference.divergence(Model({'model': path})):.3f}"

    row, patches = [divergence(plain.quantizer)], list(INT4_WITHOUT.values())
    for added in range(len(patches)):
        with ExitStack() as stack:
            for each in patches[added + 1 :]:
                stack.enter_context(each)
            row.append(divergence(bench.quantizer(awq_and_gptq(bench, plain)[0])))
    return row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["steps", "parts", "int4"])
    parser.add_argument("workloads", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=WITHOUT, default=list(WITHOUT))
    args, rows = parser.parse_args(), []
    measure, header = {
        "steps": (steps, ["MSE", *(each.__name__ for each in optimize.STEPS), "In all", "The job"]),
        "parts": (parts, ["Tuned", *args.only]),
        "int4": (int4, ["Nearest", *(f"+ {name}" for name in INT4_WITHOUT)]),
    }[args.what]
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as root:
            rows.append([workload.name, *measure(workload.resolve(), Path(root), args.only)])
        print(*rows[-1], sep="\t", flush=True)
    timing.print_table(["Model", *header], rows)


if __name__ == "__main__":
    main()
