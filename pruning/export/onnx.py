"""model.onnx and model.int8.onnx: writing the graph, quantising it, and running it in onnxruntime as a module."""

import copy
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial, wraps
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from evoprune.pruning.export.artifacts import ONNX, ONNX_INT8
from evoprune.pruning.export.base import CompressedModel, Format, NotExportableError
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
from evoprune.pruning.models.tensors import differ, tensors_in
from evoprune.pruning.spec.errors import describe, require

ONNX_MODULES = "onnx", "onnxscript", "onnxruntime"
_ONE_FILE_BYTES = 1.9e9  # Protocol buffers end at 2 GiB, and the graph needs some of that.
_TOLERANCE = 1e-3  # of an output's norm: far above fp32 rounding, and far below what a wrong branch changes
_QUANTIZER_COPIES = 8  # of the model in memory. onnxruntime 1.32 peaked at 7.2 for an MLP of 256 MB.
_MOST_ADDED = 32  # positions, to try a longer input without a long pass
_MAIN = "output"  # The others are `output.NAME`, with the names that `named_outputs` gives.
_CPU = torch.device("cpu")


def onnx_module(name: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at the import.
    return require(name, "onnx", "export: onnx")


@dataclass(frozen=True)
class Onnx(Format):
    """In fp32, for any batch size and length. It is checked against the model at other sizes than it was traced at."""

    sample: ModelInput
    others: OtherOutputs  # those that are checked. The graph has the ignored ones too, since callers may read them.

    def write(self, model: CompressedModel, folder: Path) -> None:
        module, sample = model.build().float(), self.sample.to(_CPU)
        faults: list[Exception] = []
        for open_axes, export in product((3, 2, 1), (_by_export, _by_tracing)):
            # A length is fixed only if neither exporter gets other lengths right.
            if open_axes < 3 and not any(isinstance(each, _LengthError) for each in faults):
                break
            try:
                with _quietly(), torch.no_grad():
                    # Two rows, since torch.export takes an axis of size 1 for a constant.
                    export(_Flat(module, _rows(sample, 2), open_axes).eval(), folder / ONNX)
                    self._check(module, self.load(model.dense, folder), _rows(sample, 5), open_axes)
                return
            except Exception as error:  # The exporters raise many kinds.
                faults.append(error)
                _remove(folder / ONNX)
        raise NotExportableError(describe(faults[0].__cause__ or faults[0]))

    def load(self, dense: DenseModel, folder: Path, threads: int = 1) -> nn.Module:
        return _OnnxModel(folder / ONNX, dense, threads)

    def _check(self, module: nn.Module, exported: nn.Module, x: ModelInput, open_axes: int) -> None:
        _compare(forward_all(module, x, self.others), forward_all(exported, x, self.others))
        for other in _other_lengths(x, open_axes):
            try:
                expected = forward_all(module, other, self.others)
            except Exception:  # A length that the model does not take need not work in ONNX.
                continue
            try:
                _compare(expected, forward_all(exported, other, self.others))
            except Exception as error:
                raise _LengthError from error


@dataclass(frozen=True)
class OnnxInt8(Format):
    """onnxruntime's own quantisation of the model.onnx in `source_folder`, which `Onnx` wrote for the same model.

    Its guide advises `static` for convolutional models. Only that reads `calibration`.
    """

    source_folder: Path
    calibration: list[ModelInput]
    static: bool
    others: OtherOutputs

    def write(self, model: CompressedModel, folder: Path) -> None:
        # Running out of memory would get the whole job killed, for a file that it can do without.
        needed_bytes = _QUANTIZER_COPIES * sum(each.stat().st_size for each in self.source_folder.glob(f"{ONNX}*"))
        if needed_bytes > psutil.virtual_memory().available:
            raise NotExportableError(f"quantising it needs about {needed_bytes / 1e9:.1f} GB of free memory")
        try:
            with _quietly():
                self._quantize(model.dense, folder / ONNX_INT8)
                # The quantiser can write operators that onnxruntime has no kernel for.
                quantized = self.load(model.dense, folder)
                for x in self.calibration[:1]:
                    forward_all(quantized, x, self.others)
        except Exception as error:  # onnxruntime raises kinds of its own.
            _remove(folder / ONNX_INT8)
            raise NotExportableError(describe(error)) from error

    def load(self, dense: DenseModel, folder: Path, threads: int = 1) -> nn.Module:
        return _OnnxModel(folder / ONNX_INT8, dense, threads)

    def _quantize(self, dense: DenseModel, path: Path) -> None:
        source, tools = self.source_folder / ONNX, onnx_module("onnxruntime.quantization")
        graph = onnx_module("onnx").load(source)
        del graph.graph.value_info[:]  # The quantiser transposes weights, and then trips over their recorded shapes.
        has_vnni = getattr(torch.cpu, "_is_vnni_supported", lambda: False)()
        options = {
            "per_channel": True,
            "reduce_range": not has_vnni,  # Without those instructions, sums of 8-bit products saturate.
            "use_external_data_format": _data_file(source).exists(),
        }
        if self.static:
            exported = _OnnxModel(source, dense, threads=1)
            batches = (exported.feeds(*arguments_for(exported, x)) for x in self.calibration)
            reader = SimpleNamespace(get_next=partial(next, batches, None))
            tools.quantize_static(graph, path, reader, activation_type=tools.QuantType.QUInt8, **options)
        else:
            tools.quantize_dynamic(graph, path, op_types_to_quantize=["MatMul", "Gather", "LSTM"], **options)


class _OnnxModel(nn.Module):
    """An ONNX file that is called like the dense model. It computes on the CPU, wherever its inputs are."""

    def __init__(self, path: Path, dense: DenseModel, threads: int) -> None:
        super().__init__()
        runtime = onnx_module("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 4  # fatal errors only
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next one timed.
        self._session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self._source = dense.source
        self.eval()

    def feeds(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Without the inputs that the exporter dropped as unused."""
        given = dict(zip(_input_names(args, kwargs), tensors_in((args, kwargs)), strict=True))
        tensors = {each.name: given[each.name].detach().cpu() for each in self._session.get_inputs()}
        return {name: (each.float() if each.is_floating_point() else each).numpy() for name, each in tensors.items()}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The main output, or a structure in which `main_output` and `named_outputs` find what they did before."""
        device = tensors_in((args, kwargs))[0].device
        main, *rest = (torch.from_numpy(each).to(device) for each in self._session.run(None, self.feeds(args, kwargs)))
        names = [each.name.removeprefix(f"{_MAIN}.") for each in self._session.get_outputs()[1:]]
        others = dict(zip(names, rest, strict=True))
        if not others:
            return main
        # A pair stays one, since the second of a recurrent model's pair is passed back in as its state.
        if names == ["1"]:
            return main, others["1"]
        if all(name.startswith("1.") for name in names):
            return main, {name.removeprefix("1."): each for name, each in others.items()}
        return {"logits": main} | others

    @cached_property
    def _architecture(self) -> Any:
        """For what the graph does not hold: a first state, a config, the rules of decoding. It is never run."""
        return self._source.build()

    @property
    def config(self) -> Any:
        return self._architecture.config

    def init_hidden(self, rows: int) -> Any:
        """The dense model's, cut to the widths that the graph takes."""
        state = getattr(self._architecture, "init_hidden", lambda _: None)(rows)
        widths = [each.shape[-1] if each.shape else None for each in self._session.get_inputs()]
        last = iter(widths[len(widths) - len(tensors_in(state)) :])

        def cut(tensor: Tensor) -> Tensor:
            width = next(last, None)
            return tensor[..., :width].contiguous() if isinstance(width, int) else tensor

        return tree_map_only(Tensor, cut, state)

    def generate(self, source: Tensor, **options: Any) -> Tensor:
        """A Hugging Face seq2seq model's own decoding, with the graph for its forward pass. The graph has no cache."""
        outputs = require("transformers.modeling_outputs", "hf", "A Hugging Face model")
        model, device, source = copy.copy(self._architecture), source.device, source.cpu()

        @wraps(model.forward)  # transformers reads its signature.
        def forward(decoder_input_ids: Tensor, **_: Any) -> Any:
            logits = main_output(self(input_ids=source, decoder_input_ids=decoder_input_ids))
            return outputs.Seq2SeqLMOutput(logits=logits)

        model.forward = forward
        unread = outputs.BaseModelOutput(torch.zeros(*source.shape, 1))  # so that the torch encoder is not run
        options = tree_map_only(Tensor, Tensor.cpu, options) | {"use_cache": False, "encoder_outputs": unread}
        return model.generate(source, **options).to(device)


class _Flat(nn.Module):
    """The model with plain tensors in and out, and what an exporter needs to know about those."""

    def __init__(self, model: nn.Module, x: ModelInput, open_axes: int) -> None:
        super().__init__()
        self.model, self.arguments = model, arguments_for(model, x)
        self.inputs = tuple(tensors_in(self.arguments))
        self.input_names = _input_names(*self.arguments)
        # The axes that may vary. An image keeps its size.
        self.axes = [list(range(min(each.dim(), open_axes) if each.dim() <= 3 else 1)) for each in self.inputs]
        self.others = list(find_other_outputs(model, x))
        if isinstance(x, Tokens) and x.convention.takes_state:  # Its caller needs the next state, scored or not.
            self.others = list(named_outputs(call(model, x)))[1:]
            for index in range(len(x.ids), len(self.inputs)):  # The graph says how wide that state is.
                self.axes[index] = [axis for axis in self.axes[index] if axis < max(self.inputs[index].dim() - 1, 1)]
        self.output_names = [_MAIN, *(f"{_MAIN}.{name}" for name in self.others)]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), self.arguments)
        returned = self.model(*args, **kwargs)
        named = named_outputs(returned) if self.others else {}
        # Cloned, since a tensor that is returned twice would get only one of its names.
        return main_output(returned), *(named[name].clone() for name in self.others)

    def is_large(self) -> bool:
        return sum(each.nbytes for each in (*self.parameters(), *self.buffers())) > _ONE_FILE_BYTES


def _by_export(flat: _Flat, path: Path) -> None:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in flat.axes)
    names: dict[str, Any] = {"input_names": flat.input_names, "output_names": flat.output_names}
    program: Any = torch.onnx.export(flat, flat.inputs, dynamic_shapes=(shapes,), dynamo=True, verbose=False, **names)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    for output in program.model.graph.outputs:  # A recurrent layer's length would be stated as fixed.
        output.shape = type(output.shape)([None] * (len(output.shape) - 1) + list(output.shape)[-1:])
    program.save(path, external_data=flat.is_large())


