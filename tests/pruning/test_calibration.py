"""The statistics of layers' inputs."""

import torch
from torch import nn

from evoprune.pruning.compression.calibration import input_statistics
from evoprune.pruning.models.recording import Layout
from evoprune.pruning.models.weights import Weight


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped, self.attention = nn.Conv1d(4, 4, 1, groups=2), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        memory = self.grouped(x)
        return self.attention(memory[:, :1], memory, memory)[0]


def test_vectors_are_counted_for_each_block():
    blocks = {"grouped.weight": 2, "attention.in_proj_weight": 3}
    weights = [Weight(name, (name,), (), 1, 1, Layout(True, blocks=count), 0) for name, count in blocks.items()]
    with torch.no_grad():
        statistics = input_statistics(Attends().eval(), weights, torch.randn(5, 4, 8).split(3))
    assert [statistics[name]["vectors"].tolist() for name in blocks] == [[40, 40], [5, 20, 20]]
