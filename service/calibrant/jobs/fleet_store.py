"""The one store and task format that all who share a Redis have to use. The servers say which."""

from calibrant.errors import SpecError
from calibrant.jobs.database import Database, key
from calibrant.jobs.steps import TASK_FORMAT
from calibrant.record import Record
from calibrant.store.base import Store
from calibrant.store.identity import ensure_identity
from calibrant.system.settings import Settings

_TAKEOVER_LEASES = 4


def fleet_identity(store: str) -> str:
    return f"{store}/{TASK_FORMAT}"


class FleetStore(Record):
    identity: str  # The store's, and the task format.
    url: str

    def require(self, identity: str, settings: Settings) -> None:
        store, _, task_format = self.identity.partition("/")
        if identity != store:
            raise SpecError(
                "wrong_store",
                f"{settings.store_url} here is not the store that the jobs in this Redis use, {self.url} on "
                "the server; check CALIBRANT_STORE_URL, and the S3 endpoint or the volume behind it",
            )
        if task_format != str(TASK_FORMAT):
            raise SpecError(
                "wrong_task_format",
                f"this release has task format {TASK_FORMAT}, and the fleet's servers "
                f"{task_format or 'an earlier one'}; run one release everywhere, the servers first",
            )


def fleet_store(database: Database) -> FleetStore | None:
    with database.connection() as redis:
        fields = redis.hgetall(key("store"))
    return FleetStore.model_validate(fields) if fields else None


def declare_store(database: Database, store: Store, settings: Settings, *, may_upgrade: bool = True) -> None:
    """Make this the fleet's store. Raise if a server has lately declared another, or a later format."""
    own = ensure_identity(store)
    identity, url = database.run(
        "declare_store",
        identity=fleet_identity(own),
        url=str(settings.store_url),
        seconds=_TAKEOVER_LEASES * settings.lease_seconds,
        may_upgrade=may_upgrade,
    )
    FleetStore(identity=identity, url=url).require(own, settings)
