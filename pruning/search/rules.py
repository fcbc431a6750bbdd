"""Rules: ways to share a cost among the groups that need no search."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from evoprune.pruning.search.loop import SearchContext
from evoprune.pruning.tasks.scores import Array

Rule = Callable[[float], Array]  # from a cost to a point


class Rules(ABC):
    names: tuple[str, ...]  # of the fixed ones, the likeliest first

    @abstractmethod
    def point(self, rule: str, cost: float) -> Array: ...

    @abstractmethod
    def informed(self, context: SearchContext) -> list[Rule]:
        """The search's own first guesses, if any, from what each group does to the outputs. The likeliest first."""
