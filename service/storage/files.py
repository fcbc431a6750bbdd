"""Uploaded files, as one owner sees them."""

from dataclasses import dataclass
from typing import BinaryIO

from sqlalchemy import ColumnElement, Engine, delete, insert, select

from evoprune.service.records import ACTIVE, FileRecord, Page
from evoprune.service.storage.orphans import Orphans, adopt, note_orphan
from evoprune.service.storage.rows import ConflictError, NotFoundError, new_id, newest_first
from evoprune.service.storage.sql import take_turns
from evoprune.service.storage.store import Store
from evoprune.service.storage.tables import files, job_files, jobs


def file_key(file_id: str) -> str:
    return f"files/{file_id}/content"


@dataclass(frozen=True)
class Files:
    engine: Engine
    store: Store
    orphans: Orphans
    owner: str

    def add(self, name: str, source: BinaryIO) -> FileRecord:
        file_id = new_id("file")
        with self.orphans.writing(prefix := f"files/{file_id}"):
            stored = self.store.put(file_key(file_id), source)
            values = {"id": file_id, "name": name, "size_bytes": stored.size_bytes, "sha256": stored.sha256}
            with self.engine.begin() as connection:
                adopt(connection, prefix)
                row = connection.execute(insert(files).values(**values, owner=self.owner).returning(files)).one()
        return FileRecord.model_validate(row)

    def _own(self, file_id: str) -> ColumnElement[bool]:
        return (files.c.id == file_id) & (files.c.owner == self.owner)

    def get(self, file_id: str) -> FileRecord:
        with self.engine.connect() as connection:
            row = connection.execute(select(files).where(self._own(file_id))).first()
        if row is None:
            raise NotFoundError(f"There is no file '{file_id}'. GET /v1/files lists them.")
        return FileRecord.model_validate(row)

    def page(self, after: str | None, limit: int, sha256: str | None = None) -> Page[FileRecord]:
        with self.engine.connect() as connection:
            query = newest_first(connection, files, self.owner, after, limit)
            rows = connection.execute(query.where(files.c.sha256 == sha256.lower()) if sha256 else query).all()
        return Page(data=[FileRecord.model_validate(row) for row in rows[:limit]], has_more=len(rows) > limit)

    def delete(self, file_id: str) -> None:
        self.get(file_id)
        needed = select(jobs.c.id).join(job_files).where(job_files.c.file_id == file_id, jobs.c.status.in_(ACTIVE))
        with self.engine.begin() as connection:
            take_turns(connection, f"owner {self.owner}")  # with submissions
            if job_id := connection.scalar(needed.limit(1)):
                raise ConflictError(f"The job {job_id} still needs this file. Wait for it, or cancel it.")
            connection.execute(delete(files).where(self._own(file_id)))
            note_orphan(connection, prefix := f"files/{file_id}")
        self.orphans.collect(prefix)
