"""Writing a job's artifacts into a folder of the user's.

The manifest goes in last, so a folder with one is complete. Files that the previous manifest lists are
removed, unless they were edited or this job read them. Anything else that is in the way is renamed.
"""

import hashlib
import itertools
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from calibrant.errors import CalibrantError, SpecError
from calibrant.manifest import MANIFEST_FORMAT, Manifest, ManifestFile
from calibrant.record import FROM_SERVER
from calibrant.system.hashing import file_sha256
from calibrant.system.paths import stays_inside

MANIFEST_NAME = "manifest.json"
_log = logging.getLogger(__name__)


def parse_manifest(content: bytes) -> Manifest:
    try:
        manifest = Manifest.model_validate_json(content, context=FROM_SERVER)
    except ValidationError:
        raise CalibrantError(
            "unreadable_manifest", "the job's manifest is damaged, or needs a newer release of Calibrant"
        ) from None
    if manifest.format > MANIFEST_FORMAT:
        raise CalibrantError(
            "unreadable_manifest",
            f"the job's manifest has format {manifest.format}; upgrade Calibrant to read it",
        )
    for file in manifest.files:
        if not stays_inside(file.path):
            raise CalibrantError(
                "unreadable_manifest", f"the manifest lists {file.path!r}, outside its folder"
            )
    return manifest


def manifest_in(folder: Path) -> Manifest | None:
    try:
        return parse_manifest((folder / MANIFEST_NAME).read_bytes())
    except (OSError, CalibrantError):
        return None


def check_out_folder(out: Path) -> None:
    """Fail before the job starts if its results could not be saved."""
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise SpecError("invalid_output", f"cannot save into {out}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SpecError("invalid_output", f"cannot save into {out}: {nearest} may not be written to")


def write_verified(chunks: Iterable[bytes], file: ManifestFile, destination: Path) -> None:
    with destination.open("wb") as sink:
        sink.writelines(checked(chunks, file))


def checked(chunks: Iterable[bytes], file: ManifestFile) -> Iterator[bytes]:
    """Pass them on, and raise at their end unless they were that file."""
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        size += len(chunk)
        if size > file.size:
            break
        digest.update(chunk)
        yield chunk
    if (size, digest.hexdigest()) != (file.size, file.sha256):
        found = (
            f"has {size:,} of its {file.size:,} bytes" if size < file.size else "does not match its SHA-256"
        )
        raise CalibrantError("checksum_mismatch", f"{file.path} {found}, so it was not kept; try again")


def save_file(chunks: Iterable[bytes], file: ManifestFile, path: Path) -> bool:
    """Replace `path` in one step, unless it is that file already. Return whether it was replaced."""
    return save_files({path: file}, lambda _: chunks)


def save_files(files: Mapping[Path, ManifestFile], fetch: Callable[[str], Iterable[bytes]]) -> bool:
    """The same for several in one folder, once all have arrived intact."""
    for path, file in files.items():
        if path.exists() and not path.is_file():
            raise SpecError("invalid_output", f"{path} is not a plain file, so {file.path} cannot replace it")
    if not (stale := [path for path, file in files.items() if not holds(path, file)]):
        return False
    check_out_folder(folder := stale[0].parent)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".calibrant-", dir=folder) as staging:
        for path in stale:
            write_verified(fetch(files[path].path), files[path], staged := Path(staging, path.name))
            with staged.open("rb+") as written:
                os.fsync(written.fileno())
        for path in stale:
            Path(staging, path.name).replace(path)
    return True


def save_artifacts(
    content: bytes,
    fetch: Callable[[str], Iterable[bytes]],
    out: Path,
    inputs: Collection[Path] = (),
    under: str = "",
) -> Manifest:
    """Save the manifest `content` and its files, or those `under` one of its folders.

    Nothing in `out` changes until all have arrived intact.
    """
    files = (manifest := parse_manifest(content)).files_under(under)
    check_out_folder(out)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".calibrant-", dir=out) as staging:
        staged: dict[str, Path] = {}
        intact = {file.path for file in manifest.files if holds(out / file.path, file)}
        for file in files:
            if file.path not in intact:
                staged[file.path] = Path(staging, str(len(staged)))
                write_verified(fetch(file.path), file, staged[file.path])
        staged[MANIFEST_NAME] = Path(staging, MANIFEST_NAME)
        staged[MANIFEST_NAME].write_bytes(content)

        _remove_previous(out, intact, inputs)
        for path, source in staged.items():
            _make_way(out, path)
            source.replace(out / path)
    return manifest


def holds(path: Path, file: ManifestFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size and file_sha256(path) == file.sha256


def _remove_previous(out: Path, current: set[str], inputs: Collection[Path]) -> None:
    previous = manifest_in(out)
    if previous is None:
        return
    (out / MANIFEST_NAME).unlink()
    read = {path.resolve() for path in inputs}
    for file in previous.files:
        path = out / file.path
        if file.path in current or not path.is_file() or path.resolve() in read:
            continue
        if not holds(path, file):
            _set_aside(path)
            continue
        path.unlink()
        with suppress(OSError):
            for folder in path.parents[: file.path.count("/")]:
                folder.rmdir()


def _make_way(out: Path, relative: str) -> None:
    path = out / relative
    for folder in reversed(path.parents[: relative.count("/")]):
        if os.path.lexists(folder) and not folder.is_dir():
            _set_aside(folder)
        folder.mkdir(exist_ok=True)
    if os.path.lexists(path):
        _set_aside(path)


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    _log.warning("%s is not from this job, and is kept as %s", path, kept.name)
