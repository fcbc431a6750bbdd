"""Following every channel through a model's own forward pass, operation by operation.

Beside each activation the tracer keeps its labels. A layer gives its outputs fresh labels, and joins
the labels of its inputs to those of its weight's columns. Other operations pass labels on by the rules in
labels.py. Where there is no rule, the labels are frozen: those channels stay, and the user is told why.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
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
from evoprune.pruning.models.outputs import ModelInput, call, named_outputs
from evoprune.pruning.models.recording import RECURRENT_KINDS

Watch = Callable[[Step, str | None, Tensor | None], None]
_FIXED = "they meet the model's input, or another tensor of fixed width"
_WEIGHT_ARGUMENTS = {"mm": "mat2", "addmm": "mat2", "convolution": "weight", "embedding": "weight"}
_PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_RECURRENT = [getattr(torch, kind + cell) for kind in RECURRENT_KINDS for cell in ("", "_cell")]


class _Calls(TorchFunctionMode):
    """Sees whole calls, before they are taken apart. Under any such mode, torch's transformer layers are not fused."""

    def __init__(self, freeze: Callable[[Tensor, str], None]) -> None:
        super().__init__()
        self._freeze = freeze

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) > 1 and args[1].dim() == 2:
            args = args[0].contiguous(), *args[1:]  # Or the weight might be copied for each row, and not be known.
        elif func in _RECURRENT and args:
            self._freeze(args[0], "they enter a recurrent layer")
        elif func is nn.functional.multi_head_attention_forward and args:
            self._freeze(args[0], "they enter nn.MultiheadAttention")
        return func(*args, **kwargs or {})


class Tracer(TorchDispatchMode):
    """A layer's weight *produces* channels along one axis and *consumes* them along another.

    `watch` is given each step, with the name of the layer that it applies, if any, and its first output's labels.
    """

    def __init__(self, model: nn.Module, watch: Watch | None = None) -> None:
        super().__init__()
        self._model, self._watch = model, watch
        self._device = next(model.parameters()).device
        self.labels = Labels(self._device)
        self.producers: dict[Axis, None] = {}  # in the order of their first use
        self.consumers: dict[Axis, None] = {}
        self.attended: list[Tensor] = []  # numbers that passed through attention
        self.readers: dict[str, set[str | None]] = defaultdict(set)  # of a layer's output: running means, or None
        self.used: set[str] = set()  # of the stored tensors
        self._stored: dict[int, str] = {}  # by id; a tied tensor has its first name
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._stored.setdefault(id(tensor), name)
        self._labels = WeakIdKeyDictionary()  # of activations
        self._weight_views = WeakIdKeyDictionary()  # the weight's name, and whether the view is its transpose
        self._made_by = WeakIdKeyDictionary()  # the layer whose output an activation is

    def trace(self, parts: Iterable[ModelInput]) -> None:
        for x in parts:
            with _Calls(self._freeze), self:
                returned = call(self._model, x)
            for output in named_outputs(returned).values():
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
        if self._watch:
            self._watch(step, layer, labels[0] if labels else None)
        return result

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
            if sum(size > 1 for size in tensor.shape) > 1:  # A matrix that is used in any other way keeps its shape.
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
