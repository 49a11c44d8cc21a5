import functools
from dataclasses import replace

from calibrant_workers.pipeline.stages import quantize
from tests.support.stages import wait_at

split, join = quantize.split, quantize.join


@functools.wraps(quantize.run)
def run(task, state, order):
    def on_step(step, seconds):
        task.on_step(step, seconds)
        if step and task.spec.labels.get("gated") == step:
            wait_at(task.spec.labels["gate"], task)

    return quantize.run(replace(task, on_step=on_step), state, order)
