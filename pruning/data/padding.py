"""Which positions of a batch are padding, for a model of which nothing else is known."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import MASK
from evoprune.pruning.models.outputs import ModelInput, Named, Tokens


@dataclass(frozen=True)
class Padding:
    """How one of the inputs marks it."""

    kind: Literal["value", "lengths"]
    name: str | None = None  # of that input, where there are several
    value: int = 0  # that stands at padding

    def mask(self, x: ModelInput) -> Tensor:
        """[rows, time]: false at padding."""
        inputs = _inputs(x)
        if self.kind == "value":
            return inputs[self.name] != self.value
        time = next(each.shape[1] for each in inputs.values() if each.dim() > 1)
        return torch.arange(time, device=inputs[self.name].device) < inputs[self.name].unsqueeze(1)


def find_padding(model: nn.Module, batches: list[ModelInput]) -> Padding | None:
    """By a mask, by lengths, or by an embedding's `padding_idx`. Each row's real positions must lie together."""
    inputs = _inputs(batches[0])
    if MASK in inputs and inputs[MASK].dim() == 2:
        return Padding("value", MASK)
    pad_ids = {each.padding_idx for each in model.modules() if isinstance(each, nn.Embedding)} - {None}
    candidates = []
    for name, tensor in inputs.items():
        words = (name or "").lower()
        if tensor.dim() == 2 and "mask" in words:  # torch's own `key_padding_mask` is true at padding.
            candidates += [Padding("value", name, value) for value in ((1, 0) if "pad" in words else (0, 1))]
        elif tensor.dim() == 1 and "len" in words and any(each.dim() > 1 for each in inputs.values()):
            candidates.append(Padding("lengths", name))
    for name, tensor in inputs.items():
        if tensor.dim() == 2 and not tensor.is_floating_point():
            candidates += [Padding("value", name, value) for value in pad_ids if value is not None]
    return next((each for each in candidates if all(_is_one_stretch(each.mask(x)) for x in batches)), None)


def shortened(x: ModelInput, time: int) -> ModelInput:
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
