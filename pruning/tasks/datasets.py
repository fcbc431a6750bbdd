"""Finding a job's task, and bringing its data into the form that the model and that task take."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from evoprune.pruning.data.arrays import holds_arrays
from evoprune.pruning.data.context import RawDataset, ReadingContext
from evoprune.pruning.data.examples import LEAST_ROWS, Examples
from evoprune.pruning.data.images import ImageCollator
from evoprune.pruning.data.labels import ClassMap, class_map
from evoprune.pruning.data.padding import find_padding
from evoprune.pruning.data.questions import QuestionCollator
from evoprune.pruning.data.reader import DataInputs, Reader
from evoprune.pruning.data.shapes import adapt_inputs, embedding_sizes
from evoprune.pruning.data.tables import is_surely_table
from evoprune.pruning.data.text import Seq2SeqCollator, TextCollator
from evoprune.pruning.data.words import DEFAULT_WINDOW, read_text
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.errors import SpecError, about
from evoprune.pruning.spec.job import DATA_FIELDS, JobSpec
from evoprune.pruning.tasks.any_outputs import AnyOutputs, Embedding
from evoprune.pruning.tasks.base import Task
from evoprune.pruning.tasks.inference import (
    by_budgets,
    candidates,
    fitting_tasks,
    task_named_by_budgets,
    text_task,
    without_labels,
)
from evoprune.pruning.tasks.kinds import Classification
from evoprune.pruning.tasks.tagging import TokenClassification
from evoprune.pruning.tasks.targets import (
    check_targets,
    find_classes,
    first_targets,
    has_labels,
    may_count_from_one,
    unlabelled,
    with_labels,
    with_next_tokens,
)

# A setting that the job's data makes no use of is refused: ignoring it would hide a mistake.
_APPLIES_TO = {
    "vocabulary": "text for a model with no tokenizer of its own",
    "window": "plain text, or text for a tokenizer",
    "prefix": "an embedder's texts, or parallel text for a Hugging Face model",
    "text_column": "tables for a model with a tokenizer",
    "input_columns": "tables of numbers",
    "label_column": "tables",
    "classes": "classification and tagging",
    **dict.fromkeys(("image_size", "mean", "std"), "image folders"),
}
_TOLD_BY_FILES = ("question-answering", "ranking", "embedding")
_TRIAL_ROWS = 8
_HAS_CLASSES = ("multi-label", "token-classification", "segmentation")


@dataclass(frozen=True)
class Datasets:
    task: Task
    examples: dict[str, Examples]  # by field
    settled: dict[str, Any] = field(default_factory=dict)  # the spec's fields that reading used, defaults filled in
    classes: ClassMap | None = None


@about("data")
def load_datasets(inputs: DataInputs, model: nn.Module, pretrained: Pretrained, notes: list[str]) -> Datasets:
    """Read every data field, infer the task from `data`, and check that the other fields fit it too."""
    spec = inputs.spec
    if not pretrained.keywords and _is_word_level_text(inputs, model):
        if inputs.data:
            raise SpecError("holds arrays, but data is text. Give all in one form.", field=next(iter(inputs.data)))
        examples = read_text(spec, model, notes)
        window = {} if examples["data"].references else {"window": spec.window or DEFAULT_WINDOW}
        sets = Datasets(_text_task(inputs, model, examples), examples, {"vocabulary": spec.vocabulary, **window})
    else:
        context = ReadingContext(
            spec, model, pretrained, notes, spec.task or pretrained.task or task_named_by_budgets(spec)
        )
        reader = Reader(inputs, context)
        raw = {name: reader.read(name) for name in DATA_FIELDS if name in inputs.data or getattr(spec, name)}
        if isinstance(raw["data"].examples.collator, TextCollator | Seq2SeqCollator):
            examples = {name: each.examples for name, each in raw.items()}
            sets = Datasets(_text_task(inputs, model, examples), examples, context.settled)
        else:
            sets = _adapted_datasets(inputs, model, pretrained, context.task, raw, notes)
            general = reader.text.general_text()
            sets = replace(sets, settled=sets.settled | context.settled)
            sets.examples.update({"other_text": general} if general else {})
    for name, use in _APPLIES_TO.items():
        if getattr(spec, name) and name not in sets.settled:
            raise SpecError(f"applies to {use}, which this job does not have. Drop it, or check data.", field=name)
    return sets


def _is_word_level_text(inputs: DataInputs, model: nn.Module) -> bool:
    """Whether `data` is plain or parallel text, for a model with no tokenizer."""
    if "data" in inputs.data:
        return False
    names = inputs.spec.paths("data")
    if len(names) == 2:
        return True
    path = inputs.open(names[0], "data")
    if path.is_dir() or holds_arrays(path) or not embedding_sizes(model):
        return False
    return not is_surely_table(path, f"data '{names[0]}'", inputs.spec.encoding)


def _text_task(inputs: DataInputs, model: nn.Module, sets: dict[str, Examples]) -> Task:
    data = sets["data"]
    if inputs.own_score:
        raise SpecError(
            "takes arrays, not text. Give the token ids as x and y, or use a built-in metric.", field="score"
        )
    for name, examples in sets.items():
        if type(examples.collator) is not type(data.collator):
            with about(name):
                raise SpecError(f"{examples.source} is not text of the kind that data is. Give all in one form.")
    _, sample = adapt_inputs(model, data, hugging_face=False, notes=[])
    return text_task(inputs.spec, sample.shape[2], parallel=bool(data.references))


def _adapted_datasets(
    inputs: DataInputs,
    model: nn.Module,
    pretrained: Pretrained,
    told: str | None,
    raw: dict[str, RawDataset],
    notes: list[str],
) -> Datasets:
    """`told` is the task that the spec, the model or the kind of file names."""
    spec, told = inputs.spec, _as_the_data_allows(inputs.spec, told, raw["data"].examples)
    if told == "regression" and not spec.is_label_free:
        spec = spec.model_copy(update={"task": told})
    first_choice = next(iter(candidates(spec, told, has_labels(raw["data"]))), Task)
    takes_no_labels = issubclass(first_choice, AnyOutputs)
    raw = _with_useful_labels(inputs, raw, takes_no_labels, notes)
    keeps_padding, samples = bool(inputs.own_score) and takes_no_labels and not pretrained.keywords, {}
    for name, each in raw.items():
        with about(name):
            examples, samples[name] = adapt_inputs(model, each.examples, pretrained.keywords, notes, keeps_padding)
        raw[name] = replace(each, examples=examples)
    is_open = not (spec.task or has_labels(raw["data"]) or told in _TOLD_BY_FILES)
    if is_open and _scores_each_position(model, raw["data"].examples, samples["data"]):
        told = "outputs"

    def without_labels_of(*dropped: str) -> Datasets:
        kept = {name: unlabelled(each) if name in dropped else each for name, each in raw.items()}
        return _with_task(inputs, spec, pretrained, told, kept, samples, notes)

    try:
        return without_labels_of()
    except SpecError as error:
        if not spec.is_label_free:
            raise
        notes.append(f"Some labels are left out, since the budget needs none and they do not fit. {error}")
    with suppress(SpecError):  # Those of test go first, or they would steer the job.
        return without_labels_of("test")
    return without_labels_of(*raw)


def _with_useful_labels(
    inputs: DataInputs, raw: dict[str, RawDataset], takes_no_labels: bool, notes: list[str]
) -> dict[str, RawDataset]:
    """Without those that the job has no use for, so that odd ones do not stop it."""
    spec, data = inputs.spec, raw["data"].examples
    if takes_no_labels:
        if data.y is not None and not inputs.own_score:
            notes.append(f"{data.source}: y is left out, since only the dense model's outputs score this job.")
        return {name: unlabelled(each, keeps_given=bool(inputs.own_score)) for name, each in raw.items()}
    unused = set() if spec.epochs else {"train"}
    if not spec.labelled_budgets and not all(has_labels(raw[name]) for name in ("data", "holdout") if name in raw):
        unused |= {"data", "holdout"}  # The search and the verification must have the same metrics.
    return {name: unlabelled(each) if name in unused else each for name, each in raw.items()}


def _scores_each_position(model: nn.Module, examples: Examples, sample: Tensor) -> bool:
    """Whether an output of [rows, time] would pass for classes or an embedding."""
    if sample.dim() != 2 or isinstance(examples.collator, ImageCollator):
        return False
    batches = examples.take(range(min(len(examples), _TRIAL_ROWS))).inputs(_TRIAL_ROWS)
    return find_padding(model, batches, lambda x: (forward(model, x),))[0] is not None


def _as_the_data_allows(spec: JobSpec, told: str | None, data: Examples) -> str | None:
    """Two tasks need more than arrays can say."""
    if told == "ranking" and data.groups is None:
        raise SpecError(
            "ranking takes a Hugging Face model and a table of queries and passages. Give outputs.", field="task"
        )
    if told == "question-answering" and not isinstance(data.collator, QuestionCollator):
        if spec.task:
            raise SpecError(
                f"{told} takes a Hugging Face model for it, and SQuAD's JSON. Give task: outputs.", field="task"
            )
        return None
    return told


def _with_task(
    inputs: DataInputs,
    spec: JobSpec,
    pretrained: Pretrained,
    told: str | None,
    raw: dict[str, RawDataset],
    samples: dict[str, Tensor],
    notes: list[str],
) -> Datasets:
    sample, sets = samples["data"], {}
    classes = find_classes(spec, pretrained, told, raw, sample)
    for name, each in raw.items():
        with about(name):
            sets[name] = with_labels(each.examples, each.labels, classes, told)
        if pretrained.keywords and sample.dim() == 3 and told != "token-classification":
            sets[name] = with_next_tokens(sets[name])
    if classes and classes.numbers and may_count_from_one(raw["data"].labels or [], classes):
        notes.append("The labels are numbers and 0 is not among them. They were taken to count from 0 all the same.")
    y = first_targets(sets["data"])
    fitting = [_settled(task, spec, pretrained) for task in fitting_tasks(spec, told, sample, y, sets["data"].source)]
    for name in ("data", "holdout", "test") if spec.labelled_budgets else ():
        if name in sets and sets[name].y is None:
            with about(name, instead_of=() if name == "data" else ["budget"]):
                raise without_labels(spec, fitting[0], sets[name].source)
    task = by_budgets(spec, fitting, y)
    for name, examples in sets.items():
        if len(examples) < LEAST_ROWS and (name != "train" or examples.y is not None):
            with about(name):
                raise SpecError(f"{examples.source} has only one example. Give more; a few thousand are best.")
        if examples.y is not None and isinstance(task, AnyOutputs):
            if name == "data" and not inputs.own_score:
                notes.append(f"{examples.source}: y is left out, since it fits no task that has the budget's metric.")
            sets[name] = unlabelled(RawDataset(examples), keeps_given=bool(inputs.own_score)).examples
        elif examples.y is not None:
            with about(name):
                check_targets(examples, samples[name], task)
                targets = task.targets(examples.y, examples.source)
            sets[name] = replace(examples, y=targets, given=examples.y if inputs.own_score else None)
    if type(task) is not Classification:
        return Datasets(task, sets, {"classes": spec.classes} if task.name in _HAS_CLASSES else {})
    # Arrays hold output numbers already, but the report still names the classes.
    classes = classes or class_map(spec.classes, pretrained.label_names(), {"0"}, task.classes, folders=False)
    return Datasets(task, sets, {"classes": spec.classes}, classes)


def _settled(task: Task, spec: JobSpec, pretrained: Pretrained) -> Task:
    """With what only the spec and the model's folder know."""
    if isinstance(task, TokenClassification):
        names = class_map(spec.classes, pretrained.label_names(), {"0"}, task.classes, folders=False).names
        return replace(task, tags=tuple(names))
    if isinstance(task, Embedding) and pretrained.embedder:
        return replace(task, similarity=pretrained.embedder.similarity)
    return task
