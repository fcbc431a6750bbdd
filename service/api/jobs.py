"""/v1/jobs"""

import json
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response

from evoprune.pruning.report.summary import Summary, summarize
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.service.api.bodies import json_depth
from evoprune.service.api.context import After, Caller, Limit, Service
from evoprune.service.hub import TOKEN_HEADER, checked_token, own_token
from evoprune.service.records import Job, Page, Status
from evoprune.service.storage.rows import NotFoundError
from evoprune.service.submissions import check_limits, submitted_files, with_hub_commit

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
_TOKEN_HELP = "Your Hugging Face token, for a private or gated model. It is erased when the job ends."
HubToken = Annotated[str | None, Header(alias=TOKEN_HEADER, description=_TOKEN_HELP)]


@router.post("", status_code=201)
def submit_job(
    service: Service,
    spec: JobSpec,
    response: Response,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
    hub_token: HubToken = None,
) -> Job:
    """The job spec, with an uploaded file's id wherever a path would stand, as in `"model": "FILE_ID:lenet5"`."""
    try:
        json.dumps(vars(spec), allow_nan=False, ensure_ascii=False).encode()
        depth = json_depth(spec.model_dump_json(exclude_defaults=True).encode())  # Some fields take JSON as text.
    except (ValueError, RecursionError):
        raise SpecError("The spec holds NaN, broken Unicode or too deep a nesting. Send plain JSON.") from None
    if depth > (settings := service.backends.settings).max_json_depth:
        raise SpecError(f"The spec is nested too deeply: {settings.limit('max_json_depth')}. Flatten it.")
    if (job := service.jobs.earlier(spec, idempotency_key)) is None:  # Its files may be gone by now.
        files = submitted_files(spec, service.files, service.allow_code)
        check_limits(spec, files, settings)
        hub_token = checked_token(hub_token)
        pinned = with_hub_commit(spec, lambda: hub_token or _operators_token(service))
        file_ids = [file.id for file in files.values()]
        job = service.jobs.submit(spec, file_ids, idempotency_key, pinned=pinned, hub_token=hub_token)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return job


def _operators_token(service: Caller) -> str | None:
    """Only where the job itself would get it: a commit would give away that a private model exists."""
    shared = service.backends.hub_folder(service.jobs.owner, has_token=False) is None
    return own_token() if shared else None


@router.get("")
def list_jobs(
    service: Service,
    after: After = None,
    limit: Limit = 100,
    status: Status | None = None,
    search: Annotated[str, Query(max_length=4096, description="A part of the name or the id.")] = "",
    reports: Annotated[bool, Query(description="False leaves each job's report out.")] = True,
) -> Page[Job]:
    """Newest first."""
    return service.jobs.page(after, limit, status, search, reports)


@router.get("/{job_id}")
def get_job(service: Service, job_id: str) -> Job:
    return service.jobs.get(job_id)


@router.get("/{job_id}/summary")
def get_summary(service: Service, job_id: str) -> Summary:
    """The headline, tables and chart data of a job that has succeeded."""
    if (job := service.jobs.get(job_id)).report is None:
        raise NotFoundError(f"The job has no summary, as its status is {job.status}.")
    return summarize(job.report)


@router.post("/{job_id}/cancel")
def cancel_job(service: Service, job_id: str) -> Job:
    """Safe to repeat. A job that has already ended stays as it is."""
    return service.jobs.cancel(job_id)


@router.post("/{job_id}/resume")
def resume_job(service: Service, job_id: str, hub_token: HubToken = None) -> Job:
    """Queues a failed job again, to go on from its snapshot. Safe to repeat: a queued or running job stays as it is."""
    return service.jobs.resume(job_id, checked_token(hub_token))


@router.delete("/{job_id}", status_code=204)
def delete_job(service: Service, job_id: str) -> None:
    """Removes a job that has ended, with its events, artifacts and snapshot. Its input files stay."""
    service.jobs.delete(job_id)
