"""Writing a model as ONNX, with a dynamic batch size and length, and checking it against the model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from evoprune.pruning.export.onnx.runtime import OnnxModel, input_names, quietly, tensors_in
from evoprune.pruning.models.outputs import ModelInput, Named, Tokens, arguments_for, forward, main_output
from evoprune.pruning.spec.errors import describe

_ONE_FILE_BYTES = 1.9e9  # Protocol buffers end at 2 GiB.
_TOLERANCE, _MOST_ADDED = 1e-3, 32


class NotExportableError(Exception):
    pass


class _LengthError(Exception):
    """The graph is right only at the length at which it was traced."""


class _Flat(nn.Module):
    """The model with plain tensors in and out. A state that it takes is returned too."""

    def __init__(self, model: nn.Module, x: ModelInput) -> None:
        super().__init__()
        self.model, self.arguments = model, arguments_for(model, x)
        self._takes_state = isinstance(x, Tokens) and x.convention.takes_state

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), self.arguments)
        output = self.model(*args, **kwargs)
        return main_output(output), *(tensors_in(output)[1:] if self._takes_state else ())


def write_onnx(model: nn.Module, batch: ModelInput, path: Path) -> float:
    """In fp32. Returns the largest difference from the model's outputs, at other sizes than it was traced at."""
    model, faults = model.float(), list[Exception]()
    x = batch.to(torch.device("cpu"))[torch.arange(2) % len(batch)]
    # A length is fixed only if neither exporter gets other lengths right.
    for open_axes, export in product((3, 2, 1), (_by_export, _by_tracing)):
        if open_axes < 3 and not any(isinstance(each, _LengthError) for each in faults):
            break
        try:
            with quietly():
                flat = _Flat(model, x).eval()
                tensors = tuple(tensors_in(flat.arguments))
                export(flat, tensors, [_axes(each, open_axes) for each in tensors], input_names(*flat.arguments), path)
                return _difference(model, OnnxModel(path, model), batch.to(torch.device("cpu")), open_axes)
        except Exception as error:  # The exporters raise many kinds.
            faults.append(error)
            for each in (path, path.with_name(f"{path.name}.data")):
                each.unlink(missing_ok=True)
    raise NotExportableError(describe(faults[0].__cause__ or faults[0]))


def _axes(tensor: Tensor, open_axes: int) -> range:
    """Those that may vary. An image keeps its size."""
    return range(min(tensor.dim(), open_axes) if tensor.dim() <= 3 else 1)


def _by_export(flat: _Flat, tensors: tuple[Tensor, ...], axes: list[range], names: list[str], path: Path) -> None:
    shapes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes)
    program: Any = torch.onnx.export(
        flat, tensors, input_names=names, output_names=["output"], dynamic_shapes=(shapes,), dynamo=True, verbose=False
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    for output in program.model.graph.outputs:  # A recurrent layer's length would be stated as fixed.
        output.shape = type(output.shape)([None] * (len(output.shape) - 1) + list(output.shape)[-1:])
    program.save(path, external_data=sum(each.nbytes for each in flat.parameters()) > _ONE_FILE_BYTES)


def _by_tracing(flat: _Flat, tensors: tuple[Tensor, ...], axes: list[range], names: list[str], path: Path) -> None:
    """The older exporter, which takes scripted modules and keeps a recurrent layer's length open."""
    varying = {name: list(each) for name, each in zip(names, axes, strict=True)}
    options: dict[str, Any] = {
        "input_names": names,
        "output_names": ["output"],
        "dynamic_axes": varying,
        "dynamo": False,
    }
    torch.onnx.export(flat, tensors, str(path), **options)


def _difference(model: nn.Module, exported: OnnxModel, batch: ModelInput, open_axes: int) -> float:
    largest = _compared(forward(model, x := batch[torch.arange(5) % len(batch)]), forward(exported, x))
    for other in _other_lengths(x, open_axes):
        try:
            expected = forward(model, other)
        except Exception:  # A length that the model does not take need not work in ONNX.
            continue
        try:
            largest = max(largest, _compared(expected, forward(exported, other)))
        except Exception as error:
            raise _LengthError from error
    return largest


def _compared(expected: Tensor, found: Tensor) -> float:
    expected, found = (each.nan_to_num(0, 0, 0) for each in (expected, found))
    if expected.shape != found.shape or (expected - found).norm() > _TOLERANCE * expected.norm() + 1e-6:
        raise ValueError("onnxruntime gave other outputs than the model, as it does where forward branches on data")
    return float((expected - found).abs().max())


def _other_lengths(x: ModelInput, open_axes: int) -> Iterator[ModelInput]:
    for axis, longer in product(range(1, open_axes), (False, True)):
        resized = partial(_resized, axis, longer)
        if isinstance(x, Tokens):
            yield from [replace(x, ids=tuple(map(resized, x.ids)))] * (axis == 1)
        elif isinstance(x, Named):
            yield from [replace(x, arrays={name: resized(each) for name, each in x.arrays.items()})] * (axis == 1)
        elif axis < x.dim() <= 3:
            yield resized(x)


def _resized(axis: int, longer: bool, tensor: Tensor) -> Tensor:
    if not axis < tensor.dim() <= 3:
        return tensor
    size = tensor.shape[axis]
    return tensor.index_select(axis, torch.arange(size + min(size, _MOST_ADDED) if longer else max(size - 1, 1)) % size)
