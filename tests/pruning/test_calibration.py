"""Recorded inputs are checked against an independent answer: the layer's own output."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from evoprune.pruning.calibration.inputs import input_statistics
from evoprune.pruning.models.recording.layout import Layout
from evoprune.pruning.models.recording.recorder import Recorder
from evoprune.pruning.models.weights import Weight


def record(model, *inputs):
    uses = {}
    with torch.no_grad(), Recorder(model.eval(), lambda name, use: uses.setdefault(name, []).append(use)):
        return uses, model(*inputs)


def applied(use):
    """[blocks, vectors, outputs]"""
    return use.inputs() @ use.layout.matrices(use.weight.detach()).mT


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, bias=False), (3, 4, 9, 8)),
        (lambda: nn.Conv2d(4, 4, 3, groups=4, bias=False), (3, 4, 7, 7)),
        (lambda: nn.Conv2d(4, 6, (2, 3), groups=2, dilation=(3, 2), padding="same", bias=False), (3, 4, 9, 9)),
        (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular", bias=False), (3, 2, 5, 5)),
        (lambda: nn.Conv1d(4, 6, 4, dilation=2, padding=3, bias=False), (3, 4, 20)),
        (lambda: nn.Conv3d(2, 3, 2, stride=(1, 2, 1), bias=False), (2, 2, 4, 5, 4)),
    ],
)
def test_patches_times_weights_give_the_convolution(build, shape):
    uses, output = record(build(), torch.randn(shape))
    (use,) = uses["weight"]
    expected = output.movedim(1, -1).flatten(0, -2)
    torch.testing.assert_close(applied(use).transpose(0, 1).flatten(1), expected)
    assert use.macs == expected.numel() * use.weight[0].numel()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(5, 8, 2, bidirectional=True),
        lambda: nn.LSTM(5, 8, 2, proj_size=3, bias=False),
        lambda: nn.GRU(5, 8, 2, bidirectional=True, batch_first=True),
        lambda: nn.RNN(5, 8, 2, nonlinearity="relu"),
    ],
)
def test_replayed_states_are_those_of_the_fused_layer(build):
    rnn = build()
    uses, (output, _) = record(rnn, torch.randn(6, 6, 5))
    output = output.transpose(0, 1) if rnn.batch_first else output
    width = rnn.proj_size or 8
    assert set(uses) == {name for name, _ in rnn.named_parameters() if "weight" in name}
    torch.testing.assert_close(uses["weight_hh_l1"][0].inputs().view(6, 6, width)[1:], output[:-1, :, :width])
    if rnn.bidirectional:
        torch.testing.assert_close(uses["weight_hh_l1_reverse"][0].inputs().view(6, 6, 8)[:-1], output[1:, :, 8:])
    if rnn.proj_size:
        torch.testing.assert_close(applied(uses["weight_hr_l1"][0]).view(6, 6, 3), output)


def test_padding_of_a_packed_sequence_is_not_recorded():
    packed = pack_padded_sequence(torch.randn(5, 3, 4), [5, 2, 3], enforce_sorted=False)
    uses, (output, _) = record(nn.GRU(4, 6, bidirectional=True), packed)
    states = pad_packed_sequence(output)[0][1:, :, 6:]
    recorded = uses["weight_hh_l0_reverse"][0].inputs()[0]
    assert len(recorded) == 10
    torch.testing.assert_close(recorded.sum(0), states.sum((0, 1)))


def test_cross_attention_records_each_projection_with_its_own_inputs():
    attention = nn.MultiheadAttention(8, 2, bias=False)
    query, memory = torch.randn(3, 2, 8), torch.randn(5, 2, 8)
    uses, (output, _) = record(attention, query, memory, memory)
    assert [(use.block, use.inputs().shape[1]) for use in uses["in_proj_weight"]] == [(0, 6), (1, 10), (2, 10)]
    torch.testing.assert_close(applied(uses["out_proj.weight"][0]).view(3, 2, 8), output)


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


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, weight: torch.addmm(torch.zeros(6), x, weight),
        lambda x, weight: x @ weight,
        lambda x, weight: x @ weight.T,
        lambda x, weight: torch.mm(x, weight.t()),
    ],
)
def test_the_layout_of_a_square_weight_follows_its_use(multiply):
    class Product(nn.Linear):
        def forward(self, x):
            return multiply(x, self.weight)

    uses, output = record(Product(6, 6), torch.randn(4, 6))
    torch.testing.assert_close(applied(uses["weight"][0])[0], output)
