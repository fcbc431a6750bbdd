"""Budgets, targets and durations as people write them. Case does not matter, nor do spaces outside a number."""

import math
import re
from dataclasses import dataclass

from evoprune.pruning.spec.errors import SpecError, suggest
from evoprune.pruning.spec.metrics import KL, METRICS, OUTPUT_ERROR, metric_named, spelled

_AMOUNT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)([a-z%]*)")
_BROKEN_NUMBER = re.compile(r"[\d.]\s+(?:[\d.]|e\s*[+-]?\s*\d)|\d,\s*\d")
_BUDGET_UNITS = {"%": "%", "percent": "%", "abs": "abs"} | dict.fromkeys(("pt", "pts", "point", "points", "pp"), "pt")
_SECONDS = (
    dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1)
    | dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60)
    | dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600)
    | dict.fromkeys(("d", "day", "days"), 86400)
)
_MILLISECONDS = {"ms": 1.0, "msec": 1.0, "us": 1e-3, "s": 1e3, "sec": 1e3}
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmg", 1)
    for infix, base in (("", 1000), ("i", 1024))
}
FLOAT_BITS = 32  # stands for weights that keep their dtype, whichever that is
EFFORTS = {"quick": 0.2, "normal": 1.0, "thorough": 5.0, "max": math.inf}  # the work of each, over that of normal


@dataclass(frozen=True)
class Budget:
    metric: str
    amount: float
    unit: str  # "pt", "%" or "abs"

    def __str__(self) -> str:
        return f"{self.metric}:{self.amount:.12g}{self.unit}"

    def allowed(self, dense: float) -> float:
        """How much of the metric, in its own units, may be lost from the dense model's value."""
        if self.unit == "%":  # An output's error is a share already.
            return self.amount / 100 if self.metric == OUTPUT_ERROR else abs(dense) * self.amount / 100
        return self.amount * ((metric_named(self.metric).point or 1.0) if self.unit == "pt" else 1.0)

    @property
    def allows_everything(self) -> bool:
        """Whether even a fall from the metric's best value to its worst is within it."""
        extent = metric_named(self.metric).extent
        return extent is not None and self.allowed(extent[1]) >= extent[1] - extent[0]

    def in_unit(self, lost: float, dense: float) -> float:
        """A loss in the metric's own units, as an amount of this budget's unit. A share of nothing is 0."""
        one = Budget(self.metric, 1.0, self.unit).allowed(dense)
        return lost / one if one else 0.0


def _squeeze(text: str) -> str:
    """In lower case and without spaces. One within a number is refused: `0 5` may be 0.5, and would become 5."""
    if _BROKEN_NUMBER.search(text.lower()):
        raise SpecError(f"'{text}' has a space or a comma within a number. Write it in one piece, as in 0.5 or 1500.")
    return "".join(text.lower().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").split())


def _amount(text: str) -> tuple[float, str] | None:
    match = _AMOUNT.fullmatch(text)
    return (float(match[1]), match[2]) if match and math.isfinite(float(match[1])) else None


def parse_budget(text: str) -> Budget:
    word, _, rest = _squeeze(text).rpartition(":")
    parsed = _amount(rest)
    if not word or parsed is None:
        raise SpecError(f"'{text}' needs a metric, an amount and a unit, as in accuracy:1pt or perplexity:5%.")
    if re.search(r":[\d.]", word):
        raise SpecError(f"'{text}' is more than one budget. Put commas between them, as in accuracy:1pt,loss:5%.")
    metric = spelled(word)
    if metric is None:
        raise SpecError(f"'{text}' names an unknown metric.{suggest(word, METRICS)} Known: {', '.join(METRICS)}.")
    amount, unit = parsed
    absolute = "pt" if metric_named(metric).point else "abs"
    if metric == KL and unit != "abs":
        raise SpecError(f"'{text}' needs the unit abs, as in kl:0.05abs: the dense model's own KL divergence is 0.")
    if unit not in _BUDGET_UNITS or (_BUDGET_UNITS[unit] == "pt" and absolute == "abs"):
        instead = f" other than '{unit}'" if unit else ""
        raise SpecError(
            f"'{text}' needs a unit{instead}: write {metric}:{amount:g}{absolute} for an absolute loss, "
            f"or {metric}:{amount:g}% for one relative to the dense model."
        )
    if rest.startswith("-"):
        raise SpecError(f"'{text}' is negative. A budget is the loss that you accept: zero or more.")
    return Budget(metric, amount, _BUDGET_UNITS[unit])


@dataclass(frozen=True)
class Target:
    """One of the three."""

    share: float | None = None  # of the prunable part's cost, that may remain
    milliseconds: float | None = None  # that the whole model may take for one batch
    size_bytes: int | None = None  # of the packed file

    def cost(self, dense_cost: float) -> float:
        return self.milliseconds or self.size_bytes or dense_cost * (self.share or 1.0)


def parse_target(text: str) -> Target:
    plain = _squeeze(text).replace("\N{MULTIPLICATION SIGN}", "x")
    amount, unit = _amount(re.sub("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]", "u", plain)) or (0.0, "")
    if unit == "%" and 0 < amount < 100:
        return Target(share=1 - amount / 100)
    if unit == "x" and amount > 1:
        return Target(share=1 / amount)
    if unit in _MILLISECONDS and amount > 0:
        return Target(milliseconds=amount * _MILLISECONDS[unit])
    if unit in _BYTES and 1 <= amount * _BYTES[unit] < 2**63:
        return Target(size_bytes=math.floor(round(amount * _BYTES[unit], 6)))
    raise SpecError(
        f"'{text}' needs a unit and a real cut: a share below 100%, as in 50%, a factor, as in 10x, a time, as in "
        "5ms, or a size, as in 200kB."
    )


def parse_percent(text: str) -> float:
    amount, unit = _amount(_squeeze(text)) or (0.0, "")
    if unit != "%" or amount <= 0:
        raise SpecError(f"'{text}' needs a positive amount and a percent sign, as in 10%.")
    return amount / 100


def parse_duration(text: str) -> float:
    """Seconds, from `90s`, `10m` or `1h30m`."""
    parts = [_amount(part) for part in re.split(r"(?<=[a-z])(?=[\d.])", _squeeze(text))]
    if any(part is None or part[1] not in _SECONDS or part[0] <= 0 for part in parts):
        raise SpecError(f"'{text}' needs a positive amount and a unit, as in 90s, 10m or 1h30m.")
    return sum(part[0] * _SECONDS[part[1]] for part in parts if part)
