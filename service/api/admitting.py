"""What jobs and checks both go through before they are queued."""

import json
from typing import Annotated, Any

from fastapi import Header

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.admission import check_limits, submitted_files, with_hub_commit
from evoprune.service.api.bodies import json_depth
from evoprune.service.api.context import Caller
from evoprune.service.hub import TOKEN_HEADER, checked_token, own_token
from evoprune.service.records import Job
from evoprune.service.storage.jobs import Jobs
from evoprune.service.submission import Submission
from evoprune.service.webhook_hosts import allowed_url

_NOT_PLAIN = "The spec holds NaN, broken Unicode or too deep a nesting. Send plain JSON."
_TOKEN_HELP = "Your Hugging Face token, for a private or gated model. It is erased when the job ends."
HubToken = Annotated[str | None, Header(alias=TOKEN_HEADER, description=_TOKEN_HELP)]


def admit(
    service: Caller, queue: Jobs, submission: Submission, hub_token: str | None, idempotency_key: str | None = None
) -> Job:
    spec, settings = submission.spec, service.backends.settings
    check_plain_json(vars(submission))
    try:
        depth = json_depth(spec.model_dump_json(exclude_defaults=True).encode())  # Some fields take JSON as text.
    except (ValueError, RecursionError):
        raise SpecError(_NOT_PLAIN) from None
    if depth > settings.max_json_depth:
        raise SpecError(f"The spec is nested too deeply: {settings.limit('max_json_depth')}. Flatten it.")
    if earlier := queue.earlier(spec, idempotency_key):  # Its files may be gone by now.
        return earlier
    files = submitted_files(spec, service.files, service.allow_code)
    check_limits(spec, files, settings)
    if submission.webhook:
        allowed_url(submission.webhook, settings)
    if queue.kind == "check":
        submission = submission.model_copy(update={"webhook": None, "pinned": False})
    hub_token = checked_token(hub_token)
    resolved = with_hub_commit(spec, lambda: hub_token or _operators_token(service))
    file_ids = [file.id for file in files.values()]
    return queue.submit(submission, file_ids, idempotency_key, resolved=resolved, hub_token=hub_token)


def check_plain_json(values: dict[str, Any]) -> None:
    try:
        json.dumps(values, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise SpecError(_NOT_PLAIN) from None


def _operators_token(service: Caller) -> str | None:
    """Only where the job itself would get it: a commit would give away that a private model exists."""
    shared = service.backends.hub_folder(service.owner, has_token=False) is None
    return own_token() if shared else None
