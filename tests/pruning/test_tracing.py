"""Coupled channels are checked against an independent answer: the sliced model must equal the masked one."""

import copy
import random

import pytest
import torch
from torch import nn

from tests import shapes
from tests.narrowing import parameters, trace

X = torch.randn(64, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def assert_cuts_exactly(traced):
    for seed in range(3):
        sliced, masked = traced.sliced_and_masked(seed)
        assert parameters(sliced) < parameters(masked)
        torch.testing.assert_close(sliced(X), masked(X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("resnet", {"0.0.weight": 8, "1.first.0.weight": 12, "2.first.0.weight": 12, "2.second.0.weight": 16}),
        ("mobilenet", {"0.0.weight": 8, "1.expand.0.weight": 24, "1.gate.0.weight": 6}),
        ("DenseNet", {f"layers.{index}.2.weight": 6 for index in range(3)}),
        ("grouped", {"0.weight": 8, "5.weight": 8}),
        ("Gated", {"qkv.weight": 4, "up.weight": 20}),
        ("Heads", {"qkv.weight": 4}),
        (
            "Awkward",
            {"encoder.linear1.weight": 16, "encoder.self_attn.in_proj_weight": 2}
            | {"last.weight": 16, "fixed.weight": 8, "before.weight": 8},
        ),
        ("RareBranch", {"first.weight": 16}),
        ("Auxiliary", {"first.0.weight": 8, "second.0.weight": 12}),
    ],
)
def test_what_is_coupled_is_found_from_the_model(name, units):
    model = getattr(shapes, name)()
    for vector in (each for each in model.state_dict().values() if each.dim() == 1):
        vector.uniform_(0.5, 1.5)  # Norms start with equal values, which would hide a cut in the wrong place.
    traced = trace(model, X)
    assert traced.units == units
    assert not traced.warnings
    assert_cuts_exactly(traced)


class Divided(nn.Module):
    """Each piece of the first layer's channels goes to a layer of its own."""

    def __init__(self, divide, width):
        super().__init__()
        self.first, self.divide, self.c = nn.Conv2d(1, width, 3), divide, width // 2
        pieces = divide(self, torch.zeros(1, width, 2, 2))
        self.readers = nn.ModuleList(nn.Conv2d(each.shape[1], 4, 1) for each in pieces)

    def forward(self, x):
        pieces = self.divide(self, self.first(x).relu())
        return sum(read(each).mean((2, 3)) for read, each in zip(self.readers, pieces, strict=True))


DIVISIONS = {
    "chunk": lambda _, x: x.chunk(2, 1),
    "thirds": lambda _, x: x.tensor_split(3, 1),
    "split by an attribute": lambda block, x: x.split([block.c, block.c], 1),
    "unequal": lambda _, x: x.split([x.shape[1] // 3, 2 * x.shape[1] // 3], 1),
    "strided": lambda _, x: (x[:, ::2], x[:, 1::2]),
    "unbind": lambda _, x: x.unflatten(1, (2, -1)).unbind(1),
    "swapped": lambda _, x: [torch.cat(x.chunk(2, 1)[::-1], 1)],
    "interleaved": lambda _, x: [torch.stack(x.chunk(2, 1), 2).flatten(1, 2)],
    "shuffled by views": lambda _, x: [x.unflatten(1, (3, -1)).transpose(1, 2).flatten(1, 2)],
    "channel_shuffle": lambda _, x: [torch.channel_shuffle(x, 2)],
    "rolled by half": lambda _, x: [x.roll(x.shape[1] // 2, 1)],
    "glu": lambda _, x: [nn.functional.glu(x, 1)],
    "flipped": lambda _, x: [x.flip(1)],
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_channels_that_are_divided_or_reordered_are_cut_evenly(name):
    for width in (18, 24):
        traced = trace(Divided(DIVISIONS[name], width), X)
        assert traced.sliced_and_masked()[0].first.out_channels <= width // 2
        assert_cuts_exactly(traced)


def test_halves_stay_equally_wide_but_each_chooses_its_own_channels():
    (halves,) = trace(Divided(DIVISIONS["chunk"], 32), X).sets
    assert (halves.units, len(halves.parts)) == (16, 2)


def test_a_division_that_no_cut_survives_is_given_as_the_reason():
    traced = trace(Divided(lambda _, x: [x.roll(1, 1)], 16), X)
    assert not traced.sets and "roll divides or reorders them" in traced.skipped["first.weight"]


def test_what_cannot_be_followed_is_listed_with_its_reason():
    skipped = trace(shapes.Awkward(), X).skipped
    assert "sort" in skipped["sorted.weight (outputs)"]
    assert "outputs of the model" in skipped["out.weight (outputs)"]
    fixed = nn.Sequential(shapes.unit(1, 8), FixedSize(512, 4))
    assert "fixed size in forward" in trace(fixed, X).skipped["0.0.weight"]


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_scripted_modules_are_left_whole():
    traced = trace(torch.jit.script(shapes.wide()), X)
    assert not traced.sets
    assert "give the model unscripted" in traced.skipped["0.weight"]


def test_attributes_that_hold_a_width_follow_it_and_others_of_the_same_value_stay():
    model, _ = trace(shapes.Gated(), X).sliced_and_masked()
    assert (model.h, model.d, model.depth, model.qkv.out_features, model.down.in_features) == (2, 4, 4, 24, 10)


def test_half_precision_hides_no_wrong_cut():
    model, _ = trace(shapes.Heads().bfloat16(), X).sliced_and_masked()
    assert (model.h, model.mix.in_features) == (2, 16)


def test_a_branch_that_the_first_rows_do_not_take_follows_the_cut():
    x = X.clone()
    x[:, 0, 0, 0] = 0
    x[-1, 0, 0, 0] = 2
    model, _ = trace(shapes.RareBranch(), x).sliced_and_masked()
    assert model.rare.in_features == model.first.out_features == 8


def test_include_names_producers_and_exclude_protects_a_tensor():
    assert set(trace(shapes.resnet(), X, include="*.first.*").units) == {"1.first.0.weight", "2.first.0.weight"}
    traced = trace(shapes.resnet(), X, exclude="1.second.*")
    assert set(traced.units) == {"2.first.0.weight", "2.second.0.weight"}
    assert "matches exclude" in traced.skipped["0.0.weight"]


class KeepsItsLoss(shapes.Auxiliary):
    def forward(self, x):
        middle = self.first(x)
        if self.training:
            self.penalty = self.aux(middle).square().mean()
        return self.out(self.second(middle))


class NoisyInTraining(shapes.Auxiliary):
    """What runs only in training is a vector, and lies on the main path."""

    def __init__(self):
        super().__init__(nn.Identity())
        self.noise = nn.Parameter(torch.rand(1, 8, 1, 1))

    def forward(self, x):
        middle = self.first(x)
        if self.training:
            middle = middle + self.noise * torch.randn_like(middle)
        return self.out(self.second(middle))


class Recomputes(shapes.Auxiliary):
    def forward(self, x):
        middle = self.first(x)
        out = self.out(self.second(middle))
        if self.training:
            return {"out": out, "aux": [torch.utils.checkpoint.checkpoint(self.aux, middle, use_reentrant=False)]}
        return out


@pytest.mark.parametrize(
    "build",
    [
        shapes.Auxiliary,
        lambda: shapes.Auxiliary(nn.Sequential(nn.Dropout2d(), nn.Flatten(), nn.Linear(8 * 64, 4))),
        lambda: shapes.Auxiliary(nn.Sequential(nn.BatchNorm2d(8), shapes.unit(8, 8, groups=8), shapes.head(8))),
        KeepsItsLoss,
        NoisyInTraining,
        Recomputes,
    ],
)
def test_layers_that_run_only_in_training_are_cut_with_the_others(build):
    traced = trace(build(), X)
    assert traced.units == {"first.0.weight": 8, "second.0.weight": 12}
    sliced, _ = traced.sliced_and_masked()
    sliced.train().requires_grad_()(X)
    assert not traced.warnings


def test_an_auxiliary_head_keeps_the_weights_for_the_channels_that_stay():
    traced = trace(shapes.Auxiliary(), X)
    assert "only in training mode" in traced.skipped["aux.0.0.weight (outputs)"]
    sliced, masked = traced.sliced_and_masked()
    gone = ~masked.second[0].weight.any((0, 2, 3))
    masked.aux[0][0].weight[:, gone] = 0
    torch.testing.assert_close(sliced.aux(sliced.first(X)), masked.aux(masked.first(X)))


class FixedSize(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) * torch.ones(512))


@pytest.mark.parametrize(
    ("build_head", "reason"),
    [
        (lambda: FixedSize(512, 4), "failed in training mode"),
        (nn.Identity, "in training mode they are outputs of the model"),
        (lambda: nn.Sequential(nn.LayerNorm([8, 8, 8]), shapes.head(8)), "all at once"),
        (lambda: nn.utils.parametrizations.orthogonal(nn.Conv2d(8, 4, 1)), "in training mode they pass through"),
    ],
)
def test_channels_stay_where_training_needs_them_all(build_head, reason):
    traced = trace(shapes.Auxiliary(build_head()), X)
    assert traced.units == {"second.0.weight": 12}
    assert reason in traced.skipped["first.0.weight"]
    traced.sliced_and_masked()[0].train()(X)


class NeedsLabels(shapes.Auxiliary):
    def forward(self, x, y=None):
        middle = self.first(x)
        out = self.out(self.second(middle))
        if self.training:
            return nn.functional.cross_entropy(out, y) + nn.functional.cross_entropy(self.aux(middle), y)
        return out


@pytest.mark.parametrize("build_head", [lambda: None, lambda: nn.Sequential(nn.Flatten(), nn.Linear(8 * 64, 4))])
def test_channels_stay_where_a_head_that_needs_labels_may_read_them(build_head):
    model = nn.Sequential(NeedsLabels(build_head()), nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 4))
    traced = trace(model, X)
    assert "1.weight" in traced.units
    assert "ran in neither eval nor training mode" in traced.skipped["0.first.0.weight"]
    assert "0.aux." in traced.warnings[0]
    traced.sliced_and_masked()[0][0].train()(X, torch.zeros(len(X), dtype=torch.long))


def test_tracing_in_training_mode_changes_neither_the_model_nor_the_random_state():
    class Restless(shapes.Auxiliary):
        steps = 0

        def forward(self, x):
            if self.training:
                self.steps += 1
                self.out[2].weight.data.mul_(random.random())
            return super().forward(x)

    model = Restless().eval()
    state, torch_state, python_state = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    traced = trace(model, X)
    torch.testing.assert_close(traced.model.state_dict(), state, rtol=0, atol=0)
    assert traced.model.steps == 0 and not any(each.training for each in traced.model.modules())
    assert torch.get_rng_state().equal(torch_state) and random.getstate() == python_state
