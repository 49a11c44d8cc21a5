"""store.json, by which a store is known whatever its address: one folder can be mounted at several paths."""

import secrets

from pydantic import ValidationError

from calibrant.errors import CalibrantError
from calibrant.record import Record
from calibrant.store.base import Store

IDENTITY_KEY = "store.json"


class _Identity(Record):
    format: int = 1
    calibrant_store: str


def read_identity(store: Store) -> str:
    """Empty for a store that no server has used."""
    try:
        return _Identity.model_validate_json(store.read(IDENTITY_KEY)).calibrant_store
    except ValidationError:
        raise CalibrantError(
            "corrupt_object", f"{IDENTITY_KEY} in the store is damaged, or not Calibrant's; move it away"
        ) from None
    except CalibrantError as error:
        if error.code != "not_found":
            raise
    return ""


def ensure_identity(store: Store) -> str:
    if identity := read_identity(store):
        return identity
    store.create(IDENTITY_KEY, _Identity(calibrant_store=secrets.token_hex(16)).model_dump_json().encode())
    return read_identity(store)
