"""What has to stay FP32 in the graph of a job's chosen recipe."""

from pathlib import Path

from calibrant_workers.evaluation import fp16_error
from calibrant_workers.evaluation.batches import DEFAULT_BYTES, take
from calibrant_workers.evaluation.probing import Findings, Probe
from calibrant_workers.pipeline.recipes import float_model
from calibrant_workers.pipeline.samples import limits_of, reference_batches, yardstick
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.quantization.fp16 import is_fp16
from calibrant_workers.quantization.scheme import Quantizer


def with_peaks(task: Task, state: FlowState, quantizer: Quantizer | None, scratch: Path) -> Findings:
    """Smoothing changes the activations, so they are measured again if it may have moved one too far."""
    findings = task.load(state.findings, Findings) if state.findings else Findings()
    if quantizer is None or state.reference is None or quantizer.stays_in_fp16(findings.peaks):
        return findings
    probe = Probe(quantizer.model, task.settings, scratch)
    for _ in probe.run(reference_batches(task, state, "all")):
        pass
    return probe.findings


def with_fragile_nodes(
    task: Task, state: FlowState, quantizer: Quantizer | None, findings: Findings
) -> Findings:
    model, plan = quantizer.unshifted() if quantizer else float_model(task, state), state.plan
    if (
        not state.reference
        or plan.already_quantized
        or state.waiting_precisions[0] == "fp32"
        or is_fp16(model)
    ):
        return findings
    batches = list(take(reference_batches(task, state, "choosing"), fp16_error.SAMPLES, DEFAULT_BYTES))
    signature, limits = yardstick(task, state).signature, limits_of(task, state)
    trial = fp16_error.Fp16Trial(batches, signature, limits, task.settings, task.scratch, task.progress)
    wanted_db = fp16_error.wanted_db(limits, state.search.best_db)
    return findings.replace(fragile=trial.fragile_nodes(model, findings.peaks, wanted_db) | findings.fragile)
