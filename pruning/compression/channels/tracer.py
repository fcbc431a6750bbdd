"""Following every channel through a model's own forward pass, operation by operation.

Beside each activation the tracer keeps its labels. A layer gives its outputs fresh labels, and joins
the labels of its inputs to those of its weight's columns. Other operations pass labels on by the rules in
labels.py. Where there is no rule, the labels are frozen: those channels stay, and the user is told why.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from evoprune.pruning.compression.channels.labels import (
    Axis,
    Labels,
    Step,
    as_channels,
    attends,
    compact,
    numbers,
    of_layers,
    rule_for,
)
from evoprune.pruning.models.modes import in_training, training_batch
from evoprune.pruning.models.outputs import ModelInput, call, find_other_outputs, main_output, named_outputs
from evoprune.pruning.models.recurrence import RECURRENT, Cell, Recurrence
from evoprune.pruning.models.tensors import tensors_in

_FIXED = "they meet the model's input, or another tensor of fixed width"
_WEIGHT_ARGUMENTS = {"mm": "mat2", "addmm": "mat2", "convolution": "weight", "embedding": "weight"}
_PACKING = torch._pack_padded_sequence, torch._pad_packed_sequence
_PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class Watcher:
    """Is told what a traced model computes."""

    def step(self, step: Step, layer: str | None, labels: Tensor | None) -> None:
        """With the name of the layer that it applies, if any, and its first output's labels."""

    def recurrence(self, recurrence: Recurrence, layer: str) -> None:
        """With the name of its first weight."""


