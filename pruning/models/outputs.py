"""Running a user's model."""

import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from evoprune.pruning.models.named_devices import on_any_device
from evoprune.pruning.models.surroundings import device_for, surrounded

T = TypeVar("T")
# What a wrapper passes on from a Hugging Face model's output object.
_TRANSFORMER_WORKINGS = re.compile(
    r"past_key_values|(encoder_|decoder_|cross_)?(hidden_states|attentions)\.|encoder_last_h"
)
# The output objects of transformers' own classes have workings of many more names, so there the answers are listed.
_TRANSFORMER_ANSWERS = re.compile(r"(?!\w*router_)\w*logits\w*|pred_\w+|pooler_output|\w+_embeds")


@dataclass(frozen=True)
class Convention:
    """How a model's `forward` takes token ids."""

    time_first: bool = False
    takes_state: bool = False  # as in forward(tokens, hidden), with the first state from init_hidden(n)
    names: tuple[str, ...] = ()  # of the arguments, where they go by name


@dataclass(frozen=True)
class Tokens:
    """A batch of text: one stream, or a source and the target so far. The scores are for the last one's positions."""

    ids: tuple[Tensor, ...]  # each [rows, time]
    convention: Convention

    def __len__(self) -> int:
        return len(self.ids[0])

    def __getitem__(self, rows: Any) -> "Tokens":
        return replace(self, ids=tuple(each[rows] for each in self.ids))

    def to(self, device: torch.device) -> "Tokens":
        return replace(self, ids=moved(self.ids, device))


@dataclass(frozen=True)
class Named:
    """A batch of several inputs, which `forward` takes as keywords, as one dict, or in order if they are numbered."""

    arrays: dict[str, Tensor]
    as_keywords: bool

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, rows: Any) -> "Named":
        return replace(self, arrays={name: each[rows] for name, each in self.arrays.items()})

    def to(self, device: torch.device) -> "Named":
        return replace(self, arrays=moved(self.arrays, device))


ModelInput = Tensor | Tokens | Named
Outputs = tuple[Tensor, ...]  # the main output, which the labels score, and then the others
OtherOutputs = Mapping[str, int | None]  # by name, as in `named_outputs`: the axis of the rows, if it has one
POSITIONAL = "#"  # begins the name of an input that is passed by its place, as in `#0`


class WithOtherMain(dict[str, int | None]):
    """The other outputs of a model whose first output does not count. `main` names the one that takes its place."""

    def __init__(self, others: OtherOutputs, main: str) -> None:
        super().__init__(others)
        self.main = main


def moved(nested: T, device: torch.device) -> T:
    """With its tensors on that device. The host does not wait for a copy to an accelerator."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"), nested)


def tensors_of(x: ModelInput) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else list(x.ids if isinstance(x, Tokens) else x.arrays.values())


def device_of(x: ModelInput) -> torch.device:
    return tensors_of(x)[0].device


def tensor_at(model: nn.Module, name: str) -> Tensor:
    """Like `get_parameter`, which scripted modules lack."""
    return attrgetter(name)(model)


def arguments_for(model: nn.Module, x: ModelInput) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and the keywords with which the model is called."""
    if isinstance(x, Tensor):
        return (_copy_for(model, x),), {}
    if isinstance(x, Named):
        arrays = {name: _copy_for(model, each) for name, each in x.arrays.items()}
        if all(name.startswith(POSITIONAL) for name in arrays):
            return tuple(arrays.values()), {}
        return ((), arrays) if x.as_keywords else ((arrays,), {})
    if x.convention.names:
        return (), dict(zip(x.convention.names, x.ids, strict=True), use_cache=False)
    ids = [(each.T if x.convention.time_first else each).clone(memory_format=torch.contiguous_format) for each in x.ids]
    state = [getattr(model, "init_hidden", lambda _: None)(len(x))] if x.convention.takes_state else []
    return (*ids, *state), {}


def call(model: nn.Module, x: ModelInput) -> Any:
    """Whatever the model returns for a batch."""
    return on_any_device(model, partial(_call, model, x))


def _call(model: nn.Module, x: ModelInput) -> Any:
    # Compiled code could not be watched. Only a process that has imported the compiler can hold any.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    device = device_for(model, device_of(x))
    with eager, surrounded(model, device):
        args, kwargs = arguments_for(model, x if device == device_of(x) else x.to(device))
        return model(*args, **kwargs)


def forward(model: nn.Module, x: ModelInput) -> Tensor:
    """The model's main output for a batch, in fp32 or better."""
    return _by_row(main_output(call(model, x)), x)


