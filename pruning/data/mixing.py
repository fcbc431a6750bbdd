"""New inputs from a batch's own rows. The dense model answers for any input, so distillation never runs out."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from evoprune.pruning.models.outputs import ModelInput, Named, forward
from evoprune.pruning.spec.errors import is_out_of_memory


def mixed(x: ModelInput, share: float, generator: torch.Generator) -> ModelInput:
    """That share of the rows is mixed with a neighbour.

    Numbers are blended (mixup; Beyer and others, 2022). Of tokens, the row's beginning gets the neighbour's end.
    """
    chances, amounts = torch.rand(2, len(x), generator=generator)
    amounts = amounts.where(chances < share, 0)  # that come from the neighbour
    if isinstance(x, Tensor):
        return _mixed(x, amounts)
    if isinstance(x, Named):
        return replace(x, arrays={name: _mixed(each, amounts) for name, each in x.arrays.items()})
    return replace(x, ids=tuple(_mixed(each, amounts) for each in x.ids))


def _mixed(array: Tensor, amounts: Tensor) -> Tensor:
    amounts = amounts.to(array.device).view(-1, *[1] * (array.dim() - 1))
    if array.is_floating_point():
        return array.lerp(array.roll(1, 0), (amounts / 2).to(array.dtype))
    if array.dim() != 2:
        return array
    # A token that every row has is part of the format, like a separator, and the model may count on it.
    shared = [token for token in array[0].unique() if (array == token).any(1).all()]
    is_free = ~torch.isin(array.long(), torch.tensor(shared, dtype=torch.long, device=array.device))
    is_late = torch.arange(array.shape[1], device=array.device) > (1 - amounts) * array.shape[1]
    return array.roll(1, 0).where(is_late & is_free & is_free.roll(1, 0), array)


def takes_mixed_inputs(model: nn.Module, batches: Sequence[ModelInput]) -> bool:
    """Whether it answers them, and with numbers."""
    generator = torch.Generator().manual_seed(0)
    try:
        return not any(forward(model, mixed(x, 1.0, generator)).isnan().any() for x in batches)
    except Exception as error:  # The user's code can refuse them in any way.
        if is_out_of_memory(error):
            raise
        return False
