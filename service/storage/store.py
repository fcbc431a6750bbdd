"""The object store. Keys are made of ids and fixed names, never of users' text."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from obstore.store import LocalStore

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Stored:
    key: str
    size_bytes: int
    sha256: str


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._objects = LocalStore(folder, mkdir=True, automatic_cleanup=True)

    def put(self, key: str, source: Path) -> Stored:
        """Whole or not at all, and on disk before any row can refer to it."""
        with source.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self._objects.put(key, source)
        for path in (Path(key), *Path(key).parents):  # obstore renames atomically, but never syncs.
            descriptor = os.open(self._folder / path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return Stored(key, source.stat().st_size, digest)

    def read(self, key: str, start: int, end: int) -> Iterator[bytes]:
        """The bytes from `start` up to `end`, in chunks."""
        if start < end:
            for chunk in self._objects.get(key, options={"range": (start, end)}).stream(_CHUNK_BYTES):
                yield bytes(chunk)

    def delete(self, prefix: str) -> None:
        """Everything under `prefix`."""
        for key in [each["path"] for each in self._objects.list(prefix).collect()]:
            with suppress(FileNotFoundError):
                self._objects.delete(key)
