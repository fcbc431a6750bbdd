"""From a job's inputs to a workload: load, check, split. Of the held-out and test data, only the form is looked at."""

import math
from dataclasses import dataclass, replace

from torch import nn

from pruning.calibration.survey import Survey, survey_model
from pruning.data.examples import Examples, batches
from pruning.data.fitting import fit_inputs
from pruning.data.reading import read_examples
from pruning.data.splits import LEAST_ROWS, draw, fingerprints, halve
from pruning.errors import SpecError, describe
from pruning.evaluation.effort import Effort, plan_effort
from pruning.evaluation.workload import Split, Workload
from pruning.job.inputs import Inputs
from pruning.metrics.catalog import OWN_SCORE
from pruning.models.behaviour import check_behaviour
from pruning.models.loading import load_model
from pruning.models.weights import select_weights
from pruning.spec.job import DATA_FIELDS
from pruning.tasks import infer_task
from pruning.tasks.base import Task

_SURVEY_ROWS, _SURVEY_BATCH_SIZE = 32, 8
_MOST_SURVEY_ROWS, _SURVEY_MACS = 2048, 1e10
_GUIDE_SHARE, _LEAST_GUIDE_ROWS = 0.3, 8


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
    sets = {}
    for field in DATA_FIELDS:
        if (value := inputs.data.get(field, getattr(spec, field))) is not None:
            sets[field] = read_examples(value, field)
    task, sets = _fit(inputs, model, sets, notes)
    search, holdout, held = _split(sets, task, spec.seed, notes)
    survey = _survey(model, search, spec.seed, notes)
    task = task.tuned(survey.outputs)
    weights, skipped = select_weights(spec, dense, model, survey, notes)
    macs = sum(survey.macs.values())
    effort = plan_effort(spec, weights, macs, task.positions(search.targets), gpu)
    splits: dict[Split, Examples] = {"search": search, "holdout": holdout}
    splits |= _calibration(search, sets.get("train"), held, effort, spec.seed, notes)
    if "test" in sets:
        notes += _overlap(sets["test"], splits)
        splits["test"] = sets["test"]
    workload = Workload(dense, weights, task, inputs.own_score, splits, effort, spec.seed)
    return Checked(workload, skipped, [name for name, _ in model.named_parameters()], macs, inputs.hashes, notes)


def _survey(model: nn.Module, search: Examples, seed: int, notes: list[str]) -> Survey:
    order, _ = draw(search, _MOST_SURVEY_ROWS, set(), seed)
    sample = search.take(order[:_SURVEY_ROWS])
    try:
        notes += check_behaviour(model, sample)
        survey = survey_model(model, batches(sample.x, _SURVEY_BATCH_SIZE))
        if any(each.dim() > 1 and name not in survey.used for name, each in model.named_parameters()):
            # A branch that few examples take needs more of them.
            rows = max(_SURVEY_ROWS, int(_SURVEY_MACS / max(sum(survey.macs.values()), 1)))
            wider = survey_model(model, batches(search.take(order[:rows]).x, _SURVEY_BATCH_SIZE))
            survey = replace(wider, outputs=survey.outputs)
    except SpecError:
        raise
    except Exception as error:
        raise SpecError(f"{search.source}: on its rows the model raised {describe(error)}. Check both.") from error
    if survey.outputs.isnan().any():
        raise SpecError(f"{search.source}: the dense model's outputs for it are NaN. Check its scale and the weights.")
    return survey


def _fit(
    inputs: Inputs, model: nn.Module, sets: dict[str, Examples], notes: list[str]
) -> tuple[Task, dict[str, Examples]]:
    """The task, and each set with `x` and `y` in the form that the model and the task take."""
    fitted = {field: fit_inputs(model, examples) for field, examples in sets.items()}
    task = infer_task(inputs.spec, fitted["data"].sample, sets["data"].targets, sets["data"].source)
    converted = {}
    for field, each in fitted.items():
        examples = each.examples
        notes += each.notes
        if examples.y is not None:
            if len(examples) < LEAST_ROWS:
                raise SpecError(f"{examples.source} has only one example. Give more; a few thousand are best.")
            if task.recognise(each.sample, examples.y, asked=True) is None:
                raise SpecError(
                    f"{examples.source}: y is {list(examples.y.shape)}, which does not fit {task.name} with outputs of "
                    f"{['n', *each.sample.shape[1:]]}. Give it the form that it has in data."
                )
            given = examples.y if inputs.own_score else None
            examples = replace(examples, y=task.targets(examples.y, examples.source), given=given)
        converted[field] = examples
    return task, converted


def _split(sets: dict[str, Examples], task: Task, seed: int, notes: list[str]) -> tuple[Examples, Examples, set[bytes]]:
    """The search half, the held-out half and the latter's fingerprints."""
    data = sets["data"]
    if "holdout" not in sets:
        search, holdout = halve(data, task.strata(data.targets), seed)
        return search, holdout, set(fingerprints(holdout))
    held = set(fingerprints(sets["holdout"]))
    rows = [row for row, mark in enumerate(fingerprints(data)) if mark not in held]
    if len(rows) < LEAST_ROWS:
        raise SpecError(f"{data.source} has the same examples as holdout. Give different data, or drop holdout.")
    if len(rows) < len(data):
        notes.append(f"{len(data) - len(rows)} rows of data also occur in holdout, and were left out of the search.")
    return data.take(rows), sets["holdout"], held


def _calibration(
    search: Examples, train: Examples | None, held: set[bytes], effort: Effort, seed: int, notes: list[str]
) -> dict[Split, Examples]:
    """The calibration rows, and apart from them the rows that guide the search."""
    order, _ = draw(search, len(search), set(), seed)
    source = search if train is None else train
    rows, dropped = draw(source, effort.calibration_rows, held, seed)
    if not rows:
        raise SpecError(f"{source.source} holds only held-out examples. Give other data, or drop train.")
    if dropped:
        notes.append(f"{dropped} rows drawn from train also occur in the held-out half, and were left out.")
    marks, spared = list(fingerprints(search, order)), math.ceil(len(search) * _GUIDE_SHARE)
    seen = set(fingerprints(source, rows))
    if spared < _LEAST_GUIDE_ROWS or not (effort.calibrates or effort.distill_steps):
        seen = set()
    elif sum(mark not in seen for mark in marks) < spared:
        rows = draw(source, effort.calibration_rows, held | set(marks[-spared:]), seed)[0] or rows
        seen = set(fingerprints(source, rows)) - set(marks[-spared:])
    guide = [row for row, mark in zip(order, marks, strict=True) if mark not in seen]
    splits: dict[Split, Examples] = {"calibration": source.take(rows), "probe": search.take(guide[: effort.probe_rows])}
    return splits if len(guide) == len(search) else splits | {"guide": search.take(guide)}


def _overlap(test: Examples, splits: dict[Split, Examples]) -> list[str]:
    """Only a warning: dropping such rows elsewhere would let the test data steer the result."""
    used = {mark for examples in splits.values() for mark in fingerprints(examples)}
    shared = sum(mark in used for mark in fingerprints(test))
    if shared <= len(test) / 100:
        return []
    return [f"{shared} of the {len(test)} rows of test also occur in the job's other data, so its score may flatter."]
