"""Exporting a model as a float ONNX graph, and checking that graph against it."""

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from evoprune.pruning.data.examples import MASK
from evoprune.pruning.export.artifacts import ONNX
from evoprune.pruning.export.base import CompressedModel, Format, NotExportableError
from evoprune.pruning.export.onnx_graph import tune
from evoprune.pruning.export.onnx_session import MAIN_OUTPUT, OnnxModel, input_names, onnx_module
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.outputs import (
    ModelInput,
    Named,
    OtherOutputs,
    Outputs,
    Tokens,
    arguments_for,
    call,
    find_other_outputs,
    forward_all,
    main_output,
    named_outputs,
)
from evoprune.pruning.models.surroundings import surrounded
from evoprune.pruning.models.tensors import differ, tensors_in
from evoprune.pruning.spec.errors import describe

_ONE_FILE_BYTES = 1.9e9  # Protocol buffers end at 2 GiB, and the graph needs some of that.
_TOLERANCE = 1e-3  # of an output's norm: far above fp32 rounding, and far below what a wrong branch changes
_MOST_ADDED = 32  # positions, to try a longer input without a long pass
_CPU = torch.device("cpu")
_ATTENTION_OPSET = 23  # It has attention as one operator, which saves about a tenth of an encoder's time in int8.
# `tuned` adds the rewrites of onnx_graph.py to torch.export's graph, and `fused` that operator too.
Way = Literal["fused", "tuned", "export", "tracing"]
PLAIN_WAYS: tuple[Way, ...] = "export", "tracing"
TUNED_WAYS: tuple[Way, ...] = "fused", "tuned", "tracing"


@dataclass(frozen=True)
class Onnx(Format):
    """In fp32, for any batch size and length. It is checked against the model at other sizes than it was traced at."""

    sample: ModelInput
    others: OtherOutputs  # those that are checked. The graph has the ignored ones too, since callers may read them.
    ways: tuple[Way, ...] = PLAIN_WAYS
    fallback: str | None = None  # why torch.export did not do, where the older exporter took its place

    def write(self, model: CompressedModel, folder: Path) -> None:
        self.first_that_works(model, folder)

    def first_that_works(self, model: CompressedModel, folder: Path) -> Self:
        """Write it in the first of the ways that works, and return the format that starts from that one."""
        module, sample = model.build().float(), self.sample.to(_CPU)
        faults: list[Exception] = []
        ways = self.ways
        if _is_scripted(module):  # torch.export works only if forward never calls the scripted part.
            ways = ("tracing", *(way for way in ways if way != "tracing"))
        for open_axes, way in product((3, 2, 1), ways):
            # A length is fixed only if no exporter gets other lengths right.
            if open_axes < 3 and not any(isinstance(each, _LengthError) for each in faults):
                break
            try:
                with quietly(), torch.no_grad():
                    # Two rows, since torch.export takes an axis of size 1 for a constant.
                    flat = _Flat(module, _rows(sample, 2), open_axes).eval()
                    export = _by_tracing if way == "tracing" else partial(_by_export, way=way)
                    export(flat, folder / ONNX)
                    self._check(module, self.load(model.dense, folder), _rows(sample, 5), open_axes)
                fell_back = way == "tracing" != ways[0] and faults
                fallback = describe(faults[0].__cause__ or faults[0]) if fell_back else self.fallback
                return replace(self, ways=ways[ways.index(way) :], fallback=fallback)
            except _NoAttentionError:
                continue
            except Exception as error:  # The exporters raise many kinds.
                faults.append(error)
                remove_graph(folder / ONNX)
        cause = describe(faults[0].__cause__ or faults[0])
        if _is_scripted(module):
            cause += "; only the older exporter takes TorchScript, so try the model unscripted"
        raise NotExportableError(cause)

    @property
    def warnings(self) -> list[str]:
        if not self.fallback:
            return []
        return [
            f"ONNX was written by torch's older, tracing exporter, since the newer one failed ({self.fallback}). "
            "It keeps only the branches that the traced rows took. If the cause is no code of the model's, upgrade "
            "onnxscript."
        ]

    def load(self, dense: DenseModel, folder: Path, threads: int = 1) -> OnnxModel:
        return OnnxModel(folder / ONNX, dense, threads)

    def _check(self, module: nn.Module, exported: nn.Module, x: ModelInput, open_axes: int) -> None:
        _compare(forward_all(module, x, self.others), forward_all(exported, x, self.others))
        if padded := _with_padding(x):
            _compare(forward_all(module, padded, self.others), forward_all(exported, padded, self.others))
        for other in _other_lengths(x, open_axes):
            try:
                expected = forward_all(module, other, self.others)
            except Exception:  # A length that the model does not take need not work in ONNX.
                continue
            try:
                _compare(expected, forward_all(exported, other, self.others))
            except Exception as error:
                raise _LengthError from error


