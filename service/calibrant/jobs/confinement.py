"""Settling what a limited token's job may read, and refusing a spec that names anything else."""

from contextlib import suppress

from pydantic import ValidationError

from calibrant.errors import SpecError
from calibrant.jobs.ledger import Ledger
from calibrant.sources.boundary import Boundary
from calibrant.sources.fence import Fence
from calibrant.spec import JobSpec, uris
from calibrant.store.base import Store


def confine(spec: JobSpec, boundary: Boundary, ledger: Ledger, store: Store) -> Boundary:
    """Return the job's own boundary. What only a worker finds, such as a glob's files, is checked there."""
    fence = Fence(boundary, store, ledger.settings)
    barred = fence.barred(uri for uri in spec.sources if not uris.is_local(uri))  # Admission refuses those.
    borrowed = _borrow({uri for uri in barred if uris.parse_upload(uri)}, boundary, ledger)
    for uri in barred:
        # Admission says of the token's own job that it has published nothing yet.
        is_own_job = uri.startswith(uris.JOB) and boundary.sees(ledger.name_of(uri.removeprefix(uris.JOB)))
        if uri not in borrowed and not is_own_job:
            raise fence.refusal(uri)
    return boundary.replace(borrowed=borrowed)


def _borrow(wanted: set[str], boundary: Boundary, ledger: Ledger) -> dict[str, str | None]:
    """Find the uploads that jobs of the token's models name, so that it can submit a colleague's spec again.

    Each is taken on that job's terms, or a job that was refused a listing's files would pass them on.
    """
    found: dict[str, str | None] = {}
    for earlier in ledger.submissions(boundary.names) if wanted else ():
        with suppress(ValidationError, SpecError):  # Another release wrote it.
            for uri in wanted.intersection(JobSpec.model_validate_json(earlier.spec).sources) - found.keys():
                found[uri] = earlier.boundary.sender_of(uri) if earlier.boundary else None
        if len(found) == len(wanted):
            break
    return found
