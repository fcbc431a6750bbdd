"""Architectures that need none of the user's code. Their sizes are read from the checkpoint."""

import re
from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn

from pruning.errors import SpecError, listing

Shapes = dict[str, tuple[int, ...]]


class Mlp(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


def mlp(shapes: Shapes) -> nn.Module:
    """An nn.Sequential of linear layers with ReLU between them: keys `N.weight` and, optionally, `N.bias`."""
    found = {int(match[1]): key for key in shapes if (match := re.search(r"(?:^|\.)(\d+)\.weight$", key))}
    if not found or any(len(shapes[key]) != 2 for key in found.values()):
        raise SpecError(
            f"builtin:mlp opens an nn.Sequential of linear layers (keys 0.weight, 2.weight, ...), but the checkpoint "
            f"has {listing(list(shapes))}. Give your own model as FILE.py:callable."
        )
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index, key in sorted(found.items()):
        if layers:
            layers[f"relu{index}"] = nn.ReLU()
        outputs, inputs = shapes[key]
        layers[str(index)] = nn.Linear(inputs, outputs, bias=key.removesuffix("weight") + "bias" in shapes)
    return Mlp(layers)


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {"mlp": mlp}
