"""A small job of each kind ends no worse than it did in release 71ab13a.

Each pinned figure is that release's median over seeds 0 to 2, with and without bfloat16 (see `jobs.py`). Its margin
covers the spread of those runs. The comment beside it gives the release's figure with the named part switched off,
which the margin must not reach.
"""

from itertools import islice

import pytest

from evoprune import JobSpec
from tests.compatibility import jobs

# With no `confidence`, that release held the held-out estimate within budget. Where the default is a bound, 0.5
# asks for the same.
AS_RELEASED = {"confidence": 0.5} if JobSpec.model_fields["confidence"].default else {}


def kept(figures):
    """Non-zero weights of the pruned layers, counted in the model itself."""
    state = figures.model.state_dict()
    return sum(int(state[name].count_nonzero()) for group in figures.report["groups"] for name in group["weights"])


@pytest.mark.parametrize(
    ("job", "weights", "divergence", "margin"),
    [
        (jobs.refit_alone, 364, 0.0063, 1.6),  # the refit: 0.080
        (jobs.search_alone, 456, 0.058, 1.3),  # the search: 0.37
        (jobs.language_model, 883, 0.055, 1.25),  # distillation: 0.56
        (jobs.hugging_face, 3456, 0.0018, 1.6),  # distillation: 0.0041
    ],
    ids=["refit", "search", "language model", "hugging face"],
)
def test_a_target_is_met_exactly_and_with_no_more_loss(job, weights, divergence, margin):
    figures = job()
    assert kept(figures) == weights
    assert figures.divergence <= divergence * margin


def assert_median_within(job, weights, most_divergence):
    """Over seeds 0 to 2. Two within the limit settle the median, so the third runs only if it is needed."""
    divergences = []
    for seed in range(3):
        figures = job(seed=seed)
        assert kept(figures) == weights
        divergences.append(figures.divergence)
        if sum(each <= most_divergence for each in divergences) == 2:
            return
    pytest.fail(f"The median of {divergences} is above {most_divergence}.")


def test_single_weights_at_the_defaults_lose_no_more():
    # Single seeds range from 0.008 to 0.027.
    assert_median_within(jobs.weights, 182, 0.0096 * 1.7)  # distillation: 0.023 and more


def test_rounds_meet_their_target_and_lose_no_more():
    # Single seeds range from 0.017 to 0.036.
    assert_median_within(jobs.rounds, 72, 0.0175 * 2.1)  # retraining: 0.18


def test_two_of_four_keeps_its_pattern_and_loses_no_more():
    figures = jobs.two_of_four()
    for layer in figures.model[::2]:
        assert (layer.weight.unflatten(1, (-1, 4)).count_nonzero(-1) == 2).all()
    assert figures.divergence <= 0.00146 * 1.3  # the refit: 0.026


def test_channels_meet_their_target_and_lose_no_more():
    figures = jobs.channels()
    first, _, _, second, _, last = figures.model
    macs = 6 * 6 * first.weight.numel() + 4 * 4 * second.weight.numel() + last.weight.numel()
    assert macs == figures.report["size"]["pruned"]["macs"] <= figures.report["size"]["dense"]["macs"] / 4
    assert figures.divergence <= 0.0456 * 1.25  # distillation: 0.095


def kept_within_budget(job, metric, allowed, seed=0):
    figures = job(**AS_RELEASED, seed=seed)
    held_out = figures.report["metrics"]["holdout"]
    assert figures.report["verdict"] == "verified"
    assert held_out["pruned"][metric] <= allowed * held_out["dense"][metric]
    return kept(figures)


def test_a_budget_buys_no_fewer_zeros():
    assert kept_within_budget(jobs.weights_in_budget, "perplexity", 1.1) <= 726 * 1.25  # distillation: 1,650


def test_a_budget_buys_no_fewer_channels():
    """In the median, since 300 validation rows decide how far a job goes. Two seeds within the limit settle it."""
    within = (kept_within_budget(jobs.channels_in_budget, "loss", 1.2, seed) <= 80 * 1.35 for seed in (2, 1, 0))
    assert len(list(islice(filter(None, within), 2))) == 2  # distillation: 168
