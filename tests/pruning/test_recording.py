"""Recorded inputs are checked against the layer's own output, and MACs against a count by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from evoprune.pruning.models.inspection import inspect_model
from evoprune.pruning.models.recording import Recorder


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


class Calls(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self.layer, x)


def first_output(layer):
    return Calls(lambda layer, x: layer(x)[0], layer)


def two_steps(cell):
    def steps(cell, x):
        state = cell(x[:, 1], cell(x[:, 0]))
        return state[0] if isinstance(state, tuple) else state

    return Calls(steps, cell)


@torch.no_grad()
def inspected(model, *shape):
    return inspect_model(model.eval(), torch.randn(5, *shape).split(3))


def macs(model, *shape):
    return sum(inspected(model, *shape).macs.values())


# Each with the shape of one example and its MACs.
LAYERS = {
    "linear": (lambda: nn.Linear(8, 6), (5, 8), 5 * 8 * 6),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3), (4, 9), 7 * 6 * 4 * 3),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), (4, 9, 9), 4 * 4 * 6 * 2 * 9),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (4, 5, 5), 5 * 5 * 4 * 6 * 9),
}
SEQUENCE_LAYERS = {
    "lstm": (lambda: first_output(nn.LSTM(8, 6, 2, batch_first=True)), (5, 8), 5 * 4 * 6 * (8 + 6 + 6 + 6)),
    "lstm without bias": (lambda: first_output(nn.LSTM(8, 6, bias=False, batch_first=True)), (5, 8), 5 * 4 * 6 * 14),
    "gru": (lambda: first_output(nn.GRU(8, 6, bidirectional=True, batch_first=True)), (5, 8), 5 * 2 * 3 * 6 * 14),
    "rnn": (lambda: first_output(nn.RNN(8, 6, batch_first=True)), (5, 8), 5 * 6 * 14),
    "lstm cell": (lambda: two_steps(nn.LSTMCell(8, 6)), (2, 8), 2 * 4 * 6 * 14),
    "gru cell": (lambda: two_steps(nn.GRUCell(8, 6)), (2, 8), 2 * 3 * 6 * 14),
    "rnn cell": (lambda: two_steps(nn.RNNCell(8, 6)), (2, 8), 2 * 6 * 14),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 8), 5 * (4 * 8 * 8 + 2 * 8 * 16)),
}
WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "weight_norm by hook": nn.utils.weight_norm,
    "spectral_norm by hook": nn.utils.spectral_norm,
    "mask": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("kind", LAYERS | SEQUENCE_LAYERS)
def test_every_matrix_of_torchs_layers_is_recorded_and_counted(kind):
    build, shape, expected = (LAYERS | SEQUENCE_LAYERS)[kind]
    model = build()
    inspection = inspected(model, *shape)
    matrices = {name for name, weight in model.named_parameters() if weight.dim() > 1}
    assert inspection.macs.keys() == inspection.layouts.keys() == matrices
    assert {layout.multiplies for layout in inspection.layouts.values()} == {kind != "transposed"}
    assert sum(inspection.macs.values()) == expected


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("kind", LAYERS | SEQUENCE_LAYERS)
def test_inference_mode_inside_forward_hides_no_macs(kind):
    build, shape, expected = (LAYERS | SEQUENCE_LAYERS)[kind]
    assert macs(Calls(torch.inference_mode()(lambda layer, x: layer(x)), build()), *shape) == expected


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_wrapped_layer_counts_as_the_plain_one(kind, wrapper):
    build, shape, expected = LAYERS[kind]
    assert macs(WRAPPERS[wrapper](build()), *shape) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_a_wrapped_recurrent_layer_counts_as_the_plain_one(wrap):
    assert macs(first_output(wrap(nn.LSTM(8, 6, batch_first=True), "weight_hh_l0")), 5, 8) == 5 * 4 * 6 * 14


@pytest.mark.parametrize(
    "multiply",
    [
        lambda layer, x: functional.linear(x, (layer.weight - layer.weight.mean()) / layer.weight.std()),
        lambda layer, x: functional.linear(x, layer.weight + 0.1 * layer.weight @ layer.weight.T @ layer.weight),
        lambda layer, x: functional.linear(x.double(), layer.weight.double()),
        lambda layer, x: functional.linear(x, layer.weight.type_as(x)),
        lambda layer, x: torch.cat([x @ part.T for part in layer.weight.chunk(2)], -1),
        lambda layer, x: torch.einsum("bti,oi->bto", x, layer.weight),
        lambda layer, x: (layer.weight @ x.mT).mT,
        lambda layer, x: layer(x) @ torch.ones(6, 6),
    ],
    ids=["standardised", "product", "cast", "type_as", "in parts", "einsum", "from the left", "constants are free"],
)
def test_a_computed_weight_is_counted_under_its_parameter(multiply):
    assert inspected(Calls(multiply, nn.Linear(8, 6)), 5, 8).macs == {"layer.weight": 5 * 8 * 6}


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("kind", ["linear", "grouped", "encoder"])
def test_scripted_layers_are_counted(kind):
    build, shape, expected = (LAYERS | SEQUENCE_LAYERS)[kind]
    assert macs(torch.jit.script(build().eval()), *shape) == expected


def test_a_matrix_in_a_buffer_and_a_bilinear_layer_are_counted():
    fixed = nn.Module()
    fixed.register_buffer("filters", torch.randn(8, 6))
    assert macs(Calls(lambda layer, x: x @ layer.filters, fixed), 8) == 8 * 6
    assert macs(Calls(lambda layer, x: layer(x, x), nn.Bilinear(8, 8, 3)), 8) == 8 * 8 * 3


def test_a_layer_is_counted_where_its_input_is_a_learned_query():
    def attend(parts, x):
        return parts["project"](parts["queries"].weight.expand(len(x), -1, -1)) @ x.mT

    parts = nn.ModuleDict({"queries": nn.Embedding(3, 8), "project": nn.Linear(8, 8)})
    assert inspected(Calls(attend, parts), 5, 8).macs == {"layer.project.weight": 3 * 8 * 8}
