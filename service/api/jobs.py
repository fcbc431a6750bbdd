"""/v1/jobs and /v1/comparison"""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel

from evoprune.pruning.report.comparing import MOST_JOBS, Comparison, check_count, compare_reports
from evoprune.pruning.report.summary import Summary, summarize
from evoprune.service.api.admitting import HubToken, admit
from evoprune.service.api.context import After, Limit, Service
from evoprune.service.hub import checked_token
from evoprune.service.records import AttemptRecord, Job, Page, Status
from evoprune.service.storage.rows import ConflictError, NotFoundError
from evoprune.service.submission import Priority, Submission

router = APIRouter(prefix="/v1", tags=["jobs"])


class JobChange(BaseModel, extra="forbid"):
    priority: Priority | None = None
    pinned: bool | None = None


@router.post("/jobs", status_code=201)
def submit_job(
    service: Service,
    submission: Submission,
    response: Response,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
    hub_token: HubToken = None,
) -> Job:
    """The job spec, with an uploaded file's id wherever a path would stand, as in `"model": "FILE_ID:lenet5"`."""
    job = admit(service, service.jobs, submission, hub_token, idempotency_key)
    response.headers["Location"] = f"{router.prefix}/jobs/{job.id}"
    return job


@router.get("/jobs")
def list_jobs(
    service: Service,
    after: After = None,
    limit: Limit = 100,
    status: Status | None = None,
    search: Annotated[
        str, Query(max_length=4096, description="A part of the name, or six or more characters of the id.")
    ] = "",
    reports: Annotated[bool, Query(description="False leaves each job's report out.")] = True,
) -> Page[Job]:
    """Newest first."""
    return service.jobs.page(after, limit, status, search, reports)


@router.get("/jobs/{job_id}")
def get_job(service: Service, job_id: str) -> Job:
    return service.jobs.get(job_id)


@router.patch("/jobs/{job_id}")
def change_job(service: Service, job_id: str, change: JobChange) -> Job:
    """Its priority among your queued jobs, or whether it and its files are kept from expiring."""
    return service.jobs.change(job_id, change.priority, change.pinned)


@router.get("/jobs/{job_id}/attempts")
def list_attempts(service: Service, job_id: str) -> Page[AttemptRecord]:
    """Each time that it ran, on which devices, and how that ended."""
    return Page(data=service.jobs.attempts(job_id), has_more=False)


@router.get("/jobs/{job_id}/summary")
def get_summary(service: Service, job_id: str) -> Summary:
    """The outcome, budgets, tables and chart data of a job that has succeeded."""
    if (job := service.jobs.get(job_id)).report is None:
        raise NotFoundError(f"The job has no summary, as its status is {job.status}.")
    return summarize(job.report, [each.name for each in job.artifacts])


@router.get("/comparison")
def compare_jobs(
    service: Service,
    job_ids: Annotated[
        list[str], Query(alias="job", default_factory=list, description=f"A job's id. Give 2 to {MOST_JOBS}.")
    ],
) -> Comparison:
    """Jobs that have succeeded in one table and one chart, with notes on how they differ."""
    job_ids = list(dict.fromkeys(job_ids))
    check_count(len(job_ids))
    reports = {}
    for job in map(service.jobs.get, job_ids):
        if job.report is None:
            raise ConflictError(job.why_not_compared)
        reports[job.id] = job.report
    return compare_reports(reports)


@router.post("/jobs/{job_id}/cancel")
def cancel_job(service: Service, job_id: str) -> Job:
    """Safe to repeat. A job that has already ended stays as it is."""
    return service.jobs.cancel(job_id)


@router.post("/jobs/{job_id}/resume")
def resume_job(service: Service, job_id: str, hub_token: HubToken = None) -> Job:
    """Queues a failed job again, to go on from its snapshot. Safe to repeat: a queued or running job stays as it is."""
    return service.jobs.resume(job_id, checked_token(hub_token))


@router.delete("/jobs/{job_id}", status_code=204)
def delete_job(service: Service, job_id: str) -> None:
    """Removes a job that has ended, with its events, artifacts and snapshot. Its input files stay."""
    service.jobs.delete(job_id)
