"""From a model to a plan: trace it, drop what must stay or does not survive a trial, and say why."""

from collections import Counter
from dataclasses import replace
from itertools import chain

import torch
from torch import nn

from evoprune.pruning.compression.channels.consumers import Consumer
from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.compression.channels.plan import Plan, allowed_widths
from evoprune.pruning.compression.channels.sets import ChannelSet, form_sets
from evoprune.pruning.compression.channels.tracer import Tracer
from evoprune.pruning.compression.channels.trials import Trials
from evoprune.pruning.compression.channels.uniform import stated_by_config
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.models.groups import Group, form_groups
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.outputs import ModelInput, Tokens
from evoprune.pruning.models.recording.inspection import Inspection
from evoprune.pruning.models.weights import Weight, check_globs, matches, select_weights
from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.job import JobSpec

_TRIAL_TOKENS, _FIRST_ROWS, _LATER_ROWS = 24, 2, 32
_RIGID = {
    (torch.jit.ScriptModule,): "belongs to a scripted module; give the model unscripted",
    (nn.RNNBase, nn.RNNCellBase): "belongs to a recurrent layer, whose widths are not cut",
    (nn.MultiheadAttention,): "belongs to nn.MultiheadAttention, whose heads must add up to its input's width",
}


def find_channels(
    spec: JobSpec,
    dense: DenseModel,
    model: nn.Module,
    inspection: Inspection,
    spared: set[str],
    sample: Examples,
    notes: list[str],
) -> tuple[Plan, list[Weight], list[Group], dict[str, str]]:
    """Also the weights that may change, the groups of sets, and what is left whole."""
    check_globs("include", spec.include, list(dense.state))
    # `include` picks layers for their outputs. The layers that read those must follow, whatever their names.
    anything = spec.model_copy(update={"include": []})
    weights, skipped = select_weights(anything, dense, model, inspection, set() if spec.include else spared, [])
    tracer, parts = _traced(model, sample, set(inspection.layouts))
    sets, whole = form_sets(tracer)
    fixed = _fixed(spec, dense, model, skipped)
    fixed |= {
        name: "is used in both directions" for name, axis in tracer.consumers if (name, 1 - axis) in tracer.consumers
    }

    def leave(unfit: list[ChannelSet], reason: str) -> None:
        sets[:] = [each for each in sets if not any(each is other for other in unfit)]
        whole.update({name: reason for each in unfit for name, _ in each.producers})

    for each in list(sets):
        if reason := _objection(spec, each, fixed, dense):
            leave([each], reason)
    trials = Trials(model, dense.state, parts)
    trials.run(sets)
    leave(trials.failed, "without some of them the model failed or answered wrongly; look for a fixed size in forward")
    widths = {id(each): allowed_widths(each, spec.round_to) for each in sets}
    families = stated_by_config(dense, sets, widths) if spec.uniform_widths else []
    if spec.uniform_widths:
        stated = {id(each): family.widths for family in families for each in family.sets}
        leave([each for each in sets if id(each) not in stated], "the config cannot state another number of them")
        widths |= stated
    consumers = [
        Consumer.of(axis, dense.state[axis[0]].shape, sets, _shift(axis, model, tracer, fixed))
        for axis in dict.fromkeys(axis for each in sets for axis in each.consumers)
    ]
    settings = [setting for family in families for setting in family.settings]
    plan = Plan(sets, [widths[id(each)] for each in sets], consumers, trials.attributes(sets), settings)
    layers = [each for each in weights if each.name in plan.tensors and each.name in inspection.layouts]
    if spec.uniform_widths:
        places = {id(each): index for index, each in enumerate(sets)}
        groups = [Group(each.settings[0].name, tuple(places[id(one)] for one in each.sets)) for each in families]
    else:
        groups = form_groups(spec, _stand_ins(sets, weights), model, list(inspection.layouts)) if sets else []
    if sets and any(each.dim() > 1 and name not in inspection.used for name, each in model.named_parameters()):
        notes.append("Some layers did not run on the data. They keep their shapes, and may not fit the narrower ones.")
    return plan, layers, groups, skipped | _left_whole(weights, plan, whole, fixed)


def _short(x: ModelInput) -> ModelInput:
    return replace(x, ids=tuple(each[:, :_TRIAL_TOKENS] for each in x.ids)) if isinstance(x, Tokens) else x


