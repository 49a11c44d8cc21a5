"""How a job's graph was chosen, kept for its report."""

from calibrant.record import Record
from calibrant_workers.search.trials import Trial


class Account(Record):
    trials: list[Trial] = []
    chosen: str | None = None
    float_layers: dict[str, str] = {}  # The reason, by node name.
    fp32_nodes: dict[str, str] = {}
