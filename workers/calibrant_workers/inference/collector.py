"""What the CPU and CUDA collectors have in common."""

import re
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import NDArray

from calibrant_workers.arrays import Arrays
from calibrant_workers.graph.runtime import first_line
from calibrant_workers.stats.histogram import Statistics


class ModelFailedError(Exception):
    """The model could not be run on a batch, and trying again would not help."""


class BatchTooLargeError(Exception):
    """The device ran out of memory."""


class Tally(Protocol):
    """Counts for one thread's batches. A batch's error may come out of a later call."""

    def allocate(self, shape: Any, dtype: Any) -> NDArray[Any]:
        """Return an empty array in the memory that `add` takes the quickest."""

    def add(self, feeds: Arrays) -> None:
        """Start running a batch and counting its activations. The arrays must not change afterwards."""

    def take(self) -> Statistics:
        """Return the statistics of the batches added since the last call."""


class Collector(Protocol):
    """Runs one model and counts the values of some of its tensors."""

    concurrency: int  # How many tallies at once keep the device busy.

    def tally(self) -> AbstractContextManager[Tally]: ...

    def close(self) -> None: ...


_OUT_OF_MEMORY = re.compile(
    r"failed to allocate memory|out of memory|alloc(ation)?[_ ]failed|smaller than requested bytes",
    re.IGNORECASE,
)
_BROKEN_DEVICE = ("cuda failure", "cuda error", "cudnn failure", "cudnn_fe failure", "cublas failure")


def explain_failure(error: Exception) -> Exception:
    """ONNX Runtime tells its failures apart only by their text."""
    text = " ".join(str(error).split())
    if _OUT_OF_MEMORY.search(text):
        return BatchTooLargeError(text)
    if any(sign in text.lower() for sign in _BROKEN_DEVICE):
        return RuntimeError(text)
    return ModelFailedError(first_line(error))
