"""Published files. They are found from the store alone, so they outlive the job's record and Redis itself."""

import posixpath
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from calibrant.artifacts.out_folder import MANIFEST_NAME, parse_manifest
from calibrant.bodies import Link
from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.spec.job_ids import JOB_ID
from calibrant.spec.names import tidy_name
from calibrant.store.published import artifact_key, published_name, read_manifest_bytes
from calibrant.system.paths import attachment
from calibrant_api.access import DOWNLOAD, READ, Downloader, Reader, no_such_job
from calibrant_api.files import FILE_RESPONSES, find_file, send_file
from calibrant_api.service import Served, Service
from calibrant_api.threads import on_store
from calibrant_api.tokens import Caller

router = APIRouter(prefix="/v1/jobs/{id}", tags=["artifacts"])

LINK_SECONDS = 30


@router.get("/artifacts", dependencies=READ, response_model=Manifest)
@on_store
def get_manifest(service: Served, caller: Reader, id: str) -> Response:
    return Response(_manifest(service, caller, id), media_type="application/json")


@router.get(
    "/artifacts/{path:path}",
    dependencies=DOWNLOAD,
    response_class=Response,
    responses=FILE_RESPONSES,
)
@on_store
def get_artifact(
    request: Request, service: Served, caller: Downloader, id: str, path: str, save: bool = False
) -> Response:
    """Only what the manifest lists can be fetched. With `save`, a browser saves it under a telling name."""
    content = _manifest(service, caller, id)
    if path in (MANIFEST_NAME, ""):
        headers = {"Content-Disposition": attachment(MANIFEST_NAME)} if save else {}
        return Response(content, media_type="application/json", headers=headers)
    manifest = parse_manifest(content)
    filename = _filename(manifest, path) if save else posixpath.basename(path)
    return send_file(request, service, id, manifest.file(path), filename, in_place=not save)


@router.get("/links/{path:path}", dependencies=READ)
@on_store
def get_link(service: Served, caller: Reader, id: str, path: str) -> Link:
    """An address of one file for a browser, which cannot send a token with a download."""
    manifest = parse_manifest(_manifest(service, caller, id))
    if path != MANIFEST_NAME:
        find_file(service, id, manifest.file(path))
    signed = caller.issue_pass(LINK_SECONDS, artifact_key(id, path))
    return Link(url=f"v1/jobs/{id}/artifacts/{quote(path)}?pass={signed}", filename=_filename(manifest, path))


def _filename(manifest: Manifest, path: str) -> str:
    """Every engine is a model.plan, which says nothing once it has left its folder."""
    folder, name = posixpath.split(path)
    for engine in manifest.engines:
        if engine.path == path:
            parts = [manifest.name, manifest.job, tidy_name(engine.gpu), posixpath.basename(folder)]
            return f"{'-'.join(dict.fromkeys(parts))}.plan"
    return name


def _manifest(service: Service, caller: Caller, job_id: str) -> bytes:
    # The store is asked first, so that the token's own files need no Redis.
    if caller.boundary and not (
        caller.sees(published_name(service.store, job_id)) or caller.sees(service.ledger.name_of(job_id))
    ):
        raise no_such_job(caller.boundary, job_id)
    if JOB_ID.fullmatch(job_id) and (content := read_manifest_bytes(service.store, job_id)):
        return content
    job = service.ledger.get(job_id, with_spec=False)
    if job.published:
        raise CalibrantError("not_published", f"the files of job {job.id} have been removed")
    reason = f"ended as {job.state} before publishing anything" if job.ended else f"is still {job.state}"
    raise CalibrantError("not_published", f"job {job.id} {reason}")
