"""From a model to its channel graph: trace it, drop the sets that must stay or that fail a trial cut, and say why."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from evoprune.pruning.compression.base import InspectedModel
from evoprune.pruning.compression.channels.consumers import Consumer
from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.compression.channels.sets import Attribute, ChannelSet, common_module, form_sets
from evoprune.pruning.compression.channels.tracer import Tracer
from evoprune.pruning.compression.channels.trials import Trials
from evoprune.pruning.compression.channels.uniform import stated_by_config
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.modes import shortened
from evoprune.pruning.models.outputs import ModelInput
from evoprune.pruning.models.weights import Group, Weight, check_globs, form_groups, matches, select_weights
from evoprune.pruning.spec.errors import SpecError, describe, listing
from evoprune.pruning.spec.job import JobSpec

_WIDEST_STEP = 8  # channels: one AVX register of fp32, and what tensor cores ask for
_LEAST_STEPS = 8
_SPACING = 0.96
_WEIGHT = re.compile(r"weight((?:_[ih]h(?:_l\d+)?(?:_reverse)?)?)$")  # with the ending that its bias has too

# Couplings do not depend on the size of a batch, and trials run it many times, so the first batches are tiny.
_FIRST_ROWS, _LATER_ROWS = 2, 32
_RIGID_MODULES: dict[tuple[type[nn.Module], ...], str] = {
    (torch.jit.ScriptModule,): "belongs to a scripted module; give the model unscripted",
    (nn.MultiheadAttention,): "belongs to nn.MultiheadAttention, whose heads must add up to its input's width",
}


@dataclass(frozen=True)
class ChannelGraph:
    """What a job may cut from a model, and to which widths."""

    sets: list[ChannelSet]
    widths: list[list[int]]  # by set: how many units it may keep, in rising order
    consumers: list[Consumer]
    attributes: list[Attribute]  # of modules
    settings: list[Attribute]  # of a Hugging Face model's config

    @property
    def dense_units(self) -> list[int]:
        return [each[-1] for each in self.widths]

    @property
    def tensors(self) -> list[str]:
        """All that may change."""
        cut = [name for each in self.sets for name, _ in each.places]
        return list(dict.fromkeys([*cut, *(each.shift[0] for each in self.consumers if each.shift)]))


def allowed_widths(channels: ChannelSet, round_to: int | None) -> list[int]:
    """In units, and at least 4% apart. By default the multiple is 8 channels, or less where that leaves few steps."""
    width = channels.units * channels.channels_each
    multiple = round_to or min(_WIDEST_STEP, 2 ** int(math.log2(max(width / _LEAST_STEPS, 1))))
    step = multiple // math.gcd(multiple, channels.channels_each)
    widths = [channels.units]
    for units in reversed(range(step, channels.units, step)):
        if channels.fewest <= units <= widths[-1] * _SPACING:
            widths.append(units)
    return widths[::-1]


def find_channels(inspected: InspectedModel) -> tuple[ChannelGraph, list[Weight], list[Group], dict[str, str]]:
    """Also the weights that may change, the groups of sets, and what is left whole."""
    spec, dense, model, inspection = inspected.spec, inspected.dense, inspected.module, inspected.inspection
    check_globs("include", spec.include, list(dense.state))
    tracer, parts = _traced(model, inspected.sample, set(inspection.layouts))
    used_in_eval = inspection.used | tracer.used
    tracer.trace_training(parts)
    training_only = tracer.used - used_in_eval
    # `include` picks layers for their outputs. The layers that read those must follow, whatever their names.
    anything = spec.model_copy(update={"include": []})
    in_any_mode = replace(inspection, used=inspection.used | training_only)
    spared = set() if spec.include else inspected.spared
    weights, skipped = select_weights(anything, dense, model, in_any_mode, spared, [])
    fixed = _fixed(spec, dense, model, tracer, skipped)
    sets, whole = form_sets(tracer)

    def leave_whole(reasons: dict[ChannelSet, str]) -> None:
        for channels, reason in reasons.items():
            sets.remove(channels)
            whole.update((name, reason) for name, _ in channels.producers)

    unseen = _within_reach_of_unused(sets, dense, model, tracer.used)
    objections = {each: _objection(spec, each, fixed, dense) or unseen.get(each) for each in sets}
    leave_whole({each: reason for each, reason in objections.items() if reason})
    # The sets that the first release found come first, as they do in the masks of its checkpoints.
    later = [each for each in sets if any(name in tracer.further for name, _ in each.places)]
    trials = Trials(model, dense.state, parts, bool(tracer.equally_wide))
    trials.admit([each for each in sets if each not in later])
    trials.admit_further(later)
    whole.update((name, reason) for each, reason in trials.failed.items() for name, _ in each.producers)
    sets = list(trials.passed)

    widths = {each: allowed_widths(each, spec.round_to) for each in sets}
    if spec.uniform_widths:
        families = stated_by_config(dense, widths)
        widths = {each: family.widths for family in families for each in family.sets}
        leave_whole({each: "the config cannot state another number of them" for each in sets if each not in widths})
        settings = [setting for family in families for setting in family.settings]
        groups = [Group(family.settings[0].name, tuple(map(sets.index, family.sets))) for family in families]
    else:
        settings = []
        groups = form_groups(spec, _stand_ins(sets, weights), model, list(inspection.layouts)) if sets else []

    consumers = [
        Consumer.of(axis, dense.state[axis[0]].shape, sets, _shift(axis, model, tracer, fixed))
        for axis in dict.fromkeys(axis for each in sets for axis in each.consumers)
    ]
    graph = ChannelGraph(sets, [widths[each] for each in sets], consumers, trials.attributes(sets), settings)
    unused = [name for name, each in model.named_parameters() if each.dim() > 1 and name not in in_any_mode.used]
    if sets and unused:
        inspected.warnings.append(
            f"{listing(unused)} ran in neither eval nor training mode and keep their shapes. No channels whose number "
            "fits them were removed, but check the result before you use those layers."
        )
    changing = set(graph.tensors)
    layers = [each for each in weights if each.name in changing and each.name in inspection.layouts]
    whole |= dict.fromkeys(training_only, "it runs only in training mode")
    return graph, layers, groups, skipped | _left_whole(weights, changing, whole, fixed)


def _traced(model: nn.Module, sample: Examples, layers: set[str]) -> tuple[Tracer, list[ModelInput]]:
    """Trace as many rows as it takes for all these layers to run. Also gives the batches in which any ran first."""
    tracer, parts = Tracer(model), []
    first_rows = sample.take(range(min(len(sample), 2 * _FIRST_ROWS)))
    first = sorted(map(shortened, first_rows.inputs(_FIRST_ROWS)), key=len, reverse=True)
    try:
        for x in chain(first, (batch.x for batch in sample.batches(_LATER_ROWS))):
            seen = len(tracer.used)
            tracer.trace([x])
            if len(tracer.used) > seen:
                parts.append(x)
            if layers <= tracer.used:
                break
    except Exception as error:
        raise SpecError(
            f"structure: the model's channels could not be followed ({describe(error)}). Try structure: weights."
        ) from error
    return tracer, parts


def _fixed(
    spec: JobSpec, dense: DenseModel, model: nn.Module, tracer: Tracer, skipped: dict[str, str]
) -> dict[str, str]:
    """The tensors that must not change. Each reason goes on from the tensor's name."""
    fixed = {}
    for name, reason in skipped.items():
        # A bias or a scale of shape [1, channels, 1, 1] is skipped as a weight, but is cut with its channels.
        if sum(size > 1 for size in dense.state[name].shape) > 1 or name.endswith("weight"):
            fixed[name] = f"is skipped: {reason}"
    fixed |= {names[0]: "matches exclude" for names in dense.tied if matches(names, spec.exclude)}
    fixed |= dict.fromkeys(dense.overlapping, "shares memory with another tensor")
    for path, module in model.named_modules():
        for kinds, reason in _RIGID_MODULES.items():
            if isinstance(module, kinds):
                fixed |= {name: reason for name, _ in module.named_parameters(path)}
    for name, axis in tracer.consumers:
        if (name, 1 - axis) in tracer.consumers:
            fixed[name] = "is used in both directions"
    return fixed