class _Calls(TorchFunctionMode):
    """Sees whole calls, before they are taken apart. Under any such mode, torch's transformer layers are not fused."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) > 1 and args[1].dim() == 2:
            args = args[0].contiguous(), *args[1:]  # Or the weight might be copied for each row, and not be known.
        elif func in RECURRENT and not kwargs:
            return self._tracer.recurrent(func, args)
        elif func in _PACKING and args:
            return self._tracer.packing(func, args, kwargs or {})
        elif func is nn.functional.multi_head_attention_forward and args:
            self._tracer._freeze(args[0], "they enter nn.MultiheadAttention")
        return func(*args, **kwargs or {})


class Tracer(TorchDispatchMode):
    """A layer's weight *produces* channels along one axis and *consumes* them along another."""

    def __init__(self, model: nn.Module, watcher: Watcher | None = None) -> None:
        super().__init__()
        self._model, self._watcher, self._paused = model, watcher or Watcher(), False
        self._device = next(model.parameters()).device
        self.labels = Labels(self._device)
        self.producers: dict[Axis, None] = {}  # in the order of their first use
        self.consumers: dict[Axis, None] = {}
        self.attended: list[Tensor] = []  # numbers that passed through attention
        self.readers: dict[str, set[str | None]] = defaultdict(set)  # of a layer's output: running means, or None
        self.used: set[str] = set()  # of the stored tensors
        self.further: set[str] = set()  # the weights that the first release could not follow
        self.equally_wide: list[list[Axis]] = []  # A stack's layers and directions have one hidden size.
        self._stored: dict[int, str] = {}  # by id; a tied tensor has its first name
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._stored.setdefault(id(tensor), name)
        self._labels = WeakIdKeyDictionary()  # of activations
        self._weight_views = WeakIdKeyDictionary()  # the weight's name, and whether the view is its transpose
        self._made_by = WeakIdKeyDictionary()  # the layer whose output an activation is

    def trace(self, parts: Iterable[ModelInput]) -> None:
        for x in parts:
            with _Calls(self), self:
                returned = call(self._model, x)
            for output in answers(self._model, x, returned, bool(self.equally_wide)).values():
                self._freeze(output, "they are outputs of the model")

    def trace_training(self, parts: Iterable[ModelInput]) -> None:
        """Add the couplings that exist only in training mode, such as those of an auxiliary head.

        Such layers are cut along with the others. They do not count as producers or consumers, since calibration
        never runs them and the predictions do not depend on them.
        """
        in_eval = self.producers, self.consumers, self.readers
        self.producers, self.consumers, self.readers = {}, {}, defaultdict(set)
        known = len(self.labels.frozen)
        for x in parts:
            # Some models train only when given labels. The layers that they do not reach then count as unused.
            with suppress(Exception), in_training(self._model):
                self.trace([training_batch(x)])
        self.producers, self.consumers, self.readers = in_eval
        self.labels.frozen[known:] = [(each, f"in training mode {why}") for each, why in self.labels.frozen[known:]]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._paused:
            return result
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        step = Step(func, given, result, self.labels, self._labels_of)
        for tensor in step.tensors:
            if id(tensor) in self._stored:
                self.used.add(self._stored[id(tensor)])
            if tensor in self._made_by:
                self.readers[self._made_by[tensor]].add(self._stored.get(id(given.get("running_mean"))))

        weight = self._weight(given[_WEIGHT_ARGUMENTS[step.name]]) if step.name in _WEIGHT_ARGUMENTS else None
        if weight:
            layer, labels = weight[0], [self._through_layer(step, *weight)]
            self._made_by[result] = layer
        else:
            layer, labels = None, self._through_operation(step)
        for output, each in zip(step.outputs, labels, strict=False):
            self._labels[output] = each[(None,) * (output.dim() - each.dim())]
        self._watcher.step(step, layer, labels[0] if labels else None)
        return result

    def recurrent(self, func: Any, args: Any) -> Any:
        """Call one of torch's recurrent functions, and label what it gives."""
        recurrence = Recurrence.of(func, args)
        names = [self._stored.get(id(each), "") for each in tensors_in(recurrence.cells)]
        if not all(names):
            for tensor in (recurrence.x, *recurrence.start):
                self._freeze(tensor, "they enter a recurrent layer whose weights are computed")
            return func(*args)
        self.used.update(names)
        self.further.update(names)
        with self._pausing():
            result = func(*args)
            for output, labels in zip(tensors_in(result), self._through_recurrence(recurrence), strict=True):
                self._labels[output] = compact(labels[(None,) * (output.dim() - labels.dim())])
            self._watcher.recurrence(recurrence, names[0])
        return result

    def packing(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Pack sequences or pad them again, which moves their steps and leaves their channels."""
        with self._pausing():
            result, x = func(*args, **kwargs), args[0]
            leading = 2 if func is torch._pack_padded_sequence else 1
            labels = self.labels.merge(self._labels_of(x), range(leading))[(0,) * leading]
            self._labels[result[0]] = labels[(None,) * (3 - leading)]
        return result

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _freeze(self, tensor: Tensor, reason: str) -> None:
        if tensor in self._labels:
            self.labels.freeze(self._labels[tensor], reason)

    def _labels_of(self, tensor: Tensor) -> Tensor:
        if tensor in self._labels:
            return self._labels[tensor]
        long_axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
        if id(tensor) in self._stored and len(long_axes) == 1:  # a bias, a scale or a running statistic
            axis = self._stored[id(tensor)], long_axes[0]
            return self.labels.along(axis, tensor.numel(), layer=False).view(tensor.shape)
        return torch.zeros([1] * tensor.dim(), dtype=torch.int32, device=self._device)

    def _weight(self, tensor: Tensor) -> tuple[str, bool] | None:
        """Its name, and whether this is its transpose."""
        if id(tensor) in self._stored and tensor.dim() > 1:
            return self._stored[id(tensor)], False
        return self._weight_views.get(tensor)

    def _through_operation(self, step: Step) -> list[Tensor]:
        """The labels of the outputs of anything but a layer."""
        reason = f"they pass through {step.name}, which cannot be followed"
        for tensor in step.tensors:
            weight = self._weight(tensor)
            if weight is None:
                continue
            name, flipped = weight
            if step.name in ("t", "transpose", "permute") and step.result.dim() == 2:
                self._weight_views[step.result] = name, flipped != (step.result.stride() != tensor.stride())
                return []
            matrix = sum(size > 1 for size in tensor.shape) > 1
            if matrix and step.name.startswith(("detach", "new_")):  # as in `weight.data.new_zeros(...)`
                if step.name == "detach":
                    self._weight_views[step.result] = weight
                self.further.add(name)
                return []
            if matrix:  # A matrix that is used in any other way keeps its shape.
                for axis in (0, 1):
                    self.labels.freeze(self.labels.along((name, axis), tensor.shape[axis ^ flipped]), reason)

        inputs = [self._labels_of(each) for each in step.tensors if each.numel()]
        labelled = [labels for labels in inputs if labels.any()]
        rule = rule_for(step) if labelled else None
        if rule:
            with suppress(RuntimeError, IndexError, ValueError):  # an overload, or an empty tensor, that it is not for
                outputs = rule(step)
                if attends(step) and of_layers(outputs[0]):
                    self.attended.append(numbers(outputs[0]))
                return outputs
        for labels in labelled:
            self.labels.freeze(labels, reason)
        for output in step.outputs:
            self._labels.pop(output, None)
        return []

    def _through_layer(self, step: Step, name: str, flipped: bool) -> Tensor:
        """The labels of a layer's output. In `x @ matrix`, the matrix is [inputs, outputs] unless it is `flipped`."""
        input_axis, output_axis = (1, 0) if flipped else (0, 1)
        if step.name == "embedding":
            labels, bias = self._produced((name, output_axis), step.result.shape[-1]), None
        elif step.name == "convolution":
            labels, bias = self._convolved(name, step), step.given["bias"]
        else:
            self._consumed((name, input_axis), step.channels(step.tensors[-2]))
            labels = self._produced((name, output_axis), step.result.shape[-1])
            bias = step.given["self"] if step.name == "addmm" else None
        if bias is not None:
            labels = self.labels.join(labels, self._labels_of(bias))
        return compact(as_channels(labels, step.result) if step.name == "convolution" else labels)

    def _convolved(self, name: str, step: Step) -> Tensor:
        inputs, width, groups = step.channels(step.given["input"]), step.result.shape[1], step.given["groups"]
        if groups == 1:
            input_axis, output_axis = (0, 1) if step.given["transposed"] else (1, 0)
            self._consumed((name, input_axis), inputs)
            return self._produced((name, output_axis), width)
        # A grouped or depthwise convolution only loses whole groups: their inputs, filters and outputs.
        filters = self.labels.along((name, 0), len(step.given["weight"])).view(groups, -1)
        self.labels.freeze(filters[(inputs.reshape(groups, -1) == 0).any(1)], _FIXED)
        joined = self.labels.merge(torch.cat([filters, inputs.reshape(groups, -1)], 1), [1])
        return joined.expand(groups, width // groups).flatten()

    def _through_recurrence(self, recurrence: Recurrence) -> list[Tensor]:
        """The labels of the outputs, unless it is a cell, and then of the states."""
        x, cells = recurrence.x, recurrence.cells
        if x in self._made_by:
            self.readers[self._made_by[x]].add(None)
        inputs = self.labels.merge(self._labels_of(x), range(x.dim() - 1)).flatten().expand(x.shape[-1])
        # Zeros stand in for what a later step will feed back, as in a decoder with input feeding.
        fixed = (inputs == 0) & x.flatten(0, -2).any(0)
        self.labels.freeze(self.labels.along((self._stored[id(cells[0].w_ih)], 1), len(inputs))[fixed], _FIXED)
        states = []
        for first in range(0, len(cells), recurrence.directions):
            layer = [self._through_cell(cell, inputs) for cell in cells[first : first + recurrence.directions]]
            inputs = torch.cat([hidden for hidden, _ in layer])
            states += layer
        for weights in zip(*((cell.w_hh, cell.w_hr) for cell in cells), strict=True):
            self.equally_wide.append([(self._stored[id(each)], 0) for each in weights if each is not None])
        ends = [torch.stack(part).unsqueeze(1) for part in zip(*states, strict=True)][: len(recurrence.start)]
        for end, start in zip(ends, recurrence.start, strict=True):
            self.labels.join(end, self._labels_of(start))
        return [inputs, *ends] if recurrence.stacked else [end.flatten() for end in ends]

    def _through_cell(self, cell: Cell, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The labels of its hidden state and its memory. A unit has one row for each gate."""
        w_ih, w_hh = self._stored[id(cell.w_ih)], self._stored[id(cell.w_hh)]
        rows = [self._produced((name, 0), len(cell.w_ih)) for name in (w_ih, w_hh)]
        rows += [self._labels_of(bias).expand(len(bias)) for bias in (cell.b_ih, cell.b_hh) if bias is not None]
        width = (cell.w_hh if cell.w_hr is None else cell.w_hr).shape[1]
        hidden = memory = self.labels.merge(torch.cat(rows).view(-1, width), [0]).flatten().expand(width)
        if cell.w_hr is not None:
            self._consumed((self._stored[id(cell.w_hr)], 1), memory)
            hidden = self._produced((self._stored[id(cell.w_hr)], 0), len(cell.w_hr))
        self.consumers[w_ih, 1] = None
        self.labels.join(self.labels.along((w_ih, 1), len(inputs)), inputs)
        self._consumed((w_hh, 1), hidden)
        return hidden, memory

    def _consumed(self, axis: Axis, inputs: Tensor) -> None:
        self.consumers[axis] = None
        columns = self.labels.along(axis, len(inputs))
        self.labels.join(columns, inputs)
        self.labels.freeze(columns[inputs == 0], _FIXED)

    def _produced(self, axis: Axis, width: int) -> Tensor:
        self.producers[axis] = None
        labels = self.labels.along(axis, width)
        # A lone output, such as a gate on all channels, gets no label: it would couple those to each other.
        return labels if width > 1 else torch.zeros_like(labels)


def answers(model: nn.Module, x: ModelInput, returned: Any, recurrent: bool) -> dict[str, Tensor]:
    """What the model returned, without a recurrent state: that goes back into the model, and so may be narrower."""
    outputs = named_outputs(returned)
    if not recurrent or len(outputs) == 1:
        return outputs
    main, others = main_output(returned), find_other_outputs(model, x)
    return {name: output for name, output in outputs.items() if output is main or name in others}
