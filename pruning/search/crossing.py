"""Finding where a row of ever smaller candidates leaves the budget."""

import math
from collections.abc import Callable

_GROWTH = 2.0  # Losses grow about as this power of the compression; only used to aim the next probes.


class Crossing:
    """Narrows down the last of `count` positions that is within budget, two probes at a time.

    `spacing` is the log of the cost ratio between neighbours. Probes stay between the last position that passed and
    the first miss after it. Losses are noisy, so a miss ahead of a pass is put down to chance.
    """

    def __init__(self, count: int, spacing: float) -> None:
        self._count, self._spacing = count, spacing
        self.spent: dict[int, float] = {}  # position -> the share of the budget that it spends

    @property
    def missed(self) -> int:
        return min((position for position in self.spent if position > self.passed), default=self._count)

    @property
    def passed(self) -> int:
        """-1 while none has."""
        return max((position for position, spent in self.spent.items() if spent <= 1), default=-1)

    def run(self, first: list[int], measure: Callable[[list[int]], list[float]], stop: Callable[[], bool]) -> int:
        probes = self._inside(first)
        while probes:
            self.spent |= zip(probes, measure(probes), strict=True)
            probes = self._inside(self._aim()) if self.missed - self.passed > 1 and not stop() else []
        return self.passed

    def _inside(self, positions: list[int]) -> list[int]:
        low, high = self.passed + 1, self.missed - 1
        return sorted({min(max(position, low), high) for position in positions}) if low <= high else []

    def _aim(self) -> list[int]:
        low, high = self.passed, self.missed
        if low in self.spent and high in self.spent:
            below, above = math.log(max(self.spent[low], 0.2)), math.log(min(self.spent[high], 20))
            guess, reach = low + (high - low) * -below / (above - below), (high - low) / 6
            margin = (high - low) / 5  # However wrong the guess, the bracket shrinks by this much.
            guess = min(max(guess, low + margin), high - margin)
        else:
            known, direction = (low, 1) if low in self.spent else (high, -1)
            distance = abs(math.log(min(max(self.spent[known], 0.15), 50))) / (_GROWTH * self._spacing)
            distance = max(distance, len(self.spent) ** 2 / 8, 1.5)
            guess, reach = known + direction * distance, distance / 3
        first = round(guess - max(reach, 0.5))
        first = min(max(first, low + 1), max(low + 1, high - 2))
        return [first, max(first + 1, round(guess + reach))]
