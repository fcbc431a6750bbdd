"""From the spec and an inspection of the model to what will be pruned."""

from dataclasses import dataclass

from torch import nn

from evoprune.pruning.compression.channels.costs import Prices
from evoprune.pruning.compression.channels.finding import find_channels
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.models.groups import Group, form_groups
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.recording.inspection import Inspection
from evoprune.pruning.models.weights import Weight, select_weights
from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.quantities import parse_pattern
from evoprune.pruning.structures.base import Structure
from evoprune.pruning.structures.channels import Channels
from evoprune.pruning.structures.pattern import Patterned
from evoprune.pruning.structures.weights import SingleWeights


@dataclass(frozen=True)
class Planned:
    structure: Structure
    weights: list[Weight]  # those that may change
    groups: list[Group]
    skipped: dict[str, str]


def plan_structure(
    spec: JobSpec,
    dense: DenseModel,
    model: nn.Module,
    inspection: Inspection,
    spared: set[str],
    sample: Examples,
    notes: list[str],
) -> Planned:
    if spec.structure == "channels":
        plan, weights, groups, skipped = find_channels(spec, dense, model, inspection, spared, sample, notes)
        _something_in(groups, skipped, "No channel can be removed", "Try structure: weights, or check include")
        return Planned(Channels(plan, Prices.for_weights(plan.sets, weights)), weights, groups, skipped)
    weights, skipped = select_weights(spec, dense, model, inspection, spared, notes)
    structure = SingleWeights() if spec.structure == "weights" else Patterned(*parse_pattern(spec.structure))
    for weight in weights:
        if isinstance(structure, Patterned) and (reason := structure.unfit(weight)):
            skipped[weight.name] = reason
        elif not weight.price(spec.minimized):
            skipped[weight.name] = "it takes no multiplications, so minimize: macs gains nothing from it"
    weights = [weight for weight in weights if weight.name not in skipped]
    groups = form_groups(spec, weights, model, list(inspection.layouts)) if weights else []
    _something_in(groups, skipped, "There is nothing to prune", "Try structure: weights and minimize: weights")
    return Planned(structure, weights, groups, skipped)


def _something_in(groups: list[Group], skipped: dict[str, str], fault: str, remedy: str) -> None:
    if not groups:
        raise SpecError(f"{fault}: {listing([f'{name} ({reason})' for name, reason in skipped.items()])}. {remedy}.")
