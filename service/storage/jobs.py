"""Jobs as one owner sees them. `queue` has the scheduler's side."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Engine,
    Row,
    delete,
    func,
    insert,
    literal,
    null,
    or_,
    select,
    update,
)
from sqlalchemy.exc import IntegrityError

from evoprune.pruning.spec.errors import listing
from evoprune.pruning.spec.job import JobSpec
from evoprune.service.records import ACTIVE, ArtifactRecord, EventRecord, Job, Page, Status
from evoprune.service.settings import Settings
from evoprune.service.storage.hub_tokens import erase_token, keep_token, splitting
from evoprune.service.storage.orphans import Orphans, note_orphan, spare
from evoprune.service.storage.queue import REQUEUED, drop_snapshot, read_snapshot, snapshot_prefix
from evoprune.service.storage.rows import ConflictError, NotFoundError, QueueFullError, new_id, newest_first
from evoprune.service.storage.sql import take_turns
from evoprune.service.storage.store import Store, Stored
from evoprune.service.storage.tables import artifacts, events, job_files, jobs, snapshots
from evoprune.service.storage.workers import explain_waiting


@dataclass(frozen=True)
class Jobs:
    engine: Engine
    store: Store
    orphans: Orphans
    settings: Settings
    owner: str

    def submit(
        self,
        spec: JobSpec,
        file_ids: Iterable[str],
        idempotency_key: str | None = None,
        *,
        pinned: JobSpec | None = None,
        hub_token: str | None = None,
    ) -> Job:
        """Queue the job. With a key that was used before for the same spec, return that job.

        `pinned` is the spec with its hub commit. It is stored with every default, so that the job runs the same under
        a later release.
        """
        job_id = new_id("job")
        values = {"id": job_id, "owner": self.owner, "idempotency_key": idempotency_key, "name": spec.label}
        specs = {"spec": _as_submitted(spec), "resolved_spec": (pinned or spec).model_dump(mode="json")}
        fresh = {"status": "queued", "message": "Waiting", "progress": {"generation": 0}, "attempt": 0, "crashes": 0}
        try:
            with splitting(hub_token, job_id, self.store, self.orphans) as token, self.engine.begin() as connection:
                take_turns(connection, f"owner {self.owner}")
                if earlier := self._earlier(connection, spec, idempotency_key):
                    return earlier
                self._check_room(connection)
                connection.execute(insert(jobs).values(**values, **specs, **fresh))
                for file_id in set(file_ids):
                    connection.execute(insert(job_files).values(job_id=job_id, file_id=file_id))
                keep_token(connection, job_id, token)
        except IntegrityError:
            raise ConflictError("One of the job's files has just been deleted. Upload it again.") from None
        return self.get(job_id)

    def _check_room(self, connection: Connection) -> None:
        queued = select(func.count()).where(jobs.c.owner == self.owner, jobs.c.status == "queued")
        if connection.execute(queued).scalar_one() >= self.settings.max_queued_jobs:
            limit = self.settings.limit("max_queued_jobs")
            raise QueueFullError(f"You have too many queued jobs: {limit}. Wait, or cancel some.")

    def earlier(self, spec: JobSpec, idempotency_key: str | None) -> Job | None:
        with self.engine.connect() as connection:
            return self._earlier(connection, spec, idempotency_key)

    def _earlier(self, connection: Connection, spec: JobSpec, idempotency_key: str | None) -> Job | None:
        query = select(jobs).filter_by(owner=self.owner, idempotency_key=idempotency_key)
        if idempotency_key is None or (row := connection.execute(query).first()) is None:
            return None
        if row.spec != _as_submitted(spec):
            raise ConflictError(f"This Idempotency-Key was used for {row.id}, with another spec.")
        return _records(connection, [row])[0]

    def _own(self, job_id: str) -> ColumnElement[bool]:
        return (jobs.c.id == job_id) & (jobs.c.owner == self.owner)

    def get(self, job_id: str) -> Job:
        with self.engine.connect() as connection:
            found = _records(connection, connection.execute(select(jobs).where(self._own(job_id))).all())
        if not found:
            raise _no_job(job_id)
        return found[0]

    def status(self, job_id: str) -> Status:
        with self.engine.connect() as connection:
            if (status := connection.scalar(select(jobs.c.status).where(self._own(job_id)))) is None:
                raise _no_job(job_id)
        return status

    def page(
        self, after: str | None, limit: int, status: Status | None = None, search: str = "", reports: bool = True
    ) -> Page[Job]:
        with self.engine.connect() as connection:
            query = newest_first(connection, jobs, self.owner, after, limit)
            if status:
                query = query.where(jobs.c.status == status)
            if search:
                query = query.where(
                    or_(*(each.icontains(search, autoescape=True) for each in (jobs.c.name, jobs.c.id)))
                )
            if not reports:
                query = query.with_only_columns(*(null().label("report") if c is jobs.c.report else c for c in jobs.c))
            rows = connection.execute(query).all()
            return Page(data=_records(connection, rows[:limit]), has_more=len(rows) > limit)

    def cancel(self, job_id: str) -> Job:
        """A job that has ended stays as it is."""
        cancelled = {"status": "cancelled", "message": "Cancelled", "finished_at": func.now()}
        statement = update(jobs).where(self._own(job_id), jobs.c.status.in_(ACTIVE)).values(cancelled)
        with self.engine.begin() as connection:
            if connection.execute(statement).rowcount:
                drop_snapshot(connection, job_id, self.settings)
                erase_token(connection, job_id)
        return self.get(job_id)

    def resume(self, job_id: str, hub_token: str | None = None) -> Job:
        """Queue a failed job again, with its attempts and its time counted afresh. An active one stays as it is."""
        self.status(job_id)  # Nothing is stored under the id of a job that is not this owner's.
        with splitting(hub_token, job_id, self.store, self.orphans) as token, self.engine.begin() as connection:
            take_turns(connection, f"owner {self.owner}")  # with other resumptions, and with deleting a file
            row = connection.execute(select(jobs).where(self._own(job_id)).with_for_update()).first()
            if row is None:
                raise _no_job(job_id)
            if row.status == "failed":
                self._check_room(connection)
                _requeue_failed(connection, row)
                keep_token(connection, job_id, token)
            elif row.status not in ACTIVE:
                raise ConflictError(f"Only a failed job can be resumed, and this one's status is {row.status}.")
        return self.get(job_id)

    def delete(self, job_id: str) -> None:
        with self.engine.begin() as connection:
            if deleted := connection.execute(
                delete(jobs).where(self._own(job_id), ~jobs.c.status.in_(ACTIVE))
            ).rowcount:
                note_orphan(connection, f"jobs/{job_id}")
                drop_snapshot(connection, job_id, self.settings)
        if not deleted:
            raise ConflictError(f"The job is {self.status(job_id)}. Cancel it first.")
        self.orphans.collect(f"jobs/{job_id}")

    def events(self, job_id: str, after: int, limit: int) -> Page[EventRecord]:
        """Oldest first."""
        self.status(job_id)
        query = select(events).where(events.c.job_id == job_id, events.c.id > literal(after, BigInteger))
        with self.engine.connect() as connection:
            rows = connection.execute(query.order_by(events.c.id).limit(limit + 1)).all()
        return Page(data=[EventRecord.model_validate(row) for row in rows[:limit]], has_more=len(rows) > limit)

    def artifact(self, job_id: str, name: str) -> Stored:
        job = self.get(job_id)
        if name not in [each.name for each in job.artifacts]:
            there = listing([each.name for each in job.artifacts]) or f"none, as its status is {job.status}"
            raise NotFoundError(f"The job has no artifact '{name}'. It has {there}.")
        with self.engine.connect() as connection:
            if (row := connection.execute(select(artifacts).filter_by(job_id=job_id, name=name)).first()) is None:
                raise _no_job(job_id)
        return Stored(row.key, row.size_bytes, row.sha256)


def _as_submitted(spec: JobSpec) -> dict[str, Any]:
    """What an idempotency key is compared by. It must not depend on the defaults that the spec fills in."""
    return spec.model_dump(mode="json", exclude_unset=True, exclude_defaults=True)


def _requeue_failed(connection: Connection, job: Row[Any]) -> None:
    kept = set(connection.scalars(select(job_files.c.file_id).filter_by(job_id=job.id)))
    for field, file_id in JobSpec(**job.spec).files().items():
        if file_id not in kept:
            raise ConflictError(f"The job's {field} file, {file_id}, has been deleted. Submit a new job.")
    snapshot = read_snapshot(connection, job.id)
    no_error = {"message": "Waiting", "error": None, "error_kind": None, "finished_at": None}
    afresh = {"crashes": 0, "not_before": 0, "resumed_after_seconds": snapshot.seconds if snapshot else 0}
    connection.execute(update(jobs).filter_by(id=job.id).values(**REQUEUED, **no_error, **afresh))
    spare(connection, snapshot_prefix(job.id))  # Before revision 0003, failing noted it for removal hours later.


def _no_job(job_id: str) -> NotFoundError:
    return NotFoundError(f"There is no job '{job_id}'. `evoprune jobs` lists them, as does GET /v1/jobs.")


def _records(connection: Connection, rows: Sequence[Row[Any]]) -> list[Job]:
    records = {row.id: Job.model_validate(row) for row in rows}
    if succeeded := [record.id for record in records.values() if record.status == "succeeded"]:
        for row in connection.execute(select(artifacts).where(artifacts.c.job_id.in_(succeeded))):
            records[row.job_id].artifacts.append(ArtifactRecord.model_validate(row))
    for job_id in connection.scalars(select(snapshots.c.job_id).where(snapshots.c.job_id.in_(list(records)))):
        records[job_id].has_snapshot = True
    for record in records.values():
        record.artifacts.sort(key=lambda each: each.name)
    explain_waiting(connection, [record for record in records.values() if record.status == "queued"])
    return list(records.values())
