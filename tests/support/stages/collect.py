from calibrant_workers.stages import collect
from tests.support.stages import run_gated


def run(task):
    return run_gated("collect", collect.run, task)
