"""Modules that run only with another `forward` once they are narrowed, and the settings that load.py makes it from."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.models.tensors import Attributes, own_forward

Settings = dict[str, Any]


@dataclass(frozen=True)
class Attention:
    """A call of torch's multi_head_attention_forward, which wants its heads to add up to its input's width."""

    path: str  # of the module that makes it
    weights: tuple[str, ...]
    output: str  # the last of those
    heads: int

    def settings(self, before: Settings | None, columns: Tensor | None) -> Settings:
        """`columns` is a mask of what the last weight keeps of its inputs."""
        settings = before or {"kind": "attention", "heads": self.heads, "kept": list(range(self.heads))}
        if columns is None:
            return settings
        stays = columns.view(self.heads, -1)[:, 0].tolist()
        return settings | {"kept": [head for head, kept in zip(settings["kept"], stays, strict=True) if kept]}


@dataclass(frozen=True)
class View:
    """A call of `view` or its like."""

    path: str  # of the module that makes it
    before: tuple[int, ...]
    written: tuple[int, ...]
    after: tuple[int, ...]

    def rewrite(self, axis: int, loose: bool) -> "Rewrite | None":
        """How the size of that axis of the result follows from the input's shape, if it does.

        A `loose` one also sets its neighbours, whatever they are given as: `width // heads` is no head size once cut.
        """
        # Where the axes so far hold equally many elements on both sides, the view splits into independent parts.
        edges = [
            (made, read)
            for made in range(len(self.after) + 1)
            for read in range(len(self.before) + 1)
            if math.prod(self.after[:made]) == math.prod(self.before[:read])
        ]
        first, start = max(edge for edge in edges if edge[0] <= axis)
        last, stop = min(edge for edge in edges if edge[0] > axis)
        if not loose and self.written[axis] == -1:
            return None
        if first == 0 and last > 1 and (loose or -1 in self.written[:last]):  # The batch's size is not a constant.
            return None
        sizes = tuple(-1 if each == axis else self.after[each] for each in range(first, last))
        ranks = len(self.before), len(self.after)
        return Rewrite(self.path, ranks, None if loose else self.written[axis], (start, stop), first, sizes)


@dataclass(frozen=True)
class Rewrite:
    """One of the `views` that `_Views` in standalone.py describes."""

    path: str
    ranks: tuple[int, int]
    written: int | None
    reads: tuple[int, int]
    first: int
    sizes: tuple[int, ...]

    def settings(self, before: Settings | None) -> Settings:
        own = {
            key: list(each) if isinstance(each, tuple) else each for key, each in vars(self).items() if key != "path"
        }
        views = before.get("views", []) if before else []
        if own not in views:  # A loose one is right wherever another would be, so it goes first.
            views = [own, *views] if self.written is None else [*views, own]
        return {"kind": "views", "views": views}


@dataclass(frozen=True)
class FirstState:
    """A recurrent layer that is given a first state of a written size, as in `torch.zeros(2, batch, 128)`."""

    path: str

    def settings(self, before: Settings | None) -> Settings:
        return {"kind": "recurrent"}


Replacement = Attention | Rewrite | FirstState


def own_forwards(model: nn.Module, replacements: Iterable[Replacement]) -> Attributes:
    """What those modules have in the dense model: None, unless an earlier job narrowed it."""
    return {_attribute(each): own_forward(model, each.path) for each in replacements}


def replaced_forwards(
    own: Attributes, replacements: Iterable[Replacement], mask_of: Callable[[Axis], Tensor | None]
) -> Attributes:
    forwards = dict(own)
    for each in dict.fromkeys(replacements):
        name = _attribute(each)
        if isinstance(each, Attention):
            forwards[name] = each.settings(own[name], mask_of((each.output, 1)))
        else:
            forwards[name] = each.settings(forwards[name])
    return forwards


def _attribute(replacement: Replacement) -> str:
    return f"{replacement.path}.forward".lstrip(".")
