"""Uploaded files, as one owner sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from sqlalchemy import ColumnElement, Connection, Engine, Row, delete, insert, select, update

from evoprune.service.records import ACTIVE, FileRecord, Page
from evoprune.service.settings import Settings
from evoprune.service.storage.orphans import Orphans, adopt, note_orphan
from evoprune.service.storage.owners import check_quota, count_bytes, owners_turn
from evoprune.service.storage.rows import ConflictError, NotFoundError, expiry_of, new_id, newest_first
from evoprune.service.storage.sql import Now
from evoprune.service.storage.store import Store
from evoprune.service.storage.tables import files, job_files, jobs, reservations


def file_key(file_id: str) -> str:
    return f"files/{file_id}/content"


@dataclass(frozen=True)
class Files:
    engine: Engine
    store: Store
    orphans: Orphans
    settings: Settings
    owner: str

    def add(self, name: str, source: BinaryIO, upload_id: str = "") -> FileRecord:
        """It takes the place of that upload's reservation."""
        file_id = new_id("file")
        with self.orphans.writing(prefix := f"files/{file_id}"):
            stored = self.store.put(file_key(file_id), source)
            values = {"id": file_id, "name": name, "size_bytes": stored.size_bytes, "sha256": stored.sha256}
            with owners_turn(self.engine, self.owner) as connection:
                reserved = delete(reservations).filter_by(id=upload_id).where(reservations.c.lease_ends > Now())
                if not connection.execute(reserved).rowcount:
                    check_quota(connection, self.owner, self.settings, stored.size_bytes)
                adopt(connection, prefix)
                connection.execute(insert(files).values(**values, owner=self.owner, used_at=Now()))
                count_bytes(connection, self.owner, stored.size_bytes)
        return self.get(file_id)

    def get(self, file_id: str) -> FileRecord:
        with self.engine.connect() as connection:
            found = self._records(connection, connection.execute(select(files).where(self._own(file_id))).all())
        if not found:
            raise NotFoundError(f"There is no file '{file_id}'. `evoprune files` lists them, as does GET /v1/files.")
        return found[0]

    def page(self, after: str | None, limit: int, sha256: str | None = None) -> Page[FileRecord]:
        """Asking for a content counts as a use, so that what is found does not expire before its job is submitted."""
        wanted = [files.c.sha256 == sha256.lower()] if sha256 else []
        if wanted:
            with owners_turn(self.engine, self.owner) as connection:
                connection.execute(update(files).filter_by(owner=self.owner).where(*wanted).values(used_at=Now()))
        with self.engine.connect() as connection:
            rows = connection.execute(newest_first(connection, files, self.owner, after, limit).where(*wanted)).all()
            return Page(data=self._records(connection, rows[:limit]), has_more=len(rows) > limit)

    def pin(self, file_id: str, pinned: bool) -> FileRecord:
        with owners_turn(self.engine, self.owner) as connection:
            connection.execute(update(files).where(self._own(file_id)).values(pinned=pinned, used_at=Now()))
        return self.get(file_id)

    def delete(self, file_id: str) -> None:
        self.get(file_id)
        self.delete_if(file_id)

    def delete_if(self, file_id: str, *conditions: ColumnElement[bool]) -> None:
        needed = select(jobs.c.id).join(job_files).where(job_files.c.file_id == file_id, jobs.c.status.in_(ACTIVE))
        with owners_turn(self.engine, self.owner) as connection:
            if job_id := connection.scalar(needed.limit(1)):
                raise ConflictError(f"{job_id} still needs this file. Wait for it, or cancel it.")
            statement = delete(files).where(self._own(file_id), *conditions).returning(files.c.size_bytes)
            if (size_bytes := connection.scalar(statement)) is None:
                return
            count_bytes(connection, self.owner, -size_bytes)
            note_orphan(connection, prefix := f"files/{file_id}")
        self.orphans.collect(prefix)

    def _own(self, file_id: str) -> ColumnElement[bool]:
        return (files.c.id == file_id) & (files.c.owner == self.owner)

    def _records(self, connection: Connection, rows: Sequence[Row[Any]]) -> list[FileRecord]:
        records = [FileRecord.model_validate(row) for row in rows]
        if self.settings.expire_days:
            query = select(job_files.c.file_id).where(job_files.c.file_id.in_([row.id for row in rows])).distinct()
            needed = set(connection.scalars(query))
            for row, record in zip(rows, records, strict=True):
                if not row.pinned and row.id not in needed:
                    record.expires_at = expiry_of(row.used_at, self.settings)
        return records
