"""A job's snapshot: snapshot.json, and the safetensors files that it names. Nothing here imports torch.

A job that starts again repeats its stages, and each long one first looks here for how far it had got.
"""

import json
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from evoprune.pruning.spec.errors import JobError, SpecError

SNAPSHOT, SNAPSHOT_FORMAT = "snapshot.json", 2
REPEATED_SEARCH = (
    "The snapshot is from an earlier release, so the search is repeated. The job keeps its finished rounds, and the "
    "confidence that it began with."
)
REPEATED_ROUNDS = (
    "The snapshot is from an earlier release, which grouped this model's layers differently, so the search and the "
    "rounds are repeated. The job keeps the confidence that it began with."
)
_PERIOD_SECONDS = 1.0
Purpose = Literal["start", "round", "closing", "recovery"]


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")  # The service stores it where only strict JSON will do.


class Hardware(_Record):
    """What the plan follows from. It is fixed at the first start, since the next may get other devices."""

    gpu: bool
    bfloat16: bool
    population: int
    latency_threads: int
    device_bytes: int = 0  # of the smallest GPU, if that is known


class RuleComparison(_Record):
    cost: float
    allowed_divergence: float | None  # at which the budget is expected to run out
    divergences: dict[str, float]  # of the rules and first guesses at that cost, the best first
    points: list[list[float]]  # in the same order


class NcsState(_Record):
    generation: int
    points: list[list[float]]
    fitness: list[float]
    steps: list[float]
    successes: list[int]
    best_point: list[float]
    best_fitness: float


class Evolution(_Record):
    ncs: NcsState
    results: list[list[float]]  # the result tensor
    last_gain_fitness: float
    last_gain_generation: int
    ended: bool


class SurrogateData(_Record):
    points: list[list[float]]
    log_divergences: list[float]


class SearchRecord(_Record):
    round: int
    closing: bool = False  # whether it is the search that closes the gap to a target after the last round
    evaluations: int = 0
    rules: RuleComparison | None = None
    survey: SurrogateData | None = None
    surrogate: SurrogateData | None = None  # the survey, and the generations since
    evolution: Evolution | None = None
    chosen: list[tuple[str, list[int]]] = []  # of the finalists: the origin and the options of those that are trained


class CheckpointRecord(_Record):
    purpose: Purpose
    round: int
    divergences: int  # how often training had diverged before
    options: list[int] | None  # its recipe; None where that must be read from the weights
    file: str
    epochs: float
    steps: int = 0
    cut_short: bool


class PassRecord(_Record):
    """Of progressive narrowing."""

    work: float
    seconds: float = 0.0  # once it has ended
    rounds: int | None = None  # A time limit may allow fewer than its effort has.


class Snapshot(_Record):
    format: int = SNAPSHOT_FORMAT
    fingerprint: str = ""
    advances: int = 0  # rises whenever work is saved, which tells a scheduler that attempts are getting somewhere
    files: list[str] = []
    # Fixed at the first start:
    defaults: dict[str, Any] = {}  # the spec's fields that the user did not set
    revision: str | None = None  # of a model from the hub
    hardware: Hardware | None = None
    plan: dict[str, Any] = {}
    latency_table: dict[str, Any] | None = None
    target_cost: float | None = None  # that a target in milliseconds or bytes was measured to come to
    float_groups: list[str] | None = None  # those that int8 breaks
    # The work so far:
    seconds: float = 0.0
    time_limit_reached: bool = False
    warnings: list[str] = []
    history: list[dict[str, Any]] = []
    passes: list[PassRecord] = []
    searches: list[SearchRecord] = []
    checkpoints: list[CheckpointRecord] = []

    @field_validator("plan")
    @classmethod
    def _infinities(cls, plan: dict[str, Any]) -> dict[str, Any]:
        """They are written as text, and pydantic reads that back only into fields typed as floats."""
        return {name: math.inf if value == "Infinity" else value for name, value in plan.items()}


