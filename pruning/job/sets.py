"""A job's data, in the form that its model and its task take."""

from dataclasses import replace

from torch import nn

from pruning.data.examples import Examples
from pruning.data.fitting import fit_inputs
from pruning.data.reading import read_examples
from pruning.data.splits import LEAST_ROWS
from pruning.errors import SpecError
from pruning.job.inputs import Inputs
from pruning.models.outputs import forward
from pruning.spec.files import existing_file
from pruning.spec.job import DATA_FIELDS
from pruning.tasks import infer_task, text_task
from pruning.tasks.base import Task
from pruning.text.lines import is_text
from pruning.text.reading import read_text


def read_sets(inputs: Inputs, model: nn.Module, notes: list[str]) -> tuple[Task, dict[str, Examples]]:
    """The task, and the examples of each data field that is given."""
    spec = inputs.spec
    if _has_text(inputs, model):
        return _text(inputs, model, notes)
    for field in ("vocabulary", "window"):
        if getattr(spec, field):
            raise SpecError(f"{field}: applies to text, but data holds arrays. Drop it, or give data as text.")
    values = {field: inputs.data.get(field, getattr(spec, field)) for field in DATA_FIELDS}
    sets = {field: read_examples(value, field) for field, value in values.items() if value is not None}
    if "train" in sets and not spec.epochs:
        sets["train"] = replace(sets["train"], y=None)
    return _fit(inputs, model, sets, notes)


def _has_text(inputs: Inputs, model: nn.Module) -> bool:
    paths = [] if "data" in inputs.data else inputs.spec.paths("data")
    embeds = any(isinstance(module, nn.Embedding) for module in model.modules())
    return len(paths) == 2 or (embeds and any(is_text(existing_file(path, "data")) for path in paths))


def _text(inputs: Inputs, model: nn.Module, notes: list[str]) -> tuple[Task, dict[str, Examples]]:
    if inputs.data:
        raise SpecError(f"{next(iter(inputs.data))}: holds arrays, but data is text. Give all in one form.")
    if inputs.own_score:
        raise SpecError("score: takes arrays, not text. Give the token ids as x and y, or use a built-in metric.")
    sets = read_text(inputs.spec, model, notes)
    data = sets["data"]
    width = forward(model, data.take([0, 0]).batches(2)[0].x).shape[2]
    return text_task(inputs.spec, width, parallel=bool(data.references)), sets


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
