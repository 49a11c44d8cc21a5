"""A job's history, as a page or as a live stream."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from calibrant.bodies import EventPage
from calibrant.errors import CalibrantError
from calibrant_api.access import READ
from calibrant_api.service import Served, Service

router = APIRouter(prefix="/v1/jobs/{id}", tags=["jobs"], dependencies=READ)

_POLL_SECONDS = 0.25
_KEEP_ALIVE_SECONDS = 15
_EVENT = {"schema": {"type": "object", "properties": {"data": {"contentMediaType": "application/json"}}}}

After = Annotated[int, Query(ge=0, description="The id of the last event seen")]


class EventStream(StreamingResponse):
    media_type = "text/event-stream"


@router.get("/log")
def read_log(service: Served, id: str, after: After = 0) -> EventPage:
    """Up to 1,000 events."""
    ended = service.ledger.get(id).ended
    return EventPage(events=service.ledger.events(id, after), ended=ended)


@router.get(
    "/events", response_class=EventStream, responses={200: {"content": {EventStream.media_type: _EVENT}}}
)
def stream_events(
    service: Served,
    id: str,
    after: After = 0,
    follow: Annotated[bool, Query(description="Whether to go on until the job ends")] = True,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> EventStream:
    """Server-sent events: the job's own, each with an id, and `progress`, whose data is the job."""
    service.ledger.get(id)
    messages = _messages(service, id, after if last_event_id is None else last_event_id, follow)
    return EventStream(messages, headers={"X-Accel-Buffering": "no"})


async def _messages(service: Service, job_id: str, after: int, follow: bool) -> AsyncIterator[str]:
    # Polling holds no thread between polls, so that many watchers cannot starve other requests.
    shown, last_sent = "", time.monotonic()
    with suppress(CalibrantError):  # The client comes back with Last-Event-ID, and is told what is wrong.
        while not service.stopping.is_set():
            job = await run_in_threadpool(service.ledger.get, job_id)
            events = await run_in_threadpool(service.ledger.events, job_id, after)
            text = "".join(f"id: {event.id}\ndata: {event.model_dump_json()}\n\n" for event in events)
            if not job.ended and shown != (shown := job.model_dump_json(exclude={"spec"})):
                text = f"event: progress\ndata: {shown}\n\n{text}"
            if text or time.monotonic() - last_sent > _KEEP_ALIVE_SECONDS:
                last_sent = time.monotonic()
                yield text or ": waiting\n\n"
            if events:
                after = events[-1].id
            elif job.ended or not follow:
                return
            else:
                await asyncio.sleep(_POLL_SECONDS)
