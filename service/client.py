"""The HTTP API from the outside."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import httpx

from pruning.errors import JobError, SpecError
from pruning.events import Event, Listener
from pruning.export.names import ARTIFACTS, EXTRAS


class Client:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def upload(self, path: Path) -> str:
        """The file's id."""
        with path.open("rb") as file:
            return _checked(self._http.post("/v1/files", params={"name": path.name}, content=file)).json()["id"]

    def submit(self, **spec: Any) -> str:
        """The job's id."""
        return _checked(self._http.post("/v1/jobs", json=spec)).json()["id"]

    def wait(self, job_id: str, listener: Listener = lambda event: None) -> dict[str, Any]:
        """The job, once it has ended."""
        with self._http.stream("GET", f"/v1/jobs/{job_id}/events/stream", timeout=None) as response:
            for line in _checked(response).iter_lines():
                if line.startswith("data:"):
                    row = json.loads(line.removeprefix("data:"))
                    listener(Event(row["phase"], row["kind"], row["message"], row["generation"], row["data"]))
        return _checked(self._http.get(f"/v1/jobs/{job_id}")).json()

    def pull(self, job: dict[str, Any], folder: Path) -> None:
        """Download the job's artifacts, and check each against its hash."""
        hashes = {artifact["name"]: artifact["sha256"] for artifact in job["artifacts"]}
        beside = [name for name in hashes if name not in ARTIFACTS and re.fullmatch(r"model(/\w[\w.-]*)+", name)]
        beside += [name for name in EXTRAS if name in hashes]
        for name in (*beside, *ARTIFACTS):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with self._http.stream("GET", f"/v1/jobs/{job['id']}/artifacts/{name}") as response:
                chunks = _checked(response).iter_bytes()
                with (folder / name).open("w+b") as file:
                    file.writelines(chunks)
                    file.seek(0)
                    if hashlib.file_digest(file, "sha256").hexdigest() != hashes[name]:
                        raise JobError(f"{name} was damaged on the way. Pull it again.")


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        response.read()
        raise (SpecError if response.is_client_error else JobError)(response.json()["detail"])
    return response
