"""Which of a model's parameters are pruned, why the others are not, and which share one rate."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Self

from torch import Tensor, nn

from evoprune.pruning.models.inspection import Inspection
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.recording import Layout
from evoprune.pruning.spec.errors import SpecError, about, listing, suggest
from evoprune.pruning.spec.job import JobSpec

NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)

_RECURRENT = re.compile(r"weight_(?P<kind>ih|hh|hr)(?:_(?P<depth>l\d+)(?:_reverse)?)?")
_ATTENTION = re.compile(r"attn|attention|^att$|align", re.IGNORECASE)


@dataclass(frozen=True)
class Weight:
    """One prunable tensor."""

    name: str
    names: tuple[str, ...]  # all its keys, where it is tied
    shape: tuple[int, ...]
    size: int
    nonzero: int
    layout: Layout
    macs: float  # per example

    def holding(self, tensor: Tensor) -> Self:
        shape, size, nonzero = tuple(tensor.shape), tensor.numel(), int(tensor.count_nonzero())
        return replace(self, shape=shape, size=size, nonzero=nonzero, macs=self.macs * (size / self.size))

    @property
    def inputs(self) -> int:
        """Of each output."""
        return self.shape[0] if self.layout.transposed else self.size // self.shape[0]

    @property
    def refit_macs(self) -> float:
        """Of one step of ADMM, or of its share of the factorisation if that is more."""
        return self.inputs * max(self.size, self.inputs**2 / 8) if self.layout.multiplies else 0

    def price(self, minimized: str) -> float:
        """What each non-zero value costs."""
        return self.macs / self.size if minimized == "macs" else 1.0


def select_weights(
    spec: JobSpec, dense: DenseModel, model: nn.Module, inspection: Inspection, spared: set[str], notes: list[str]
) -> tuple[list[Weight], dict[str, str]]:
    """The weights to prune, and the reason for each tensor of two or more dimensions that is left as it is."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    matrices = [names for names in dense.tied if names[0] in parameters and parameters[names[0]].dim() > 1]
    check_globs("include", spec.include, [name for names in matrices for name in names])
    check_globs("exclude", spec.exclude, list(parameters))
    weights, skipped = [], {}
    for names in matrices:
        name, tensor = names[0], dense.state[names[0]]
        if reason := _unwanted(spec, names, spared) or _unsuitable(model, name, inspection):
            skipped[name] = reason
        elif name in dense.overlapping:
            skipped[name] = "it shares memory with a tensor of another shape or order; use one parameter for both"
        elif (nonzero := int(tensor.count_nonzero())) < 2:
            skipped[name] = "it has fewer than two non-zero values"
        else:
            layout, macs = inspection.layouts.get(name, Layout()), inspection.macs.get(name, 0.0)
            weights.append(Weight(name, tuple(names), tuple(tensor.shape), tensor.numel(), nonzero, layout, macs))
    if not weights:
        reasons = listing([f"{name} ({reason})" for name, reason in skipped.items()])
        raise SpecError(
            f"There is nothing to prune: {reasons or 'the model has no weight of two or more dimensions'}. "
            "Check the model, include and exclude.",
            field="include" if spec.include else "exclude" if spec.exclude else "model",
        )
    unpruned = [names[0] for names in matrices if names[0] in skipped and not _unwanted(spec, names, spared)]
    if sum(dense.state[name].count_nonzero() for name in unpruned) > sum(weight.nonzero for weight in weights) / 4:
        largest = max(unpruned, key=lambda name: dense.state[name].numel())
        notes.append(f"Much of the model cannot be pruned, above all {largest}: {skipped[largest]}.")
    return weights, skipped


