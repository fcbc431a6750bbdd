"""The hidden states that a student learns beside the outputs. They say far more than a classifier's few scores."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evoprune.pruning.models.tensors import stacks_of, tensors_in

States = dict[str, Tensor]  # by the path of the module that gave them
_STATES_PER_STACK = 2  # Each takes memory for every token that the teacher has seen.


def watched_modules(model: nn.Module) -> list[str]:
    """In each stack of like layers, the middle one and the last."""
    paths = []
    for path, stack in stacks_of(model).items():
        ends = {round(len(stack) * (1 + place) / _STATES_PER_STACK) for place in range(_STATES_PER_STACK)}
        paths += [f"{path}.{end - 1}" for end in sorted(ends) if end]
    return paths


@contextmanager
def watching(model: nn.Module, paths: list[str]) -> Iterator[States]:
    """For one forward pass."""
    states: States = {}

    def note(path: str, module: nn.Module, args: Any, output: Any) -> None:
        for state in tensors_in(output)[:1]:
            if state.is_floating_point() and state.dim() > 1:
                states[path] = state.clone()  # What follows may change it in place.

    with ExitStack() as hooks:
        for path in paths:
            hooks.enter_context(model.get_submodule(path).register_forward_hook(partial(note, path)))
        yield states


def kept_of_streams(masks: list[Tensor]) -> dict[tuple[int, int], Tensor]:
    """The indices that are left of a width, by its dense size and its new one. There is a mask for each axis.

    Where two widths have the same sizes, the residual stream is the one that lies along more axes.
    """
    counts = Counter(tuple(mask.tolist()) for mask in masks if not mask.all())
    return {(len(mask), sum(mask)): torch.tensor(mask).nonzero().flatten() for mask, _ in counts.most_common()[::-1]}


def state_loss(student: States, teacher: States, kept: dict[tuple[int, int], Tensor]) -> Tensor | float:
    """The mean squared error over the teacher's variance, on the channels that are `kept`."""
    errors = []
    for path, state in student.items():
        wanted = teacher.get(path)
        if wanted is None or wanted.dim() != state.dim():
            continue
        for axis, sizes in enumerate(zip(wanted.shape, state.shape, strict=True)):
            if sizes in kept:
                wanted = wanted.index_select(axis, kept[sizes].to(wanted.device))
        if wanted.shape == state.shape:
            wanted = wanted.float()
            errors.append(nn.functional.mse_loss(state.float(), wanted) / wanted.var().clamp(min=1e-12))
    return torch.stack(errors).mean() if errors else 0.0
