"""Rates that a user gives, to be built with no search."""

from contextlib import suppress
from typing import Any

from evoprune.pruning.spec.errors import SpecError


def rates_in(document: Any) -> dict[str, float]:
    """Each group's rate, from a map of them, a point of a report's frontier, or a whole report's result."""
    document = _unwrapped(document)
    if isinstance(document, dict) and isinstance(document.get("rates"), dict):
        document = document["rates"]
    elif isinstance(document, dict) and isinstance(groups := document.get("groups"), list):
        document = {str(each.get("name")): each.get("rate") for each in groups if isinstance(each, dict)}
    if not isinstance(document, dict) or not document or isinstance(document.get("frontier"), list):
        raise SpecError('needs one point of a report\'s frontier, or a map such as {"fc.weight": 0.9}.')
    return {str(name): _rate(name, rate) for name, rate in document.items()}


def trunk_in(document: Any) -> dict[str, float] | None:
    """The rates of the rung that a point, or a report's result, was cut from."""
    trunk = document.get("trunk") if isinstance(document := _unwrapped(document), dict) else None
    return rates_in({"rates": trunk}) if isinstance(trunk, dict) else None


def _unwrapped(document: Any) -> Any:
    return document[0] if isinstance(document, list) and len(document) == 1 else document


def _rate(name: Any, rate: Any) -> float:
    with suppress(ValueError):
        rate = float(rate) if isinstance(rate, str) else rate
    if type(rate) not in (int, float) or not 0 <= rate < 1:
        raise SpecError(
            f"gives {ascii(rate)[:40]} for '{str(name)[:200]}'. A rate is the fraction removed: from 0 to below 1."
        )
    return float(rate)
