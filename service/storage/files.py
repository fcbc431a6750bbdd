"""Uploaded files."""

from pathlib import Path

from sqlalchemy import Engine, delete, insert, select

from service.storage.records import ConflictError, FileRecord, NotFoundError, Page, new_id, newest_first
from service.storage.store import Store
from service.storage.tables import ACTIVE, files, job_files, jobs


def _key(file_id: str) -> str:
    return f"files/{file_id}/content"


class Files:
    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine, self._store = engine, store

    def add(self, name: str, source: Path) -> FileRecord:
        file_id = new_id("file")
        stored = self._store.put(_key(file_id), source)
        values = {"id": file_id, "name": name, "size_bytes": stored.size_bytes, "sha256": stored.sha256}
        with self._engine.begin() as connection:
            return FileRecord.model_validate(connection.execute(insert(files).values(values).returning(files)).one())

    def get(self, file_id: str) -> FileRecord:
        with self._engine.connect() as connection:
            row = connection.execute(select(files).where(files.c.id == file_id)).first()
        if row is None:
            raise NotFoundError(f"There is no file '{file_id}'. GET /v1/files lists them.")
        return FileRecord.model_validate(row)

    def page(self, after: str | None, limit: int) -> Page[FileRecord]:
        with self._engine.connect() as connection:
            rows = connection.execute(newest_first(connection, files, after, limit)).all()
        return Page(data=[FileRecord.model_validate(row) for row in rows[:limit]], has_more=len(rows) > limit)

    def copy(self, file: FileRecord, path: Path) -> None:
        with path.open("wb") as target:
            target.writelines(self._store.read(_key(file.id), 0, file.size_bytes))

    def delete(self, file_id: str) -> None:
        self.get(file_id)
        needed = select(jobs.c.id).join(job_files).where(job_files.c.file_id == file_id, jobs.c.status.in_(ACTIVE))
        with self._engine.begin() as connection:
            connection.execute(delete(files).where(files.c.id == file_id, ~needed.exists()))
            if job_id := connection.scalar(needed):
                raise ConflictError(f"The job {job_id} still needs this file. Wait for it, or cancel it.")
        self._store.delete(f"files/{file_id}")