def _objection(spec: JobSpec, channels: ChannelSet, fixed: dict[str, str], dense: DenseModel) -> str | None:
    for name, _ in channels.places:
        if name in fixed:
            return f"they lie in {name}, which {fixed[name]}"
    producers = {name for name, _ in channels.producers}
    aliases = [name for names in dense.tied if names[0] in producers for name in names]
    if spec.include and not matches(aliases, spec.include):
        return "the layer does not match include"
    if len(allowed_widths(channels, spec.round_to)) < 2:
        return "they are too few to leave a smaller multiple of round_to" if spec.round_to else "they are too few"
    return None


def _within_reach_of_unused(
    sets: list[ChannelSet], dense: DenseModel, model: nn.Module, used: set[str]
) -> dict[ChannelSet, str]:
    """The sets that a tensor which ran in neither mode may depend on, such as a head that runs only with labels.

    No trace shows what such a layer reads or adds to, so this goes by widths.
    """
    modules = dict(model.named_modules())
    unused = {}  # a layer's outputs and inputs, or the shape of anything else
    for name in (names[0] for names in dense.tied if names[0] not in used):
        module, tensor = modules.get(name.removesuffix(".weight")), dense.state[name]
        if tensor.is_floating_point():
            unused[name] = (module.out_channels, module.in_channels) if isinstance(module, _ConvNd) else tensor.shape

    widths = {each: {dense.state[name].shape[axis] for name, axis in each.places} for each in sets}
    reasons: dict[ChannelSet, str] = {}
    for channels in sets if unused else ():
        own = widths[channels] | {channels.units * channels.channels_each}
        others = {width for each in sets if each is not channels for width in widths[each]}
        block = _enclosing_block(channels, modules)
        for name, sizes in unused.items():
            # A block's inner channels are not handed out to be joined or flattened, and heads are not read at all.
            inside = name.startswith(block)
            fits = not own.isdisjoint(sizes) and (inside or not channels.heads)
            if inside and len(sizes) == 2:
                may_flatten = dense.state[channels.name].dim() > 2 and dense.state[name].dim() == 2
                flattened = may_flatten and any(sizes[1] % width == 0 for width in own)
                concatenated = any(sizes[1] - width in others for width in own)
                fits = fits or flattened or concatenated
            if fits:
                reasons[channels] = (
                    f"their width fits {name}, which ran in neither eval nor training mode and so cannot be cut with "
                    "them; remove it from the model if it is not needed"
                )
                break
    return reasons


