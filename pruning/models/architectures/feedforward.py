"""builtin:mlp and builtin:lenet5. Their layers keep the names that the checkpoint gives them."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise, permutations

from torch import Tensor, nn
from torch.nn import functional

from evoprune.pruning.models.architectures.shapes import Shapes
from evoprune.pruning.spec.errors import SpecError, listing

_ACTIVATIONS = ("relu", "tanh", "sigmoid")
_MOST_SHUFFLED = 8  # layers of which every order is tried: 8 have 40,320


class Feedforward(nn.Module):
    """Convolutions, each with an activation and 2x2 pooling, and then linear layers with activations between them."""

    def __init__(
        self, layers: dict[str, nn.Module], activation: str = "relu", pooling: str = "max", final: str = "none"
    ) -> None:
        super().__init__()
        for name, layer in layers.items():  # A name such as features.0 needs empty modules above it.
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            owner.add_module(leaf, layer)
        self._pooling = pooling
        self._activations = dict.fromkeys(layers, activation)
        for name in _without_activation(list(layers)):
            self._activations[name] = "none"
        self._activations[list(layers)[-1]] = final

    def forward(self, x: Tensor) -> Tensor:
        for name, activation in self._activations.items():
            layer = self.get_submodule(name)
            x = layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
            x = x if activation == "none" else getattr(functional, activation)(x)
            if x.dim() == 4 and min(x.shape[2:]) > 1:  # The published LeNet-5's third convolution leaves 1x1.
                x = getattr(functional, f"{self._pooling}_pool2d")(x, 2)
        return x

    def extra_repr(self) -> str:
        return ", ".join(name if each == "none" else f"{name} + {each}" for name, each in self._activations.items())


def mlp(shapes: Shapes) -> nn.Module:
    shapes.takes("activation", "final_activation", "order")
    if not shapes.layers(2) or shapes.layers(4):
        raise shapes.misfit("opens linear layers alone (keys 0.weight, 2.weight, ...)")
    return Feedforward(
        _linear_layers(shapes),
        shapes.option("activation", _ACTIVATIONS),
        final=shapes.option("final_activation", ("none", *_ACTIVATIONS)),
    )


def lenet5(shapes: Shapes) -> nn.Module:
    shapes.takes("activation", "pooling", "padding", "order")
    if not shapes.layers(4) or not shapes.layers(2):
        raise shapes.misfit("opens convolutions and then linear layers (keys such as conv1.weight and fc1.weight)")
    layers: dict[str, nn.Module] = {}
    padding = shapes.option("padding", ("none", "first", "all"))
    for name in _chained(shapes, 4):
        outputs, inputs, height, width = shapes.by_key[f"{name}.weight"]
        padded = padding == "all" or (padding == "first" and not layers)
        biased = f"{name}.bias" in shapes.by_key
        layers[name] = nn.Conv2d(inputs, outputs, (height, width), padding="same" if padded else 0, bias=biased)
    activation, pooling = shapes.option("activation", _ACTIVATIONS), shapes.option("pooling", ("max", "avg"))
    return Feedforward(layers | _linear_layers(shapes), activation, pooling)


def _linear_layers(shapes: Shapes) -> dict[str, nn.Module]:
    return {
        name: nn.Linear(*shapes.matrix(f"{name}.weight")[::-1], bias=f"{name}.bias" in shapes.by_key)
        for name in _chained(shapes, 2)
    }


def _chained(shapes: Shapes, dimensions: int) -> list[str]:
    """The layers in the one order in which each takes what the one before it gives."""
    names = shapes.layers(dimensions)
    sizes = {name: shapes.by_key[f"{name}.weight"] for name in names}
    given = [name for name in map(str, shapes.arguments.get("order") or []) if name in names]
    if "order" in shapes.arguments and sorted(given) != sorted(names):
        raise SpecError(f"model_args: order must list each of the layers {listing(names, 12)} once.")

    def chains(order: Sequence[str]) -> bool:
        return all(sizes[first][0] == sizes[second][1] for first, second in pairwise(order))

    def by_kind(order: Sequence[str]) -> list[str]:
        return sorted(order, key=lambda name: re.sub(r"\d+", "", name))

    orders: Iterable[Sequence[str]]
    if given:
        orders = [given]
    elif len(names) > _MOST_SHUFFLED or (shapes.ordered and chains(names)):
        orders = [names]
    else:
        orders = permutations(names)
    fitting = [list(order) for order in orders if chains(order)]
    # fc1 comes before fc2 in any case, but only a torch file tells where `head` stands.
    fitting = [order for order in fitting if by_kind(order) == by_kind(names)] or fitting
    if not fitting:
        raise shapes.misfit("needs layers in which each takes what the one before it gives")
    if len(fitting) > 1:
        raise SpecError(
            f"builtin:{shapes.architecture}: the checkpoint does not tell the order of {listing(names, 12)}. "
            f"Give it in model_args, as in {json.dumps({'order': fitting[0]})}."
        )
    return fitting[0]


def _without_activation(names: list[str]) -> set[str]:
    """The layers of an nn.Sequential that the next one follows at once, with no room for an activation."""
    places = [(name, *name.rpartition(".")[::2]) for name in names]
    gaps = {
        name: (parent, int(later) - int(index))
        for (name, parent, index), (_, other, later) in pairwise(places)
        if parent == other and index.isdecimal() and later.isdecimal()
    }
    # Without any gap, numbered children are rather those of an nn.ModuleList.
    sequential = {parent for parent, gap in gaps.values() if gap > 1} | {""}
    return {name for name, (parent, gap) in gaps.items() if gap == 1 and parent in sequential}
