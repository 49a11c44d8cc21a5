"""Where the embedded stack keeps its state under CALIBRANT_HOME."""

import hashlib
import os
import tempfile
from pathlib import Path
from urllib.parse import quote

from calibrant.errors import CalibrantError
from calibrant.system.held_folder import is_held
from calibrant.system.settings import Settings

_LONGEST_SOCKET_PATH = 100


def server_folder(settings: Settings) -> Path:
    return settings.home / "redis"


def with_store(settings: Settings) -> Settings:
    return settings.replace(store_url=settings.store_url or str(_store_folder(settings)))


def with_redis(settings: Settings, url: str) -> Settings:
    # A password in the environment is for some other Redis, and this one would refuse it.
    return settings.replace(redis_url=url, redis_password=None)


def _store_folder(settings: Settings) -> Path:
    return settings.home / "store"


def attach(settings: Settings) -> Settings:
    """Fill in the embedded store, and the embedded Redis if `calibrant serve` is running it now."""
    if settings.redis_url is None and is_held(folder := server_folder(settings)):
        settings = with_redis(settings, socket_url(socket_path(folder)))
    return with_store(settings)


def socket_path(folder: Path) -> Path:
    """Return the folder's socket: inside it, unless the system or a URL could not take that path."""
    inside = folder / "redis.sock"
    if len(bytes(inside)) <= _LONGEST_SOCKET_PATH and quote(bytes(inside)) == str(inside):
        return inside
    name = f"{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]}.sock"
    temporary = tempfile.gettempdir()
    if len(temporary) > _LONGEST_SOCKET_PATH // 2 or quote(temporary) != temporary:
        temporary = "/tmp"
    private = Path(temporary, f"calibrant-{os.getuid()}")
    private.mkdir(mode=0o700, exist_ok=True)
    status = private.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise CalibrantError("redis_failed", f"{private} is open to other users; remove it")
    return private / name


def socket_url(path: Path) -> str:
    return f"unix://{path}"
