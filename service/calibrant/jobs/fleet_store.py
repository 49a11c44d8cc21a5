"""The one store that all who share a Redis have to use. The servers say which it is."""

from calibrant.errors import SpecError
from calibrant.jobs.database import Database, key
from calibrant.record import Record
from calibrant.store.base import Store
from calibrant.store.identity import ensure_identity
from calibrant.system.settings import Settings

_TAKEOVER_LEASES = 4


class FleetStore(Record):
    identity: str
    url: str

    def require(self, identity: str, settings: Settings) -> None:
        if identity != self.identity:
            raise SpecError(
                "wrong_store",
                f"{settings.store_url} here is not the store that the jobs in this Redis use, {self.url} on "
                "the server; check CALIBRANT_STORE_URL, and the S3 endpoint or the volume behind it",
            )


def fleet_store(database: Database) -> FleetStore | None:
    with database.connection() as redis:
        fields = redis.hgetall(key("store"))
    return FleetStore.model_validate(fields) if fields else None


def declare_store(database: Database, store: Store, settings: Settings) -> None:
    """Make this the fleet's store. Raise if a server has lately declared another."""
    own = FleetStore(identity=ensure_identity(store), url=str(settings.store_url))
    seconds = _TAKEOVER_LEASES * settings.lease_seconds
    identity, url = database.run("declare_store", **dict(own), seconds=seconds)
    FleetStore(identity=identity, url=url).require(own.identity, settings)
