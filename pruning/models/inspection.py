"""A first look at a model: which weights it uses and at what cost, and whether it treats each example alone."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.models.precision import channels_last
from evoprune.pruning.models.recording import Layout, Recorder, Use
from evoprune.pruning.models.tensors import differ, tensors_in
from evoprune.pruning.spec.errors import SpecError

_OUTPUT_BYTES = 32 << 20  # The outputs are only a sample, and a language model's are huge.
_INPUT = frozenset({"<input>"})  # the sources of an activation
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "grouped_mm")
_FUSED_LAYERS = ("mkldnn_rnn_layer", "cudnn_rnn", "native_multi_head_attention", "transformer_encoder_layer_fwd")
_LAYERS = (functional.linear, functional.multi_head_attention_forward, torch.conv1d, torch.conv2d, torch.conv3d)

_TOLERANCE = 0.02  # of the outputs' size; far above rounding, even in half precision


@dataclass(frozen=True)
class Activations:
    """Of one example, in the batch in which they were largest."""

    widest_bytes: int  # one tensor's
    total_bytes: int  # of all, which is more than a backward pass needs


@dataclass(frozen=True)
class Inspection:
    used: set[str]
    layouts: dict[str, Layout]  # in the order of their last use
    macs: dict[str, float]  # per example, by the parameter or buffer that the multiplied weight stems from
    outputs: Tensor
    activations: Activations


def inspect_model(model: nn.Module, batches: Sequence[ModelInput]) -> Inspection:
    layouts: dict[str, Layout] = {}

    def note(name: str, use: Use) -> None:
        known = layouts.pop(name, use.layout)
        layouts[name] = replace(known if known.multiplies else use.layout, embeds=known.embeds or use.layout.embeds)

    outputs: list[Tensor] = []
    counter, widest_bytes, total_bytes = _MacCounter(model), 1, 1
    with counter, _LayerInputs(counter), Recorder(model, note) as recorder:
        for x in batches:
            counter.sources.update((tensor, _INPUT) for tensor in tensors_in(x if isinstance(x, Tensor) else vars(x)))
            counter.activation_bytes.clear()
            output = forward(model, x)
            sizes = counter.activation_bytes or [output.nbytes]
            widest_bytes, total_bytes = max(widest_bytes, max(sizes) // len(x)), max(total_bytes, sum(sizes) // len(x))
            # Sentences differ in length.
            if not outputs or (
                output.shape[1:] == outputs[0].shape[1:] and len(outputs) * output.nbytes < _OUTPUT_BYTES
            ):
                outputs.append(output)
    used = set(recorder.touched)
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):  # Compiled code runs out of the recorder's sight.
            used.update(name for name, _ in module.named_parameters(path))
    rows = sum(len(x) for x in batches)
    macs = {name: total / rows for name, total in counter.macs.items()}
    return Inspection(used, layouts, macs, torch.cat(outputs), Activations(widest_bytes, total_bytes))


class _MacCounter(TorchDispatchMode):
    """Counts multiplications by weights among ATen's operations, to which einsum and scripted code come down too.

    A weight is whatever is computed from parameters and buffers without the model's input: it may be normalised,
    masked, cast or sliced on its way. A product counts if just one of its factors is a weight. That leaves out
    attention's products of two activations, and those that compute a weight, as spectral_norm's do.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._stored = dict(model.named_parameters()) | dict(model.named_buffers())
        self.macs: dict[str, float] = defaultdict(float)
        self.activation_bytes: list[int] = []
        # For each tensor, the names of the stored ones that it was computed from, or _INPUT. Constants have none.
        self.sources = WeakIdKeyDictionary({tensor: frozenset({name}) for name, tensor in self._stored.items()})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, which takes longer than most inspections."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # There `linear` and its like arrive before they are taken apart.
            with self:
                result = func.decompose(*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__.strip("_")
        for weight, macs in self._multiplications(name, func, args, result):
            self._charge(weight, macs)

        inputs = tensors_in([args, kwargs])
        if name.startswith("new_") or name.endswith("_like"):
            inputs = []  # These take only a shape or a dtype from their input.
        elif name in ("index", "index_select") and args[0].dim() > 2:
            inputs = inputs[:1]  # Matrices that a router picks from a stack of experts are still weights.
        sources = frozenset[str]().union(*(self.sources.get(each, ()) for each in inputs))
        for output in tensors_in(result):
            self.sources[output] = _INPUT if sources >= _INPUT else sources
            if sources >= _INPUT and not func.is_view and output.layout == torch.strided and not output.is_nested:
                self.activation_bytes.append(output.nbytes)
            if sources >= _INPUT and output._base is not None:  # It was written into a part of another tensor.
                self.sources[output._base] = _INPUT
        return result

    def is_weight(self, tensor: Tensor) -> bool:
        return bool(self.sources.get(tensor, _INPUT) - _INPUT)

    def _multiplications(self, name: str, func: Any, args: Any, result: Any) -> Iterator[tuple[Tensor, int]]:
        if name in _PRODUCTS:
            left, right = args[1:3] if "add" in name else args[:2]
            if self.is_weight(left) != self.is_weight(right):
                columns = right.shape[-1] if right.dim() > 1 else 1
                yield left if self.is_weight(left) else right, left.numel() * columns
        elif name == "convolution":
            x, weight, transposed = args[0], args[1], args[6]
            yield weight, (x if transposed else result).numel() * weight.shape[1:].numel()
        elif name == "trilinear":  # nn.Bilinear
            yield args[1], len(args[0]) * args[1].numel()
        elif name in _FUSED_LAYERS:  # Each of their matrices multiplies one vector for each of the input's.
            vectors = args[0].numel() // args[0].size(-1)
            weights = [value for key, value in zip(func._schema.arguments, args, strict=False) if "weight" in key.name]
            yield from ((weight, vectors * weight.numel()) for weight in tensors_in(weights) if weight.dim() == 2)

    def _charge(self, weight: Tensor, macs: int) -> None:
        """To the matrices that the weight stems from rather than to its scales and masks, in proportion to size."""
        if not self.is_weight(weight):
            return
        ranks = {name: _rank(self._stored[name]) for name in sorted(self.sources[weight])}
        best = max(ranks.values())
        if not any(best):  # A vector in a buffer, such as a rotary embedding's frequencies, is no layer.
            return
        sizes = {name: self._stored[name].numel() for name, rank in ranks.items() if rank == best}
        for name, size in sizes.items():
            self.macs[name] += macs * size / max(sum(sizes.values()), 1)


def _rank(stored: Tensor) -> tuple[bool, bool, bool]:
    """Higher for a likelier weight: a matrix beats weight_norm's [outputs, 1] scale, and a parameter its mask."""
    return sum(size > 1 for size in stored.shape) > 1, isinstance(stored, nn.Parameter), stored.dim() > 1


class _LayerInputs(TorchFunctionMode):
    """What a layer is applied to is an activation, even where it is a parameter, as a learned query is."""

    def __init__(self, counter: _MacCounter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LAYERS and args and self._counter.is_weight(args[0]):
            x = args[0].clone()
            self._counter.sources[x] = _INPUT
            args = [x if each is args[0] else each for each in args]
        return func(*args, **kwargs or {})


def check_behaviour(model: nn.Module, sample: ModelInput, source: str) -> list[str]:
    """Warnings for a model that is random or mixes examples. Raises SpecError for one that takes time first."""
    x = sample[:6]
    if _is_random(model, x):
        return [
            "The model's outputs are random even in eval mode, so its scores are noisy. "
            "Pass training=self.training to functional dropout."
        ]
    if not _depends_on_neighbours(partial(forward, model), x):
        return []
    if isinstance(x, Tensor) and _takes_time_first(model, x):
        raise SpecError(
            f"{source}: x has one example per row, but the model reads its first axis as time, so it would mix "
            "them. Build its layers with batch_first=True, which takes the same weights, or transpose in forward.",
            field="model",
        )
    return ["The model's output for one example depends on the others in its batch, so scores depend on batch size."]


def mixes_rows(model: nn.Module, x: ModelInput) -> bool:
    """Whether one example's output depends on the others. False for a random model, of which it cannot be told."""
    return not _is_random(model, x) and _depends_on_neighbours(partial(forward, model), x)


def _is_random(model: nn.Module, x: ModelInput) -> bool:
    return differ(forward(model, x), forward(model, x), _TOLERANCE)


def _depends_on_neighbours(run: Callable[[Any], Tensor], x: ModelInput) -> bool:
    """Whether the last row's output changes when the others become copies of it."""
    return differ(run(x)[-1], run(x[[-1] * len(x)])[-1], _TOLERANCE)


def _takes_time_first(model: nn.Module, x: Tensor) -> bool:
    """Whether it has such a layer, and stops mixing examples once they lie along the second axis."""
    if all(getattr(module, "batch_first", True) for module in model.modules()):
        return False
    try:
        return not _depends_on_neighbours(lambda x: forward(model, x.transpose(0, 1).contiguous()).transpose(0, 1), x)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return False


def takes_channels_last(model: nn.Module, x: ModelInput) -> bool:
    """Whether it has such convolutions, and gives the same outputs that way."""
    if not any(isinstance(each, nn.Conv2d) and each.weight.dtype == torch.float32 for each in model.modules()):
        return False
    plain = forward(model, x)
    try:
        with channels_last(True):
            return bool((forward(model, x) - plain).norm() <= 1e-4 * plain.norm())
    except Exception:  # The model's code relies on the usual layout.
        return False
