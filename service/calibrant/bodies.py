"""Bodies of the HTTP API that are not records of something stored."""

from pydantic import Field

from calibrant.catalog import ModelSummary, Version
from calibrant.jobs.records import Event, Job, Queue, Worker
from calibrant.record import Options, Problem, Record, Sha256
from calibrant.releases import Release
from calibrant.spec.engines import EngineRequest
from calibrant.spec.rebuild import AliasRebuild

MAX_HASHES = 1000


class Upload(Record):
    uri: str = Field(description="What a spec calls the file")
    sha256: Sha256
    size: int


class Hashes(Record):
    sha256: list[Sha256] = Field(max_length=MAX_HASHES)


class MissingUploads(Hashes):
    max_size: int = Field(description="Of one upload, in bytes")


class SubmittedJob(Job):
    warnings: list[Problem] = Field([], description="What the spec and the fleet show will fall short")


class JobBatch(Record):
    jobs: list[SubmittedJob]


class JobPreview(Record):
    name: str
    engines: list[EngineRequest]
    warnings: list[Problem] = []


class Link(Record):
    url: str = Field(description="Relative to the server's address. It needs no token, and soon expires")
    filename: str


class EventPage(Record):
    events: list[Event]
    ended: bool = Field(description="Whether the job had ended before these were read")


class ModelList(Record):
    models: list[ModelSummary]


class ModelHistory(Record):
    """Newest by submission first."""

    name: str
    versions: list[Version]
    aliases: dict[str, str] = Field({}, description="The job that each names")
    named: list[Version] = Field([], description="Those jobs, however old they are")
    rollbacks: dict[str, str] = Field({}, description="The job that each alias would roll back to")
    next_cursor: str | None = None


class ReleasePage(Record):
    """Newest first."""

    releases: list[Release]
    next_cursor: str | None = None


class RebuildPlan(Record):
    rebuilds: list[AliasRebuild]


class Change(Options):
    note: str | None = Field(None, max_length=1000, description="Why, for the history")


class AliasChange(Change):
    previous: str | None = Field(
        None, max_length=64, description="Refuse unless the alias names this job now, or with '' none"
    )


class AliasMove(AliasChange):
    force: bool = Field(False, description="Even if the job may fail those who pull the alias")


class AliasTarget(AliasMove):
    job: str = Field(max_length=100)
    require_verified: bool = Field(False, description="Refuse unless each engine has passed on a GPU")


class AliasReturn(AliasMove):
    job: str | None = Field(None, max_length=100, description="Refuse unless it goes back to this job")


class Fleet(Record):
    workers: list[Worker]
    queues: list[Queue]
