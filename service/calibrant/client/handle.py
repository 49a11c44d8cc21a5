"""One job on a server."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from calibrant.artifacts.out_folder import checked, parse_manifest, save_artifacts
from calibrant.bodies import EventPage
from calibrant.client.deadline import Deadline
from calibrant.client.transport import Transport, segment
from calibrant.errors import CalibrantError
from calibrant.jobs.records import Event, Job
from calibrant.manifest import Manifest, ManifestFile
from calibrant.record import Problem

DEFAULT_WAIT_SECONDS = 86_400
_LONGEST_PAUSE = 1.0


class JobFailedError(CalibrantError):
    """A job ended without doing all that it was asked to. `manifest` has whatever it did publish."""

    def __init__(self, job: Job, manifest: Manifest | None) -> None:
        fault = job.shortfall
        code, cause = (fault.code, f": {fault.message}") if fault else (job.state, "")
        super().__init__(code, f"job {job.id} ended as {job.state}{cause}")
        self.job = job
        self.manifest = manifest


class JobHandle:
    def __init__(
        self,
        transport: Transport,
        job_id: str,
        inputs: Collection[Path] = (),
        warnings: Collection[Problem] = (),
    ) -> None:
        self.id = job_id
        self.warnings = list(warnings)  # What the server said when the job was submitted.
        self._transport = transport
        self._path = f"/v1/jobs/{segment(job_id)}"
        self._inputs = inputs

    def __repr__(self) -> str:
        return f"JobHandle({self.id!r})"

    def status(self, *, deadline: Deadline | None = None) -> Job:
        return self._transport.call("GET", self._path, Job, deadline=deadline)

    def wait(self, timeout: float = DEFAULT_WAIT_SECONDS) -> Job:
        """Return the job once it has ended, in whatever state."""
        polls = self._polls(timeout)
        while not (job := self.status(deadline=next(polls))).ended:
            pass
        return job

    def log(self, after: int = 0, *, deadline: Deadline | None = None) -> list[Event]:
        """Return the events so far whose ids are above `after`."""
        events: list[Event] = []
        while page := self._page(events[-1].id if events else after, deadline).events:
            events += page
        return events

    def events(self, after: int = 0, timeout: float = DEFAULT_WAIT_SECONDS) -> Iterator[Event]:
        """Yield the job's events as they happen, up to its last."""
        for deadline in self._polls(timeout):
            while (page := self._page(after, deadline)).events:
                yield from page.events
                after = page.events[-1].id
            if page.ended:
                return

    def cancel(self) -> Job:
        return self._transport.call("POST", f"{self._path}/cancel", Job)

    def manifest(self) -> Manifest:
        return parse_manifest(self._manifest_bytes())

    def read(self, path: str, listed: ManifestFile | None = None) -> bytes:
        """Return one of the job's files, such as ranges.json. It has to match `listed`, if that is given."""
        return b"".join(checked(self.stream(path), listed) if listed else self.stream(path))

    def stream(self, path: str) -> Iterator[bytes]:
        return self._transport.download(f"{self._path}/artifacts/{'/'.join(map(segment, path.split('/')))}")

    def download(self, out: str | os.PathLike[str], under: str = "") -> Manifest:
        """Save the job's files, or those under a folder such as triton, checking each one's SHA-256."""
        return save_artifacts(self._manifest_bytes(), self.stream, Path(out), self._inputs, under)

    def _manifest_bytes(self) -> bytes:
        return self._transport.send("GET", f"{self._path}/artifacts").content

    def _page(self, after: int, deadline: Deadline | None) -> EventPage:
        return self._transport.call(
            "GET", f"{self._path}/log", EventPage, params={"after": after}, deadline=deadline
        )

    def _polls(self, timeout: float) -> Iterator[Deadline]:
        """Yield the deadline whenever it is time to ask again, and raise once it has passed."""
        deadline, pause = Deadline(self.id, timeout), 0.05
        while True:
            yield deadline
            deadline.check()
            deadline.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