def forward_all(model: nn.Module, x: ModelInput, others: OtherOutputs) -> Outputs:
    """The main output and then the `others`, each with the batch's rows along its first axis."""
    returned = call(model, x)
    main = named_outputs(returned)[others.main] if isinstance(others, WithOtherMain) else main_output(returned)
    outputs, named = [_by_row(main, x)], named_outputs(returned) if others else {}
    for name, axis in others.items():
        output = (_at_least_fp32(named[name]) if named[name].is_floating_point() else named[name]).to(device_of(x))
        # It may have been squeezed for a batch of one, or have matched the trial batches' sizes by chance.
        if axis is not None and axis < output.dim() and output.shape[axis] == len(x):
            outputs.append(output.movedim(axis, 0))
        else:
            outputs.append(output.expand(len(x), *output.shape))
    return tuple(outputs)


def named_outputs(returned: Any, prefix: str = "") -> dict[str, Tensor]:
    """Every tensor in nested tuples, lists, dicts and dataclasses, by its path: `1`, `boxes`, `heads.0`."""
    if isinstance(returned, Tensor):
        return {prefix.removesuffix("."): returned}
    children: Mapping[Any, Any] = {}
    if isinstance(returned, Mapping):
        children = returned
    elif isinstance(returned, tuple | list):
        children = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    elif is_dataclass(returned) or hasattr(returned, "logits"):
        children = {name: getattr(returned, name) for name in dir(returned) if not name.startswith("_")}
    return {
        path: tensor
        for key, child in children.items()
        for path, tensor in named_outputs(child, f"{prefix}{key}.").items()
    }


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _by_row(scores: Tensor, x: ModelInput) -> Tensor:
    """A language model's scores become [rows, time, vocabulary], however it lays them out."""
    scores = _at_least_fp32(scores).to(device_of(x))
    if not isinstance(x, Tokens) or x.convention.names:
        return scores
    last = x.ids[-1].T if x.convention.time_first else x.ids[-1]
    if scores.shape[:-1] not in (last.shape, (last.numel(),)):
        raise ValueError(f"for ids of {list(last.shape)} forward returned {list(scores.shape)}")
    scores = scores.reshape(*last.shape, -1)
    return scores.transpose(0, 1) if x.convention.time_first else scores


def _copy_for(model: nn.Module, x: Tensor) -> Tensor:
    """In the model's precision. A copy, since the model may change it."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    return x.to(dtype if x.is_floating_point() else x.dtype, copy=True)


def concatenated(parts: Iterable[Outputs]) -> Outputs:
    return tuple(torch.cat(output) for output in zip(*parts, strict=True))


def find_other_outputs(model: nn.Module, x: ModelInput) -> dict[str, int | None]:
    """The outputs beside the main one that a user could rely on."""
    two = _other_outputs(model, x[torch.arange(2) % len(x)])
    if type(model).__module__.startswith("transformers."):
        two = {name: output for name, output in two.items() if _TRANSFORMER_ANSWERS.fullmatch(name)}
    return row_axes(two, _other_outputs(model, x[torch.arange(3) % len(x)]) if two else {})


def row_axes(two: Mapping[str, Tensor], three: Mapping[str, Tensor]) -> dict[str, int | None]:
    """From the outputs for two rows and for three. The axis that grows with the batch holds the rows."""
    axes = {}
    for name in (name for name in two if name in three):
        sizes = list(zip(two[name].shape, three[name].shape, strict=False))
        axes[name] = sizes.index((2, 3)) if (2, 3) in sizes else None
    return axes


def main_output_name(returned: Any) -> str:
    """Empty where the model returns just one tensor."""
    main = main_output(returned)
    return next(name for name, tensor in named_outputs(returned).items() if tensor is main)


def _other_outputs(model: nn.Module, x: ModelInput) -> dict[str, Tensor]:
    """Without a recurrent layer's state, which means something only to the model that made it."""
    states: list[Tensor] = []

    def note_state(layer: nn.Module, _: Any, output: Any) -> None:
        states.extend(named_outputs(output[1]).values())

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                hooks.enter_context(layer.register_forward_hook(note_state))
        returned = call(model, x)
    if isinstance(x, Tokens) and x.convention.takes_state and isinstance(returned, tuple):
        states.extend(named_outputs(returned[1:2]).values())
    passed_over = {id(tensor) for tensor in (main_output(returned), *states)}
    return {
        name: tensor
        for name, tensor in named_outputs(returned).items()
        if id(tensor) not in passed_over and tensor.numel() and not _TRANSFORMER_WORKINGS.match(name)
    }


def main_output(output: Any) -> Tensor:
    """The tensor itself, `logits`, or the first of several that is more than a single number, as a loss is."""

    def first(parts: list[Any]) -> Any:
        return next((part for part in parts if any(each.dim() for each in named_outputs(part).values())), parts[0])

    while not isinstance(output, Tensor):
        if isinstance(output, Mapping) and output:
            output = output["logits"] if "logits" in output else first(list(output.values()))
        elif isinstance(output, tuple | list) and output:
            output = first(list(output))
        elif hasattr(output, "logits"):
            output = output.logits
        elif is_dataclass(output) and fields(output):
            output = first([getattr(output, each.name) for each in fields(output)])
        else:
            raise TypeError(f"forward returned a {type(output).__name__}, not a tensor or a tuple or dict of tensors")
    return output
