"""Writing a model as ONNX, with a dynamic batch size and length, and checking it against the model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pruning.errors import describe
from pruning.models.outputs import ModelInput, Named, Tokens, arguments_for, forward, main_output
from pruning.onnx.runtime import OnnxModel, input_names, quietly, tensors_in

_ONE_FILE_BYTES = 1.9e9  # Protocol buffers end at 2 GiB.
_TOLERANCE = 1e-3


class NotExportableError(Exception):
    pass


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
    model, faults = model.float(), []
    x = batch.to(torch.device("cpu"))[torch.arange(2) % len(batch)]
    for export in (_by_export, _by_tracing):
        try:
            with quietly():
                flat = _Flat(model, x).eval()
                export(flat, tuple(tensors_in(flat.arguments)), input_names(*flat.arguments), path)
                return _difference(model, OnnxModel(path, model), batch.to(torch.device("cpu")))
        except Exception as error:  # The exporters raise many kinds.
            faults.append(describe(error.__cause__ or error))
            for each in (path, path.with_name(f"{path.name}.data")):
                each.unlink(missing_ok=True)
    raise NotExportableError(faults[0])


def _axes(tensor: Tensor) -> range:
    """Those that may vary. An image keeps its size."""
    return range(tensor.dim() if tensor.dim() <= 3 else 1)


def _by_export(flat: _Flat, tensors: tuple[Tensor, ...], names: list[str], path: Path) -> None:
    shapes = tuple(dict.fromkeys(_axes(each), torch.export.Dim.AUTO) for each in tensors)
    program: Any = torch.onnx.export(
        flat, tensors, input_names=names, output_names=["output"], dynamic_shapes=(shapes,), dynamo=True, verbose=False
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.save(path, external_data=sum(each.nbytes for each in flat.parameters()) > _ONE_FILE_BYTES)


def _by_tracing(flat: _Flat, tensors: tuple[Tensor, ...], names: list[str], path: Path) -> None:
    """The older exporter, which takes scripted modules and keeps a recurrent layer's length open."""
    axes = {name: list(_axes(each)) for name, each in zip(names, tensors, strict=True)}
    options: dict[str, Any] = {"input_names": names, "output_names": ["output"], "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(flat, tensors, str(path), **options)


def _difference(model: nn.Module, exported: OnnxModel, batch: ModelInput) -> float:
    largest = 0.0
    for x in _other_sizes(model, batch):
        expected, found = (forward(each, x).nan_to_num(0, 0, 0) for each in (model, exported))
        if expected.shape != found.shape or (expected - found).norm() > _TOLERANCE * expected.norm() + 1e-6:
            raise ValueError("onnxruntime gave other outputs than the model, as it does where forward branches on data")
        largest = max(largest, float((expected - found).abs().max()))
    return largest


def _other_sizes(model: nn.Module, batch: ModelInput) -> Iterator[ModelInput]:
    yield (x := batch[torch.arange(5) % len(batch)])
    if isinstance(x, Tokens):
        shorter: ModelInput = replace(x, ids=tuple(map(_shortened, x.ids)))
    else:
        shorter = (
            replace(x, arrays={k: _shortened(v) for k, v in x.arrays.items()})
            if isinstance(x, Named)
            else _shortened(x)
        )
    runs = False
    with suppress(Exception):  # A model that takes only one length need not take another in ONNX.
        runs = forward(model, shorter) is not None
    yield from [shorter] if runs else []


def _shortened(tensor: Tensor) -> Tensor:
    return tensor[:, :-1] if tensor.dim() in (2, 3) and tensor.shape[1] > 2 else tensor
