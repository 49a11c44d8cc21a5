"""What the routes work with."""

import threading
from typing import Annotated

from fastapi import Depends, Request

from calibrant.errors import SpecError
from calibrant.jobs.ledger import Ledger
from calibrant.store import open_store
from calibrant.store.registry import Registry
from calibrant.system.settings import Settings
from calibrant_api.tokens import Tokens


class Service:
    def __init__(self, settings: Settings) -> None:
        if not settings.store_url:
            raise SpecError("invalid_setting", "the API needs a store; set CALIBRANT_STORE_URL")
        self.settings = settings
        self.tokens = Tokens(settings)
        self.ledger = Ledger(settings)
        self.store = open_store(settings.store_url)
        self.registry = Registry(self.store)
        self.stopping = threading.Event()  # Event streams end when it is set, or they would hold up the exit.


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
