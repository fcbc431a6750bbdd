"""Progressive narrowing: effort, recovery, targets in milliseconds, and building a point again."""

import functools
import itertools
import math
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evoprune
from evoprune import JobSpec, SpecError
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.data.mixing import mixed, takes_mixed_inputs
from evoprune.pruning.job import pipeline, planning
from evoprune.pruning.models.outputs import Named
from evoprune.pruning.runtime.scoring import probe_divergence
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.search import evolution
from evoprune.pruning.search.allocation import fixed_rules
from evoprune.pruning.search.fitness import recoverable_divergence
from evoprune.pruning.search.pacing import Scale, harshness_at
from evoprune.pruning.training import checkpoints
from evoprune.pruning.training.hidden_states import kept_of_streams, state_loss, watched_modules
from evoprune.pruning.training.recovery import recover
from evoprune.pruning.verification.choice import undominated
from tests import residual, shapes
from tests.parts import prepare
from tests.support import blobs, trained

SEQUENCES = (6, 16)
BOTH = {"structure": ["blocks", "channels"]}


@functools.cache
def network():
    return trained(lambda: residual.Stack(residual.Parallel, depth=3), *blobs(1000, 0, SEQUENCES), steps=40)


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(planning, "_MOST_RECOVERY_STEPS", 12)


@functools.cache
def shallow_network():
    """For tests of the schedule of rounds, which does not depend on the model."""
    return trained(lambda: residual.Stack(residual.Parallel, depth=1), *blobs(1000, 0, SEQUENCES), steps=40)


def narrowed(budget=None, model=network, **options):
    data = blobs(500, 1, SEQUENCES)
    unlabelled = {"x": blobs(300, 3, SEQUENCES)[0]}
    defaults = BOTH | {"workers": 1, "generations": 1, "effort": "quick", "train": unlabelled}
    with warnings.catch_warnings(action="ignore"):
        return evoprune.prune(model(), data, budget, **defaults | options)


def weights_of(result):
    return [each.tolist() for each in result.model.state_dict().values()]


def test_more_effort_has_every_checkpoint_of_less_and_a_point_is_built_again_exactly():
    less, more = (narrowed(model=shallow_network, target="8x", effort=effort) for effort in ("quick", "normal"))
    assert all(point in more.report["frontier"] for point in less.report["frontier"])
    recovery = more.report["recovery"]
    assert recovery["after"]["divergence"] <= less.report["recovery"]["after"]["divergence"]
    assert recovery["after"]["divergence"] < recovery["before"]["divergence"] and recovery["steps"] > 0
    assert more.report["size"]["prunable"]["nonzero"] < more.report["size"]["prunable"]["parameters"] / 7
    assert weights_of(narrowed(model=shallow_network, rates=more.report)) == weights_of(more)


@pytest.mark.parametrize("confidence", [0.5, 0.9])
def test_the_smallest_checkpoint_that_holds_the_budget_is_returned(confidence):
    report = narrowed("accuracy:4pt", confidence=confidence, holdout=blobs(1500, 2, SEQUENCES)).report
    assert report["verdict"] == "verified" and report["budgets"][0]["held"]
    passed = [each["nonzero"] for each in report["ladder"] if each["within_budget"]]
    assert report["size"]["pruned"]["nonzero"] == min(passed) < report["size"]["dense"]["nonzero"] / 2
    if confidence > 0.5:  # The order of the tests is fixed, and the first miss ends them.
        assert [each["cost"] for each in report["ladder"]] == sorted(
            (e["cost"] for e in report["ladder"]), reverse=True
        )
        assert all(each["within_budget"] for each in report["ladder"][:-1])


def test_max_works_until_the_time_limit(monkeypatch):
    """Training reads the clock at each step, so this one counts work."""
    ticks = itertools.count()
    monkeypatch.setattr(time, "time", lambda: next(ticks) * 0.4)
    options = {"effort": "max", "time_limit": "1000s", "search": "rules", "structure": "channels"}
    report = narrowed(model=shallow_network, target="4x", **options).report
    assert 800 < report["seconds"] <= 1000 and report["size"]["compression"] > 3
    assert {each["trunk"]["effort"] for each in report["frontier"]} == {"quick", "normal", "thorough", "max"}


def test_a_job_that_was_cut_off_keeps_its_rounds_and_gives_the_same_weights(tmp_path, monkeypatch):
    class CutOff(Exception):
        pass

    def stop_in_the_third_round():
        if len(snapshots.state.checkpoints) >= 4:
            raise CutOff

    unbroken = narrowed(model=shallow_network, target="6x")
    snapshots = Snapshots(tmp_path, stop_in_the_third_round)
    monkeypatch.setattr("evoprune.workers.launch.Snapshots", lambda *_: snapshots)
    with pytest.raises(CutOff):
        narrowed(model=shallow_network, target="6x")
    kept, snapshots = list(snapshots.state.files), Snapshots(tmp_path)
    assert weights_of(narrowed(model=shallow_network, target="6x")) == weights_of(unbroken)
    assert snapshots.state.files[:4] == kept


