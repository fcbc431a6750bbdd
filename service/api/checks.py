"""/v1/checks"""

from typing import Annotated, Any

from fastapi import APIRouter, Body

from evoprune.service.api.admitting import HubToken, admit, check_plain_json
from evoprune.service.api.context import Service
from evoprune.service.job_files import with_some_goal
from evoprune.service.records import Check
from evoprune.service.submission import Submission

router = APIRouter(prefix="/v1/checks", tags=["checks"])


@router.post("", status_code=201)
def submit_check(service: Service, spec: Annotated[dict[str, Any], Body()], hub_token: HubToken = None) -> Check:
    """Loads a job's model and data, and scores the dense model. It takes a job's body, in which no budget is needed."""
    check_plain_json(spec)
    return Check.of(admit(service, service.checks, Submission(**with_some_goal(spec)), hub_token))


@router.get("/{check_id}")
def get_check(service: Service, check_id: str) -> Check:
    """It is kept for an hour after it has ended."""
    return Check.of(service.checks.get(check_id))


@router.post("/{check_id}/cancel")
def cancel_check(service: Service, check_id: str) -> Check:
    return Check.of(service.checks.cancel(check_id))
