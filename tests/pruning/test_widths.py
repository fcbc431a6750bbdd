"""Widths that need more than cutting rows and columns: those of recurrent layers, torch's attention and norms."""

from functools import partial

import pytest
import torch
from torch import nn

from evoprune.pruning.models.outputs import Convention, Tokens, forward
from evoprune.pruning.models.recurrence import RECURRENT, Recurrence
from evoprune.pruning.models.standalone import load_pruned
from tests import widths
from tests.narrowing import parameters, trace
from tests.support import quick

IDS = torch.randint(30, (96, 6), generator=torch.Generator().manual_seed(0))
STACK = {"embed.weight": 12, "rnn.weight_ih_l0": 16}


def assert_cuts_exactly(traced, x):
    sliced, masked = traced.sliced_and_masked()
    assert parameters(sliced) < parameters(masked)
    torch.testing.assert_close(forward(sliced, x), forward(masked, x), rtol=1e-4, atol=1e-5)
    return sliced


def cut(model, x, **options):
    """The model's own answers are the labels."""
    with torch.no_grad():
        y = model.eval()(x).argmax(-1)
    return quick(model, (x, y), structure="channels", generations=0, **{"target": "2x", "search": "rules"} | options)


def assert_reloads(result, build, x, folder):
    model = load_pruned(build(), result.save(folder) / "packed.safetensors").eval()
    assert parameters(model) < parameters(build())
    torch.testing.assert_close(model(x), result.model(x))
    return model


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("build", "units"),
    [
        (partial(widths.Tagger, num_layers=2), STACK),
        (partial(widths.Tagger, nn.GRU, bidirectional=True, num_layers=2), STACK),
        (partial(widths.Tagger, nn.RNN, nonlinearity="relu", bias=False), STACK),
        (partial(widths.Tagger, proj_size=8, num_layers=2), STACK | {"rnn.weight_hr_l0": 8}),
        (widths.Packed, STACK),
        (partial(widths.Packed, nn.GRU), STACK),
        (widths.Cells, {"embed.weight": 12, "first.weight_ih": 16}),
    ],
)
def test_recurrent_layers_lose_units_and_inputs(build, units):
    class Replaying(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in RECURRENT:
                return Recurrence.of(func, args).replay(nn.functional.linear)
            return func(*args, **kwargs or {})

    traced = trace(build(), IDS)
    assert traced.units == units
    sliced = assert_cuts_exactly(traced, IDS)
    with Replaying():
        replayed = sliced(IDS)
    torch.testing.assert_close(replayed, sliced(IDS))


@pytest.mark.parametrize("tied", [False, True])
def test_a_state_that_forward_takes_and_returns_narrows_with_its_layer(tied):
    x = Tokens((IDS,), Convention(time_first=True, takes_state=True))
    sliced = assert_cuts_exactly(trace(widths.WordModel(tied), x), x)
    assert (sliced.nhid, sliced.rnn.hidden_size, sliced.rnn.input_size, sliced.ntoken) == (8, 8, 8, 30)


def test_copies_among_recurrent_units_go_for_nothing_wherever_each_layer_has_them(start):
    model = widths.Tagger(num_layers=2).eval().requires_grad_(False)
    for name, tensor in model.rnn.named_parameters():
        gates = tensor.unflatten(0, (4, 16))
        if name.endswith("l0"):
            gates[:, 8:] = gates[:, :8]
        else:
            gates[:, 1::2] = gates[:, ::2]
    ids = torch.randint(30, (600, 6))
    y = model(ids)
    narrow = start(model, (ids, y.argmax(-1)), structure="channels", include="rnn.*").refitted(0.5)
    assert narrow.rnn.hidden_size == 8
    assert (narrow(ids) - y).std() < 0.03 * y.std((0, 1)).mean()


def test_a_recurrent_stack_is_timed_at_its_widths_and_reloads(tmp_path):
    build = partial(widths.Tagger, num_layers=2)
    result = cut(build(), IDS, minimize="latency", target="1.01x", latency_batch_size=512)
    layers = {each["name"]: each["sizes"] for each in result.report["latency"]["table"]["layers"]}
    assert layers["rnn.weight_ih_l0"][0] == list(range(8, 65, 8))
    assert_reloads(result, build, IDS, tmp_path)
