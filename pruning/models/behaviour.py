"""Whether a model's output for an example depends on that example alone, as every score assumes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.spec.errors import SpecError

_TOLERANCE = 0.02  # of the outputs' size; far above rounding, even in half precision


def check_behaviour(model: nn.Module, sample: ModelInput, source: str) -> list[str]:
    """Warnings for a model that is random or mixes examples. Raises SpecError for one that takes time first."""
    x = sample[:6]
    if _differ(forward(model, x), forward(model, x)):
        return [
            "The model's outputs are random even in eval mode, so its scores are noisy. "
            "Pass training=self.training to functional dropout."
        ]
    if not mixes_rows(model, x):
        return []
    if isinstance(x, Tensor) and _takes_time_first(model, x):
        raise SpecError(
            f"{source}: x has one example per row, but the model reads its first axis as time, so it would mix "
            "them. Build its layers with batch_first=True, which takes the same weights, or transpose in forward."
        )
    return ["The model's output for one example depends on the others in its batch, so scores depend on batch size."]


def mixes_rows(model: nn.Module, x: ModelInput) -> bool:
    """Whether one example's output depends on the others. False for a random model, of which it cannot be told."""
    return not _differ(forward(model, x), forward(model, x)) and _depends_on_neighbours(lambda x: forward(model, x), x)


def _differ(first: Tensor, second: Tensor) -> bool:
    first, second = (each.nan_to_num(0, 0, 0) for each in (first, second))
    return bool((first - second).norm() > _TOLERANCE * first.norm())


def _depends_on_neighbours(run: Callable[[Any], Tensor], x: ModelInput) -> bool:
    """Whether the last row's output changes when the others become copies of it."""
    return _differ(run(x)[-1], run(x[[-1] * len(x)])[-1])


def _takes_time_first(model: nn.Module, x: Tensor) -> bool:
    """Whether it has such a layer, and stops mixing examples once they lie along the second axis."""
    if all(getattr(module, "batch_first", True) for module in model.modules()):
        return False
    try:
        return not _depends_on_neighbours(lambda x: forward(model, x.transpose(0, 1).contiguous()).transpose(0, 1), x)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return False