def matches(names: Sequence[str], globs: list[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for name in names for glob in globs)


def check_globs(field: str, globs: list[str], names: list[str]) -> None:
    for glob in globs:
        if not matches(names, [glob]):
            module = f" Did you mean '{glob}.*'?" if matches(names, [f"{glob}.*"]) else ""
            raise SpecError(
                f"'{glob}' matches no weight.{module or suggest(glob, names)} The names are {listing(names)}.",
                field=field,
            )


def _unwanted(spec: JobSpec, names: list[str], spared: set[str]) -> str | None:
    if matches(names, spec.exclude):
        return "it matches exclude"
    if not spec.include and spared.intersection(names):
        return "it is an embedding or the head of a pretrained model; name it in include to prune it"
    return "it does not match include" if spec.include and not matches(names, spec.include) else None


def _unsuitable(model: nn.Module, name: str, inspection: Inspection) -> str | None:
    path, _, leaf = name.rpartition(".")
    module = dict(model.named_modules(remove_duplicate=False))[path]
    if "parametrizations" in path.split(".") or (leaf.endswith(("_g", "_v", "_orig")) and module._forward_pre_hooks):
        return "the layer's weight is computed from it (by a mask, a parametrization or a shared norm); remove that"
    if isinstance(module, NORMS) or "bias" in leaf.split("_"):
        return "it is a bias or the scale of a normalisation"
    if not getattr(module, leaf).is_floating_point():
        return "it is not a real floating-point tensor"
    if name not in inspection.used:
        return "the model did not use it on the data, so its loss cannot be measured"
    return None


@dataclass(frozen=True)
class Group:
    name: str
    members: tuple[int, ...]  # places in the list of weights


def form_groups(spec: JobSpec, weights: list[Weight], model: nn.Module, used: list[str]) -> list[Group]:
    """`used` names the parameters in the order in which the model last applied them."""
    if isinstance(spec.groups, dict):
        names = _by_globs(spec.groups, weights)
    else:
        namers: dict[str, Callable[[Weight], str]] = {
            "tensor": lambda weight: weight.name,
            "layer": lambda weight: layer_of(weight.name),
            "role": lambda weight: _role(weight, model, last=used[-1:] == [weight.name]),
            "single": lambda _: "all",
        }
        names = [namers[spec.groups](weight) for weight in weights]
    members = defaultdict(list)
    for index, name in enumerate(names):
        members[name].append(index)
    return [Group(name, tuple(indices)) for name, indices in members.items()]


def layer_of(name: str) -> str:
    """That weight's module, or its depth in a recurrent stack, with both directions together."""
    path, _, leaf = name.rpartition(".")
    depth = match["depth"] if (match := _RECURRENT.fullmatch(leaf)) else None
    return ".".join(filter(None, [path, depth])) or name


def _role(weight: Weight, model: nn.Module, last: bool) -> str:
    *path, leaf = weight.name.split(".")
    if weight.layout.embeds:
        return "embeddings"
    if match := _RECURRENT.fullmatch(leaf):
        return "input-to-hidden" if match["kind"] == "ih" else "hidden-to-hidden"
    if last:
        return "output"
    modules = dict(model.named_modules(remove_duplicate=False))
    kinds = [type(modules[".".join(path[: end + 1])]).__name__ for end in range(len(path))]
    # Only the nearest modules' classes count: a whole `AttnDecoder` is not attention.
    if any(map(_ATTENTION.search, [*path, leaf])) or any(kind.endswith("Attention") for kind in kinds[-2:]):
        return "attention"
    return "convolution" if len(weight.shape) > 2 else "linear"


def _by_globs(groups: dict[str, list[str]], weights: list[Weight]) -> list[str]:
    """A weight that no glob matches keeps a group of its own."""
    for group, globs in groups.items():
        shown = f"groups: '{group}'"
        with about("groups", instead_of=[shown]):
            check_globs(shown, globs, [name for weight in weights for name in weight.names])
    names = []
    for weight in weights:
        owners = [group for group, globs in groups.items() if matches(weight.names, globs)]
        if len(owners) > 1:
            tied = f" (one tensor, tied as {listing(weight.names)})" if len(weight.names) > 1 else ""
            raise SpecError(
                f"{' and '.join(map(repr, owners))} overlap in {weight.name}{tied}. "
                "A weight has one rate: narrow the globs so that only one group matches it.",
                field="groups",
            )
        if not owners and weight.name in groups:
            raise SpecError(
                f"'{weight.name}' is also the name of a weight outside that group. Rename it.", field="groups"
            )
        names.append(owners[0] if owners else weight.name)
    return names