class _Flat(nn.Module):
    """The model with plain tensors in and out, and what an exporter needs to know about those."""

    def __init__(self, model: nn.Module, x: ModelInput, open_axes: int) -> None:
        super().__init__()
        self.model, self.arguments = model, arguments_for(model, x)
        self.inputs = tuple(tensors_in(self.arguments))
        self.input_names = input_names(*self.arguments)
        # The axes that may vary. An image keeps its size.
        self.axes = [list(range(min(each.dim(), open_axes) if each.dim() <= 3 else 1)) for each in self.inputs]
        self.others = list(find_other_outputs(model, x))
        if isinstance(x, Tokens) and x.convention.takes_state:  # Its caller needs the next state, scored or not.
            self.others = list(named_outputs(call(model, x)))[1:]
            for index in range(len(x.ids), len(self.inputs)):  # The graph says how wide that state is.
                self.axes[index] = [axis for axis in self.axes[index] if axis < max(self.inputs[index].dim() - 1, 1)]
        self.output_names = [MAIN_OUTPUT, *(f"{MAIN_OUTPUT}.{name}" for name in self.others)]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), self.arguments)
        with surrounded(self.model, _CPU):
            returned = self.model(*args, **kwargs)
        named = named_outputs(returned) if self.others else {}
        # Cloned, since a tensor that is returned twice would get only one of its names.
        return main_output(returned), *(named[name].clone() for name in self.others)

    def is_large(self) -> bool:
        return sum(each.nbytes for each in (*self.parameters(), *self.buffers())) > _ONE_FILE_BYTES


def _by_export(flat: _Flat, path: Path, way: Way) -> None:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in flat.axes)
    names: dict[str, Any] = {"input_names": flat.input_names, "output_names": flat.output_names}
    names["opset_version"] = _ATTENTION_OPSET if way == "fused" else None
    program: Any = torch.onnx.export(flat, flat.inputs, dynamic_shapes=(shapes,), dynamo=True, verbose=False, **names)
    if way == "fused" and not any(node.op_type == "Attention" for node in program.model.graph):
        raise _NoAttentionError
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    for output in program.model.graph.outputs:  # A recurrent layer's length would be stated as fixed.
        output.shape = type(output.shape)([None] * (len(output.shape) - 1) + list(output.shape)[-1:])
    program.save(path, external_data=flat.is_large())
    if way != "export":
        proto = onnx_module("onnx").load(path)
        tune(proto.graph)
        remove_graph(path)
        save_graph(proto, path)


def _by_tracing(flat: _Flat, path: Path) -> None:
    """The older exporter, which keeps a recurrent layer's length open and takes a branch on data."""
    names: dict[str, Any] = {"input_names": flat.input_names, "output_names": flat.output_names}
    axes = dict(zip(flat.input_names, flat.axes, strict=True))
    module = flat
    if _is_scripted(flat):
        # The exporter's own tracer refuses to enter a scripted module. This one inlines it, with its branches.
        module = torch.jit.trace(flat, flat.inputs, check_trace=False)
    # Beyond 2 GB it writes a file for each tensor, so it gets a folder that is thrown away.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, _without_graph_dumps():
        traced = Path(scratch, path.name)
        torch.onnx.export(module, flat.inputs, str(traced), dynamic_axes=axes, dynamo=False, **names)
        if flat.is_large() or list(Path(scratch).iterdir()) != [traced]:
            save_graph(onnx_module("onnx").load(traced), path, apart=True)
        else:
            traced.replace(path)


