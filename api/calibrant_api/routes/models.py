"""Published engines by model name. Nothing here needs Redis."""

import hashlib
import posixpath
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from calibrant.artifacts.out_folder import MANIFEST_NAME
from calibrant.bodies import ModelHistory, ModelList, ReleasePage
from calibrant.catalog import ALL_PARTS, ChosenEngine, EngineQuery, Verification, choose_engine, choose_parts
from calibrant.errors import CalibrantError, SpecError
from calibrant.hardware.gpu_names import card_of, parse_gpu
from calibrant.hardware.targets import Precision, Runtime, usual_architecture, version_numbers
from calibrant.spec.names import split_reference
from calibrant.store.published import artifact_key, require_manifest
from calibrant.store.registry import Model
from calibrant.store.verifications import record_verification
from calibrant_api.access import READ, VERIFY, Reader
from calibrant_api.files import FILE_RESPONSES, has_already, send_file
from calibrant_api.request_body import Document, described_as, parse_body
from calibrant_api.service import Served, Service
from calibrant_api.threads import on_store
from calibrant_api.tokens import Caller

router = APIRouter(prefix="/v1/models", tags=["models"], dependencies=READ)

# An empty value is no value, so that a script can write ?gpu=t4&version=$VERSION.
Word = Annotated[str, Query(max_length=100)]
# But not for these, where an unset variable would deploy whatever was submitted last.
Choice = Annotated[str | None, Query(min_length=1, max_length=100)]
Limit = Annotated[int, Query(ge=1, le=1000)]


@router.get("")
@on_store
def list_models(service: Served, caller: Reader) -> ModelList:
    return ModelList(models=service.registry.summaries(caller.sees))


@router.get("/{name}")
@on_store
def get_model(
    service: Served, caller: Reader, name: str, limit: Limit = 50, cursor: Word = ""
) -> ModelHistory:
    model = _model(service, caller, name)
    jobs = [job for job, place in model.places.items() if not cursor or place < cursor]
    return ModelHistory(
        name=name,
        versions=model.versions(jobs[:limit]),
        aliases=model.standing.named,
        named=model.versions([job for job in model.keys if job in model.standing.named.values()]),
        rollbacks={alias: job for alias in model.standing.aliases if (job := model.rollback_target(alias))},
        next_cursor=model.places[jobs[limit - 1]] if len(jobs) > limit else None,
    )


@router.get("/{name}/releases")
@on_store
def list_releases(
    service: Served, caller: Reader, name: str, limit: Limit = 50, cursor: Annotated[int, Query(ge=0)] = 0
) -> ReleasePage:
    """Every promotion, rollback and withdrawal."""
    model = _model(service, caller, name)
    numbers = range(min(cursor - 1, model.last_number) if cursor else model.last_number, 0, -1)
    return ReleasePage(
        releases=model.releases(numbers[:limit]),
        next_cursor=str(numbers[limit - 1]) if len(numbers) > limit else None,
    )


@router.post(
    "/{name}/verifications",
    status_code=201,
    dependencies=VERIFY,
    openapi_extra=described_as(Verification.model_json_schema()),
)
@on_store
def add_verification(service: Served, caller: Reader, name: str, document: Document) -> Verification:
    """Record what `calibrant verify` found."""
    model, result = _model(service, caller, name), parse_body(Verification, document)
    entries = model.entries([model.require(result.job)])
    if not any(engine.sha256 == result.sha256 for entry in entries for engine in entry.engines):
        raise CalibrantError("no_engine", f"job {result.job} has no engine with that SHA-256")
    return record_verification(service.store, name, result, caller.name)


@router.get("/{name}/engine", response_model=ChosenEngine, responses=FILE_RESPONSES)
@on_store
def get_engine(
    request: Request,
    service: Served,
    caller: Reader,
    name: str,
    gpu: Word,
    alias: Choice = None,
    job: Choice = None,
    runtime: Literal[Runtime, ""] = "",
    version: Word = "",
    os: Word = "",
    architecture: Word = "",
    precision: Literal[Precision, ""] = "",
    part: Annotated[str, Query(max_length=200)] = "",
) -> Response:
    """The engine that fits, of the alias's job, of `job`, or else of the newest job that has one.

    The answer is the file, or with `Accept: application/json` its description. A model of several graphs
    needs `part`, which for the description may be `*`.
    """
    if version and not version_numbers(version):
        raise SpecError("invalid_request", f"{version!r} is not a version such as 10.4 or 11.4.0.106")
    query = EngineQuery(
        capability=parse_gpu(gpu),
        card=card_of(gpu),
        runtime=runtime or None,
        version=version or None,
        os=os.lower() or None,
        architecture=usual_architecture(architecture) or None,
        precision=precision or None,
    )
    name, alias, job = split_reference(name, alias, job)
    describes = request.headers.get("accept", "").startswith("application/json")
    wanted = None if not part or (part == ALL_PARTS and not describes) else part
    engine = _choose(_model(service, caller, name, alias), alias, job, query, wanted)
    if describes:
        response = _described(request, engine)
    else:
        response = send_file(request, service, engine.job, engine, f"{engine.part or name}.plan")
    response.headers.update(
        {"X-Calibrant-Job": engine.job, "X-Calibrant-Engine": engine.kind, "Vary": "Accept"}
    )
    return response


@router.get("/{name}/artifacts/{path:path}", response_class=Response, responses=FILE_RESPONSES)
@on_store
def get_model_artifact(
    request: Request, service: Served, caller: Reader, name: str, path: str, alias: Choice = None
) -> Response:
    """Any file of the job that the alias names, or else of the newest. `manifest.json` lists them."""
    name, alias, job = split_reference(name, alias, None)
    model = _model(service, caller, name, alias)
    job = model.require(model.resolve(alias) if alias else job or _newest(model))
    if path in (MANIFEST_NAME, ""):
        response = Response(service.store.read(artifact_key(job)), media_type="application/json")
    else:
        file = require_manifest(service.store, job).file(path)
        response = send_file(request, service, job, file, posixpath.basename(path))
    response.headers["X-Calibrant-Job"] = job
    return response


def _newest(model: Model) -> str:
    if (job := next(model.offered, None)) is None:
        raise CalibrantError("no_engine", f'every version of "{model.name}" is withdrawn')
    return job


def _model(service: Service, caller: Caller, name: str, alias: str | None = None) -> Model:
    caller.require_name(name)
    return (service.registry.polled if alias else service.registry.model)(name, caller.sees)


def _choose(
    model: Model, alias: str | None, job: str | None, query: EngineQuery, part: str | None
) -> ChosenEngine:
    if job := model.resolve(alias) if alias else job:
        engine = choose_engine(f"{model.name}@{alias or job}", model.entries([model.require(job)]), query)
    else:
        _newest(model)
        engine = choose_engine(model.name, model.entries(model.offered), query, model.built)
    parts = choose_parts(engine, next(model.entries([engine.job])), part) if engine.part or part else [engine]
    return ChosenEngine(
        **dict(parts[0] if engine.part else engine),
        alias=alias,
        withdrawn=bool(model.withdrawn_with(engine.job)),
        parts=parts if engine.part and part == ALL_PARTS else [],
    )


def _described(request: Request, engine: ChosenEngine) -> Response:
    content = engine.model_dump_json().encode()
    etag = hashlib.sha256(content).hexdigest()
    if has_already(request, etag):
        return Response(status_code=304, headers={"ETag": f'"{etag}"'})
    return Response(content, media_type="application/json", headers={"ETag": f'"{etag}"'})
