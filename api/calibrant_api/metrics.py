"""Prometheus metrics. Those of the fleet are read from the ledger, so every replica reports the same."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from calibrant.errors import CalibrantError
from calibrant.jobs.ledger import Ledger

_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")
Samples = Iterable[tuple[Sequence[str], float]]


class Metrics:
    def __init__(self, ledger: Ledger) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_FleetCollector(ledger))
        ProcessCollector(registry=self._registry)
        self._requests = Counter(
            "calibrant_http_requests",
            "Requests answered",
            ["method", "route", "status"],
            registry=self._registry,
        )
        self._seconds = Histogram(
            "calibrant_http_request_seconds", "Time to the first byte", ["route"], registry=self._registry
        )

    def observe_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method if method in _METHODS else "other", route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _FleetCollector(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def collect(self) -> Iterator[Metric]:
        try:
            families = list(self._read())
        except CalibrantError:
            families = []
        yield _gauge("ledger_up", "Whether Redis answered this scrape", [], [((), bool(families))])
        yield from families

    def _read(self) -> Iterator[Metric]:
        counters, queues = self._ledger.counters(), self._ledger.queues()
        yield _gauge("jobs", "Job records held", ["state"], _each(counters.jobs.items()))
        workers = self._ledger.workers()
        yield _gauge("workers", "Live workers", [], [((), len(workers))])
        unfit = [((each.id, each.problem.code), 1) for each in workers if each.problem]
        yield _gauge("worker_unfit", "A live worker that takes no work", ["worker", "code"], unfit)
        yield _gauge(
            "queue_workers", "Live workers of a queue", ["queue"], _each((q.name, q.workers) for q in queues)
        )
        depths = [((q.name, state), getattr(q, state)) for q in queues for state in ("queued", "running")]
        yield _gauge("queue_tasks", "Unfinished tasks", ["queue", "state"], depths)
        yield _counter("jobs_submitted", "Jobs submitted", [], [((), counters.jobs_submitted)])
        yield _counter("jobs_ended", "Jobs ended", ["state"], _each(counters.jobs_ended.items()))
        tasks = [
            ((stage, result), n) for stage, tally in counters.tasks.items() for result, n in tally.items()
        ]
        yield _counter("tasks", "Attempts at tasks", ["stage", "result"], tasks)
        yield _counter("task_seconds", "Worker time", ["stage"], _each(counters.task_seconds.items()))
        yield _counter("webhooks", "Attempts at delivery", ["result"], _each(counters.webhooks.items()))


def _each(pairs: Iterable[tuple[str, float]]) -> Samples:
    return [((label,), value) for label, value in pairs]


def _gauge(name: str, text: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"calibrant_{name}", text, labels=labels), samples)


def _counter(name: str, text: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"calibrant_{name}", text, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric(labels, value)
    return family
