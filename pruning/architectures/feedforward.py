"""builtin:mlp and builtin:lenet5. Their layers keep the names that the checkpoint gives them."""

from itertools import chain, pairwise, permutations

from torch import Tensor, nn
from torch.nn import functional

from pruning.architectures.shapes import Shapes

_ACTIVATIONS = ("relu", "tanh", "sigmoid")
_MOST_SHUFFLED = 8  # layers whose names do not tell their order


class Feedforward(nn.Module):
    """Convolutions, each with an activation and 2x2 pooling, and then linear layers with activations between them."""

    def __init__(self, layers: dict[str, nn.Module], activation: str = "relu", pooling: str = "max") -> None:
        super().__init__()
        for name, layer in layers.items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            owner.add_module(leaf, layer)
        self._order, self._activation, self._pooling = list(layers), activation, pooling

    def forward(self, x: Tensor) -> Tensor:
        activate = getattr(functional, self._activation)
        pool = getattr(functional, f"{self._pooling}_pool2d")
        *hidden, last = (self.get_submodule(name) for name in self._order)
        for layer in hidden:
            if isinstance(layer, nn.Linear):
                x = activate(layer(x.flatten(1)))
            else:
                x = activate(layer(x))
                x = pool(x, 2) if min(x.shape[2:]) > 1 else x  # The published LeNet-5's third convolution leaves 1x1.
        return last(x.flatten(1))


def mlp(shapes: Shapes) -> nn.Module:
    shapes.takes("activation")
    if not shapes.layers(2) or shapes.layers(4):
        raise shapes.misfit("opens linear layers alone (keys 0.weight, 2.weight, ...)")
    return Feedforward(_linear_layers(shapes), shapes.option("activation", _ACTIVATIONS))


def lenet5(shapes: Shapes) -> nn.Module:
    shapes.takes("activation", "pooling", "padding")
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
    """The layers in the first order in which each takes what the one before it gives."""
    names = shapes.layers(dimensions)
    sizes = {name: shapes.by_key[f"{name}.weight"] for name in names}
    orders = chain([names], permutations(names) if len(names) <= _MOST_SHUFFLED else ())
    for order in orders:
        if all(sizes[first][0] == sizes[second][1] for first, second in pairwise(order)):
            return list(order)
    raise shapes.misfit("needs layers in which each takes what the one before it gives")
