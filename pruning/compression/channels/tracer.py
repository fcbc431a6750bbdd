"""Following every channel through a model's own forward pass, operation by operation."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from evoprune.pruning.compression.channels.labels import Axis, Labels, compact, numbers, of_layers
from evoprune.pruning.compression.channels.operations import Step, as_channels, attends, rule_for
from evoprune.pruning.models.outputs import ModelInput, forward

_FIXED = "they meet the model's input, or another tensor of fixed width"
_PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_RECURRENT = [getattr(torch, kind + cell) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")]
_RIGID = dict.fromkeys(_RECURRENT, "they enter a recurrent layer") | {
    nn.functional.multi_head_attention_forward: "they enter nn.MultiheadAttention"
}


class _Calls(TorchFunctionMode):
    """Sees whole calls, before they are taken apart. Under any such mode, torch's transformer layers are not fused."""

    def __init__(self, freeze: Callable[[Tensor, str], None]) -> None:
        super().__init__()
        self._freeze = freeze

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) > 1 and args[1].dim() == 2:
            args = args[0].contiguous(), *args[1:]  # Or the weight might be copied for each row, and not be known.
        elif func in _RIGID and args:
            self._freeze(args[0], _RIGID[func])
        return func(*args, **kwargs or {})


class Tracer(TorchDispatchMode):
    """A layer's weight *produces* channels along one axis and *consumes* them along another.

    `watch` is given each step, with the name of the layer that it applies, if any, and its first output's labels.
    """

    def __init__(
        self, model: nn.Module, watch: Callable[[Step, str | None, Tensor | None], None] | None = None
    ) -> None:
        super().__init__()
        self._model, self._watch = model, watch
        self._device = next(model.parameters()).device
        self.labels = Labels(self._device)
        self.producers: dict[Axis, None] = {}  # in the order of their first use
        self.consumers: dict[Axis, None] = {}
        self.attended: list[Tensor] = []  # numbers that passed through attention
        self.readers: dict[str, set[str | None]] = defaultdict(set)  # of a layer's output: running means, or None
        self.used: set[str] = set()  # of the stored tensors
        self._stored: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._stored.setdefault(id(tensor), name)
        self._labels, self._flipped, self._made_by = (WeakIdKeyDictionary() for _ in range(3))

    def trace(self, parts: Iterable[ModelInput]) -> None:
        def ended(_: nn.Module, __: Any, output: Any) -> None:
            results.extend(each for each in tree_leaves(output) if isinstance(each, Tensor))

        for x in parts:
            results: list[Tensor] = []
            hook = None if isinstance(self._model, torch.jit.ScriptModule) else self._model.register_forward_hook(ended)
            try:
                with _Calls(self._freeze), self:
                    results.append(forward(self._model, x))
            finally:
                if hook:
                    hook.remove()
            for each in results:
                self._freeze(each, "they are outputs of the model")

    def _freeze(self, tensor: Tensor, reason: str) -> None:
        if tensor in self._labels:
            self.labels.freeze(self._labels[tensor], reason)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        step = Step(func, given, result, self.labels, self._labels_of)
        for tensor in step.tensors:
            self.used.update([self._stored[id(tensor)]] if id(tensor) in self._stored else [])
            if tensor in self._made_by:
                self.readers[self._made_by[tensor]].add(self._stored.get(id(given.get("running_mean"))))
        layer, labels = self._layer(step) or (None, self._passed(step))
        for output, each in zip(step.outputs, labels, strict=False):
            self._labels[output] = each[(None,) * (output.dim() - each.dim())]
        if layer:
            self._made_by[result] = layer
        if self._watch:
            self._watch(step, layer, labels[0] if labels else None)
        return result

    def _labels_of(self, tensor: Tensor) -> Tensor:
        if tensor in self._labels:
            return self._labels[tensor]
        long = [axis for axis, size in enumerate(tensor.shape) if size > 1]
        if id(tensor) in self._stored and len(long) == 1:
            axis = self._stored[id(tensor)], long[0]
            return self.labels.along(axis, tensor.numel(), layer=False).view(tensor.shape)
        return torch.zeros([1] * tensor.dim(), dtype=torch.int32, device=self._device)

    def _weight(self, tensor: Tensor) -> tuple[str, bool] | None:
        """Its name, and whether this is its transpose."""
        if id(tensor) in self._stored and tensor.dim() > 1:
            return self._stored[id(tensor)], False
        return self._flipped.get(tensor)

    def _passed(self, step: Step) -> list[Tensor]:
        weights = [(weight, tensor) for tensor in step.tensors if (weight := self._weight(tensor))]
        if weights and step.name in ("t", "transpose", "permute") and step.result.dim() == 2:
            (name, flipped), tensor = weights[0]
            self._flipped[step.result] = name, flipped != (step.result.stride() != tensor.stride())
            return []
        reason = f"they pass through {step.name}, which cannot be followed"
        for (name, flipped), tensor in weights:
            for axis in (0, 1) if sum(size > 1 for size in tensor.shape) > 1 else ():
                self.labels.freeze(self.labels.along((name, axis), tensor.shape[axis ^ flipped]), reason)
        labelled = [labels for each in step.tensors if each.numel() and (labels := self._labels_of(each)).any()]
        into_view = step.name == "copy" and step.tensors[0]._base is not None  # The whole would not get the labels.
        if labelled and not into_view and (rule := rule_for(step)):
            with suppress(RuntimeError, IndexError, ValueError):  # an overload, or an empty tensor, that it is not for
                passed = rule(step)
                if attends(step) and of_layers(passed[0]):
                    self.attended.append(numbers(passed[0]))
                return passed
        for labels in labelled:
            self.labels.freeze(labels, reason)
        for output in step.outputs:
            self._labels.pop(output, None)
        return []

    def _layer(self, step: Step) -> tuple[str, list[Tensor]] | None:
        key = {"mm": "mat2", "addmm": "mat2", "convolution": "weight", "embedding": "weight"}.get(step.name)
        if key is None or (weight := self._weight(step.given[key])) is None:
            return None
        (name, flipped), given = weight, step.given
        if step.name == "embedding":
            labels, bias = self._produced((name, 1 ^ flipped), step.result.shape[-1]), None
        elif step.name == "convolution":
            labels, bias = self._convolved(name, step), given["bias"]
        else:
            self._consumed((name, int(flipped)), step.channels(step.tensors[-2]))
            labels = self._produced((name, 1 ^ flipped), step.result.shape[-1])
            bias = given["self"] if step.name == "addmm" else None
        labels = labels if bias is None else self.labels.join(labels, self._labels_of(bias))
        return name, [compact(as_channels(labels, step.result) if step.name == "convolution" else labels)]

    def _convolved(self, name: str, step: Step) -> Tensor:
        inputs, width = step.channels(step.given["input"]), step.result.shape[1]
        groups, transposed = step.given["groups"], int(step.given["transposed"])
        if groups == 1:
            self._consumed((name, 1 - transposed), inputs)
            return self._produced((name, transposed), width)
        # A grouped or depthwise convolution only loses whole groups: their inputs, filters and outputs.
        filters = self.labels.along((name, 0), len(step.given["weight"])).view(groups, -1)
        self.labels.freeze(filters[(inputs.reshape(groups, -1) == 0).any(1)], _FIXED)
        joined = self.labels.merge(torch.cat([filters, inputs.reshape(groups, -1)], 1), [1])
        return joined.expand(groups, width // groups).flatten()

    def _consumed(self, axis: Axis, inputs: Tensor) -> None:
        self.consumers[axis] = None
        own = self.labels.along(axis, len(inputs))
        self.labels.join(own, inputs)
        self.labels.freeze(own[inputs == 0], _FIXED)

    def _produced(self, axis: Axis, width: int) -> Tensor:
        """A lone output, such as a gate on all channels, gets no label: it would tie those together."""
        self.producers[axis] = None
        return self.labels.along(axis, width) * (width > 1)