def _by_tracing(flat: _Flat, path: Path) -> None:
    """The older exporter, which keeps a recurrent layer's length open and takes a branch on data."""
    names: dict[str, Any] = {"input_names": flat.input_names, "output_names": flat.output_names}
    axes = dict(zip(flat.input_names, flat.axes, strict=True))
    # Beyond 2 GB it writes a file for each tensor, so it gets a folder that is thrown away.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        traced = Path(scratch, path.name)
        torch.onnx.export(flat, flat.inputs, str(traced), dynamic_axes=axes, dynamo=False, **names)
        if flat.is_large() or list(Path(scratch).iterdir()) != [traced]:
            _gather(traced, path)
        else:
            traced.replace(path)


def _gather(source: Path, path: Path) -> None:
    """Save the model again, with all its larger tensors in one .data file."""
    onnx = onnx_module("onnx")
    graph = onnx.load(source)
    # onnx.save could do this, but refuses if the working directory happens to hold a file of that name.
    constants = [attribute.t for node in graph.graph.node for attribute in node.attribute]
    for tensor in (*graph.graph.initializer, *constants):
        if len(tensor.raw_data) >= 1024:  # onnx's own threshold: shape inference must be able to read small ones.
            onnx.external_data_helper.set_external_data(tensor, _data_file(path).name)
    onnx.save(graph, path)


class _LengthError(Exception):
    """The graph is right only at the length at which it was traced."""


def _compare(expected: Outputs, found: Outputs) -> None:
    if any(differ(want.float(), got.float(), _TOLERANCE) for want, got in zip(expected, found, strict=True)):
        raise ValueError("onnxruntime gave other outputs than the model, as it does where forward branches on data")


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


def _input_names(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """One for each tensor: the keyword or key that the model takes it by, or else `input`, `input_1` and so on."""
    if not args or (len(args) == 1 and isinstance(args[0], dict)):
        return [name for name, value in (args[0] if args else kwargs).items() if isinstance(value, Tensor)]
    return [f"input_{index}" if index else "input" for index in range(len(tensors_in((args, kwargs))))]


def _data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _data_file(path).unlink(missing_ok=True)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters and the quantiser print, log and warn about their own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
