"""Following every channel through a model's own forward pass, operation by operation.

Beside each activation the tracer keeps its labels. A layer gives its outputs fresh labels, and joins
the labels of its inputs to those of its weight's columns. Other operations pass labels on by the rules in
labels.py. Where there is no rule, the labels are frozen: those channels stay, and the user is told why.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from evoprune.pruning.compression.channels.divisions import note_division
from evoprune.pruning.compression.channels.forwards import Attention, View
from evoprune.pruning.compression.channels.labels import (
    FIXED,
    Axis,
    Labels,
    Sought,
    Statistic,
    Step,
    as_channels,
    attends,
    compact,
    numbers,
    of_layers,
    rule_for,
)
from evoprune.pruning.models.recurrence import Recurrence

_WEIGHT_ARGUMENTS = {"mm": "mat2", "addmm": "mat2", "convolution": "weight", "embedding": "weight"}


class Watcher:
    """Is told what a traced model computes."""

    share = 1.0  # of the work of the layer that is being applied, which the model does when it is not traced

    def step(self, step: Step, layer: str | None, labels: Tensor | None) -> None:
        """With the name of the layer that it applies, if any, and its first output's labels."""

    def recurrence(self, recurrence: Recurrence, layer: str) -> None:
        """With the name of its first weight."""


