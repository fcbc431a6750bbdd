"""The space that is searched. A point holds, for each decision, the log of the share that it keeps.

Some decisions can keep any amount (of single weights), and others have a few listed options (widths, a pattern). For
those a point stands for the nearest option, and where it lies between two decides which decision gives way first.
A *switch* keeps all or nothing of a block. The decisions inside a block that is off are *idle*.
A *precision* is a number of bits. Like a switch, it stays as it is when a point is scaled to another cost.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from evoprune.pruning.compression.base import Decision, Options, Recipe, Rule
from evoprune.pruning.compression.composition import COST_DIGITS, Compression
from evoprune.pruning.spec.errors import SpecError, listing, suggest
from evoprune.pruning.spec.job import HIGHEST_RATE, JobSpec
from evoprune.pruning.spec.quantities import FLOAT_BITS, parse_target
from evoprune.pruning.tasks.scores import Array

# Candidates' amounts lie on a grid, 12% apart, so that a layer refitted for one candidate serves many others.
GRID = math.log(2) / 6
_JITTER = 0.02
_TINY = 1e-9
Mask = NDArray[np.bool_]  # over the decisions


class Space:
    def __init__(self, compression: Compression, bounds: tuple[float, float], most: Options | None = None) -> None:
        """`bounds` are on every rate. `most` is what the checkpoint that the search starts from has left."""
        self.compression, decisions = compression, compression.decisions
        self.names = [decision.name for decision in decisions]
        self._sizes = np.array([decision.size for decision in decisions], float)
        self.precisions = np.array([decision.is_precision for decision in decisions])
        limits = [each.options[-1] if each.is_precision or not most else most[i] for i, each in enumerate(decisions)]
        allowed = [_allowed(decision, bounds, limit) for decision, limit in zip(decisions, limits, strict=True)]
        self._least, self._most = (np.array([options[end] for options in allowed], float) for end in (0, -1))
        self._ranged = np.array([isinstance(options, range) for options in allowed])
        self.is_smooth = bool(self._ranged.all())
        self.switches = np.array([decision.is_switch for decision in decisions])
        self.inside = np.array([[_holds(outer, inner) for inner in decisions] for outer in decisions])

        # [decisions, options], padded: the listed options, their logs, and the borders between them
        self.listed = [[] if isinstance(options, range) else list(options) for options in allowed]
        width = max(2, *map(len, self.listed))
        self._options = np.array(
            [each + [most] * (width - len(each)) for each, most in zip(self.listed, self._most, strict=True)]
        )
        self._logs = self._log_shares(self._options)
        self._borders = np.where(np.diff(self._options) > 0, (self._logs[:, 1:] + self._logs[:, :-1]) / 2, np.inf)
        self.low = np.where(self._ranged, np.log(np.maximum(self._least, 0.5) / self._sizes), self._logs[:, 0])
        self.high = self._logs[:, -1]

        self._cost_of = lru_cache(1 << 14)(compression.cost)
        self._shares_of = lru_cache(256)(self._shares)
        self.most_cost = self.cost(self.high)
        # Timings are noisy, and int8 may be slower than float.
        self.least_cost = min(self.cost(self.low), self.cost(self.with_bits(self.low, FLOAT_BITS)), self.most_cost)
        # From here on, a lower cost is meant to come from pruning.
        quantized = self.with_bits(self.high, np.array(most) if most else 8)
        self.unpruned_cost = min(self.cost(quantized), self.most_cost)

    def check(self, spec: JobSpec) -> None:
        """Raises SpecError unless the spec can be satisfied here."""
        dense_cost = self.compression.dense_cost
        if spec.initial_rate is not None:
            self.named_rates(spec.initial_rate, np.zeros(len(self.names)), "initial_rate")
        if spec.bounds and self.least_cost >= dense_cost and not (self.is_smooth or self.precisions.any()):
            raise SpecError(
                f"no group can take a rate above 0 and up to {spec.bounds[1]:g}. Widen them.", field="bounds"
            )
        if (
            spec.target
            and not (spec.target_ms or spec.target_bytes)
            and parse_target(spec.target).cost(dense_cost) * (1 + 1e-12) + 1e-6 < self.least_cost
        ):
            causes = [compressor.limit for compressor in self.compression.compressors]
            if spec.minimize == "latency":
                causes.append("part of the time does not depend on them")
            raise SpecError(
                f"{spec.target} is out of reach. At most {dense_cost / self.least_cost:.4g}x is possible, "
                f"since {' and '.join(causes)}, within bounds. Lower the target or widen the bounds.",
                field="target",
            )

    def named_rates(self, given: float | dict[str, float], default: Array, field: str) -> Array:
        """That field's rates, by decision. Those that a map leaves out get `default`."""
        if not isinstance(given, dict):
            return np.where(self.precisions, default, given)
        for name in given:
            if name not in self.names:
                raise SpecError(
                    f"'{name}' is not a group.{suggest(name, self.names)} "
                    f"The groups are {listing(self.names)}. They depend on structure and groups.",
                    field=field,
                )
        return np.array([given.get(name, rate) for name, rate in zip(self.names, default, strict=True)])

    def point(self, rates: Sequence[float] | Array) -> Array:
        return self.clip(np.log(np.maximum(1 - np.asarray(rates), 1e-300)))

    def clip(self, point: Array) -> Array:
        return np.minimum(np.maximum(point, self.low), self.high)

    def with_bits(self, point: Array, bits: Array | int) -> Array:
        """The point with each precision at the option that is nearest to those bits, which may be by decision."""
        return np.where(self.precisions, self.snap(np.log(np.maximum(bits, 1) / self._sizes)), point)

    def snap(self, point: Array) -> Array:
        """The nearest point of the grid, or the nearest options."""
        on_grid = np.where(point >= self.high, self.high, self.clip(np.round(point / GRID) * GRID))
        return np.where(self._ranged, on_grid, self._picked(self._logs, point))

    def cost(self, point: Array) -> float:
        return self._price(self._amounts(point))

    def shares(self, point: Array) -> Array:
        """How much of the cost each decision could still give up, in any unit."""
        return self._shares_of(tuple(self._amounts(point).tolist()))

    def is_off(self, point: Array) -> Mask:
        return self.switches & (self._picked(self._options, point) == 0)

    def idle(self, point: Array) -> Mask:
        return self.is_off(point) @ self.inside

    def can_move(self, point: Array) -> Mask:
        return (self._least < self._most) & ~self.idle(point)

    def recipe(self, point: Array) -> Recipe:
        return self._recipe(self._amounts(point).round())

    def recipe_at(self, point: Array, cost: float) -> Recipe:
        """The point rescaled to as near below `cost` as can be, or as near as the bounds allow."""
        exact = self._amounts(self.rescale(point, cost))
        amounts = np.clip(np.floor(exact + 1e-6), self._least, self._most)
        # Those that were rounded down furthest get one back, for as long as the cost allows.
        order = [each for each in np.argsort(amounts - exact, kind="stable") if amounts[each] < exact[each]]

        def raised(count: int) -> Array:
            return amounts + np.isin(np.arange(len(amounts)), order[:count])

        count = bisect_left(range(1, len(order) + 1), True, key=lambda n: self._price(raised(n)) > cost + 1e-6)
        return self._recipe(raised(count))

    def rescale(self, point: Array, cost: float) -> Array:
        """Multiply all shares by one factor, within the bounds, to come as near below `cost` as can be.

        Blocks and bits stay as they are, unless the other decisions cannot make up the difference.
        """
        point, scaled = self._with_fewer_blocks(point, cost), ~self.switches & ~self.precisions
        point = self._scaled(point, scaled, cost)
        if self.precisions.any():
            is_unpruned = (self._amounts(point) >= self._most)[~self.precisions].all()
            if is_unpruned or self.cost(point) > cost * (1 + 1e-12):
                point, scaled = self._scaled(point, self.precisions, cost), scaled | self.precisions
        point = np.where(self._ranged, self.clip(point), point)
        # What is left of the cost goes to the listed decisions that are nearest to their next option.
        may_rise = (scaled | self.switches) & ~self.idle(point)
        borders = np.where((self._borders >= point[:, None]) & may_rise[:, None], self._borders, np.inf).min(1)
        for index in np.argsort(borders - point, kind="stable")[: np.isfinite(borders).sum()]:
            raised = point.copy()
            raised[index] = borders[index] + _TINY
            if self.cost(raised) <= cost * (1 + 1e-12):
                point = raised
        return point

    def rule_at(self, rule: Rule, top: Array, cost: float) -> Array:
        """With the bits of `top`."""
        bits = top * self.precisions
        strength = -self._last_within(lambda weakness: rule(-weakness) + bits, -1.0, 0.0, cost)
        return self.rescale(rule(strength) + bits, cost)

    def moved(self, point: Array, indices: Sequence[int], moves: Array, random: np.random.Generator) -> Array:
        """The point with those decisions moved, each by at least one step of the grid or one option."""
        child, picks = self.snap(point), self._picks(point)
        for index, move in zip(indices, moves, strict=True):
            if self._ranged[index]:
                child[index] += np.sign(move) * math.ceil(abs(move) / GRID) * GRID
                continue
            logs, pick = self._logs[index], picks[index]
            if self.switches[index]:
                child[index] = logs[1 - pick]
            elif pick == 0 or (move > 0 and logs[pick] < self.high[index]):
                child[index] = max(logs[pick] + abs(move), logs[pick + 1])
            else:
                child[index] = min(logs[pick] - abs(move), logs[pick - 1])
        if self.is_smooth:
            return self.clip(child)
        # The others are shaken a little, so that it is not always the same one that gives way.
        return self.clip(child) + _JITTER * random.standard_normal(len(child))

    def with_option(self, point: Array, index: int, pick: int) -> Array:
        """The point with that decision at its listed option of that place."""
        point = point.copy()
        point[index] = self._logs[index, pick]
        return point

    def _scaled(self, point: Array, scaled: Mask, cost: float) -> Array:
        if not scaled.any():
            return point
        least, most = float((self.low - point)[scaled].min()), float((self.high - point)[scaled].max())
        return point + scaled * self._last_within(lambda shift: point + scaled * shift, least, most, cost)

    def _with_fewer_blocks(self, point: Array, cost: float) -> Array:
        """Without as many as must go for the cost to be within reach, the lowest in the point first."""
        for index in np.argsort(point, kind="stable") if self.switches.any() else ():
            if self.switches[index] and not self.is_off(point)[index]:
                if self.cost(np.where(self.switches | self.precisions, point, self.low)) <= cost * (1 + 1e-12):
                    break
                point = point.copy()
                point[index] += self.low[index] - self.high[index]  # They return in the opposite order.
                point[index] = min(point[index], self._borders[index, 0] - _TINY)
        return point

    def _log_shares(self, options: Array) -> Array:
        """Keeping nothing has no log, so it stands at half the least that can be kept."""
        least = np.where(options > 0, options, self._sizes[:, None]).min(1, keepdims=True)
        return np.log(np.maximum(options, least / 2) / self._sizes[:, None])

    def _picks(self, point: Array) -> NDArray[np.int64]:
        return (self._borders < point[:, None]).sum(1)

    def _picked(self, table: Array, point: Array) -> Array:
        return table[np.arange(len(point)), self._picks(point)]

    def _amounts(self, point: Array) -> Array:
        """What each decision keeps. An amount from a range is not rounded, so that the cost is smooth in it."""
        amounts = np.minimum(np.maximum(self._sizes * np.exp(np.minimum(point, 0)), self._least), self._most)
        return amounts if self.is_smooth else np.where(self._ranged, amounts, self._picked(self._options, point))

    def _price(self, amounts: Array) -> float:
        cost = self._cost_of(tuple(amounts.tolist()))
        return cost if self.is_smooth else round(cost, COST_DIGITS)  # As a recipe's is, so that the two compare.

    def _recipe(self, amounts: Array) -> Recipe:
        return self.compression.recipe(tuple(int(each) for each in amounts))

    def _shares(self, amounts: tuple[float, ...]) -> Array:
        cost, floors = self._cost_of(amounts), np.where(self._ranged, 0, self._least)
        lowered = [np.where(np.arange(len(amounts)) == index, floors, amounts) for index in range(len(amounts))]
        shares = np.maximum([cost - self._price(each) for each in lowered], _TINY)
        return np.where(self._ranged, shares, shares + 0.2 * cost / len(shares))  # One at its least can still rise.

    def _last_within(self, point_at: Callable[[float], Array], low: float, high: float, cost: float) -> float:
        """The highest argument at which the point costs at most `cost`, or else `low`. The cost rises with it."""

        def excess(argument: float) -> float:
            return math.log(max(self.cost(point_at(argument)), _TINY) / (cost * (1 + 1e-12)))

        if excess(low) >= 0:
            return low
        if excess(high) <= 0:
            return high
        # Where options are listed the cost has steps, and the root may be on either side of one.
        root = brentq(excess, low, high, xtol=_TINY / 4, maxiter=200)
        return root if excess(root) <= 0 else root - _TINY


def _holds(outer: Decision, inner: Decision) -> bool:
    return outer.is_switch and inner is not outer and set(inner.weights) <= set(outer.weights)


def _allowed(decision: Decision, bounds: tuple[float, float], limit: int) -> Sequence[int]:
    options, (lowest, highest) = decision.options, bounds
    if decision.is_precision or decision.is_switch:  # Only bounds that allow no pruning at all keep the blocks.
        lowest, highest = 0.0, 1.0 if highest or decision.is_precision else 0.0
    if isinstance(options, range):
        most = min(max(math.floor(decision.size * (1 - lowest) + _TINY), options[0]), max(limit, options[0]))
        return range(min(max(math.ceil(decision.size * (1 - highest) - _TINY), options[0]), most), most + 1)
    possible = [option for option in options if option <= limit] or [options[0]]
    rates = [min(decision.rate(option), HIGHEST_RATE) for option in possible]
    within = [option for option, rate in zip(possible, rates, strict=True) if lowest - _TINY <= rate <= highest + _TINY]
    if not within and rates[-1] < lowest:
        raise SpecError(f"{decision.name} can take no rate from {lowest:g} to {highest:g}. Widen them.", field="bounds")
    return within or possible[-1:]
