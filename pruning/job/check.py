"""From a job's inputs to a workload: load, check, split. Of the held-out and test data, only the form is looked at."""

from dataclasses import dataclass, replace

from torch import nn

from pruning.calibration.survey import Survey, survey_model
from pruning.data.examples import Examples
from pruning.data.splits import draw
from pruning.errors import SpecError, describe
from pruning.evaluation.effort import plan_effort
from pruning.evaluation.workload import Split, Workload
from pruning.job.inputs import Inputs
from pruning.job.selection import (
    calibration_splits,
    overlap_warnings,
    split_data,
    training_rows,
    without_held_out_lines,
)
from pruning.job.sets import read_sets
from pruning.metrics.catalog import METRICS, OWN_SCORE
from pruning.models.behaviour import check_behaviour
from pruning.models.groups import form_groups
from pruning.models.loading import load_model
from pruning.models.weights import select_weights
from pruning.retraining.trained import trained_vectors

_SURVEY_ROWS, _SURVEY_BATCH_SIZE = 32, 8
_MOST_SURVEY_ROWS, _SURVEY_MACS = 2048, 1e10


@dataclass(frozen=True)
class Checked:
    workload: Workload
    skipped: dict[str, str]
    parameters: list[str]  # every parameter's name, tied ones once
    macs: float  # per example
    hashes: dict[str, str]
    notes: list[str]


def check_job(inputs: Inputs, gpu: bool) -> Checked:
    spec, notes = inputs.spec, list[str]()
    if inputs.own_score is None and any(budget.metric == OWN_SCORE for budget in spec.budgets):
        raise SpecError("budget: 'score' is your own function's, which only evoprune.prune(score=...) can be given.")
    dense = load_model(spec, inputs.model)
    model = dense.build()
    task, sets = read_sets(inputs, model, notes)
    search, holdout, held = split_data(sets, task, spec.seed, notes)
    survey = _survey(model, search, spec.seed, notes)
    task = task.tuned(survey.outputs)
    weights, skipped = select_weights(spec, dense, model, survey, notes)
    groups = form_groups(spec, weights, model, list(survey.layouts))
    macs = sum(survey.macs.values())
    effort = plan_effort(spec, weights, macs, task.positions(search.targets), len(sets.get("train", ())), gpu)
    splits: dict[Split, Examples] = {"search": search, "holdout": holdout}
    train = without_held_out_lines(sets["train"], holdout, notes) if "train" in sets else None
    splits |= calibration_splits(search, train, held, effort, spec.seed, notes)
    if train is not None and spec.epochs:
        splits["train"] = training_rows(train, search, held, notes)
    if "test" in sets:
        notes += overlap_warnings(sets["test"], splits)
        splits["test"] = sets["test"]
    decodes = any(METRICS[budget.metric].stand_in for budget in spec.budgets)
    vectors = trained_vectors(model, dense, weights, spec.exclude)
    workload = Workload(dense, weights, groups, vectors, task, inputs.own_score, splits, effort, spec.seed, decodes)
    return Checked(workload, skipped, [name for name, _ in model.named_parameters()], macs, inputs.hashes, notes)


def _survey(model: nn.Module, search: Examples, seed: int, notes: list[str]) -> Survey:
    order, _ = draw(search, _MOST_SURVEY_ROWS, set(), seed)
    sample = search.take(order[:_SURVEY_ROWS])
    try:
        notes += check_behaviour(
            model, max(sample.batches(_SURVEY_ROWS), key=lambda each: len(each.x)).x, sample.source
        )
        survey = survey_model(model, sample.batches(_SURVEY_BATCH_SIZE))
        if any(each.dim() > 1 and name not in survey.used for name, each in model.named_parameters()):
            # A branch that few examples take needs more of them.
            rows = max(_SURVEY_ROWS, int(_SURVEY_MACS / max(sum(survey.macs.values()), 1)))
            wider = survey_model(model, search.take(order[:rows]).batches(_SURVEY_BATCH_SIZE))
            survey = replace(wider, outputs=survey.outputs)
    except SpecError:
        raise
    except Exception as error:
        raise SpecError(f"{search.source}: on its rows the model raised {describe(error)}. Check both.") from error
    if survey.outputs.isnan().any():
        raise SpecError(f"{search.source}: the dense model's outputs for it are NaN. Check its scale and the weights.")
    return survey
