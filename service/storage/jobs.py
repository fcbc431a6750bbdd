"""Jobs as one owner sees them. `queue` has the scheduler's side."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Engine,
    Row,
    case,
    delete,
    func,
    insert,
    literal,
    null,
    select,
    update,
)
from sqlalchemy.exc import IntegrityError

from evoprune.pruning.spec.errors import listing
from evoprune.pruning.spec.job import JobSpec
from evoprune.service.records import ACTIVE, ArtifactRecord, AttemptRecord, EventRecord, Job, Page, Status
from evoprune.service.settings import Settings
from evoprune.service.storage.hub_tokens import keep_token, splitting
from evoprune.service.storage.orphans import Orphans, note_orphan, spare
from evoprune.service.storage.owners import check_quota, owners_turn
from evoprune.service.storage.rows import ConflictError, NotFoundError, QueueFullError, expiry_of, new_id, newest_first
from evoprune.service.storage.snapshots import drop_snapshot, read_snapshot, snapshot_prefix
from evoprune.service.storage.sql import Now
from evoprune.service.storage.store import Store, Stored
from evoprune.service.storage.tables import artifacts, attempts, events, files, job_files, jobs, snapshots
from evoprune.service.storage.transitions import transition
from evoprune.service.storage.waiting import explain_waiting
from evoprune.service.submission import SERVER_FIELDS, Submission

JobKind = Literal["job", "check"]
_MOST_QUEUED_CHECKS = 4  # They go in the order of submission, so one owner's must not hold up another's for long.
_LEAST_ID_PART = 6  # A shorter search would be found in ids by chance.


@dataclass(frozen=True)
class Jobs:
    """Or their checks, which go through the same queue and the same kind of process."""

    engine: Engine
    store: Store
    orphans: Orphans
    settings: Settings
    owner: str
    kind: JobKind

    def submit(
        self,
        submission: Submission,
        file_ids: Iterable[str],
        idempotency_key: str | None = None,
        *,
        resolved: JobSpec | None = None,
        hub_token: str | None = None,
    ) -> Job:
        """Queue the job. With a key that was used before for the same spec, return that job.

        `resolved` is the spec with its hub commit. It is stored with every default, so that the job runs the same under
        a later release.
        """
        job_id, spec = new_id(self.kind), submission.spec
        values = {"id": job_id, "kind": self.kind, "owner": self.owner, "idempotency_key": idempotency_key}
        values |= {"name": spec.label, "folded_name": spec.label.casefold()}
        treatment = submission.model_dump(include=SERVER_FIELDS) | {"workers": spec.workers}
        specs = {"spec": _as_submitted(spec), "resolved_spec": (resolved or spec).model_dump(mode="json")}
        fresh = {"status": "queued", "message": "Waiting", "progress": {"generation": 0}, "attempt": 0, "crashes": 0}
        try:
            with (
                splitting(hub_token, job_id, self.store, self.orphans) as token,
                owners_turn(self.engine, self.owner) as connection,
            ):
                if earlier := self._earlier(connection, spec, idempotency_key):
                    return earlier
                self._check_queue(connection)
                check_quota(connection, self.owner, self.settings, 0)
                connection.execute(insert(jobs).values(**values, **treatment, **specs, **fresh, changed_at=Now()))
                for file_id in set(file_ids):
                    connection.execute(insert(job_files).values(job_id=job_id, file_id=file_id))
                _note_use_of_files(connection, job_id)
                keep_token(connection, job_id, token)
        except IntegrityError:
            raise ConflictError("One of the job's files has just been deleted. Upload it again.") from None
        return self.get(job_id)

    def earlier(self, spec: JobSpec, idempotency_key: str | None) -> Job | None:
        with self.engine.connect() as connection:
            return self._earlier(connection, spec, idempotency_key)

    def get(self, job_id: str) -> Job:
        with self.engine.connect() as connection:
            found = self._records(connection, connection.execute(select(jobs).where(self._own(job_id))).all())
        if not found:
            raise self._missing(job_id)
        return found[0]

    def status(self, job_id: str) -> Status:
        with self.engine.connect() as connection:
            if (status := connection.scalar(select(jobs.c.status).where(self._own(job_id)))) is None:
                raise self._missing(job_id)
        return status

    def page(
        self, after: str | None, limit: int, status: Status | None = None, search: str = "", reports: bool = True
    ) -> Page[Job]:
        with self.engine.connect() as connection:
            query = newest_first(connection, jobs, self.owner, after, limit).where(jobs.c.kind != "check")
            if status:
                query = query.where(jobs.c.status == status)
            if search := search.casefold():
                found = jobs.c.folded_name.contains(search, autoescape=True)
                is_id = jobs.c.id.contains(search, autoescape=True)
                query = query.where(found | is_id if len(search) >= _LEAST_ID_PART else found)
            if not reports:
                query = query.with_only_columns(*(null().label("report") if c is jobs.c.report else c for c in jobs.c))
            rows = connection.execute(query).all()
            return Page(data=self._records(connection, rows[:limit]), has_more=len(rows) > limit)

    def change(self, job_id: str, priority: int | None = None, pinned: bool | None = None) -> Job:
        """A job that is unpinned gets a whole period before it expires."""
        with owners_turn(self.engine, self.owner) as connection:
            if priority is not None:
                connection.execute(update(jobs).where(self._own(job_id)).values(priority=priority))
            if pinned is not None:
                # A queued job's wait is counted from the same column, and must not begin anew.
                since = case((jobs.c.status.in_(ACTIVE), jobs.c.changed_at), else_=Now())
                statement = update(jobs).where(self._own(job_id), jobs.c.pinned != pinned)
                connection.execute(statement.values(pinned=pinned, changed_at=since))
        return self.get(job_id)

    def cancel(self, job_id: str) -> Job:
        """A job that has ended stays as it is."""
        with self.engine.begin() as connection:
            transition(connection, self.settings, self._own(job_id), "cancelled", "Cancelled")
        return self.get(job_id)

    def resume(self, job_id: str, hub_token: str | None = None) -> Job:
        """Queue a failed job again, with its attempts and its time counted afresh. An active one stays as it is."""
        self.status(job_id)  # Nothing is stored under the id of a job that is not this owner's.
        with (
            splitting(hub_token, job_id, self.store, self.orphans) as token,
            owners_turn(self.engine, self.owner) as connection,
        ):
            row = connection.execute(select(jobs).where(self._own(job_id)).with_for_update()).first()
            if row is None:
                raise self._missing(job_id)
            if row.status == "failed":
                self._check_queue(connection)
                self._requeue_failed(connection, row)
                keep_token(connection, job_id, token)
            elif row.status not in ACTIVE:
                raise ConflictError(f"Only a failed job can be resumed, and this one's status is {row.status}.")
        return self.get(job_id)

    def delete(self, job_id: str) -> None:
        """Its files get a whole period before they expire, since a job is often deleted in order to be sent again."""
        if not self.delete_if(job_id, jobs.c.status.not_in(ACTIVE), uses_files=True):
            raise ConflictError(f"The job is {self.status(job_id)}. Cancel it first.")

    def delete_if(self, job_id: str, condition: ColumnElement[bool], uses_files: bool = False) -> bool:
        with owners_turn(self.engine, self.owner) as connection:
            if not connection.scalar(select(jobs.c.id).where(self._own(job_id), condition).with_for_update()):
                return False
            if uses_files:
                _note_use_of_files(connection, job_id)
            drop_snapshot(connection, job_id, self.settings)
            connection.execute(delete(jobs).filter_by(id=job_id))
            note_orphan(connection, f"jobs/{job_id}")
        self.orphans.collect(f"jobs/{job_id}")
        return True

    def events(self, job_id: str, after: int, limit: int) -> Page[EventRecord]:
        """Oldest first."""
        self.status(job_id)
        query = select(events).where(events.c.job_id == job_id, events.c.id > literal(after, BigInteger))
        with self.engine.connect() as connection:
            rows = connection.execute(query.order_by(events.c.id).limit(limit + 1)).all()
        return Page(data=[EventRecord.model_validate(row) for row in rows[:limit]], has_more=len(rows) > limit)

    def attempts(self, job_id: str) -> list[AttemptRecord]:
        self.status(job_id)
        with self.engine.connect() as connection:
            rows = connection.execute(select(attempts).filter_by(job_id=job_id).order_by(attempts.c.number))
            return [AttemptRecord.model_validate(row) for row in rows]

    def artifact(self, job_id: str, name: str) -> Stored:
        job = self.get(job_id)
        if name not in [each.name for each in job.artifacts]:
            there = listing([each.name for each in job.artifacts]) or f"none, as its status is {job.status}"
            raise NotFoundError(f"The job has no artifact '{name}'. It has {there}.")
        with self.engine.connect() as connection:
            if (row := connection.execute(select(artifacts).filter_by(job_id=job_id, name=name)).first()) is None:
                raise self._missing(job_id)
        return Stored(row.key, row.size_bytes, row.sha256)

    def _own(self, job_id: str) -> ColumnElement[bool]:
        return (jobs.c.id == job_id) & (jobs.c.owner == self.owner) & (jobs.c.kind == self.kind)

    def _missing(self, job_id: str) -> NotFoundError:
        if self.kind == "check":
            return NotFoundError(f"There is no check '{job_id}'. One is kept for an hour, so make another.")
        return NotFoundError(f"There is no job '{job_id}'. `evoprune jobs` lists them, as does GET /v1/jobs.")

    def _check_queue(self, connection: Connection) -> None:
        query = select(func.count()).select_from(jobs).filter_by(kind=self.kind, status="queued", owner=self.owner)
        queued = connection.execute(query).scalar_one()
        if self.kind == "check" and queued >= _MOST_QUEUED_CHECKS:
            raise QueueFullError(f"You have {queued} checks waiting, which is the most. Wait for them, or cancel one.")
        if self.kind == "job" and queued >= self.settings.max_queued_jobs:
            limit = self.settings.limit("max_queued_jobs")
            raise QueueFullError(f"You have too many queued jobs: {limit}. Wait, or cancel some.")

    def _earlier(self, connection: Connection, spec: JobSpec, idempotency_key: str | None) -> Job | None:
        query = select(jobs).filter_by(owner=self.owner, idempotency_key=idempotency_key)
        if idempotency_key is None or (row := connection.execute(query).first()) is None:
            return None
        if row.spec != _as_submitted(spec):
            raise ConflictError(f"This Idempotency-Key was used for {row.id}, with another spec.")
        return self._records(connection, [row])[0]

    def _requeue_failed(self, connection: Connection, job: Row[Any]) -> None:
        kept = set(connection.scalars(select(job_files.c.file_id).filter_by(job_id=job.id)))
        for field, file_id in JobSpec(**job.spec).files().items():
            if file_id not in kept:
                raise ConflictError(f"The job's {field} file, {file_id}, has been deleted. Submit a new job.")
        snapshot = read_snapshot(connection, job.id)
        afresh: dict[str, Any] = dict.fromkeys(("error", "error_kind", "error_field"))
        afresh |= {"crashes": 0, "not_before": 0, "resumed_after_seconds": snapshot.seconds if snapshot else 0}
        transition(connection, self.settings, jobs.c.id == job.id, "queued", "Waiting to resume", **afresh)
        spare(connection, snapshot_prefix(job.id))  # Before revision 0003, failing noted it for removal hours later.

    def _records(self, connection: Connection, rows: Sequence[Row[Any]]) -> list[Job]:
        records = {row.id: Job.model_validate(row) for row in rows}
        ids = list(records)
        for row in rows:
            if row.status not in ACTIVE and not row.pinned:
                records[row.id].expires_at = expiry_of(row.changed_at, self.settings)
        for row in connection.execute(select(artifacts).where(artifacts.c.job_id.in_(ids))):
            if records[row.job_id].status == "succeeded":  # Otherwise it has only just done so.
                records[row.job_id].artifacts.append(ArtifactRecord.model_validate(row))
        for job_id in connection.scalars(select(snapshots.c.job_id).where(snapshots.c.job_id.in_(ids))):
            records[job_id].has_snapshot = True
        inputs = select(job_files.c.job_id, files.c.id, files.c.name).join(files).where(job_files.c.job_id.in_(ids))
        for job_id, file_id, name in connection.execute(inputs):
            records[job_id].file_names[file_id] = name
        for record in records.values():
            record.artifacts.sort(key=lambda each: each.name)
        queued = [record for record in records.values() if record.status == "queued"]
        explain_waiting(connection, self.settings, self.owner, queued, are_checks=self.kind == "check")
        return list(records.values())


def _as_submitted(spec: JobSpec) -> dict[str, Any]:
    """What an idempotency key is compared by. It must not depend on the defaults that the spec fills in."""
    return spec.model_dump(mode="json", exclude_unset=True, exclude_defaults=True)


def _note_use_of_files(connection: Connection, job_id: str) -> None:
    its_files = select(job_files.c.file_id).filter_by(job_id=job_id)
    connection.execute(update(files).where(files.c.id.in_(its_files)).values(used_at=Now()))