class Operations(TorchDispatchMode):
    """A layer's weight *produces* channels along one axis and *consumes* them along another."""

    def __init__(self, model: nn.Module, watcher: Watcher | None = None, sought: Sought = Sought.EXACT) -> None:
        super().__init__()
        self._model, self.watcher, self._paused = model, watcher or Watcher(), False
        self._device = next(model.parameters()).device
        self.labels = Labels(self._device, sought)
        self.producers: dict[Axis, None] = {}  # in the order of their first use
        self.consumers: dict[Axis, None] = {}
        self.attended: list[Tensor] = []  # numbers that passed through attention
        self.readers: dict[str, set[str | None]] = defaultdict(set)  # of a layer's output: running means, or None
        self.used: set[str] = set()  # of the stored tensors
        self.further: set[str] = set()  # the weights that the first release could not follow
        self.equally_wide: list[list[Axis]] = []  # A stack's layers and directions have one hidden size.
        self.workings: set[str] = set()  # the outputs whose widths may change
        self.attentions: dict[str, Attention] = {}
        self.views: list[tuple[View, Tensor]] = []  # with the labels of their results
        self.statistics: list[tuple[str, Statistic]] = []  # with the paths of the modules that take them
        self._running = [""]
        self._stored: dict[int, str] = {}  # by id; a tied tensor has its first name
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._stored.setdefault(id(tensor), name)
        self._labels = WeakIdKeyDictionary()  # of activations
        self._weight_views = WeakIdKeyDictionary()  # the weight's name, and whether the view is its transpose
        self.made_by = WeakIdKeyDictionary()  # the layer whose output an activation is

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._paused:
            return result
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        step = Step(func, given, result, self.labels, self.labels_of)
        for tensor in step.tensors:
            if id(tensor) in self._stored:
                self.used.add(self._stored[id(tensor)])
            if tensor in self.made_by:
                self.readers[self.made_by[tensor]].add(self._stored.get(id(given.get("running_mean"))))

        weight = self._weight(given[_WEIGHT_ARGUMENTS[step.name]]) if step.name in _WEIGHT_ARGUMENTS else None
        if weight:
            layer, labels = weight[0], [self._through_layer(step, *weight)]
            self.made_by[result] = layer
        else:
            layer, labels = None, self._through_operation(step)
        for output, each in zip(step.outputs, labels, strict=False):
            self.label(output, each)
        self.statistics += [(self._running[-1], each) for each in self.labels.statistics[len(self.statistics) :]]
        self.watcher.step(step, layer, labels[0] if labels else None)
        return result

    def name_of(self, tensor: Tensor | None) -> str:
        """Empty unless it is a stored tensor."""
        return self._stored.get(id(tensor), "")

    def label(self, tensor: Tensor, labels: Tensor) -> None:
        self._labels[tensor] = labels[(None,) * (tensor.dim() - labels.dim())]

    def note_view(self, x: Tensor, written: list[Any], result: Tensor) -> None:
        if result in self._labels and all(isinstance(size, Integral) for size in written):
            view = View(self._running[-1], tuple(x.shape), tuple(map(int, written)), tuple(result.shape))
            self.views.append((view, self._labels[result]))

    def note_attention(self, weights: list[str], output: str, heads: int) -> None:
        self.attentions[output] = Attention(self._running[-1], tuple(weights), output, heads)

    @contextmanager
    def pausing(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def freeze(self, tensor: Tensor, reason: str) -> None:
        if tensor in self._labels:
            self.labels.freeze(self._labels[tensor], reason)

    def labels_of(self, tensor: Tensor) -> Tensor:
        if tensor in self._labels:
            return self._labels[tensor]
        long_axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
        if id(tensor) in self._stored and len(long_axes) == 1:  # a bias, a scale or a running statistic
            axis = self._stored[id(tensor)], long_axes[0]
            return self.labels.along(axis, tensor.numel(), layer=False).view(tensor.shape)
        if self._is_table(tensor):
            index = 1 if tensor.dim() == 4 and len(tensor) == 1 else tensor.dim() - 1  # An image's are not last.
            labels = self.labels.along((self._stored[id(tensor)], index), tensor.shape[index], layer=False)
            return labels.view([-1 if axis == index else 1 for axis in range(tensor.dim())])
        return torch.zeros([1] * tensor.dim(), dtype=torch.int32, device=self._device)

    def _is_table(self, tensor: Tensor) -> bool:
        """Whether it is a stored tensor that is taken to have channels along one axis, as a position embedding has."""
        return self.labels.sought is Sought.SPANNED and id(tensor) in self._stored and tensor.squeeze().dim() > 1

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
            if matrix and not self._is_table(tensor):  # A matrix that is used in any other way keeps its shape.
                for axis in (0, 1):
                    self.labels.freeze(self.labels.along((name, axis), tensor.shape[axis ^ flipped]), reason)

        inputs = [self.labels_of(each) for each in step.tensors if each.numel()]
        labelled = [labels for labels in inputs if labels.any()]
        rule = rule_for(step) if labelled else None
        if rule:
            with suppress(RuntimeError, IndexError, ValueError):  # an overload, or an empty tensor, that it is not for
                outputs = rule(step)
                if attends(step) and of_layers(outputs[0]):
                    self.attended.append(numbers(outputs[0]))
                if outputs:
                    note_division(step, outputs[0])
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
            labels, bias = self.produced((name, output_axis), step.result.shape[-1]), None
        elif step.name == "convolution":
            labels, bias = self._convolved(name, step), step.given["bias"]
        else:
            self.consumed((name, input_axis), step.channels(step.tensors[-2]))
            labels = self.produced((name, output_axis), step.result.shape[-1])
            bias = step.given["self"] if step.name == "addmm" else None
        if bias is not None:
            labels = self.labels.join(labels, self.labels_of(bias))
        return compact(as_channels(labels, step.result) if step.name == "convolution" else labels)

    def _convolved(self, name: str, step: Step) -> Tensor:
        inputs, width, groups = step.channels(step.given["input"]), step.result.shape[1], step.given["groups"]
        if groups == 1:
            input_axis, output_axis = (0, 1) if step.given["transposed"] else (1, 0)
            self.consumed((name, input_axis), inputs)
            return self.produced((name, output_axis), width)
        # A grouped or depthwise convolution only loses whole groups: their inputs, filters and outputs.
        filters = self.labels.along((name, 0), len(step.given["weight"])).view(groups, -1)
        self.labels.freeze(filters[(inputs.reshape(groups, -1) == 0).any(1)], FIXED)
        joined = self.labels.merge(torch.cat([filters, inputs.reshape(groups, -1)], 1), [1])
        return joined.expand(groups, width // groups).flatten()

    def consumed(self, axis: Axis, inputs: Tensor) -> None:
        self.consumers[axis] = None
        columns = self.labels.along(axis, len(inputs))
        self.labels.join(columns, inputs)
        self.labels.freeze(columns[inputs == 0], FIXED)

    def produced(self, axis: Axis, width: int) -> Tensor:
        self.producers[axis] = None
        labels = self.labels.along(axis, width)
        # A lone output, such as a gate on all channels, gets no label: it would couple those to each other.
        return labels if width > 1 else torch.zeros_like(labels)
