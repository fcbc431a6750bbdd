"""The API by plain requests, with no retries that could hide a fault. Tests use these too."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx


class Api:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def upload(self, path: Path) -> str:
        with path.open("rb") as file:
            return _answer(self._http.post("/v1/files", params={"name": path.name}, content=file))["id"]

    def submit(self, **spec: Any) -> str:
        return _answer(self._http.post("/v1/jobs", json=spec))["id"]

    def wait(self, job_id: str, listener: Callable[[dict[str, Any]], None] = lambda _: None) -> dict[str, Any]:
        """The job, once its stream of events has closed."""
        with self._http.stream("GET", f"/v1/jobs/{job_id}/events/stream", timeout=None) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data:"):
                    listener(json.loads(line.removeprefix("data:")))
        return _answer(self._http.get(f"/v1/jobs/{job_id}"))


def _answer(response: httpx.Response) -> dict[str, Any]:
    assert response.is_success, response.text
    return response.json()