def read_snapshot(folder: Path) -> Snapshot | None:
    try:
        stored = json.loads((folder / SNAPSHOT).read_text(encoding="utf-8"))
        if stored["format"] <= SNAPSHOT_FORMAT:
            return _from_format_1(stored) if stored["format"] == 1 else Snapshot(**stored)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        raise SpecError(f"The snapshot in '{folder}' is damaged. Remove that folder to start afresh.") from None
    raise SpecError(f"The snapshot in '{folder}' was written by a newer evoprune. Upgrade this one.")


def _from_format_1(stored: dict[str, Any]) -> Snapshot:
    """Trained weights are kept. Searches are not, since they moved in another space."""
    checkpoints = []
    for name, step in stored["steps"].items():
        trained = re.fullmatch(r"round (\d+), training after (\d+) that diverged", name)
        if trained or name == "start":
            checkpoints.append(
                CheckpointRecord(
                    purpose="round" if trained else "start",
                    round=int(trained[1]) if trained else 1,
                    divergences=int(trained[2]) if trained else 0,
                    options=None,
                    file=step["weights"],
                    epochs=step["epochs"],
                    cut_short=step["hurried"],
                )
            )
    job = stored["job"]
    return Snapshot(
        format=1,
        fingerprint=stored["fingerprint"],
        advances=stored["advances"],
        files=stored["files"],
        hardware=Hardware(**job["fixed"]),
        plan={"search_share": 0.5},  # Its held-out rows stay the same.
        latency_table=job["fixed"]["timings"],
        seconds=job["seconds"],
        time_limit_reached=job["time_limit_reached"],
        checkpoints=checkpoints,
    )


class Snapshots:
    """Stages change `state`, and then call `save`. With no folder, nothing is written.

    `on_write` hears of each new snapshot, once it is on disk.
    """

    def __init__(self, folder: Path | None = None, on_write: Callable[[], None] = lambda: None) -> None:
        self._folder, self._on_write, self._written_at = folder, on_write, -math.inf
        self.state, self.resumed, self.migrated = Snapshot(), False, False
        self.before_write: Callable[[], None] = lambda: None

    def open(self, fingerprints: list[str]) -> None:
        """Take up the snapshot in the folder, if it has one of this job's fingerprints."""
        if self._folder is not None:
            found = read_snapshot(self._folder)
            if found and found.fingerprint in fingerprints:
                self.state, self.resumed, self.migrated = found, True, found.format < SNAPSHOT_FORMAT
                if self.migrated and found.fingerprint == fingerprints[0]:  # It names no confidence, and so had none.
                    self.state.defaults = {"confidence": 0.5}
            self.state.format, self.state.fingerprint = SNAPSHOT_FORMAT, fingerprints[0]

    def search(self, round_number: int, closing: bool = False) -> SearchRecord:
        """That search's record, which is new if it has not begun."""
        for record in self.state.searches:
            if (record.round, record.closing) == (round_number, closing):
                return record
        self.state.searches.append(SearchRecord(round=round_number, closing=closing))
        return self.state.searches[-1]

    def save(self, urgent: bool = False) -> None:
        """Unless it is `urgent`, this reaches the disk only if the last write was a second ago."""
        self.state.advances += 1
        if urgent or time.monotonic() - self._written_at >= _PERIOD_SECONDS:
            self.write()

    def keep(self, source: Path) -> str:
        """Copy a file in, for the next write. Returns its name, which no other file has had."""
        name = f"{secrets.token_hex(8)}.safetensors"
        self.state.files.append(name)
        self._replace(name, lambda path: shutil.copyfile(source, path))
        return name

    def path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / Path(name).name

    def write(self) -> None:
        if self._folder is not None:
            self.before_write()
            self._replace(SNAPSHOT, lambda path: path.write_text(self.state.model_dump_json(), encoding="utf-8"))
            self._written_at = time.monotonic()
            self._on_write()

    def _replace(self, name: str, write: Callable[[Path], Any]) -> None:
        if self._folder is None:
            return
        unfinished = self._folder / f"{name}.part"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write(unfinished)
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.replace(self._folder / name)
        except OSError as error:
            raise JobError(
                f"A snapshot could not be written ({error.strerror}). Free space, and run it again."
            ) from error
