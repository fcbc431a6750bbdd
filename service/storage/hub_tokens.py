"""The Hugging Face token that came with a job, kept until the job ends.

It is split in two: random bytes in the store, and their XOR with the token in the database. A database keeps deleted
rows in its log and its backups for a long time, and this way those are useless once the store's part is removed.
"""

import io
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection, Engine, delete, insert, select

from evoprune.service.storage.orphans import Orphans, adopt, note_orphan
from evoprune.service.storage.rows import new_id
from evoprune.service.storage.store import Store
from evoprune.service.storage.tables import hub_tokens


@dataclass(frozen=True)
class SplitToken:
    prefix: str  # of the random bytes in the store
    masked: bytes


@contextmanager
def splitting(token: str | None, job_id: str, store: Store, orphans: Orphans) -> Iterator[SplitToken | None]:
    """Around the transaction that calls `keep_token`. If that never does, the store's part is removed again."""
    if token is None:
        yield None
        return
    prefix, mask = f"jobs/{job_id}/{new_id('token')}", secrets.token_bytes(len(token))
    with orphans.writing(prefix):
        store.put(f"{prefix}/mask", io.BytesIO(mask))
        yield SplitToken(prefix, _xor(token.encode(), mask))
    orphans.collect(prefix)


def keep_token(connection: Connection, job_id: str, token: SplitToken | None) -> None:
    if token:
        adopt(connection, token.prefix)
        connection.execute(insert(hub_tokens).values(job_id=job_id, prefix=token.prefix, masked=token.masked))


def read_token(engine: Engine, store: Store, job_id: str) -> str | None:
    with engine.connect() as connection:
        row = connection.execute(select(hub_tokens).filter_by(job_id=job_id)).first()
    if row is None:
        return None
    mask = b"".join(store.read(f"{row.prefix}/mask", 0, len(row.masked)))
    return _xor(row.masked, mask).decode()


def erase_token(connection: Connection, job_id: str) -> None:
    """In the transaction that ends the job."""
    prefix = connection.scalar(delete(hub_tokens).filter_by(job_id=job_id).returning(hub_tokens.c.prefix))
    if prefix:
        note_orphan(connection, prefix)


def _xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=True))