def _traced(model: nn.Module, sample: Examples, layers: set[str]) -> tuple[Tracer, list[ModelInput]]:
    """Over as many rows as it takes for all these layers to run. Also the batches in which any ran first."""
    tracer, parts, first = Tracer(model), [], min(len(sample), 2 * _FIRST_ROWS)
    batches = sorted(sample.take(range(first)).batches(_FIRST_ROWS), key=lambda batch: -len(batch.x))
    try:
        for x in chain((_short(each.x) for each in batches), (each.x for each in sample.batches(_LATER_ROWS))):
            seen = len(tracer.used)
            tracer.trace([x])
            parts += [x] * (len(tracer.used) > seen)
            if layers <= tracer.used:
                break
    except Exception as error:
        raise SpecError(
            f"structure: the model's channels could not be followed ({describe(error)}). Try structure: weights."
        ) from error
    return tracer, parts


def _fixed(spec: JobSpec, dense: DenseModel, model: nn.Module, skipped: dict[str, str]) -> dict[str, str]:
    """The tensors that must not change. Each reason goes on from the tensor's name."""
    fixed = {name: f"is skipped: {reason}" for name, reason in skipped.items() if _is_matrix(dense, name)}
    fixed |= {names[0]: "matches exclude" for names in dense.tied if matches(names, spec.exclude)}
    fixed |= dict.fromkeys(dense.overlapping, "shares memory with another tensor")
    for path, module in model.named_modules():
        for kinds, reason in _RIGID.items():
            fixed |= {name: reason for name, _ in module.named_parameters(path)} if isinstance(module, kinds) else {}
    return fixed


def _is_matrix(dense: DenseModel, name: str) -> bool:
    return sum(size > 1 for size in dense.state[name].shape) > 1 or name.endswith("weight")


def _objection(spec: JobSpec, channels: ChannelSet, fixed: dict[str, str], dense: DenseModel) -> str | None:
    for name, _ in channels.places:
        if name in fixed:
            return f"they lie in {name}, which {fixed[name]}"
    if spec.include and not matches(_aliases(channels, dense), spec.include):
        return "the layer does not match include"
    if len(allowed_widths(channels, spec.round_to)) < 2:
        return "they are too few to leave a smaller multiple of round_to" if spec.round_to else "they are too few"
    return None


def _aliases(channels: ChannelSet, dense: DenseModel) -> list[str]:
    producers = {name for name, _ in channels.producers}
    return [name for names in dense.tied if names[0] in producers for name in names]


def _shift(axis: Axis, model: nn.Module, tracer: Tracer, fixed: dict[str, str]) -> tuple[str, int] | None:
    """The layer's own bias, or else the running mean of a BatchNorm that alone reads its output."""
    name, state = axis[0], model.state_dict(keep_vars=True)
    bias, readers = name.removesuffix("weight") + "bias", tracer.readers[name]
    if name.endswith("weight") and bias in state and state[bias].shape == (state[name].shape[1 - axis[1]],):
        shared = sum(each is state[bias] for each in state.values()) > 1
        return None if bias in fixed or shared else (bias, 1)
    mean = next(iter(readers)) if len(readers) == 1 else None
    alone = sum(mean in each for each in tracer.readers.values()) == 1
    return (mean, -1) if mean and alone and mean not in fixed else None


def _stand_ins(sets: list[ChannelSet], weights: list[Weight]) -> list[Weight]:
    """For grouping: each set as its first producer, under all its producers' names."""
    by_name, seen, stand_ins = {each.name: each for each in weights}, Counter[str](), []
    for each in sets:
        seen[each.name] += 1
        names = tuple(alias for name, _ in each.producers for alias in by_name[name].names)
        name = each.name if seen[each.name] == 1 else f"{each.name}#{seen[each.name]}"
        stand_ins.append(replace(by_name[each.name], name=name, names=names))
    return stand_ins


def _left_whole(weights: list[Weight], plan: Plan, whole: dict[str, str], fixed: dict[str, str]) -> dict[str, str]:
    """A layer that may still lose inputs is listed for its outputs alone."""
    changing, listed = set(plan.tensors), {}
    for name in (weight.name for weight in weights):
        if name in fixed:
            listed[name] = f"it {fixed[name]}"
        elif name in whole:
            listed[f"{name} (outputs)" if name in changing else name] = f"its outputs stay: {whole[name]}"
        elif name not in changing:
            listed[name] = "none of the channels that it acts on can go"
    return listed
