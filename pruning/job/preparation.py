"""From a job's inputs to a workload: load, check, split. Of the held-out and test data, only the form is looked at."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.base import InspectedModel
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.data.examples import Examples, draw
from evoprune.pruning.data.mixing import takes_mixed_inputs
from evoprune.pruning.data.text import StatefulRunner
from evoprune.pruning.export.onnx_session import ONNX_MODULES, onnx_module
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.outputs import fit_outputs
from evoprune.pruning.job.planning import ModelCost, make_plan, max_examples, search_share
from evoprune.pruning.job.splits import assign_rows, split_data, with_training_rows
from evoprune.pruning.models.inspection import Inspection, check_behaviour, inspect_model, takes_channels_last
from evoprune.pruning.models.loading import load_model
from evoprune.pruning.models.named_devices import stop_watching, watch_for_devices
from evoprune.pruning.models.parallel import cores, in_threads
from evoprune.pruning.models.precision import has_bfloat16
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.report.outcome import ModelFacts
from evoprune.pruning.runtime.accelerators import release_memory
from evoprune.pruning.runtime.placement import HOST, borrowed
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.runtime.snapshots import Hardware, Snapshot
from evoprune.pruning.runtime.timing import using_threads
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.errors import SpecError, about, describe, is_out_of_memory
from evoprune.pruning.spec.job import LEAST_POPULATION, JobSpec
from evoprune.pruning.spec.metrics import OUTPUT_ERROR, OWN_SCORE, RECALL, depth, family
from evoprune.pruning.tasks.base import Task
from evoprune.pruning.tasks.datasets import load_datasets
from evoprune.pruning.tasks.inference import metric_names, with_own_f1
from evoprune.pruning.training.retraining import trained_vectors

_INSPECTION_ROWS, _INSPECTION_BATCH_SIZE, _INSPECTION_MACS = 32, 8, 3e10
_SAMPLE_ROWS, _SAMPLE_MACS = 2048, 1e10  # for what a few rows do not show, such as a branch that is rarely taken
_SPREAD_MACS = 3e11
_LARGE_MODEL_BYTES = 1 << 29
_SCORED: tuple[Split, ...] = "search", "holdout", "test"


@dataclass(frozen=True)
class PreparedJob:
    spec: JobSpec
    workload: Workload
    compression: Compression
    pretrained: Pretrained
    facts: ModelFacts
    cost: ModelCost
    settled: dict[str, Any]  # the spec's fields whose defaults follow from the model and the data
    warnings: list[str]


def hardware_of(spec: JobSpec, devices: list[str], threads: int, device_bytes: int = 0) -> Hardware:
    gpus = sum(device != "cpu" for device in devices)
    return Hardware(
        gpu=gpus > 0,
        bfloat16=has_bfloat16(torch.device("cpu")),
        population=spec.population or max(LEAST_POPULATION, gpus),
        latency_threads=spec.latency_threads or threads,
        device_bytes=device_bytes,
    )


def prepare_job(
    inputs: Inputs, hardware: Hardware, earlier: Snapshot | None = None, device: torch.device = HOST
) -> PreparedJob:
    """A job that resumes keeps the revision and the plan of its `earlier` start.

    A large model's passes over whole examples borrow `device`, since the host would take minutes for them.
    """
    try:
        return _prepare(inputs, hardware, earlier, device)
    except Exception as error:
        if device == HOST or not is_out_of_memory(error.__cause__ or error):
            raise
    release_memory(device)
    return _prepare(inputs, hardware, earlier, HOST)


def _prepare(inputs: Inputs, hardware: Hardware, earlier: Snapshot | None, device: torch.device) -> PreparedJob:
    spec, warnings, earlier = inputs.spec, list[str](), earlier or Snapshot()
    if inputs.own_score is None and any(budget.metric == OWN_SCORE for budget in spec.budgets):
        raise SpecError(
            "'score' is your own function's, which only evoprune.prune(score=...) can be given.", field="budget"
        )
    for module in ONNX_MODULES if spec.export or spec.runtime == "onnx" else ():
        with about("export" if spec.export else "runtime"):
            onnx_module(module)
    dense, pretrained = load_model(spec, inputs.model, inputs.open, earlier.revision)
    inputs.limits.check_model(dense.size_bytes)
    model = dense.build(own=set())
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    device, threads = (device, cores()) if model_bytes > _LARGE_MODEL_BYTES else (HOST, 1)
    watch_for_devices(model)
    with borrowed(model, device):
        datasets = load_datasets(inputs, model, pretrained, warnings)
    spec, sets = with_own_f1(spec, datasets.task), datasets.examples
    has_labels = sets["data"].y is not None
    share = earlier.plan.get("search_share", search_share(spec, has_labels))
    divided = split_data(sets, datasets.task, share, spec.seed, warnings)

    sample = divided.search.take(draw(divided.search, _SAMPLE_ROWS, set(), spec.seed)[0])
    with borrowed(model, device):
        inspection = _inspect(model, sample, pretrained.keywords, warnings)
    dense = replace(dense, names_a_device=stop_watching(model))
    task = datasets.task.tuned(inspection.outputs)
    may_end_in_relu = spec.model == "builtin:mlp" and "final_activation" not in spec.model_args
    if may_end_in_relu and task.name == "regression" and has_labels:
        warnings += _final_relu(inspection.outputs, divided.search.targets)
    inspected = InspectedModel(spec, dense, model, inspection, pretrained.spared(model), sample, warnings)
    with (
        about("structure"),
        using_threads(threads),
    ):  # Its trials allow for rounding, so the order of their sums does not matter.
        compression = Compression.plan(inspected, spec.structures)

    macs, prunable = sum(inspection.macs.values()), sum(weight.size for weight in compression.weights)
    cost = ModelCost(
        macs=max(macs, prunable / 8),  # Looking up embeddings takes time too.
        positions=task.positions(divided.search),
        outputs=inspection.outputs[0].numel(),
        model_bytes=model_bytes,
        hardware=hardware,
        activations=inspection.activations,
        has_batch_norm=any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules()),
        carries_state=divided.search.running and StatefulRunner(model, divided.search).has_state,
        rows_per_unit=len(divided.search) / divided.search.units,
    )
    most = earlier.plan.get("max_examples", max_examples(spec, cost, has_labels))
    if "train" not in sets and (spec.is_label_free or not has_labels):
        sets, divided = with_training_rows(sets, divided, task, most, spec.seed)
    channels_last = not hardware.gpu and takes_channels_last(model, sample.take([0, 1]).inputs(2)[0])
    plan = make_plan(spec, compression, cost, len(sets.get("train", ())))
    plan = replace(plan, search_share=share, max_examples=most, channels_last=channels_last)
    batch_size = _INSPECTION_ROWS if device == HOST else min(_INSPECTION_ROWS, max(plan.most_rows, 2))
    trial_rows = sample.take(range(min(len(sample), cost.rows(_SAMPLE_MACS, 16, 256))))
    with borrowed(model, device):
        if plan.later_mixed_share and not takes_mixed_inputs(model, trial_rows.inputs(batch_size)):
            plan = replace(plan, mixed_share=0.0, later_mixed_share=0.0)
    plan = replace(plan, **{each.name: earlier.plan[each.name] for each in fields(Plan) if each.name in earlier.plan})
    trains_vectors = spec.epochs or compression.changes_shapes or compression.quantization
    # Where a budget is a share of an output's standard deviation, that must be known well.
    is_budgeted = any(budget.metric == OUTPUT_ERROR for budget in spec.budgets)
    rows = (
        min(cost.rows(_SPREAD_MACS, 64, 1024), 4 * cost.fitting_rows)
        if is_budgeted
        else cost.rows(_SAMPLE_MACS, 4, 512)
    )
    fitting_rows = sample.take(range(min(len(sample), rows)))
    with borrowed(model, device):
        task, divergence = fit_outputs(spec, model, task, list(fitting_rows.batches(batch_size)))
    splits = assign_rows(sets, divided, task, plan, spec, warnings)
    _check_depths(spec, task, splits["search"])
    labelled = [splits[name].y is not None for name in _SCORED if name in splits]
    workload = Workload(
        dense=dense,
        task=task,
        divergence=divergence,
        metric_names=metric_names(spec, task, labelled),
        own_score=inputs.own_score,
        user_budgets=spec.budgets,
        splits=splits,
        vectors=trained_vectors(model, dense, compression.weights, spec.exclude) if trains_vectors else [],
        plan=plan,
        seed=spec.seed,
    )
    space = Space(compression, spec.rate_bounds)
    if not (compression.quantization and spec.minimized == "latency"):  # What int8 gains is not yet known.
        space.check(spec)
    if spec.minimized == "latency" and spec.bit_options and spec.bit_options[0] < 8:
        warnings.append(f"bits: {spec.bits} bits run no faster than 8, and lose more. For speed, leave bits out.")
    if inputs.given:
        warnings += inputs.given.check(space, plan)

    parameters = [name for name, _ in model.named_parameters()]
    dense_size = {
        "parameters": sum(dense.state[name].numel() for name in parameters),
        "nonzero": sum(in_threads(lambda name: int(dense.state[name].count_nonzero()), parameters, model_bytes)),
        "macs": macs,
    }
    transformers_class = type(model).__name__ if type(model).__module__.startswith("transformers.") else None
    settled = datasets.settled | {
        "name": spec.label,
        "task": task.name,
        "minimize": spec.minimized,
        "bits": spec.bits or ("auto" if spec.bit_options else None),
        "confidence": spec.confidence if spec.budget else None,
        "max_examples": plan.max_examples,
        "latency_batch_size": plan.latency_batch_size,
    }
    facts = ModelFacts(parameters, dense_size, datasets.classes, transformers_class)
    return PreparedJob(spec, workload, compression, pretrained, facts, cost, settled, warnings)


@about("data")
def _inspect(model: nn.Module, sample: Examples, well_behaved: bool, warnings: list[str]) -> Inspection:
    def first(rows: int) -> Examples:
        return sample.take(range(min(rows, len(sample))))

    try:
        inspection = inspect_model(model, first(2).inputs(2))
        macs = max(sum(inspection.macs.values()), 1)
        rows = min(_INSPECTION_ROWS, max(2, int(_INSPECTION_MACS / macs)))
        if not well_behaved:
            warnings += check_behaviour(model, max(first(rows).inputs(rows), key=len), sample.source)
        if rows > 2:
            inspection = inspect_model(model, first(rows).inputs(_INSPECTION_BATCH_SIZE))
        unused = any(each.dim() > 1 and name not in inspection.used for name, each in model.named_parameters())
        if unused and _SAMPLE_MACS / macs > rows:
            more = first(int(_SAMPLE_MACS / macs)).inputs(_INSPECTION_BATCH_SIZE)
            inspection = replace(inspect_model(model, more), outputs=inspection.outputs)
    except SpecError:
        raise
    except Exception as error:
        raise SpecError(f"{sample.source}: on its rows the model raised {describe(error)}. Check both.") from error
    # With no labels, padding may be NaN. `fit_outputs` looks at the rest.
    if inspection.outputs.isnan().any() and (sample.y is not None or inspection.outputs.isnan().all()):
        raise SpecError(f"{sample.source}: the dense model's outputs for it are NaN. Check its scale and the weights.")
    return inspection


def _check_depths(spec: JobSpec, task: Task, search: Examples) -> None:
    """Among K or fewer, any model finds the best K."""
    groups = search.groups
    most = len(search) - 1 if groups is None else max(Counter(groups).values())
    for budget in spec.budgets:
        if family(budget.metric) == RECALL and depth(budget.metric) >= most:
            among = "other examples in the search data" if groups is None else "passages for a query"
            raise SpecError(
                f"any model would meet {budget}, since there are only {most} {among}. Give a smaller number "
                f"after the @, more data, or {task.suggested[1]}.",
                field="budget",
            )


def _final_relu(outputs: Tensor, y: Tensor) -> list[str]:
    """A checkpoint cannot tell whether a ReLU comes last, but the data may."""
    if y.min() < 0 or outputs.min() > -0.1 * y.std():
        return []
    return [
        'The model gives negative outputs, unlike y. If a ReLU ends it, set model_args {"final_activation":"relu"}.'
    ]
