"""Notes under holds/, by which `calibrant run` tells gc of a job that is in no Redis that gc knows of."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from calibrant.errors import CalibrantError
from calibrant.record import Record
from calibrant.spec import JobSpec, uris
from calibrant.store.base import Store

HOLDS = "holds/"
_GRACE_SECONDS = 3600


class Hold(Record):
    job: str
    sources: list[str]
    until: float  # So that one left by a killed process ends.


@contextmanager
def holding(store: Store, job: str, spec: JobSpec) -> Iterator[None]:
    sources = [uri for uri in spec.sources if uri.startswith((uris.STORE, uris.JOB))]
    hold = Hold(job=job, sources=sources, until=time.time() + spec.deadline_seconds + _GRACE_SECONDS)
    store.write(HOLDS + job, hold.model_dump_json().encode())
    try:
        yield
    finally:
        with suppress(CalibrantError):
            store.delete(HOLDS + job)


def live_holds(store: Store) -> Iterator[Hold]:
    for info in store.scan(HOLDS):
        try:
            hold = Hold.model_validate_json(store.read(info.key))
        except ValidationError:
            continue
        except CalibrantError as error:
            if error.code != "not_found":
                raise
        else:
            if hold.until > time.time():
                yield hold
