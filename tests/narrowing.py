"""Tracing a model and cutting its channels, without a job."""

import copy
from typing import NamedTuple

import torch
from torch import nn

from evoprune import JobSpec
from evoprune.pruning.compression.base import InspectedModel
from evoprune.pruning.compression.channels.attributes import Adjustments
from evoprune.pruning.compression.channels.finding import find_channels
from evoprune.pruning.compression.channels.sets import axis_masks, cut
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.models.inspection import inspect_model
from evoprune.pruning.models.loading import load_model
from evoprune.pruning.models.tensors import fusing_attributes, resize


class Traced(NamedTuple):
    model: nn.Module
    sets: list
    adjustments: Adjustments
    skipped: dict
    warnings: list

    @property
    def units(self):
        """Of the sets that no norm spans."""
        return {each.name + "#queries" * each.queries: each.units for each in self.sets if not each.norms}

    @property
    def spanned(self):
        return {each.name: each.units for each in self.sets if each.norms}

    def sliced_and_masked(self, seed=0):
        """Without a random half of each set, and at full size with zeros in the weights that read that half.

        Sets that a norm spans stay whole, since zeros are no reference for them.
        """
        generator, state = torch.Generator().manual_seed(seed), self.model.state_dict()
        kept = [
            torch.stack([torch.randperm(each.units, generator=generator) for _ in each.parts])
            < (each.units if each.norms else max(each.units // 2, each.fewest))
            for each in self.sets
        ]
        masks = axis_masks(self.sets, kept, state)
        sliced, masked, tensors = copy.deepcopy(self.model), copy.deepcopy(self.model), cut(state, masks)
        unfused = dict.fromkeys(fusing_attributes(self.model), 0)
        resize(sliced, copy.deepcopy(tensors), self.adjustments.values(kept) | unfused)
        resize(masked, {}, unfused)
        for name, axis in (axis for each in self.sets for axis in each.consumers):
            masked.get_parameter(name).data.movedim(axis, 0)[~masks[name, axis]] = 0
        return sliced, masked


@torch.no_grad()
def trace(model, x, **options):
    spec = JobSpec(model="live", data="live", target="2x", structure="channels", **options)
    dense, pretrained = load_model(spec, model)
    model, examples, warnings = dense.build(), Examples(x, None, "data"), []
    inspection = inspect_model(model, examples.inputs(32))
    inspected = InspectedModel(spec, dense, model, inspection, pretrained.spared(model), examples, warnings)
    found, _, _, skipped = find_channels(inspected)
    return Traced(model, found.sets, found.adjustments, skipped, warnings)


def parameters(model):
    return sum(each.numel() for each in model.parameters())
