"""From a job's inputs to a workload: load, check, split. Of the held-out and test data, only the form is looked at."""

import hashlib
from dataclasses import dataclass, replace

from torch import nn

from pruning.calibration.survey import survey_model
from pruning.data.examples import Examples, batches
from pruning.data.fitting import fit_inputs
from pruning.data.reading import read_examples
from pruning.data.splits import LEAST_ROWS, draw, fingerprints, halve
from pruning.errors import SpecError, describe
from pruning.evaluation.effort import Effort, plan_effort
from pruning.evaluation.workload import Split, Workload
from pruning.export.packing import as_bytes
from pruning.job.inputs import Inputs
from pruning.metrics.catalog import OWN_SCORE
from pruning.models.loading import load_model
from pruning.models.weights import select_weights
from pruning.spec.job import DATA_FIELDS
from pruning.tasks import infer_task
from pruning.tasks.base import Task

_SURVEY_ROWS, _SURVEY_BATCH_SIZE = 32, 8
_GUIDE_SHARE = 0.3


@dataclass(frozen=True)
class Checked:
    workload: Workload
    skipped: dict[str, str]
    parameters: list[str]  # every parameter's name, tied ones once
    macs: float  # per example
    hashes: dict[str, str]
    notes: list[str]


def check_job(inputs: Inputs, gpu: bool) -> Checked:
    spec, hashes, notes = inputs.spec, dict(inputs.hashes), list[str]()
    if inputs.own_score is None and any(budget.metric == OWN_SCORE for budget in spec.budgets):
        raise SpecError("budget: 'score' is your own function's, which only evoprune.prune(score=...) can be given.")
    dense = load_model(spec, inputs.model)
    model = dense.build()
    sets = {}
    for field in DATA_FIELDS:
        if (value := inputs.data.get(field, getattr(spec, field))) is not None:
            sets[field] = read_examples(value, field)
            if field not in hashes:
                hashes[field] = _hash(sets[field])
    task, sets = _fit(inputs, model, sets, notes)
    search, holdout, held = _split(sets, task, spec.seed, notes)
    sample = search.take(draw(search, _SURVEY_ROWS, set(), spec.seed)[0])
    try:
        survey = survey_model(model, batches(sample.x, _SURVEY_BATCH_SIZE))
    except Exception as error:
        raise SpecError(f"{search.source}: on its rows the model raised {describe(error)}. Check both.") from error
    if survey.outputs.isnan().any():
        raise SpecError(f"{search.source}: the dense model's outputs for it are NaN. Check its scale and the weights.")
    task = task.tuned(survey.outputs)
    weights, skipped = select_weights(spec, dense, model, survey)
    macs = sum(survey.macs.values())
    effort = plan_effort(spec, weights, macs, task.positions(search.targets), gpu)
    splits: dict[Split, Examples] = {"search": search, "holdout": holdout}
    splits |= _calibration(search, sets.get("train"), held, effort, spec.seed, notes)
    if "test" in sets:
        splits["test"] = sets["test"]
    workload = Workload(dense, weights, task, inputs.own_score, splits, effort, spec.seed)
    return Checked(workload, skipped, [name for name, _ in model.named_parameters()], macs, hashes, notes)


def _hash(examples: Examples) -> str:
    digest = hashlib.sha256(as_bytes(examples.x).numpy().data)
    if examples.y is not None:
        digest.update(as_bytes(examples.y).numpy().data)
    return digest.hexdigest()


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
            examples = replace(examples, y=task.targets(examples.y, examples.source))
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
    if train is not None:
        rows, dropped = draw(train, effort.calibration_rows, held, seed)
        if not rows:
            raise SpecError(f"{train.source} holds only held-out examples. Give other data, or drop train.")
        if dropped:
            notes.append(f"{dropped} rows drawn from train also occur in the held-out half, and were left out.")
        return {"calibration": train.take(rows), "probe": search.take(order[: effort.probe_rows])}
    count = min(effort.calibration_rows, int(len(search) * (1 - _GUIDE_SHARE)))
    if len(search) - count < 4 * LEAST_ROWS or not (effort.calibrates or effort.distill_steps):
        return {
            "calibration": search.take(order[: effort.calibration_rows]),
            "probe": search.take(order[: effort.probe_rows]),
        }
    guide = order[count:]
    return {
        "calibration": search.take(order[:count]),
        "guide": search.take(guide),
        "probe": search.take(guide[: effort.probe_rows]),
    }
