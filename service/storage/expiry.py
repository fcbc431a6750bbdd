"""Removing old checks and, where the operator has chosen so, old jobs and files."""

from contextlib import suppress

from sqlalchemy import ColumnElement, exists, false, select

from evoprune.service.records import ACTIVE
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.rows import ConflictError
from evoprune.service.storage.sql import Now
from evoprune.service.storage.tables import files, job_files, jobs

_CHECK_SECONDS = 3600
_AT_ONCE = 1000


def expire(backends: Backends) -> None:
    """Each deletion tests its condition again, in its owner's turn, so a pin or a new job that came first holds."""
    _expire_jobs(backends, jobs.c.kind == "check", _CHECK_SECONDS)
    if seconds := backends.settings.expire_seconds:
        _expire_jobs(backends, jobs.c.pinned == false(), seconds)
        _expire_files(backends, seconds)


def _expire_jobs(backends: Backends, which: ColumnElement[bool], seconds: float) -> None:
    is_old = which & jobs.c.status.not_in(ACTIVE) & (jobs.c.changed_at < Now() - seconds)
    with backends.engine.connect() as connection:
        rows = connection.execute(select(jobs.c.id, jobs.c.owner, jobs.c.kind).where(is_old).limit(_AT_ONCE)).all()
    for job_id, owner, kind in rows:
        backends.jobs(owner, kind).delete_if(job_id, is_old)


def _expire_files(backends: Backends, seconds: float) -> None:
    # A job that has ended still needs its files, to be resumed or to have another point of its frontier built.
    is_old = ~files.c.pinned & (files.c.used_at < Now() - seconds) & ~exists().where(job_files.c.file_id == files.c.id)
    with backends.engine.connect() as connection:
        rows = connection.execute(select(files.c.id, files.c.owner).where(is_old).limit(_AT_ONCE)).all()
    for file_id, owner in rows:
        with suppress(ConflictError):
            backends.files(owner).delete_if(file_id, is_old)
