"""The time limit. Wall-clock times are used, since deadlines travel between processes."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf

    def remaining(self) -> float:
        return self.at - time.time()

    def passed(self) -> bool:
        return self.remaining() <= 0

    def share(self, share: float) -> "Deadline":
        """The time by which this share of what remains will have gone."""
        return Deadline(time.time() + share * self.remaining())


class Clock:
    """Shares a job's time among its stages, and remembers whether the limit ever changed what was done."""

    def __init__(self, started: float, limit_seconds: float = math.inf) -> None:
        self.started, self.limit_seconds = started, limit_seconds
        self.intervened = False
        self.reserve_seconds = 0.0  # what export will need

    def elapsed(self) -> float:
        return time.time() - self.started

    def remaining(self) -> float:
        return self.limit_seconds - self.reserve_seconds - self.elapsed()

    def share(self, share: float) -> Deadline:
        """The time by which this share of what remains will have gone."""
        return Deadline(time.time() + share * self.remaining())

    def stops(self, deadline: Deadline, next_step_seconds: float = 0.0) -> bool:
        """Whether a stage must end rather than take its next step."""
        late = deadline.remaining() <= next_step_seconds
        self.intervened |= late
        return late
