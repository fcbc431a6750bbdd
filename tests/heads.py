"""A model with two heads, each with a label of its own. A job is given only the first label."""

import copy
import functools

import torch
from torch import nn


class TwoHeads(nn.Module):
    """`wrap` makes what `forward` returns of the two heads' scores."""

    def __init__(self, wrap=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(24, 40), nn.ReLU())
        self.first, self.second = (nn.Sequential(nn.Linear(40, 16), nn.ReLU(), nn.Linear(16, 3)) for _ in range(2))
        self.wrap = wrap

    def heads(self, x):
        features = self.body(x)
        return self.first(features), self.second(features)

    def forward(self, x):
        return self.wrap(*self.heads(x)) if self.wrap else self.heads(x)


def two_labels(rows, seed):
    """Each label shows in one half of the features, so a model can lose one and keep the other."""
    centres = torch.randn(2, 3, 12, generator=torch.Generator().manual_seed(7))
    generator = torch.Generator().manual_seed(seed)
    first, second = torch.randint(3, (2, rows), generator=generator)
    x = torch.cat([centres[0, first], centres[1, second]], 1) + torch.randn(rows, 24, generator=generator)
    return x, first, second


@functools.cache
@torch.enable_grad()
def _trained():
    torch.manual_seed(0)
    model, (x, *labels) = TwoHeads(), two_labels(2000, seed=0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(len(x), (80, 64)):
        pairs = zip(model(x[rows]), labels, strict=True)
        sum(nn.functional.cross_entropy(scores, y[rows]) for scores, y in pairs).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval().requires_grad_(False)


def two_heads(wrap=None):
    model = copy.deepcopy(_trained())
    model.wrap = wrap
    return model
