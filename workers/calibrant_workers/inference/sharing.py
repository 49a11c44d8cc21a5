"""How the cores are shared among the batches of a graph whose outputs are wanted."""

from calibrant.system.settings import Settings
from calibrant_workers.inference.device import choose_device
from calibrant_workers.resources import thread_count

_MOST_AT_ONCE = 4  # Each holds a batch's activations.


def batches_and_threads(settings: Settings) -> tuple[int, int]:
    """Q/DQ, casts and reductions use one core each, so batches side by side beat one batch on all cores."""
    cores = thread_count(settings)
    concurrency = 1 if choose_device(settings) == "cuda" else min(cores, _MOST_AT_ONCE)
    return concurrency, cores // concurrency
