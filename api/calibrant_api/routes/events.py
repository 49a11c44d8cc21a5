"""A job's history, as a page or as a live stream."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from calibrant.bodies import EventPage
from calibrant.errors import CalibrantError
from calibrant_api.access import VisibleJob
from calibrant_api.service import Served

router = APIRouter(prefix="/v1/jobs/{id}", tags=["jobs"])

_POLL_SECONDS = 0.25

After = Annotated[int, Query(ge=0, description="The id of the last event seen")]


@router.get("/log")
def read_log(service: Served, job: VisibleJob, after: After = 0) -> EventPage:
    """Up to 1,000 events."""
    return EventPage(events=service.ledger.events(job.id, after), ended=job.ended)


@router.get("/events", response_class=EventSourceResponse)
async def stream_events(
    service: Served,
    watched: VisibleJob,
    after: After = 0,
    follow: Annotated[bool, Query(description="Whether to go on until the job ends")] = True,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent events: the job's own, each with an id, and `progress`, whose data is the job."""
    # Polling holds no thread between polls, so that many watchers cannot starve other requests.
    shown, after = "", after if last_event_id is None else last_event_id
    with suppress(CalibrantError):  # The client comes back with Last-Event-ID, and is told what is wrong.
        while not service.stopping.is_set():
            job = await run_in_threadpool(service.ledger.get, watched.id, with_spec=False)
            events = await run_in_threadpool(service.ledger.events, watched.id, after)
            if not job.ended and shown != (shown := job.model_dump_json(exclude={"spec"})):
                yield ServerSentEvent(event="progress", raw_data=shown)
            for event in events:
                yield ServerSentEvent(id=str(event.id), data=event)
            if events:
                after = events[-1].id
            elif job.ended or not follow:
                return
            else:
                await asyncio.sleep(_POLL_SECONDS)
