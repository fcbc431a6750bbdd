"""Where a job's time went, how much of it each device was at work, and how much memory each took."""

import time
from collections import defaultdict
from typing import Any

import numpy as np

from evoprune.pruning.runtime.accelerators import peak_bytes
from evoprune.pruning.runtime.events import Phase
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.replica import Replica


class Usage:
    """Of this attempt alone. A phase that recurs, as in rounds, is summed."""

    def __init__(self, pool: Pool[Any], started: float) -> None:
        self._pool = pool
        self._phase: Phase = "check"
        self._last = np.array([started, *pool.busy_seconds])
        self._seconds = defaultdict[Phase, Any](float)  # by the clock, and then at work for each device

    def enter(self, phase: Phase) -> None:
        if phase != self._phase:
            self._account()
            self._phase = phase

    def figures(self) -> dict[str, Any]:
        """The report's `usage`."""
        self._account()
        phases = {
            phase: {"seconds": float(seconds), "busy": (np.array(busy) / seconds).clip(0, 1).tolist()}
            for phase, (seconds, *busy) in self._seconds.items()
            if seconds > 0
        }
        peaks, teams = zip(*self._pool.run_on_all(_own_figures), strict=True)
        return {"phases": phases, "peak_device_bytes": list(peaks), "trained_in_teams": any(teams)}

    def _account(self) -> None:
        now = np.array([time.time(), *self._pool.busy_seconds])
        self._seconds[self._phase] += now - self._last
        self._last = now


def _own_figures(replica: Replica) -> tuple[int | None, bool]:
    return peak_bytes(replica.worker.device), bool(replica.worker.last_team)
