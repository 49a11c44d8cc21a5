"""Holding addresses to a boundary, by where in the store they lead and however they are spelt.

Files that people put in the store or its bucket themselves belong to no model, and pass.
"""

import functools
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from calibrant.errors import CalibrantError
from calibrant.sources.boundary import Boundary
from calibrant.sources.uploads import receipt_key
from calibrant.spec import uris
from calibrant.store.base import Store
from calibrant.store.published import published_name
from calibrant.system.settings import Settings

# All that Calibrant writes at the top of a store.
_OWN = {"jobs", "models", "uploads", "work", "statistics", "timing-caches", "holds", "unverified"}
_OWN |= {".staging", "store.json"}
_SHA256 = re.compile(r"[0-9a-f]{64}")
_THREADS = 16


class Fence:
    def __init__(self, boundary: Boundary, store: Store, settings: Settings, job: str | None = None) -> None:
        """`job` is the one that reads, once there is one."""
        self._boundary = boundary
        self._store = store
        self._job = job
        self._root = _parts(url) if (url := settings.store_url or "").startswith(uris.S3) else None
        self._name_of = functools.cache(functools.partial(published_name, store))

    def allows(self, uri: str) -> bool:
        """A prefix or a glob that passes may still hold files that do not."""
        if uris.is_local(uri):
            return False
        # Case is ignored, as a folder's file system may do.
        match [(parts := self._in_store(uri) or [""])[0].casefold(), *parts[1:]]:
            case ["jobs", job, *_]:
                return self._boundary.sees(self._name_of(job))
            case ["models", name, *_]:
                return self._boundary.sees(name)
            case ["uploads", sha256, *_] if _SHA256.fullmatch(sha256):
                return self._was_sent(uri, sha256)
            case ["work", job, *_]:
                return job == self._job
        return parts[0].casefold() not in _OWN

    def barred(self, addresses: Iterable[str]) -> list[str]:
        return _failing(self.allows, addresses)

    def check(self, uri: str) -> None:
        if not self.allows(uri):
            raise self.refusal(uri)

    def check_listed(self, folder: str, hashes: dict[str, str]) -> None:
        """Anyone can write a listing, of any hashes. `hashes` has each file's by its name."""
        if unsent := _failing(lambda name: self._was_sent(folder, hashes[name]), hashes):
            raise self.refusal(folder + unsent[0])

    def refusal(self, uri: str) -> CalibrantError:
        if uris.parse_upload(uri):
            cause = f"and has not uploaded {uri[:300]}; upload the file with this token"
        else:
            cause = f"and {uri[:300]} is no file or published job of theirs; check it, or upload the file"
        return self._boundary.refusal(cause)

    def _was_sent(self, address: str, sha256: str) -> bool:
        sender = self._boundary.sender_of(address)
        return sender is None or self._store.stat(receipt_key(sha256, sender)) is not None

    def _in_store(self, uri: str) -> list[str]:
        """The parts of the key, or none for an address that leads elsewhere."""
        parts = _parts(uri)
        if uri.startswith(uris.JOB):
            return ["jobs", *parts]
        if uri.startswith(uris.STORE):
            return parts
        root = self._root
        is_inside = root and [*map(str.casefold, parts[: len(root)])] == [*map(str.casefold, root)]
        return parts[len(root) :] if root and is_inside else []


def _parts(uri: str) -> list[str]:
    """As the most lenient S3 service reads a key, which passes over doubled slashes and backslashes."""
    return [name for part in re.split(r"[/\\]", uri.partition("://")[2]) if (name := part.strip())]


def _failing(passes: Callable[[str], bool], items: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return [item for item, ok in zip(distinct, pool.map(passes, distinct), strict=True) if not ok]
