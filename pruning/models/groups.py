"""Which weights share one rate."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from evoprune.pruning.models.weights import Weight, check_globs, matches
from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.spec.job import JobSpec

_RECURRENT = re.compile(r"weight_(?P<kind>ih|hh|hr)(?:_(?P<depth>l\d+)(?:_reverse)?)?")
_ATTENTION = re.compile(r"attn|attention|^att$|align", re.IGNORECASE)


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
            "layer": _layer,
            "role": lambda weight: _role(weight, model, last=used[-1:] == [weight.name]),
            "single": lambda _: "all",
        }
        names = [namers[spec.groups](weight) for weight in weights]
    members = defaultdict(list)
    for index, name in enumerate(names):
        members[name].append(index)
    return [Group(name, tuple(indices)) for name, indices in members.items()]


def _layer(weight: Weight) -> str:
    """Its module, or its depth in a recurrent stack, with both directions together."""
    path, _, leaf = weight.name.rpartition(".")
    depth = match["depth"] if (match := _RECURRENT.fullmatch(leaf)) else None
    return ".".join(filter(None, [path, depth])) or weight.name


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
        check_globs(f"groups: '{group}'", globs, [name for weight in weights for name in weight.names])
    names = []
    for weight in weights:
        owners = [group for group, globs in groups.items() if matches(weight.names, globs)]
        if len(owners) > 1:
            tied = f" (one tensor, tied as {listing(weight.names)})" if len(weight.names) > 1 else ""
            raise SpecError(
                f"groups: {' and '.join(map(repr, owners))} overlap in {weight.name}{tied}. "
                "A weight has one rate: narrow the globs so that only one group matches it."
            )
        if not owners and weight.name in groups:
            raise SpecError(f"groups: '{weight.name}' is also the name of a weight outside that group. Rename it.")
        names.append(owners[0] if owners else weight.name)
    return names
