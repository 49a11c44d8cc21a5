"""Playing the workers' part against a ledger by hand."""

from datetime import UTC, datetime

from calibrant.jobs.leases import Leases, new_ticket
from calibrant.jobs.records import Worker
from calibrant.jobs.steps import Ending, Outcome, Step
from calibrant.spec import JobSpec

QUEUES = ["control", "calibrate"]
DONE = Outcome(ending=Ending(state="succeeded"))


def job_spec(**fields):
    return JobSpec(**{"model": "s3://models/m.onnx", "name": "m"} | fields)


def worker_record(name="w", queues=QUEUES, **fields):
    now = datetime.now(UTC)
    return Worker(id=name, host="h", pid=1, version="0", queues=queues, started_at=now, seen_at=now, **fields)


class Desk(Leases):
    def __init__(self, ledger):
        super().__init__(ledger.settings, ledger.database)
        self.ledger = ledger

    def submit(self, **fields):
        return self.ledger.submit(job_spec(**fields))[0].id

    def take(self, queues=QUEUES):
        return self.claim("w", queues, new_ticket())

    def take_and_vanish(self):
        """Claim a task with a lease that has run out at once."""
        brief = Leases(self.ledger.settings.replace(lease_seconds=1e-6), self.ledger.database)
        return brief.claim("gone", QUEUES, new_ticket())

    def fan_out(self, steps, **fields):
        """Submit a job and finish its plan with `steps`, a list or a number, followed by a merge."""
        if isinstance(steps, int):
            steps = [Step(stage="collect", queue="calibrate", payload={"n": n}) for n in range(steps)]
        job = self.submit(**fields)
        assert self.finish(
            self.take(["control"]), Outcome(parallel=steps, then=Step(stage="merge", queue="control"))
        )
        return job

    def reconcile(self):
        limit = self.ledger.settings.max_interruptions
        return self.ledger.database.run("reconcile", expire_leases=True, max_interruptions=limit)

    def stored_keys(self):
        with self.ledger.database.connection() as redis:
            return sorted(name.removeprefix("calibrant:") for name in redis.keys("calibrant:*"))
