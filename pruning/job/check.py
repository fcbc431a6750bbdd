"""From a job's inputs to a workload: load, check, split. Of the held-out and test data, only the form is looked at."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.images import ImageCollator
from evoprune.pruning.data.labels import ClassMap
from evoprune.pruning.data.splits import draw
from evoprune.pruning.evaluation.effort import Cost, plan_effort
from evoprune.pruning.export.onnx import ONNX_MODULES, onnx_module
from evoprune.pruning.job import splits as selection
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.models.behaviour import check_behaviour
from evoprune.pruning.models.loading import load_model
from evoprune.pruning.models.memory_format import takes_channels_last
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.recording.inspection import Inspection, inspect_model
from evoprune.pruning.retraining.trained import trained_vectors
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.metrics import METRICS, OWN_SCORE
from evoprune.pruning.structures.planning import plan_structure
from evoprune.pruning.tasks.datasets import load_datasets

_INSPECTION_ROWS, _INSPECTION_BATCH_SIZE = 32, 8
_MOST_INSPECTION_ROWS, _INSPECTION_MACS, _FIRST_INSPECTION_MACS = 2048, 1e10, 3e10


@dataclass(frozen=True)
class Checked:
    workload: Workload
    pretrained: Pretrained
    classes: ClassMap | None
    settled: dict[str, Any]  # the spec's fields on data, with defaults filled in
    skipped: dict[str, str]
    parameters: list[str]  # every parameter's name, tied ones once
    dense_size: dict[str, float]  # its parameters, nonzero ones, and macs per example
    transformers_class: str | None
    cost: Cost
    hashes: dict[str, str]
    notes: list[str]


def check_job(inputs: Inputs, gpu: bool, bfloat16: bool = False) -> Checked:
    """The work is planned for a GPU or a core, with or without bfloat16."""
    spec, notes = inputs.spec, list[str]()
    if inputs.own_score is None and any(budget.metric == OWN_SCORE for budget in spec.budgets):
        raise SpecError("budget: 'score' is your own function's, which only evoprune.prune(score=...) can be given.")
    for module in ONNX_MODULES if spec.export else ():
        onnx_module(module)
    dense, pretrained = load_model(spec, inputs.model, inputs.open)
    inputs.limits.check_model(sum(dense.state[names[0]].nbytes for names in dense.tied))
    model = dense.build(own=set())
    read = load_datasets(inputs, model, pretrained, notes)
    task, sets = read.task, read.examples
    search, holdout, held = selection.split_data(sets, task, spec.seed, notes)
    inspection = _inspected(model, search, spec.seed, pretrained.keywords, notes)
    task = task.tuned(inspection.outputs)
    if spec.model == "builtin:mlp" and "final_activation" not in spec.model_args and task.name == "regression":
        notes += _final_relu(inspection.outputs, search.targets)
    sample = search.take(draw(search, _MOST_INSPECTION_ROWS, set(), spec.seed)[0])
    planned = plan_structure(spec, dense, model, inspection, pretrained.spared(model), sample, notes)
    structure, weights, groups, skipped = planned.structure, planned.weights, planned.groups, planned.skipped
    macs, size = sum(inspection.macs.values()), sum(weight.size for weight in weights)
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    outputs, bfloat16 = inspection.outputs[0].numel(), gpu or bfloat16
    cost = Cost(max(macs, size / 8), task.positions(search.targets), outputs, model_bytes, gpu, bfloat16)
    effort = plan_effort(spec, weights, cost, len(sets.get("train", ())))

    effort = replace(effort, channels_last=not gpu and takes_channels_last(model, sample.take([0, 1]).batches(2)[0].x))

    most = spec.max_examples or cost.max_examples
    half = most if "holdout" in sets else most // 2
    train = selection.without_held_out_lines(sets["train"], holdout, notes) if "train" in sets else None
    (search, spare), (holdout, _) = (selection.capped(each, half, task, spec.seed) for each in (search, holdout))
    splits: dict[Split, Examples] = {"search": search, "holdout": holdout}
    source = spare if train is None and len(spare) >= min(effort.calibration_rows, len(search)) else train
    splits |= selection.calibration_splits(search, source, held, effort, spec.seed, notes)
    if train is not None and spec.epochs:
        splits["train"] = selection.training_rows(train, search, held, notes)
    if "test" in sets:
        test, _ = selection.capped(sets["test"], most, task, spec.seed)
        notes += selection.overlap_warnings(test, splits)
        splits["test"] = test
    _decode_images(splits)

    decodes = any(METRICS[budget.metric].stand_in for budget in spec.budgets)
    vectors = trained_vectors(model, dense, weights, spec.exclude) if spec.epochs or structure.reshapes else []
    workload = Workload(
        dense, structure, weights, groups, vectors, task, inputs.own_score, splits, effort, spec.seed, decodes
    )
    settled = read.settled | {
        "max_examples": most,
        "latency_batch_size": effort.latency_batch_size,
        "minimize": spec.minimized,
    }
    parameters = [name for name, _ in model.named_parameters()]
    counts: dict[str, Any] = {"parameters": Tensor.numel, "nonzero": Tensor.count_nonzero}
    dense_size = {key: sum(int(count(dense.state[name])) for name in parameters) for key, count in counts.items()}
    return Checked(
        workload=workload,
        pretrained=pretrained,
        classes=read.classes,
        settled=settled,
        skipped=skipped,
        parameters=parameters,
        dense_size={**dense_size, "macs": macs},
        transformers_class=type(model).__name__ if type(model).__module__.startswith("transformers.") else None,
        cost=cost,
        hashes=inputs.hashes,
        notes=notes,
    )


def _inspected(model: nn.Module, search: Examples, seed: int, well_behaved: bool, notes: list[str]) -> Inspection:
    order, _ = draw(search, _MOST_INSPECTION_ROWS, set(), seed)
    try:
        inspection = inspect_model(model, search.take(order[:2]).inputs(2))
        macs = max(sum(inspection.macs.values()), 1)
        sample = search.take(order[: (rows := min(_INSPECTION_ROWS, max(2, int(_FIRST_INSPECTION_MACS / macs))))])
        if not well_behaved:
            notes += check_behaviour(model, max((each.x for each in sample.batches(rows)), key=len), sample.source)
        inspection = inspect_model(model, sample.inputs(_INSPECTION_BATCH_SIZE)) if rows > 2 else inspection
        unused = any(each.dim() > 1 and name not in inspection.used for name, each in model.named_parameters())
        if unused and _INSPECTION_MACS / macs > rows:  # A branch that few examples take needs more of them.
            more = search.take(order[: int(_INSPECTION_MACS / macs)])
            inspection = replace(inspect_model(model, more.inputs(_INSPECTION_BATCH_SIZE)), outputs=inspection.outputs)
    except SpecError:
        raise
    except Exception as error:
        raise SpecError(f"{search.source}: on its rows the model raised {describe(error)}. Check both.") from error
    if inspection.outputs.isnan().any():
        raise SpecError(f"{search.source}: the dense model's outputs for it are NaN. Check its scale and the weights.")
    return inspection


def _final_relu(outputs: Tensor, y: Tensor) -> list[str]:
    """A checkpoint cannot tell whether a ReLU comes last, but the data may."""
    if y.min() < 0 or outputs.min() > -0.1 * y.std():
        return []
    return [
        'The model gives negative outputs, unlike y. If a ReLU ends it, set model_args {"final_activation":"relu"}.'
    ]


def _decode_images(splits: dict[Split, Examples]) -> None:
    """So that an unreadable one is named now, and not after the search."""
    for split in ("calibration", "search", "holdout", "test"):
        if split in splits and isinstance((examples := splits[split]).collator, ImageCollator):
            examples.collator.check(examples)
