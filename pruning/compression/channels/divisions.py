"""Operations that divide or reorder channels by their number, as `chunk`, `x[:, ::2]` and a channel shuffle do.

In a narrower model the boundaries move, so that channels land in other pieces, unless every piece loses alike.
"""

import math

from torch import Tensor

from evoprune.pruning.compression.channels.labels import Sought, Step, numbers, of_layers

_SPLITS = ("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")
_VIEWS = ("view", "unsafe_view", "reshape_alias")


def note_division(step: Step, result: Tensor) -> None:
    """If the step is one. `result` has the labels of its first output."""
    pieces = _of_view(step.first(), result) if step.name in _VIEWS else _of_axis(step)
    if pieces is None or not of_layers(pieces):
        return
    step.labels.divisions.append((numbers(pieces.unique()), step.name))
    if step.labels.sought is Sought.PIECES:
        step.labels.merge(pieces, [0])


def _of_view(before: Tensor, after: Tensor) -> Tensor | None:
    """[pieces, channels], if it spreads them over more axes. The longest is taken for the one that may shrink."""
    if after.squeeze().dim() <= before.squeeze().dim():
        return None
    longest = max(reversed(range(after.dim())), key=after.size)
    return after.movedim(longest, -1).flatten(0, -2)


def _of_axis(step: Step) -> Tensor | None:
    """[pieces, ...]: the labels, with those that must go together along the first axis."""
    given = step.given
    if step.name in (*_SPLITS, "slice"):
        axis = given.get("dim", 0)
    elif step.name == "roll" and len(given.get("dims", ())) == 1:
        axis = given["dims"][0]
    elif step.name == "channel_shuffle":
        axis = 1
    else:
        return None
    labels = step.first().movedim(axis, 0)
    size = len(labels)
    if size == 1:
        return None
    if step.name == "slice":
        start, stop, stride = slice(given.get("start"), given.get("end"), given.get("step")).indices(size)
        if stride > 1 and size % stride == 0:
            return labels.unflatten(0, (-1, stride)).transpose(0, 1)
        edges = [start, stop]
    elif step.name == "roll":
        edges = given["shifts"]
    elif step.name == "channel_shuffle":
        edges = [size // given["groups"]]
    else:
        edges = [each.shape[axis] for each in step.outputs]
    width = math.gcd(size, *edges)
    return labels.unflatten(0, (-1, width)) if width < size else None
