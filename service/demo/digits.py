"""A small network on scikit-learn's handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

_ROWS = {"train": 800, "data": 700, "test": 297}
Pair = tuple[Tensor, Tensor]


def load_splits() -> dict[str, Pair]:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    parts = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).split(list(_ROWS.values()))
    return {name: (x[rows], y[rows]) for name, rows in zip(_ROWS, parts, strict=True)}


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def train(x: Tensor, y: Tensor) -> nn.Module:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # For so small a network, more threads only wait for each other.
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.05)
    for _ in range(40):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model.eval()


def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    with torch.no_grad():
        return float((model(x).argmax(1) == y).double().mean())


def nonzero(model: nn.Module) -> int:
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())
