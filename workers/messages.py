"""What passes between a pool and its member processes, beside calls and their answers."""

from dataclasses import dataclass

WORKLOAD_FILE = "workload.pt"


@dataclass(frozen=True)
class Partway:
    """Sent in place of an answer by a call that is still running."""

    done: float
