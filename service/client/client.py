"""`evoprune.Client`"""

import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.service.client.connection import Connection
from evoprune.service.hub import TOKEN_HEADER, checked_token, comes_from_hub
from evoprune.service.records import EventRecord, FileRecord, Job, Page, Usage

Record = TypeVar("Record", bound=BaseModel)
Listed = TypeVar("Listed", Job, FileRecord)
_DEFAULT_SERVER = "http://127.0.0.1:8000"
_PAGE, _POLL_SECONDS = 1000, 0.3


class Client:
    """Jobs on an evoprune server. Bad input raises SpecError, and anything else that goes wrong JobError.

    Args:
        server: Its URL. By default EVOPRUNE_SERVER, or port 8000 of this machine.
        api_key: By default EVOPRUNE_API_KEY.
        hub_token: Your Hugging Face token, for a private or gated hf: or timm: model. It goes to the server with such
            a job. By default none is sent.
        retry_seconds: How long a request is repeated while the server is away. One that has not answered this client
            yet gets 10 seconds at most.
        log: Hears of uploads and retries, in words.
    """

    def __init__(
        self,
        server: str | None = None,
        api_key: str | None = None,
        *,
        hub_token: str | None = None,
        retry_seconds: float = 600,
        log: Callable[[str], None] = lambda _: None,
    ) -> None:
        server = server or os.environ.get("EVOPRUNE_SERVER") or _DEFAULT_SERVER
        api_key = os.environ.get("EVOPRUNE_API_KEY", "") if api_key is None else api_key
        self._hub_token = checked_token(hub_token)
        self._connection = Connection(server.strip(), api_key.strip(), retry_seconds, log)
        self.server = self._connection.server

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def upload(self, path: str | os.PathLike[str]) -> str:
        """The id of this file, or of this folder's zip. It is sent only if the server lacks it."""
        from evoprune.pruning.spec.files import existing_path
        from evoprune.service.client.uploads import upload

        return upload(self._connection, existing_path(os.fspath(path), "upload"))

    def submit(self, job_file: str | os.PathLike[str] | None = None, /, **fields: Any) -> Job:
        """Queue a job. `fields` go on top of the job file's, and local files are uploaded.

        They are those of JobSpec, and `priority`, `pinned` and `webhook`.
        """
        from evoprune.service.client.uploads import with_uploads
        from evoprune.service.job_files import over_job_file
        from evoprune.service.submission import Submission

        spec = Submission(**over_job_file(os.fspath(job_file) if job_file else None, fields))
        try:
            spec.model_dump_json()
        except ValueError:
            raise SpecError("The spec holds values that JSON cannot. Give plain model_args, and valid text.") from None
        body = with_uploads(self._connection, spec).model_dump(mode="json", exclude_unset=True)
        headers = {"Idempotency-Key": secrets.token_hex(16)} | self._hub_headers(spec.model)
        return self._ask(Job, "POST", "/v1/jobs", json=body, headers=headers)

    def jobs(self, status: str | None = None, search: str = "", limit: int = 100) -> list[Job]:
        """Newest first, without their reports. `search` is a part of the name or the id."""
        return self._listed(Job, "/v1/jobs", limit, status=status, search=search, reports="false")

    def files(self, limit: int = 100) -> list[FileRecord]:
        """Your uploads, newest first."""
        return self._listed(FileRecord, "/v1/files", limit)

    def usage(self) -> Usage:
        """The bytes and devices that you use, and your limits."""
        return self._ask(Usage, "GET", "/v1/usage")

    def webhook_secret(self, renew: bool = False) -> str:
        """With which your jobs' webhooks are signed. `renew` replaces it."""
        return self._connection.json("POST" if renew else "GET", "/v1/webhook-secret")["secret"]

    def status(self, job: Job | str) -> Job:
        """The job as it is now."""
        return self._ask(Job, "GET", _path(job))

    def cancel(self, job: Job | str) -> Job:
        """A job that has ended stays as it is."""
        return self._ask(Job, "POST", f"{_path(job)}/cancel")

    def resume(self, job: Job | str) -> Job:
        """Queue a failed job again, to go on from its snapshot. A queued or running one stays as it is."""
        headers = self._hub_headers(self.status(job).spec["model"])  # The server erased the token when the job failed.
        return self._ask(Job, "POST", f"{_path(job)}/resume", headers=headers)

    def set_priority(self, job: Job | str, priority: int) -> Job:
        """Of your own queued jobs, the highest goes first."""
        return self._ask(Job, "PATCH", _path(job), json={"priority": priority})

    def pin(self, job_or_file: Job | FileRecord | str, pinned: bool = True) -> None:
        """What is pinned never expires, and nor do a pinned job's files."""
        self._connection.json("PATCH", _path(job_or_file, or_file=True), json={"pinned": pinned})

    def delete(self, job_or_file: Job | FileRecord | str) -> None:
        """A job that has ended, with its result; or an upload that no queued or running job needs."""
        self._connection.json("DELETE", _path(job_or_file, or_file=True))

    def wait(
        self, job: Job | str, on_event: Callable[[EventRecord], None] | None = None, timeout: float | None = None
    ) -> Job:
        """The job once it has ended, in whatever way. After `timeout` seconds this raises, and the job goes on."""
        started, after = time.monotonic(), 0
        while True:
            now, more = self.status(job), True  # First, since a job that has ended has no later events.
            while on_event and more:
                page = self._ask(Page[EventRecord], "GET", f"{_path(job)}/events", params={"after": after})
                for event in page.data:
                    on_event(event)
                    after = event.id
                more = page.has_more
            if now.ended:
                return now
            if timeout is not None and time.monotonic() - started > timeout:
                raise JobError(f"{now.id} is still {now.status} after {timeout:g} seconds. Wait again, or cancel it.")
            time.sleep(_POLL_SECONDS)

    def pull(self, job: Job | str, folder: str | os.PathLike[str]) -> Path:
        """Download its files and check their hashes. It resumes, and refuses a folder that holds another job's."""
        from evoprune.service.client.downloads import download

        job = job if isinstance(job, Job) and job.report else self.status(job)  # With a report, it is final.
        download(self._connection, job, path := Path(folder).expanduser())
        return path

    def _listed(self, kind: type[Listed], path: str, limit: int, **filters: str | None) -> list[Listed]:
        found, more = list[Listed](), True
        while more and len(found) < limit:
            wanted = filters | {"after": found[-1].id if found else None, "limit": str(min(limit - len(found), _PAGE))}
            params = {name: value for name, value in wanted.items() if value}
            page = self._ask(Page[kind], "GET", path, params=params)  # type: ignore[valid-type]
            found, more = found + page.data, page.has_more
        return found

    def _hub_headers(self, model: str) -> dict[str, str]:
        return {TOKEN_HEADER: self._hub_token} if self._hub_token and comes_from_hub(model) else {}

    def _ask(self, kind: type[Record], method: str, path: str, **options: Any) -> Record:
        try:
            return kind.model_validate(self._connection.json(method, path, **options))
        except ValidationError:
            raise self._connection.foreign() from None


def _path(item: Job | FileRecord | str, or_file: bool = False) -> str:
    item_id = item.strip() if isinstance(item, str) else item.id
    if not item_id.replace("_", "").isalnum():
        if or_file:
            raise SpecError(f"'{item_id}' is no job's or file's id. `evoprune jobs` and `evoprune files` list them.")
        raise SpecError(f"'{item_id}' is no job's id. `evoprune jobs` lists them.")
    return f"/v1/{'files' if or_file and item_id.startswith('file_') else 'jobs'}/{quote(item_id)}"
