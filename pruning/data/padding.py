"""Which positions of a batch are padding, for a model of which nothing else is known."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import MASK
from evoprune.pruning.models.outputs import ModelInput, Named, Outputs, Tokens, forward


@dataclass(frozen=True)
class Padding:
    """How one of the inputs marks it."""

    kind: Literal["value", "lengths"]
    name: str | None = None  # of that input, where there are several
    value: int = 0  # that stands at padding
    is_trimmed: bool = False  # whether outputs end with the batch's longest row, as after pad_packed_sequence

    def mask(self, x: ModelInput) -> Tensor:
        """[rows, time]: false at padding."""
        inputs = _inputs(x)
        if self.kind == "value":
            real = inputs[self.name] != self.value
        else:
            time = next(each.shape[1] for each in inputs.values() if each.dim() > 1)
            real = torch.arange(time, device=inputs[self.name].device) < inputs[self.name].unsqueeze(1)
        return real[:, : int(real.sum(1).max())] if self.is_trimmed else real


def find_padding(
    model: nn.Module, batches: Sequence[ModelInput], run: Callable[[ModelInput], Outputs]
) -> tuple[Padding | None, list[int | None]]:
    """And for each output of `run`, the axis that has the input's positions, if any."""
    padding = _marked_padding(model, batches)
    if padding is None:
        return None, [None] * len(run(batches[0][:2]))
    x = max(batches, key=len)
    trials = [x, x[padding.mask(x).sum(1).argmin().repeat(2)], *batches[-1:]]
    outputs = [run(each) for each in trials]
    with suppress(Exception):  # A width may equal the length by chance, but a model may take one length only.
        shorter = _shortened(x, padding.mask(x).shape[1])
        outputs.append(run(shorter))
        trials.append(shorter)
    for candidate in (padding, replace(padding, is_trimmed=True)):
        times = [candidate.mask(each).shape[1] for each in trials]
        axes = [_axis_of(times, each) for each in zip(*outputs, strict=True)]
        if any(axes):
            return candidate, axes
    return None, axes


def _axis_of(times: list[int], outputs: tuple[Tensor, ...]) -> int | None:
    axes = range(1, min(each.dim() for each in outputs))
    return next((axis for axis in axes if [each.shape[axis] for each in outputs] == times), None)


def _marked_padding(model: nn.Module, batches: Sequence[ModelInput]) -> Padding | None:
    """By a mask, by lengths, or by an embedding's `padding_idx`. Each row's real positions must lie together."""
    inputs = _inputs(batches[0])
    if MASK in inputs and inputs[MASK].dim() == 2:
        return Padding("value", MASK)
    pad_ids = sorted({getattr(each, "padding_idx", None) for each in model.modules()} - {None}, key=str)
    choices = []
    for name, tensor in inputs.items():
        words = (name or "").lower()
        if tensor.dim() == 2 and "mask" in words:  # torch's own `key_padding_mask` is true at padding.
            choices.append([Padding("value", name, value) for value in ((1, 0) if "pad" in words else (0, 1))])
        elif tensor.dim() == 1 and "len" in words and any(each.dim() > 1 for each in inputs.values()):
            choices.append([Padding("lengths", name)])
    for name, tensor in inputs.items():
        if tensor.dim() == 2 and not tensor.is_floating_point():
            choices += [[Padding("value", name, value)] for value in pad_ids if value is not None]
    for choice in choices:
        fitting = [each for each in choice if all(_is_one_stretch(each.mask(x)) for x in batches)]
        if fitting:
            return fitting[0] if len(fitting) == 1 else _right_way_round(model, fitting, max(batches, key=len))
    return None


def _right_way_round(model: nn.Module, both: list[Padding], x: ModelInput) -> Padding | None:
    """Where every row has padding, a mask reads both ways. `both` has the reading of its name first.

    The wrong one would score nothing but padding, so in doubt everything counts.
    """
    others = [each for name, each in _inputs(x).items() if name != both[0].name]
    for tensor in (*others, forward(model, x).nan_to_num()):
        if tensor.shape[:2] == both[0].mask(x).shape:
            filled = [each for each in both if len(tensor[~each.mask(x)].unique(dim=0)) == 1]
            if len(filled) == 1:
                return filled[0]
    return both[0] if both[0].mask(x)[:, 0].all() else None


def _shortened(x: ModelInput, time: int) -> ModelInput:
    """Without the last of its `time` positions."""

    def cut(tensor: Tensor) -> Tensor:
        return tensor[:, :-1] if tensor.shape[1:2] == (time,) else tensor

    if isinstance(x, Named):
        arrays = {name: cut(each) for name, each in x.arrays.items()}
        lengths = {name: each.clamp(max=time - 1) for name, each in arrays.items() if each.dim() == 1 and "len" in name}
        return Named(arrays | lengths, x.as_keywords)
    return Tokens(tuple(map(cut, x.ids)), x.convention) if isinstance(x, Tokens) else cut(x)


def _inputs(x: ModelInput) -> dict[str | None, Tensor]:
    if isinstance(x, Named):
        return dict(x.arrays.items())
    return {None: x.ids[-1] if isinstance(x, Tokens) else x}


def _is_one_stretch(real: Tensor) -> bool:
    return bool(real.any(1).all() and (real.int().diff() != 0).sum(1).max() <= 1)