def _enclosing_block(channels: ChannelSet, modules: dict[str, nn.Module]) -> str:
    """The prefix of the innermost module that holds all of the set's tensors and is more than a list of layers."""
    path = common_module(name for name, _ in channels.places)
    while path and isinstance(modules.get(".".join(path)), nn.Sequential | nn.ModuleList | nn.ModuleDict):
        path.pop()
    return "".join(f"{part}." for part in path)


def _shift(axis: Axis, model: nn.Module, tracer: Tracer, fixed: dict[str, str]) -> tuple[str, int] | None:
    """What can take up the mean of a layer's removed inputs, and with which sign.

    That is the layer's own bias, or else the running mean of a BatchNorm that reads its output and nothing else.
    """
    name, state = axis[0], model.state_dict(keep_vars=True)
    bias, outputs = _WEIGHT.sub(r"bias\1", name), state[name].shape[1 - axis[1]]
    if bias != name and bias in state and state[bias].shape == (outputs,):
        shared = sum(each is state[bias] for each in state.values()) > 1
        return None if bias in fixed or shared else (bias, 1)
    if len(tracer.readers[name]) != 1:
        return None
    (mean,) = tracer.readers[name]
    shared = sum(mean in each for each in tracer.readers.values()) > 1
    return None if mean is None or mean in fixed or shared else (mean, -1)


def _stand_ins(sets: list[ChannelSet], weights: list[Weight]) -> list[Weight]:
    """For grouping: each set as its first producer, under all its producers' names."""
    by_name, seen, stand_ins = {each.name: each for each in weights}, Counter[str](), []
    for each in sets:
        seen[each.name] += 1
        names = tuple(alias for name, _ in each.producers for alias in by_name[name].names)
        name = each.name if seen[each.name] == 1 else f"{each.name}#{seen[each.name]}"
        stand_ins.append(replace(by_name[each.name], name=name, names=names))
    return stand_ins


def _left_whole(
    weights: list[Weight], changing: set[str], whole: dict[str, str], fixed: dict[str, str]
) -> dict[str, str]:
    """A layer that may still lose inputs is listed for its outputs alone."""
    listed = {}
    for name in (weight.name for weight in weights):
        if name in fixed:
            listed[name] = f"it {fixed[name]}"
        elif name in whole:
            listed[f"{name} (outputs)" if name in changing else name] = f"its outputs stay: {whole[name]}"
        elif name not in changing:
            listed[name] = "none of the channels that it acts on can go"
    return listed
