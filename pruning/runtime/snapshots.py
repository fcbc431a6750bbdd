"""A job's snapshot: snapshot.json, and the safetensors files that it names. Nothing here imports torch.

A job that starts again repeats its steps, and each long step first asks here how far it had got.
"""

import json
import math
import os
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evoprune.pruning.spec.errors import JobError, SpecError

SNAPSHOT, SNAPSHOT_FORMAT = "snapshot.json", 1
_PERIOD_SECONDS = 1.0


def read_snapshot(folder: Path) -> dict[str, Any] | None:
    try:
        state = json.loads((folder / SNAPSHOT).read_text(encoding="utf-8"))
        newer = state["format"] > SNAPSHOT_FORMAT
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        raise SpecError(f"The snapshot in '{folder}' is damaged. Remove that folder to start afresh.") from None
    if newer:
        raise SpecError(f"The snapshot in '{folder}' was written by a newer evoprune. Upgrade this one.")
    return state


class Snapshots:
    """With no folder, nothing is kept. `on_write` hears of each new snapshot, once it is on disk."""

    def __init__(self, folder: Path | None = None, on_write: Callable[[], None] = lambda: None) -> None:
        self._folder, self._on_write = folder, on_write
        self._state: dict[str, Any] = {"format": SNAPSHOT_FORMAT, "advances": 0, "files": [], "steps": {}}
        self._written_at, self.resumed = -math.inf, False
        self.about_job: Callable[[], dict[str, Any]] = dict  # what is written under `job` each time

    def open(self, fingerprint: Callable[[], str]) -> dict[str, Any]:
        """What the last snapshot said about the job, if there is one."""
        if self._folder is None:
            return {}
        self._state["fingerprint"] = fingerprint()
        if (found := read_snapshot(self._folder)) and found["fingerprint"] == self._state["fingerprint"]:
            self._state, self.resumed = found, True
        return self._state.get("job", {})

    def get(self, step: str) -> Any:
        return self._state["steps"].get(step)

    def put(self, step: str, value: Any, urgent: bool = False) -> None:
        """Unless it is `urgent`, this reaches the disk only if the last write was a second ago."""
        if (value := _strict(value)) != self.get(step):
            self._state["steps"][step] = value
            self._state["advances"] += 1
        if urgent or time.monotonic() - self._written_at >= _PERIOD_SECONDS:
            self.write()

    def keep(self, source: Path) -> str:
        """Copy a file in, for the next write. Returns its name, which no other file has had."""
        self._state["files"].append(name := f"{secrets.token_hex(8)}.safetensors")
        self._replace(name, lambda path: shutil.copyfile(source, path))
        return name

    def path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / Path(name).name

    def write(self) -> None:
        if self._folder is not None:
            text = json.dumps(self._state | {"job": _strict(self.about_job())}, allow_nan=False)
            self._replace(SNAPSHOT, lambda path: path.write_text(text, encoding="utf-8"))
            self._written_at = time.monotonic()
            self._on_write()

    def _replace(self, name: str, write: Callable[[Path], Any]) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write(partial := self._folder / f"{name}.part")
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(self._folder / name)
        except OSError as error:
            raise JobError(
                f"A snapshot could not be written ({error.strerror}). Free space, and run it again."
            ) from error


def _strict(value: Any) -> Any:
    """As JSON holds it. A number that is not finite becomes the text that `float` reads back."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