@contextmanager
def _without_graph_dumps() -> Iterator[None]:
    """On a failure, the older exporter prints its whole graph from C++, which `quietly` cannot redirect."""
    log = torch._C._jit_onnx_log
    torch._C._jit_onnx_log = lambda *_: None
    try:
        yield
    finally:
        torch._C._jit_onnx_log = log


def _is_scripted(model: nn.Module) -> bool:
    """In whole or in part, by torch.jit.script or torch.jit.trace."""
    return any(isinstance(each, torch.jit.ScriptModule) for each in model.modules())


def save_graph(proto: Any, path: Path, apart: bool = False) -> None:
    """If it is large, or `apart` is given, with all its larger tensors in one .data file."""
    onnx = onnx_module("onnx")
    # onnx.save could do this, but refuses if the working directory happens to hold a file of that name.
    constants = [attribute.t for node in proto.graph.node for attribute in node.attribute]
    for tensor in (*proto.graph.initializer, *constants) if apart or is_large(proto) else ():
        if len(tensor.raw_data) >= 1024:  # onnx's own threshold: shape inference must be able to read small ones.
            onnx.external_data_helper.set_external_data(tensor, _data_file(path).name)
    onnx.save(proto, path)


def is_large(proto: Any) -> bool:
    return sum(len(each.raw_data) for each in proto.graph.initializer) > _ONE_FILE_BYTES


class _NoAttentionError(Exception):
    """Then the newer operator set gains nothing, and would only ask for a newer onnxruntime."""


class _LengthError(Exception):
    """The graph is right only at the length at which it was traced."""


def _compare(expected: Outputs, found: Outputs) -> None:
    if any(differ(want.float(), got.float(), _TOLERANCE) for want, got in zip(expected, found, strict=True)):
        raise ValueError("onnxruntime gave other outputs than the model, as it does where forward branches on data")


def _with_padding(x: ModelInput) -> Named | None:
    """The first row half padding, if no row has any: a job's batches then have none, but those of a server do."""
    if not isinstance(x, Named) or MASK not in x.arrays or x.arrays[MASK].dim() != 2 or not x.arrays[MASK].all():
        return None
    mask = x.arrays[MASK].clone()
    mask[0, (mask.shape[1] + 1) // 2 :] = 0
    return replace(x, arrays=x.arrays | {MASK: mask})


def _rows(x: ModelInput, count: int) -> ModelInput:
    return x[torch.arange(count) % len(x)]


def _other_lengths(x: ModelInput, open_axes: int) -> Iterator[ModelInput]:
    """The batch, shorter and longer along each axis that is meant to vary."""
    for axis, longer in product(range(1, open_axes), (False, True)):
        resized = partial(_resized, axis, longer)
        if isinstance(x, Tensor) and axis < x.dim() <= 3:
            yield resized(x)
        elif isinstance(x, Tokens) and axis == 1:
            yield replace(x, ids=tuple(map(resized, x.ids)))
        elif isinstance(x, Named) and axis == 1:
            yield replace(x, arrays={name: resized(each) for name, each in x.arrays.items()})


def _resized(axis: int, longer: bool, tensor: Tensor) -> Tensor:
    if not axis < tensor.dim() <= 3:
        return tensor
    size = tensor.shape[axis]
    new_size = size + min(size, _MOST_ADDED) if longer else max(size - 1, 1)
    return tensor.index_select(axis, torch.arange(new_size) % size)


def _data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def remove_graph(path: Path) -> None:
    path.unlink(missing_ok=True)
    _data_file(path).unlink(missing_ok=True)


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters and the quantiser print, log and warn about their own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
