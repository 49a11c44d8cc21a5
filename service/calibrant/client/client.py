"""Submitting jobs, releasing what they published, and fetching it."""

import os
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from calibrant.artifacts.out_folder import MANIFEST_NAME, check_out_folder, save_file, save_files
from calibrant.bodies import Fleet, JobBatch, ModelHistory, ModelList, RebuildPlan, ReleasePage, SubmittedJob
from calibrant.catalog import ALL_PARTS, ChosenEngine, ModelSummary, PublishedEngine, Verification, Version
from calibrant.client.deadline import Deadline
from calibrant.client.handle import DEFAULT_WAIT_SECONDS, JobFailedError, JobHandle
from calibrant.client.transport import ApiError, Transport, segment
from calibrant.client.uploader import HttpUploader
from calibrant.errors import SpecError
from calibrant.hardware.targets import Precision, Runtime
from calibrant.jobs.records import Job, JobPage, JobState
from calibrant.manifest import Manifest
from calibrant.releases import Release
from calibrant.sources.uploads import UploadSet
from calibrant.spec import JobSpec
from calibrant.spec.files import read_spec_file
from calibrant.spec.names import DEFAULT_ALIAS, check_alias, split_reference
from calibrant.spec.parsing import check_structure, parse_spec
from calibrant.spec.rebuild import AliasRebuild

DEFAULT_URL = "http://127.0.0.1:8000"
VERIFYING_SECONDS = 60  # Time for an idle worker to do it.
_PAGE_SIZE = 200

StrPath = str | os.PathLike[str]
Spec = JobSpec | Mapping[str, Any] | StrPath
Page = TypeVar("Page", JobPage, ModelHistory, ReleasePage)


