"""The object store: a folder, or a bucket. Keys are made of ids and fixed names, never of users' text."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from evoprune.pruning.spec.errors import JobError, SpecError, describe
from evoprune.service.storage.permissions import make_private_folders

_CHUNK_BYTES, _PART_BYTES, _MOST_PARTS = 4 << 20, 8 << 20, 9000
_RETRY_SECONDS = 30.0


class StoreError(JobError):
    pass


class DiskFullError(StoreError):
    def __init__(self) -> None:
        super().__init__("The server's disk is full. Delete files or jobs that are no longer needed.")


@dataclass(frozen=True)
class Stored:
    key: str
    size_bytes: int
    sha256: str


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise DiskFullError from error
        raise StoreError(
            f"The object store failed with {type(error).__name__}. The server's log has the cause."
        ) from error


class Store:
    def __init__(self, place: Path | str) -> None:
        """A folder, or a URL."""
        url = urlsplit(place) if isinstance(place, str) else None
        if (
            url
            and not (url.scheme == "s3" and url.netloc and "@" not in url.netloc)
            and not (url.scheme == "file" and not url.netloc)
        ):
            raise SpecError("EVOPRUNE_STORE_URL: give s3://BUCKET/PREFIX or file:///FOLDER.")
        self.folder = Path(place) if url is None else Path(unquote(url.path)) if url.scheme == "file" else None
        try:
            if self.folder:
                make_private_folders(self.folder, ["files", "jobs"], also_ours=["probe"])
                self._objects: Any = LocalStore(self.folder)
                self._pinged: Any = self._objects
            else:
                self._objects = _bucket(str(place), _RETRY_SECONDS)
                self._pinged = _bucket(str(place), retry_seconds=0.5)  # A probe must answer while its caller waits.
            self._objects.put("probe", b"")
        except SpecError:
            raise
        except (BaseError, OSError, ValueError) as error:
            raise SpecError(
                f"The store {place} cannot be written to ({describe(error)}). Check that it exists and, for S3, "
                "AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        try:
            self.delete_object("probe")
        except StoreError as error:
            raise SpecError(
                f"Nothing can be deleted from the store {place} ({describe(error.__cause__ or error)}), so it would "
                "only ever grow. Allow that: for S3, the action s3:DeleteObject."
            ) from None

    def ping(self) -> None:
        with store_errors(), suppress(FileNotFoundError):
            self._pinged.head("probe")

    def put(self, key: str, source: BinaryIO) -> Stored:
        """Whole or not at all, and on disk before any row can refer to it."""
        source.seek(0)
        digest, size_bytes = hashlib.file_digest(source, "sha256").hexdigest(), source.seek(0, os.SEEK_END)  # type: ignore[call-overload]
        source.seek(0)
        with store_errors():
            self._objects.put(key, source, chunk_size=max(_PART_BYTES, size_bytes // _MOST_PARTS), max_concurrency=2)
            if self.folder:  # obstore renames atomically, but never syncs.
                for path in (Path(key), *Path(key).parents):
                    _sync(self.folder / path)
        return Stored(key, size_bytes, digest)

    def put_file(self, key: str, path: Path) -> Stored:
        with path.open("rb") as file:
            return self.put(key, file)

    def read(self, key: str, start: int, end: int) -> Iterator[bytes]:
        """The bytes from `start` up to `end`. Each chunk is a request of its own, so a reader may be slow."""
        for offset in range(start, end, _CHUNK_BYTES):
            with store_errors():
                chunk = self._objects.get_range(key, start=offset, end=min(offset + _CHUNK_BYTES, end))
            yield bytes(chunk)

    def keys(self, prefix: str = "") -> list[str]:
        return list(self.sizes(prefix))

    def sizes(self, prefix: str = "") -> dict[str, int]:
        """In bytes, by key."""
        with store_errors():
            return {each["path"]: each["size"] for each in self._objects.list(prefix).collect()}

    def delete_object(self, key: str) -> None:
        with store_errors(), suppress(FileNotFoundError):
            self._objects.delete(key)

    def delete(self, prefix: str) -> None:
        """Everything under `prefix`. In a folder, that includes what a broken write has left."""
        with store_errors():
            if self.folder:
                with suppress(FileNotFoundError):
                    shutil.rmtree(self.folder / prefix)
            elif keys := self.keys(prefix):
                self._objects.delete(keys)


def _bucket(url: str, retry_seconds: float) -> S3Store:
    """obstore reads the AWS_ variables itself, but no profile, and takes a plain http endpoint only when told to."""
    for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE"):
        if (profile := os.environ.get(name)) and not os.environ.get("AWS_ACCESS_KEY_ID"):  # Keys outrank a profile.
            raise SpecError(
                f"{name}: evoprune reads no profiles. Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION "
                f"(`aws configure export-credentials --profile {profile} --format env` prints the keys), or unset it "
                "to use the machine's role."
            )
    endpoints = (os.environ.get(name, "") for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    patience = timedelta(seconds=retry_seconds)
    return S3Store.from_url(
        url,
        disable_bulk_delete=True,  # Not every store has it, and a job has few objects.
        client_options={
            "allow_http": any(each.startswith("http://") for each in endpoints),
            "timeout": timedelta(minutes=5),
        },
        # Retries end at whichever limit comes first, and that must be the time.
        retry_config={
            "max_retries": 1000,
            "retry_timeout": patience,
            "backoff": {"init_backoff": patience / 300, "max_backoff": patience / 6, "base": 2},
        },
    )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
