"""Norms that span fewer channels than before: their gains and biases make up for the change in their statistics.

In four small language models with 17 to 50% of their width cut, that took 7 to 73% off the divergence.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import BaseTorchFunctionMode

from evoprune.pruning.compression.base import Source, to_stored
from evoprune.pruning.compression.calibration import calibration_inputs
from evoprune.pruning.compression.channels.labels import Axis, Statistic
from evoprune.pruning.compression.channels.sets import ChannelSet
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import call
from evoprune.pruning.models.tensors import differ
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica

_SHARDS = 4  # One of so many parts of the calibration rows is enough for two means of each channel.
_TOLERANCE = 1e-2  # Some norms round to half precision on the way.


@dataclass(frozen=True)
class Norm:
    """A module that gives (offset + gain) * normalised + bias."""

    path: str
    axis: int  # of the channels in its input
    centres: bool  # whether it takes their mean off
    gain: Axis
    offset: float  # 1 where the stored gain starts at zero, as Gemma's does
    bias: str | None

    def normalised(self, x: Tensor) -> Tensor:
        """[vectors, channels]"""
        x = x.movedim(self.axis, -1).flatten(0, -2).float()
        if self.centres:
            x = x - x.mean(1, keepdim=True)
        return x * (x.square().mean(1, keepdim=True) + 1e-12).rsqrt()

    def corrected(self, tensors: State, kept: Tensor, moments: Tensor) -> State:
        """Its tensors, still whole, such that the channels in the mask `kept` come out about as before."""
        mean, square = moments[:, kept].mean(1).tolist()
        mean = mean if self.centres else 0.0
        name = self.gain[0]
        gain = tensors[name].float() + self.offset
        changed = {name: gain * max(square - mean**2, 1e-12) ** 0.5 - self.offset}
        if self.bias:
            changed[self.bias] = tensors[self.bias].float() + mean * gain.view_as(tensors[self.bias])
        return {name: to_stored(each, tensors[name].dtype) for name, each in changed.items()}


def find_norms(model: nn.Module, sets: Sequence[ChannelSet]) -> list[Norm]:
    norms = {}
    for channels in sets:
        for path, statistic in channels.norms.items():
            with suppress(Exception):  # A module that does more than normalise may refuse our input in any way.
                norms[path] = _probed(model.get_submodule(path), path, statistic, channels)
    return [each for each in norms.values() if each]


def _probed(module: nn.Module, path: str, statistic: Statistic, channels: ChannelSet) -> Norm | None:
    """By its behaviour: it has only vectors, and its output does not depend on the scale of its input."""
    axes = {name.removeprefix(f"{path}."): (name, axis) for name, axis in channels.places}
    zeros = {name: torch.zeros_like(each, dtype=torch.float32) for name, each in module.named_parameters()}
    if not zeros or any(each.squeeze().dim() != 1 or name not in axes for name, each in zeros.items()):
        return None
    x = torch.randn(statistic.shape, generator=torch.Generator().manual_seed(0))

    def output(x: Tensor, *ones: str) -> Tensor:
        return functional_call(module, zeros | {name: zeros[name] + 1 for name in ones}, (x.clone(),))

    plain = output(x)
    effects = {name: output(x, name) - plain for name in zeros}
    biases = [name for name, each in effects.items() if not differ(torch.ones_like(each), each, _TOLERANCE)]
    gains = [name for name in zeros if name not in biases]
    if len(gains) != 1 or plain.shape != x.shape or differ(output(x, *gains), output(3 * x, *gains), _TOLERANCE):
        return None
    centres = not differ(output(x, *gains), output(x + 1, *gains), _TOLERANCE)
    offset = round(float(plain.norm() / effects[gains[0]].norm()))
    return Norm(path, statistic.axis, centres, axes[gains[0]], offset, axes[biases[0]][0] if biases else None)


def record_norms(norms: Sequence[Norm], source: Source, replica: Replica, deadline: Deadline) -> None:
    """Writes [2, channels] for each norm that runs: the mean and the mean square of what it has normalised."""
    plan, model, moments = source.plan, replica.student.model, defaultdict(list)

    def note(norm: Norm, module: nn.Module, args: Any) -> None:
        if args and all(each.numel() for each in module.parameters()):  # Those of a removed block are empty.
            x = norm.normalised(args[0])
            moments[norm.path].append(torch.stack([x.mean(0), x.square().mean(0)]))

    # Under any mode, torch's transformer layers call their norms, and on ordinary tensors.
    with ExitStack() as hooks, torch.no_grad(), BaseTorchFunctionMode():
        for norm in norms:
            hooks.enter_context(model.get_submodule(norm.path).register_forward_pre_hook(partial(note, norm)))
        for x in calibration_inputs(replica, plan.statistics_rows, plan.gradient_batch_size, deadline, 0, _SHARDS):
            call(model, x)
    means = {path: torch.stack(each).mean(0) for path, each in moments.items()}
    source.write("norms", {path: each for path, each in means.items() if each.isfinite().all()})


def read_moments(source: Source) -> State:
    return source.remembered("norms", lambda: source.read("norms"))