class Client:
    """A Calibrant server; by default the one at CALIBRANT_URL, with CALIBRANT_TOKEN.

    A spec is a JobSpec, a mapping or the path of a spec file. Keyword arguments set or override its fields.
    Requests are repeated through an outage of up to `outage_seconds`.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float = 60,
        outage_seconds: float = 120,
    ) -> None:
        url = url or os.environ.get("CALIBRANT_URL") or DEFAULT_URL
        token = os.environ.get("CALIBRANT_TOKEN", "") if token is None else token
        self._transport = Transport(url.strip(), token.strip(), timeout, outage_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def run(
        self,
        spec: Spec | None = None,
        *,
        out: StrPath | None = None,
        timeout: float = DEFAULT_WAIT_SECONDS,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Manifest:
        """Submit a job, wait for it and save its files in `out`.

        Raise JobFailedError unless it succeeded, and was promoted if its spec asks for that.
        """
        if out is not None:
            check_out_folder(Path(out))
        handle = self.submit(spec, idempotency_key=idempotency_key, **fields)
        job = handle.wait(timeout)
        manifest = None
        if job.published:
            manifest = handle.manifest() if out is None else handle.download(out)
        if job.state != "succeeded" or job.shortfall or manifest is None:
            raise JobFailedError(job, manifest)
        return manifest

    def submit(
        self,
        spec: Spec | None = None,
        *,
        idempotency_key: str | None = None,
        on_upload: Callable[[int, int], None] | None = None,
        **fields: Any,
    ) -> JobHandle:
        """Upload the spec's local files and queue the job. `on_upload` gets the bytes sent and to send."""
        parsed = _as_spec(spec, fields)
        [body] = self._upload([parsed], on_upload)
        job = self._transport.call(
            "POST", "/v1/jobs", SubmittedJob, json=body, headers=_once(idempotency_key)
        )
        return JobHandle(self._transport, job.id, parsed.local_paths, job.warnings)

    def submit_many(self, specs: Iterable[Spec], *, idempotency_key: str | None = None) -> list[JobHandle]:
        """Queue several jobs in one request. If any spec is wrong, none is queued."""
        body = {"jobs": self._upload([_as_spec(spec, {}) for spec in specs])}
        batch = self._transport.call(
            "POST", "/v1/jobs/batch", JobBatch, json=body, headers=_once(idempotency_key)
        )
        return [JobHandle(self._transport, job.id, warnings=job.warnings) for job in batch.jobs]

    def job(self, job_id: str) -> JobHandle:
        return JobHandle(self._transport, job_id.strip().removeprefix("job://"))

    def find_job(self, name: str, *, alias: str | None = None, job: str | None = None) -> JobHandle:
        """Return the job that NAME@ALIAS names now, or the newest of NAME, to read or download its files."""
        name, alias, job = split_reference(name, alias, job)
        path = _model_path("@".join(filter(None, [name, alias or job])), "artifacts", MANIFEST_NAME)
        return self.job(self._transport.call("GET", path, Manifest).job)

    def jobs(
        self,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        state: JobState | None = None,
    ) -> Iterator[Job]:
        """Yield the jobs that meet every filter, newest first, without their specs."""
        pairs = [f"{key}={value}" for key, value in (labels or {}).items()]
        for page in self._pages("/v1/jobs", JobPage, name=name, label=pairs, state=state):
            yield from page.jobs

    def models(self) -> list[ModelSummary]:
        return self._transport.call("GET", "/v1/models", ModelList).models

    def versions(self, name: str) -> list[Version]:
        """Return the jobs that published engines under this name, the latest submission first."""
        return [each for page in self._pages(_model_path(name), ModelHistory) for each in page.versions]

    def aliases(self, name: str) -> dict[str, str]:
        """Return the job that each of a model's aliases names."""
        return self._transport.call("GET", _model_path(name), ModelHistory, params={"limit": 1}).aliases

    def releases(self, name: str) -> Iterator[Release]:
        """Yield every promotion, rollback and withdrawal, newest first."""
        for page in self._pages(_model_path(name, "releases"), ReleasePage):
            yield from page.releases

    def promote(
        self,
        name: str,
        job: str,
        alias: str = DEFAULT_ALIAS,
        *,
        note: str | None = None,
        force: bool = False,
        require_verified: bool = False,
        timeout: float = VERIFYING_SECONDS,
    ) -> Release:
        """Point the alias at a job. Without `force`, it has to be shown safe for those who pull the alias.

        With `require_verified`, wait up to `timeout` seconds for each engine to have passed on a GPU.
        """
        terms, deadline = {"require_verified": True} if require_verified else {}, Deadline(job, timeout)
        while True:
            try:
                return self._release(
                    "PUT", _alias_path(name, alias), job=job, note=note, force=force, **terms
                )
            except ApiError as error:
                if error.code != "not_verified" or not deadline.seconds_left:
                    raise
            deadline.sleep(1)

    def record_verification(self, name: str, result: Verification) -> Verification:
        path = _model_path(name, "verifications")
        return self._transport.call("POST", path, Verification, json=result.model_dump(mode="json"))

    def rollback(
        self, name: str, alias: str = DEFAULT_ALIAS, *, note: str | None = None, force: bool = False
    ) -> Release:
        """Point the alias at the job that it named before its present one was promoted."""
        return self._release("POST", f"{_alias_path(name, alias)}/rollback", note=note, force=force)

    def unalias(self, name: str, alias: str, *, note: str | None = None) -> Release:
        return self._release("DELETE", _alias_path(name, alias), note=note)

    def withdraw(self, name: str, job: str, *, note: str | None = None, undo: bool = False) -> Release:
        """Offer a job only to those who ask for it by its id, or with `undo` to everyone again."""
        path = _model_path(name, "withdrawn", self.job(job).id)
        return self._release("DELETE" if undo else "PUT", path, note=note)

    def rebuild(self, name: str | None = None, **changes: Any) -> list[AliasRebuild]:
        """Queue a job that changes the targets of NAME@ALIAS, or with `all=True` one for each alias.

        `changes` are the fields of `calibrant.spec.rebuild.Rebuild`, such as `add_targets` and `promote`.
        """
        check_structure(body := {"name": name, **changes})
        return self._transport.call("POST", "/v1/rebuilds", RebuildPlan, json=body).rebuilds

    def fleet(self) -> Fleet:
        return self._transport.call("GET", "/v1/workers", Fleet)

    def find_engine(
        self,
        name: str,
        gpu: str,
        *,
        alias: str | None = None,
        job: str | None = None,
        runtime: Runtime | None = None,
        version: str | None = None,
        os: str | None = None,
        architecture: str | None = None,
        precision: Precision | None = None,
        part: str | None = None,
    ) -> ChosenEngine:
        """Return the engine that fits. If none does, the ApiError lists what there is.

        It is of the job that `alias` names, or of `job`, either of which may follow an @ in the name.
        Otherwise it is the newest. A model of several graphs needs `part`; "*" gives the first, whose `parts`
        are the engines of them all.
        """
        name, alias, job = split_reference(name, alias, job)
        query = {"gpu": gpu, "alias": alias, "job": job, "runtime": runtime, "version": version, "os": os}
        engine = self._transport.call(
            "GET",
            _model_path(name, "engine"),
            ChosenEngine,
            params=query | {"architecture": architecture, "precision": precision, "part": part},
            headers={"Accept": "application/json"},
        )
        if engine.alias != alias or job not in (None, engine.job):  # A server may ignore both.
            raise ApiError(
                "unexpected_answer",
                f"{self._transport.url} cannot choose by alias or job; upgrade the server",
            )
        return engine

    def download_engine(self, name: str, gpu: str, out: StrPath, **wanted: Any) -> ChosenEngine:
        """Save the engine that `find_engine` finds as the file `out`, or all parts' in that folder."""
        wanted.setdefault("part", ALL_PARTS)
        engine = self.find_engine(name, gpu, **wanted)
        (self.save_parts if engine.parts else self.save_engine)(engine, out)
        return engine

    def save_parts(self, engine: ChosenEngine, out: StrPath) -> bool:
        """Save the engines of all parts in the folder `out`, each as PART.plan.

        None is replaced until all have arrived intact. Return whether any was.
        """
        job = self.job(engine.job)
        return save_files(
            {Path(out, posixpath.basename(each.path)): each for each in engine.parts}, job.stream
        )

    def save_engine(self, engine: PublishedEngine, out: StrPath) -> bool:
        """Replace the file `out` in one step, and only once the whole engine has matched its SHA-256.

        A file that is this engine already is left alone. Return whether it was replaced.
        """
        return save_file(self.job(engine.job).stream(engine.path), engine, Path(out))

    def _pages(self, path: str, kind: type[Page], **filters: Any) -> Iterator[Page]:
        query = filters | {"limit": _PAGE_SIZE}
        while True:
            yield (page := self._transport.call("GET", path, kind, params=query))
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    def _release(self, method: str, path: str, **body: Any) -> Release:
        check_structure(body)
        return self._transport.call(method, path, Release, json=body, headers=_once(None))

    def _upload(self, specs: list[JobSpec], on_upload: Callable[[int, int], None] | None = None) -> list[Any]:
        uploads = UploadSet()
        specs = [uploads.add(spec) for spec in specs]
        uploads.send(HttpUploader(self._transport), on_upload)
        # Defaults are left to the server, which may be of another release.
        return [spec.model_dump(mode="json", exclude_unset=True) for spec in specs]


def _model_path(name: str, *parts: str) -> str:
    return "/".join(["/v1/models", *map(segment, (name, *parts))])


def _alias_path(name: str, alias: str) -> str:
    return _model_path(name, "aliases", check_alias(alias))


def _as_spec(spec: Spec | None, fields: Mapping[str, Any]) -> JobSpec:
    if isinstance(spec, JobSpec):
        spec = spec.model_dump(exclude_unset=True)
    elif isinstance(spec, str | os.PathLike):
        location = os.fspath(spec)
        is_model = location.lower().endswith(".onnx") or "://" in location or Path(location).is_dir()
        spec = {"model": location} if is_model else read_spec_file(Path(location))
    return parse_spec({**(spec or {}), **fields})


def _once(key: str | None) -> dict[str, bytes]:
    """Even without the caller's key, a request that is repeated after a lost answer takes effect once."""
    if key is not None and (not key.strip() or not key.isprintable()):
        raise SpecError("invalid_arguments", "an idempotency key is one line of text, and not empty")
    return {"Idempotency-Key": (key or uuid.uuid4().hex).strip().encode()}
