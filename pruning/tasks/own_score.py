"""The user's own scoring function."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.models.outputs import ModelInput, call, main_output, main_output_name, named_outputs, row_axes
from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.metrics import METRICS, OWN_SCORE, Metric
from evoprune.pruning.tasks.scores import Array, pseudo_values

_BLOCKS = 32  # Each costs a call of the user's function.


@dataclass(frozen=True)
class OwnScore:
    function: Callable[[Any, Any], Any]  # (outputs, y) of a whole split -> one number, or one per row
    higher_is_better: bool

    @property
    def metric(self) -> Metric:
        return replace(METRICS[OWN_SCORE], higher_is_better=self.higher_is_better)

    def observe(self, outputs: "Tensor | NestedOutputs", y: Tensor | None) -> Array:
        rows = len(outputs)
        if outputs.has_nan() if isinstance(outputs, NestedOutputs) else not outputs.isfinite().all():
            return np.full(rows, math.nan)
        score = self._call(outputs, y, slice(None))
        if score.numel() == rows:
            return score.numpy()
        if score.numel() != 1:
            raise SpecError(
                f"it returned {score.numel()} numbers for {rows} rows. Return one, or one per row.", field="score"
            )
        blocks = min(_BLOCKS, rows)
        block = torch.arange(rows) % blocks
        left_out = torch.cat([self._call(outputs, y, block != each) for each in range(blocks)])
        widening = math.sqrt(1 + 3 / blocks)  # for the few degrees of freedom that so few blocks give
        scale = (blocks - 1) * math.sqrt(rows / blocks) * widening
        return pseudo_values(float(score), left_out[block].numpy(), scale)

    def _call(self, outputs: "Tensor | NestedOutputs", y: Tensor | None, rows: Any) -> Tensor:
        arguments = outputs[rows], None if y is None else y[rows]
        try:
            return torch.as_tensor(self.function(*arguments), dtype=torch.float64).flatten()
        except Exception as error:
            raise SpecError(
                f"it raised {describe(error)}. It is called as score(outputs, y).", field="score"
            ) from error


class NestedOutputs:
    """A model's outputs for a whole split. Indexing by rows gives them in the tuples, dicts or objects of `forward`."""

    def __init__(self, model: nn.Module, dense: nn.Module, batches: list[ModelInput]) -> None:
        """`dense` shows the form, which an ONNX file has lost."""
        self._form, three = (call(dense, batches[0][torch.zeros(rows, dtype=torch.long)]) for rows in (2, 3))
        self._axes = row_axes(named_outputs(self._form), named_outputs(three))
        self._rows, main = sum(map(len, batches)), main_output_name(self._form)
        parts = []
        for x in batches:
            returned = call(model, x)
            named = named_outputs(returned) | {main: main_output(returned)}
            parts.append({name: named[name].cpu() for name in self._axes if name in named})
        self._tensors = {name: joined_batches([part[name] for part in parts], self._axes[name]) for name in parts[0]}

    def __len__(self) -> int:
        return self._rows

    def has_nan(self) -> bool:
        return any(each.isnan().any() for each in self._tensors.values())

    def __getitem__(self, rows: Any) -> Any:
        def chosen(path: str) -> Tensor | None:
            tensor, axis = self._tensors.get(path), self._axes.get(path)
            return tensor if tensor is None or axis is None else tensor.movedim(axis, 0)[rows].movedim(0, axis)

        return _rebuilt(self._form, "", chosen)


def joined_batches(parts: list[Tensor], axis: int | None) -> Tensor:
    """Sequences are padded with zeros. Of an output that belongs to a whole batch, such as a loss, it is the mean."""
    if axis is None:
        is_number = parts[0].is_floating_point() and len({each.shape for each in parts}) == 1
        return torch.stack(parts).mean(0) if is_number else parts[0]
    sizes = [max(each.shape[index] for each in parts) for index in range(parts[0].dim())]
    padded = []
    for part in parts:
        missing = [0 if index == axis else size - part.shape[index] for index, size in enumerate(sizes)]
        padded.append(nn.functional.pad(part, [each for count in reversed(missing) for each in (0, count)]))
    return torch.cat(padded, axis)


def _rebuilt(form: Any, prefix: str, tensor_at: Callable[[str], Tensor | None]) -> Any:
    """With the paths of `named_outputs`."""
    if isinstance(form, Tensor):
        return tensor_at(prefix.removesuffix("."))
    if isinstance(form, tuple | list):
        keys = getattr(form, "_fields", range(len(form)))
        parts = [_rebuilt(each, f"{prefix}{key}.", tensor_at) for key, each in zip(keys, form, strict=True)]
        return type(form)(*parts) if hasattr(form, "_fields") else type(form)(parts)
    if not (isinstance(form, Mapping) or is_dataclass(form) or hasattr(form, "logits")):
        return form
    new: Any = copy(form)
    for key, each in (form if isinstance(form, Mapping) else vars(form)).items():
        part = _rebuilt(each, f"{prefix}{key}.", tensor_at)
        if isinstance(form, Mapping):
            new[key] = part
        else:
            object.__setattr__(new, key, part)  # A dataclass may be frozen.
    return new