class TestMilliseconds:
    """With a clock that counts weights, since a real one would make the tests depend on the machine."""

    @pytest.fixture(autouse=True)
    def _counted(self, monkeypatch):
        def milliseconds(path, recipe, member):
            member.become(member.sources.of(path), recipe)
            return 1 + sum(each.numel() for each in member.student.model.parameters()) / 1000

        monkeypatch.setattr(pipeline, "ms_in_torch", milliseconds)

    def test_the_result_is_timed_and_scaled_into_the_target(self):
        report = narrowed(target="4ms", structure=None).report
        assert (report["spec"]["structure"], report["spec"]["minimize"]) == (["blocks", "channels"], "latency")
        assert 1 + report["size"]["pruned"]["parameters"] / 1000 <= 4
        assert all(0 <= each["time_share"] < 1 for each in report["skipped"]) and report["skipped"]

    def test_an_impossible_target_says_what_can_be_reached(self):
        with pytest.raises(SpecError, match=r"0.5ms is out of reach.*takes 7\.\d+ ms.*still takes 1\.\d+ ms"):
            narrowed(target="0.5ms")

    @pytest.mark.parametrize("last_digits", [2e-6, -2e-6], ids=["rounded down", "rounded up"])
    def test_a_dense_model_that_meets_it_is_returned_as_it_is(self, monkeypatch, last_digits):
        cost = Compression.cost
        monkeypatch.setattr(Compression, "cost", lambda *arguments: round(cost(*arguments), 3) + last_digits)
        result = narrowed(target="1s")
        assert result.report["verdict"] == "unchanged" and "already meets" in result.report["notes"][0]
        assert weights_of(result) == [each.tolist() for each in network().state_dict().values()]


@pytest.mark.parametrize(
    ("fields", "structure"),
    [
        ({"structure": "Channels, blocks"}, ["blocks", "channels"]),
        ({"structure": ["channels", "blocks", "blocks"]}, ["blocks", "channels"]),
        ({"structure": ["blocks"]}, "blocks"),
        ({"minimize": "Latency"}, ["blocks", "channels"]),
        ({"target": "500 µs"}, ["blocks", "channels"]),
        ({"target": "5ms", "structure": "channels"}, "channels"),
    ],
)
def test_structures_are_read_as_people_write_them(fields, structure):
    assert JobSpec(**{"model": "m.py:f", "data": "d.npz", "target": "2x"} | fields).structure == structure


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"effort": "max"}, "time_limit: 8h"),
        ({"target": "5ms", "minimize": "macs"}, "is on latency"),
        ({"target": "5ms", "structure": "weights"}, "zeros do not change latency"),
        ({"structure": "blocks,weights"}, "cannot be searched together"),
        ({"structure": "block"}, "Did you mean 'blocks'"),
    ],
)
def test_what_cannot_be_is_refused_with_the_way_out(fields, words):
    with pytest.raises(SpecError, match=words):
        JobSpec(**{"model": "m.py:f", "data": "d.npz", "target": "2x"} | fields)


def test_the_rules_for_blocks_go_in_their_orders(start):
    model = trained(lambda: residual.Stack(residual.Parallel, depth=4), *blobs(300, 0, SEQUENCES), steps=5)
    for parameter in model.layers[1].left[2].parameters():
        parameter.data *= 1e-3
    started = start(model, blobs(200, 1, SEQUENCES), structure="blocks")
    rules, block = fixed_rules(started.space, started.source, {"": started.space.high}), 6 * 2 * 16 * 32

    def kept(name, gone):
        return started.space.recipe(rules[name](started.space.most_cost - gone * block)).options

    assert kept("first-blocks", 3) == (1, 1, 1, 1, 1, 0, 0, 0)
    assert kept("every-other-block", 4) == (1, 1, 0, 0, 1, 1, 0, 0)
    assert kept("influence", 1) == (1, 1, 0, 1, 1, 1, 1, 1)


@pytest.mark.parametrize("structure", ["blocks", "blocks,channels"])
def test_a_mutation_keeps_the_cost_and_often_swaps_blocks(start, structure):
    space = start(network(), blobs(200, 1, SEQUENCES), structure=structure).space
    point = space.rescale(space.point([1, 0, 1, 0, 0, 0] + [0.3] * (len(space.names) - 6)), space.most_cost * 0.7)
    point, cost = space.snap(point), space.cost(point)
    children = [evolution.mutate(space, cost, point, 0.2, np.random.default_rng(seed)) for seed in range(40)]
    assert all(0.8 * cost < space.cost(child) <= cost * (1 + 1e-9) for child in children)
    swapped = [c for c in children if space.is_off(c).sum() == 2 and (space.is_off(c) != space.is_off(point)).any()]
    assert len(swapped) >= 5


