"""Jobs as their submitters see them. `queue` has the scheduler's side."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, Engine, Row, delete, func, insert, select, update
from sqlalchemy.exc import IntegrityError

from pruning.errors import listing
from pruning.spec.job import JobSpec
from service.storage.records import (
    ArtifactRecord,
    ConflictError,
    EventRecord,
    JobRecord,
    NotFoundError,
    Page,
    Status,
    new_id,
    newest_first,
)
from service.storage.store import Store, Stored
from service.storage.tables import ACTIVE, artifacts, events, job_files, jobs


class Jobs:
    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine, self._store = engine, store

    def submit(self, spec: JobSpec, file_ids: Iterable[str], idempotency_key: str | None = None) -> JobRecord:
        """Queue the job. With a key that was used before for the same spec, return that job."""
        job_id, stored_spec = new_id("job"), spec.model_dump(mode="json", exclude_defaults=True)
        values = {"id": job_id, "idempotency_key": idempotency_key, "name": spec.label, "spec": stored_spec}
        fresh = {"status": "queued", "message": "Waiting for a device", "progress": {"generation": 0}}
        try:
            with self._engine.begin() as connection:
                connection.execute(insert(jobs).values(**values, **fresh, attempt=0, crashes=0))
                for file_id in set(file_ids):
                    connection.execute(insert(job_files).values(job_id=job_id, file_id=file_id))
        except IntegrityError:
            with self._engine.connect() as connection:
                earlier = connection.execute(
                    select(jobs).where(jobs.c.idempotency_key == (idempotency_key or ""))
                ).first()
            if earlier is None:
                raise ConflictError("One of the job's files has just been deleted. Upload it again.") from None
            if earlier.spec != stored_spec:
                raise ConflictError(f"This Idempotency-Key was used for {earlier.id}, with another spec.") from None
            job_id = earlier.id
        return self.get(job_id)

    def get(self, job_id: str) -> JobRecord:
        with self._engine.connect() as connection:
            found = _records(connection, connection.execute(select(jobs).where(jobs.c.id == job_id)).all())
        if not found:
            raise NotFoundError(f"There is no job '{job_id}'. GET /v1/jobs lists them.")
        return found[0]

    def page(self, after: str | None, limit: int, status: Status | None = None) -> Page[JobRecord]:
        with self._engine.connect() as connection:
            query = newest_first(connection, jobs, after, limit)
            rows = connection.execute(query.where(jobs.c.status == status) if status else query).all()
            return Page(data=_records(connection, rows[:limit]), has_more=len(rows) > limit)

    def cancel(self, job_id: str) -> JobRecord:
        """A job that has ended stays as it is."""
        cancelled = {"status": "cancelled", "message": "Cancelled", "finished_at": func.now()}
        with self._engine.begin() as connection:
            connection.execute(update(jobs).where(jobs.c.id == job_id, jobs.c.status.in_(ACTIVE)).values(cancelled))
        return self.get(job_id)

    def delete(self, job_id: str) -> None:
        with self._engine.begin() as connection:
            deleted = connection.execute(delete(jobs).where(jobs.c.id == job_id, jobs.c.status.not_in(ACTIVE))).rowcount
        if not deleted:
            raise ConflictError(f"The job is {self.get(job_id).status}. Cancel it first.")
        self._store.delete(f"jobs/{job_id}")

    def events(self, job_id: str, after: int, limit: int) -> Page[EventRecord]:
        """Oldest first."""
        self.get(job_id)
        query = select(events).where(events.c.job_id == job_id, events.c.id > after).order_by(events.c.id)
        with self._engine.connect() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
        return Page(data=[EventRecord.model_validate(row) for row in rows[:limit]], has_more=len(rows) > limit)

    def artifact(self, job_id: str, name: str) -> Stored:
        job = self.get(job_id)
        with self._engine.connect() as connection:
            row = connection.execute(select(artifacts).filter_by(job_id=job_id, name=name)).first()
        if row is None:
            there = listing([each.name for each in job.artifacts]) or f"none, as its status is {job.status}"
            raise NotFoundError(f"The job has no artifact '{name}'. It has {there}.")
        return Stored(row.key, row.size_bytes, row.sha256)


def _records(connection: Connection, rows: Sequence[Row[Any]]) -> list[JobRecord]:
    records = {row.id: JobRecord.model_validate(row) for row in rows}
    succeeded = [record.id for record in records.values() if record.status == "succeeded"]
    for row in connection.execute(
        select(artifacts).where(artifacts.c.job_id.in_(succeeded)).order_by(artifacts.c.name)
    ):
        records[row.job_id].artifacts.append(ArtifactRecord.model_validate(row))
    return list(records.values())
