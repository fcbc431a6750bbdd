"""From a model to its channel graph: trace it, drop the sets that must stay or that fail a trial cut, and say why."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain

from torch import nn

from evoprune.pruning.compression.base import InspectedModel
from evoprune.pruning.compression.channels.attributes import Adjustments, Attribute
from evoprune.pruning.compression.channels.consumers import Consumer
from evoprune.pruning.compression.channels.labels import Axis, Sought
from evoprune.pruning.compression.channels.norms import Norm, find_norms
from evoprune.pruning.compression.channels.objections import (
    allowed_widths,
    fixed_tensors,
    objection,
    spares_norms,
    template_tensors,
    within_reach_of_unused,
)
from evoprune.pruning.compression.channels.sets import ALL_AT_ONCE, ChannelSet, form_sets, query_sets
from evoprune.pruning.compression.channels.tracer import Tracer
from evoprune.pruning.compression.channels.trials import Trials
from evoprune.pruning.compression.channels.uniform import stated_by_config
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.models.modes import shortened
from evoprune.pruning.models.outputs import ModelInput
from evoprune.pruning.models.weights import Group, Weight, check_globs, form_groups, matches, select_weights
from evoprune.pruning.spec.errors import SpecError, describe, listing

_WEIGHT = re.compile(r"weight((?:_[ih]h(?:_l\d+)?(?:_reverse)?)?)$")  # with the ending that its bias has too

# Couplings do not depend on the size of a batch, and trials run it many times, so the first batches are tiny.
_FIRST_ROWS, _LATER_ROWS = 2, 32
_SPARED_NORMS = (
    "they can only go all at once, or a norm spans them; a pretrained model keeps its residual width unless include "
    "names its embeddings, since model/ would no longer open with from_pretrained"
)


@dataclass(frozen=True)
class ChannelGraph:
    """What a job may cut from a model, and to which widths."""

    sets: list[ChannelSet]
    widths: list[list[int]]  # by set: how many units it may keep, in rising order
    consumers: list[Consumer]
    norms: list[Norm]
    adjustments: Adjustments  # of modules
    settings: list[Attribute]  # of a Hugging Face model's config

    @property
    def dense_units(self) -> list[int]:
        return [each[-1] for each in self.widths]

    @property
    def tensors(self) -> list[str]:
        """All that may change."""
        cut = [name for each in self.sets for name, _ in each.places]
        return list(dict.fromkeys([*cut, *(each.shift[0] for each in self.consumers if each.shift)]))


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
    fixed = fixed_tensors(spec, dense, model, tracer, skipped)
    finder = _Finder(inspected, tracer, parts, fixed)
    sets, whole = finder.find()

    def leave_whole(reasons: dict[ChannelSet, str]) -> None:
        for channels, reason in reasons.items():
            sets.remove(channels)
            whole.update((name, reason) for name, _ in channels.producers)

    widths = {each: allowed_widths(each, spec) for each in sets}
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
    norms, adjustments = find_norms(model, sets), finder.trials.adjustments(sets)
    graph = ChannelGraph(sets, [widths[each] for each in sets], consumers, norms, adjustments, settings)
    known = in_any_mode.used | template_tensors(model, tracer.used)
    unused = [name for name, each in model.named_parameters() if each.dim() > 1 and name not in known]
    if sets and unused:
        inspected.warnings.append(
            f"{listing(unused)} ran in neither eval nor training mode and keep their shapes. No channels whose number "
            "fits them were removed, but check the result before you use those layers."
        )
    changing = set(graph.tensors)
    layers = [each for each in weights if each.name in changing and each.name in inspection.layouts]
    whole |= dict.fromkeys(training_only, "it runs only in training mode")
    skipped = {name: why for name, why in skipped.items() if name not in fixed or name not in changing}
    return graph, layers, groups, skipped | _left_whole(weights, changing, whole, fixed)


class _Finder:
    """Finds the sets that can be cut. Those that the first release found come first, as in its checkpoints' masks."""

    def __init__(
        self, inspected: InspectedModel, tracer: Tracer, parts: list[ModelInput], fixed: dict[str, str]
    ) -> None:
        self._inspected, self._tracer, self._parts, self._fixed = inspected, tracer, parts, fixed
        self.trials = Trials(inspected.module, inspected.dense.state, parts, tracer)
        self._whole: dict[str, str] = {}

    def find(self) -> tuple[list[ChannelSet], dict[str, str]]:
        """Also, for each layer with outputs outside them, why those must stay."""
        tracer, trials = self._tracer, self.trials
        found, self._whole = form_sets(tracer)
        sets = self._unopposed(found, found)
        beside_templates = within_reach_of_unused(found, self._inspected.dense, self._inspected.module, tracer.used)
        new_ground = tracer.further | self._fixed.keys()
        further = [
            each for each in sets if each in beside_templates or any(name in new_ground for name, _ in each.places)
        ]
        trials.admit([each for each in sets if each not in further])
        trials.admit_further(further)
        if divided := [each for each in trials.failed if each.divisions]:
            pieces = [each for each in form_sets(self._trace(Sought.PIECES))[0] if any(map(each.overlaps, divided))]
            self._admit([each for each in pieces if not any(map(each.overlaps, trials.passed))], found)
        if tracer.labels.shares_heads:
            queries = query_sets(tracer, self._trace(Sought.QUERIES), trials.passed)
            if self._inspected.spec.uniform_widths:  # One setting cannot follow two sets.
                queries = [each for each in queries if not each.crosses]
            self._admit(queries, found)
        if spares_norms(self._inspected):
            if not self._inspected.spec.uniform_widths:
                self._whole |= {name: _SPARED_NORMS for name, why in self._whole.items() if why == ALL_AT_ONCE}
        elif trials.failed or len(self._whole) > 1:  # The last layer always stays.
            spanned, reasons = form_sets(self._trace(Sought.SPANNED))
            self._whole |= {name: why for name, why in reasons.items() if self._whole.get(name) == ALL_AT_ONCE}
            known = [each.places.keys() for each in found]
            new = [each for each in spanned if each.norms or each.places.keys() not in known]
            self._admit([each for each in new if not any(map(each.overlaps, trials.passed))], found)
        for each, reason in trials.failed.items():
            if not any(map(each.overlaps, trials.passed)):
                self._leave_whole(each, reason)
        return list(trials.passed), self._whole

    def _trace(self, sought: Sought) -> Tracer:
        tracer = Tracer(self._inspected.module, sought=sought)
        tracer.trace(self._parts)
        tracer.trace_training(self._parts)
        self.trials.workings = self.trials.workings | tracer.workings
        return tracer

    def _admit(self, sets: list[ChannelSet], others: list[ChannelSet]) -> None:
        """Sets of a later trace, which overturn what the first said of their layers."""
        for name, _ in (axis for each in sets for axis in each.producers):
            self._whole.pop(name, None)
        self.trials.admit_further(self._unopposed(sets, sets + others))

    def _unopposed(self, sets: list[ChannelSet], among: list[ChannelSet]) -> list[ChannelSet]:
        spec, dense = self._inspected.spec, self._inspected.dense
        model, used = self._inspected.module, self._tracer.used
        unseen, unopposed = within_reach_of_unused(among, dense, model, used | template_tensors(model, used)), []
        for each in sets:
            following = self._position_biases(each)
            fixed = {name: why for name, why in self._fixed.items() if name not in following}
            if reason := objection(spec, each, fixed, dense) or unseen.get(each):
                self._leave_whole(each, reason)
            else:
                unopposed.append(each)
        return unopposed

    def _position_biases(self, channels: ChannelSet) -> set[str]:
        """The embeddings with one column for each head, as T5 has. They are spared as such, but follow their heads."""
        layouts, exclude = self._inspected.inspection.layouts, self._inspected.spec.exclude
        return {
            name
            for name, axis in channels.producers
            if channels.heads and name in self._inspected.spared and not matches([name], exclude)
            if name in layouts and layouts[name].embeds and channels.places[name, axis].shape[1] == 1
        }

    def _leave_whole(self, channels: ChannelSet, reason: str) -> None:
        if not channels.crosses:  # Or its layers still lose whole groups.
            self._whole.update((name, reason) for name, _ in channels.producers)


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
            f"the model's channels could not be followed ({describe(error)}). Try structure: weights.",
            field="structure",
        ) from error
    return tracer, parts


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
        producers = [by_name[name] for name, _ in each.producers if name in by_name]
        names = tuple(alias for weight in producers for alias in weight.names)
        name = each.name if seen[each.name] == 1 else f"{each.name}#{seen[each.name]}"
        stand_ins.append(replace(producers[0], name=name, names=names))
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