def test_the_fitness_overlooks_what_the_first_steps_of_training_would_undo(start):
    images = (1, 8, 8)
    started = start(trained(shapes.resnet, *blobs(600, 0, images), steps=30), blobs(1200, 1, images), **BOTH)
    member, state = started.member, started.workload.dense.state
    member.student.load({})
    intact = recoverable_divergence(member)
    shrunk = {name: state[name] / 5 for name in ("3.2.weight", "0.0.weight")}
    member.student.load(shrunk)
    assert recoverable_divergence(member) < 1.1 * intact + 1e-4 < probe_divergence(member) / 10
    member.student.load({"3.2.weight": state["3.2.weight"] * (torch.rand_like(state["3.2.weight"]) < 0.1)})
    assert recoverable_divergence(member) > 3 * intact


def test_training_that_goes_twice_too_far_is_taken_half_way_back(mlp, data, monkeypatch):
    def overshooting(member, *arguments):
        before = {name: each.clone() for name, each in member.student.model.named_parameters()}
        outcome = recover(member, *arguments)
        for name, each in member.student.model.named_parameters():
            each.data = before[name].lerp(each.data, 2.0)
        return outcome

    monkeypatch.setattr(planning, "_MOST_RECOVERY_STEPS", 150)
    rates = dict.fromkeys(["0.weight", "2.weight"], 5 / 6)
    right = evoprune.prune(mlp, data, rates=rates, structure="channels", workers=1).report["recovery"]
    monkeypatch.setattr(checkpoints, "recover", overshooting)
    mended = evoprune.prune(mlp, data, rates=rates, structure="channels", workers=1).report["recovery"]
    assert mended["after"]["divergence"] == pytest.approx(right["after"]["divergence"], rel=0.01)
    assert mended["after"]["divergence"] < mended["before"]["divergence"] / 2


def test_hidden_states_are_compared_on_the_channels_that_are_left():
    assert watched_modules(residual.Stack(residual.Parallel, depth=6)) == ["layers.2", "layers.5"]
    stream, inner = (torch.isin(torch.arange(8), torch.tensor(each)) for each in ([1, 4, 6], [0, 1, 2]))
    teacher, kept = {"a": torch.randn(3, 5, 8)}, kept_of_streams([inner, stream, stream, stream, inner])
    assert state_loss({"a": teacher["a"][..., [1, 4, 6]]}, teacher, kept) == 0
    wanted = teacher["a"][..., [1, 4, 6]]
    assert state_loss({"a": wanted + 1}, teacher, kept) == pytest.approx(float(1 / wanted.var()))


def test_mixed_texts_keep_the_tokens_that_every_row_has_in_their_places():
    ids = 10 + torch.arange(60).view(6, 10)
    ids[torch.arange(6), torch.arange(2, 8)] = 1  # a separator
    x = mixed(Named({"ids": ids, "mask": torch.ones_like(ids)}, True), 1.0, torch.Generator().manual_seed(0)).arrays
    assert (x["ids"] == 1).equal(ids == 1) and x["mask"].all()
    assert not x["ids"].equal(ids) and ((x["ids"] == ids) | (x["ids"] == ids.roll(1, 0))).all()
    assert mixed(images := torch.randn(4, 3, 2), 0.0, torch.Generator()).equal(images)


def test_a_model_that_refuses_blends_gets_none(mlp, data):
    def only_whole_numbers(module, args):
        assert args[0].equal(args[0].round())

    assert takes_mixed_inputs(mlp, [data[0][:8]])
    mlp.register_forward_pre_hook(only_whole_numbers)
    plan = prepare(mlp, (data[0].round(), data[1]), structure="channels").workload.plan
    assert plan.recovery_rounds and plan.mixed_share == plan.later_mixed_share == 0


def test_a_width_and_a_density_of_one_weight_have_names_of_their_own(mlp, data):
    options = {"structure": "channels,weights", "workers": 1, "generations": 1, "effort": "quick"}
    result = evoprune.prune(mlp, data, target="6x", **options)
    assert [each["name"] for each in result.report["groups"]][:3] == ["0.weight", "2.weight", "0.weight#weights"]
    assert weights_of(evoprune.prune(mlp, data, rates=result.report, **options)) == weights_of(result)


@given(st.floats(-1, 1), st.floats(0.5, 1.5))
def test_the_pace_aims_where_the_divergence_would_reach_what_is_allowed(harshness, slope):
    scale = Scale(10.0, 100.0)
    measured = [(scale.cost(each), math.exp(slope * each)) for each in (-4.0, -2.0, -0.5, 0.0)]
    assert harshness_at(scale, measured[:2], measured[2:], math.exp(slope * harshness)) == pytest.approx(
        harshness, abs=0.05
    )


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=8))
def test_no_checkpoint_is_tested_that_another_beats_in_both_cost_and_divergence(pairs):
    made = [SimpleNamespace(recipe=SimpleNamespace(cost=c), validation=SimpleNamespace(divergence=d)) for c, d in pairs]
    front = [(each.recipe.cost, each.validation.divergence) for each in undominated(made)]
    best = {(c, d) for c, d in pairs if not any((a, b) != (c, d) and a <= c and b <= d for a, b in pairs)}
    assert front == sorted(best, reverse=True)
