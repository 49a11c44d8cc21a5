"""Fetching the user's model, with its external weights, at one pinned version."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec import uris
from calibrant.system.hashing import file_sha256
from calibrant.system.paths import side_file_path
from calibrant_workers.graph.files import load_model
from calibrant_workers.graph.weights import files_beside, missing_weights


@dataclass(frozen=True)
class SourceModel:
    load: Callable[[], ir.Model]  # Each call gives a fresh copy, and reads no weights.
    # The model, then the side files that loading has asked for. Each is hashed while the model is surveyed.
    files: list[tuple[SourceFile, Future[str]]]

    @property
    def size(self) -> int:
        return sum(file.size for file, _ in self.files)

    @property
    def provenance(self) -> dict[str, Any]:
        own, *others = ({"uri": f.uri, "size": f.size, "sha256": hashed.result()} for f, hashed in self.files)
        return own | {"external_data": others}


@contextmanager
def open_model(
    sources: Sources, uri: str, model_files: dict[str, str], scratch: Path
) -> Iterator[SourceModel]:
    """Leaving the context raises `source_changed` if a file was replaced while it was being read."""
    main = sources.pin(uri)
    named = {side_file_path(location): where for location, where in model_files.items()}
    described: list[tuple[SourceFile, Future[str]]] = []
    with ExitStack() as stack, ThreadPoolExecutor(1) as hasher:

        def borrow(source: SourceFile) -> Path:
            path = stack.enter_context(sources.local_copy(source, scratch))
            described.append((source, hasher.submit(lambda: source.sha256 or file_sha256(path))))
            return path

        @cache
        def locate(location: str) -> Path:
            if location in named:
                return borrow(sources.pin(named[location]))
            if uris.is_local(main.uri):
                files_beside(Path(main.uri))(location)
            try:
                return borrow(sources.beside(main, location))
            except CalibrantError as error:
                raise missing_weights(location) if error.code == "not_found" else error from None

        yield SourceModel(partial(load_model, borrow(main), name=main.name, locate=locate), described)
