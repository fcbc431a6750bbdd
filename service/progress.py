"""How far a job has got, from its events."""

import math
import time
from typing import Any

from evoprune.pruning.compression.gains import GAINS
from evoprune.pruning.runtime.events import Event

# Where each phase begins and ends, in percent, by the time that they typically take.
_SPANS = {"check": (0, 5), "calibrate": (5, 12), "search": (12, 55), "verify": (55, 95), "export": (95, 100)}
_ROUND_SPANS = {"search": (0.0, 0.35), "retrain": (0.35, 1.0)}  # within one round
_ROUNDS_END = 85
_ESTIMATES_SHARE = 0.25  # of a search, before its first generation


def _smallest(gains: dict[float, str]) -> str:
    """A checkpoint's bytes are an estimate until its file is written."""
    gain = gains[min(gains)]
    return f"about {gain}" if gain.endswith(GAINS["bytes"]) else gain


class _Best:
    """The smallest model that nothing has ruled out: a verified one, else a round's, else the search's estimate."""

    def __init__(self) -> None:
        self._verified: dict[float, str] = {}  # this and the next: gains by cost
        self._recovered: dict[float, str] = {}
        self._estimate: str | None = None

    @property
    def words(self) -> str | None:
        if self._verified:
            return f"{_smallest(self._verified)}, verified"
        if self._recovered:
            return f"{_smallest(self._recovered)}, not yet verified"
        return self._estimate and f"about {self._estimate}, not yet verified"

    def note(self, event: Event) -> None:
        data = event.data
        if event.kind == "generation":
            self._estimate = data["gain"]
        elif event.kind in ("round", "rung"):  # A real checkpoint has taken the estimate's place.
            self._estimate = None
        if event.kind == "round" and data["status"] == "recovered":
            self._recovered[data["cost"]] = data["gain"]
        elif event.kind == "rung" and data["within_budget"]:
            self._verified[data["cost"]] = data["gain"]
        elif event.kind == "rung":
            self._recovered = {cost: gain for cost, gain in self._recovered.items() if cost > data["cost"]}


class Progress:
    def __init__(self, limit_seconds: float = math.inf) -> None:
        self._limit_seconds, self._started = limit_seconds, time.monotonic()
        self._percent, self._retraining, self._best = 0.0, False, _Best()
        self._first_generation: tuple[int, float] | None = None  # of this search that was heard, and when
        self._fields: dict[str, Any] = {"generation": 0, "best": None}

    def after(self, event: Event) -> dict[str, Any]:
        """A job's `progress`, once this event has happened."""
        self._retraining |= event.kind == "phase" and "round" in event.data
        if event.kind != "warning":
            self._percent = max(self._percent, self._position(event))
        if event.kind == "generation":
            self._fields |= {"generation": event.generation, **event.data}
        self._best.note(event)
        self._fields["best"] = self._best.words
        return self._fields | {"done": round(self._percent / 100, 4), "seconds_left": self._seconds_left(event)}

    def at_end(self, best: str | None, outcome: str) -> dict[str, Any]:
        return self._fields | {"best": best, "outcome": outcome, "done": 1.0, "seconds_left": 0}

    def _position(self, event: Event) -> float:
        start, end = self._span(event)
        if event.generation:
            done = _ESTIMATES_SHARE + (1 - _ESTIMATES_SHARE) * event.generation / event.data["generations"]
            return start + (end - start) * done
        if event.kind in ("training", "round"):
            return start + (end - start) * event.data.get("done", 1)
        if event.kind in ("rung", "estimate"):  # Their number is not known, so each covers a part of what is left.
            end = end if event.kind == "rung" else start + _ESTIMATES_SHARE * (end - start)
            return 0.75 * max(self._percent, start) + 0.25 * end
        return start

    def _span(self, event: Event) -> tuple[float, float]:
        # A client that follows a job hears the first phases again with each attempt.
        if not self._retraining or event.phase in ("check", "calibrate", "export"):
            return _SPANS[event.phase]
        if event.phase == "verify":
            return _ROUNDS_END, _SPANS["verify"][1]
        first = _SPANS["search"][0]
        width = (_ROUNDS_END - first) / event.data["rounds"]
        start, end = (first + width * (event.data["round"] - 1 + each) for each in _ROUND_SPANS[event.phase])
        return start, end

    def _seconds_left(self, event: Event) -> int | None:
        """In proportion to the time so far, but no less than the generations to come would take."""
        now = time.monotonic()
        if self._percent <= _SPANS["search"][0]:
            return None
        left = (now - self._started) * (100 - self._percent) / self._percent
        if not event.generation:
            self._first_generation = None
        else:
            first, since = self._first_generation = self._first_generation or (event.generation, now)
            pace = (now - since) / max(event.generation - first, 1)
            left = max(left, pace * (event.data["generations"] - event.generation))
        return math.ceil(max(min(left, self._limit_seconds - (now - self._started)), 0))
