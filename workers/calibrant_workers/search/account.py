"""How a job's graph was chosen, kept for its report."""

from calibrant.hardware.targets import Precision
from calibrant.record import Record, StoredFile
from calibrant_workers.search.progress import Trial


class ChangedSample(Record):
    name: str
    change: str
    texts: dict[str, str]  # The answers and the label, by whose they are.
    picture: str | None  # A data: URL.


class Account(Record):
    precision: Precision | None = None
    trials: list[Trial] = []
    chosen: StoredFile | None = None  # The recipe of one of those trials.
    layers: dict[str, str] = {}  # The quantized ones, each with the tensor that it reads.
    sensitivity: dict[str, float] = {}
    layer_db: dict[str, float] = {}  # Estimated, at each tuned layer's own output.
    multiply_adds: dict[str, int] = {}
    float_layers: dict[str, str] = {}  # The reason, by node name.
    fp32_nodes: dict[str, str] = {}
    renamed: dict[str, str] = {}  # The name of each smoothed tensor in the smoothed model.
    changed: list[ChangedSample] = []
