"""Files of a Hugging Face repository, at the commit that a revision named when they were listed."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from pydantic import Field, ValidationError

from calibrant.errors import CalibrantError, TransientError
from calibrant.record import Record
from calibrant.spec.uris import HubAddress
from calibrant.system.paths import stays_inside
from calibrant.system.settings import Settings

if TYPE_CHECKING:
    from httpx import Response

_SECONDS = 60


class _Stored(Record):
    sha256: str


class _File(Record):
    rfilename: str
    size: int = 0
    lfs: _Stored | None = None


class _Revision(Record):
    sha: str = Field(pattern=r"^[0-9a-f]{40}$")
    siblings: list[_File]


class Hub:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._revisions: dict[tuple[str, str], _Revision] = {}

    def files(self, address: HubAddress) -> dict[HubAddress, int]:
        """The sizes of the file, or of those in the folder, each with a commit for its revision."""
        revision, path = self._revision(address), address.path.strip("/")
        return {
            HubAddress(address.repository, revision.sha, each.rfilename): each.size
            for each in revision.siblings
            if (not path or f"{each.rfilename}/".startswith(f"{path}/")) and stays_inside(each.rfilename)
        }

    @contextmanager
    def local_copy(self, address: HubAddress, scratch: Path) -> Iterator[Path]:
        file = next(each for each in self._revision(address).siblings if each.rfilename == address.path)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            path, digest = Path(folder, "content"), hashlib.sha256()
            route = f"{address.repository}/resolve/{address.revision}/{quote(address.path)}"
            with self._get(route, address) as response, path.open("wb") as sink:
                for chunk in response.iter_bytes():
                    digest.update(chunk)
                    sink.write(chunk)
            if file.size not in (0, path.stat().st_size) or (
                file.lfs and file.lfs.sha256 != digest.hexdigest()
            ):
                raise TransientError(
                    "corrupt_object", f"{address.uri} does not match its SHA-256 or its size"
                )
            yield path

    def _revision(self, address: HubAddress) -> _Revision:
        repository, name, _ = address
        if (repository, name) not in self._revisions:
            route = f"api/models/{repository}/revision/{quote(name, safe='')}?blobs=true"
            with self._get(route, address) as response:
                try:
                    found = _Revision.model_validate_json(response.read())
                except ValidationError:
                    message = f"the hub's answer for {address.uri} lists no files; check CALIBRANT_HUB_URL"
                    raise CalibrantError("invalid_source", message) from None
            self._revisions |= {(repository, name): found, (repository, found.sha): found}
        return self._revisions[repository, name]

    @contextmanager
    def _get(self, route: str, address: HubAddress) -> Iterator["Response"]:
        """httpx keeps the token from any other host that a redirect leads to."""
        import httpx  # Every worker's child starts by importing this module.

        url, token = f"{self._settings.hub_url.rstrip('/')}/{route}", self._settings.hub_token
        headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
        try:
            with httpx.stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_SECONDS
            ) as response:
                if response.status_code in (401, 403, 404):
                    raise CalibrantError(
                        "not_found",
                        f"the hub has no {address.uri} for this server; check the name and the revision, "
                        "and for a private or gated model CALIBRANT_HUB_TOKEN",
                    )
                yield response.raise_for_status()
        except httpx.HTTPError as error:  # Its own words may hold a signed address.
            cause = (
                error.response.status_code
                if isinstance(error, httpx.HTTPStatusError)
                else type(error).__name__
            )
            raise TransientError(
                "store_unavailable", f"the hub did not give {address.uri} ({cause})"
            ) from None
