"""Removing old checks and, where the operator has chosen so, old jobs and files."""

from contextlib import suppress

from sqlalchemy import exists, false, select

from evoprune.service.records import ACTIVE
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.rows import ConflictError
from evoprune.service.storage.sql import Now
from evoprune.service.storage.tables import files, job_files, jobs

_CHECK_SECONDS = 3600
_AT_ONCE = 1000


def expire(backends: Backends) -> None:
    """Each deletion tests its condition again, in its owner's turn, so a pin or a new job that came first holds."""
    seconds, ended = backends.settings.expire_seconds, jobs.c.status.not_in(ACTIVE)
    old_jobs = [(jobs.c.kind == "check") & ended & (jobs.c.changed_at < Now() - _CHECK_SECONDS)]
    if seconds:
        old_jobs.append((jobs.c.pinned == false()) & ended & (jobs.c.changed_at < Now() - seconds))
    for is_old in old_jobs:
        with backends.engine.connect() as connection:
            rows = connection.execute(select(jobs.c.id, jobs.c.owner, jobs.c.kind).where(is_old).limit(_AT_ONCE)).all()
        for job_id, owner, kind in rows:
            backends.jobs(owner, kind).delete_if(job_id, is_old)
    if not seconds:
        return
    # A job that has ended still needs its files, to be resumed or to have another point of its frontier built.
    is_old = ~files.c.pinned & (files.c.used_at < Now() - seconds) & ~exists().where(job_files.c.file_id == files.c.id)
    with backends.engine.connect() as connection:
        rows = connection.execute(select(files.c.id, files.c.owner).where(is_old).limit(_AT_ONCE)).all()
    for file_id, owner in rows:
        with suppress(ConflictError):
            backends.files(owner).delete_if(file_id, is_old)
