"""What a job says while it runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Phase = Literal["check", "calibrate", "search", "retrain", "verify", "export"]
Kind = Literal["phase", "estimate", "generation", "training", "round", "rung", "warning", "status"]


@dataclass(frozen=True)
class Event:
    phase: Phase
    kind: Kind
    message: str
    generation: int | None = None
    data: dict[str, Any] = field(default_factory=dict)  # plain JSON


Listener = Callable[[Event], None]


def plain(value: Any) -> Any:
    """The value as strict JSON can hold it: NaN and infinities become None, and unknown objects their repr."""
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else repr(value)


def round_event(number: int, rounds: int, phase: Phase, kind: Kind, message: str, data: dict[str, Any]) -> Event:
    return Event(
        phase, kind, f"Round {number} of {rounds}: {message}", data=plain({"round": number, "rounds": rounds} | data)
    )
