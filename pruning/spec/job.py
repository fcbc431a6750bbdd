"""The job spec: one model for job files, flags, HTTP and keywords. Descriptions become `--help` and OpenAPI text."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from typing_extensions import TypedDict

from evoprune.pruning.spec import coercion
from evoprune.pruning.spec.consistency import check_consistency
from evoprune.pruning.spec.errors import SpecError, suggest
from evoprune.pruning.spec.files import codec_name
from evoprune.pruning.spec.metrics import OWN_SCORE, metric_named
from evoprune.pruning.spec.quantities import (
    FLOAT_BITS,
    Budget,
    parse_budget,
    parse_duration,
    parse_percent,
    parse_target,
)
from evoprune.pruning.spec.references import parse_model
from evoprune.pruning.spec.structures import structure_named

DATA_FIELDS = ("data", "holdout", "train", "test")
PAIRED_FIELDS = (*DATA_FIELDS, "vocabulary")  # Parallel text has two files for each.
FILE_FIELDS = ("weights", *PAIRED_FIELDS, "rates")
LEAST_POPULATION = 4
DEFAULT_CONFIDENCE = 0.9
HIGHEST_RATE = 0.99999


def _coerce(read: Callable[..., Any], *fields: str) -> Any:
    return field_validator(*fields, mode="before")(read)


def _without_nul(text: str) -> str:
    """Neither a path nor PostgreSQL's text can hold one."""
    if "\0" in text:
        raise SpecError("holds a NUL character. Remove it.")
    return text


Text = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_without_nul)]
Rate = Annotated[float, Field(ge=0, lt=1)]
GivenRate = Annotated[float, Field(ge=0, le=1)]  # A block that is removed has the rate 1.
Files = Text | list[Text]
Effort = Literal["quick", "normal", "thorough", "max"]
TaskName = Literal[
    "classification",
    "regression",
    "language-model",
    "seq2seq",
    "embedding",
    "ranking",
    "multi-label",
    "token-classification",
    "question-answering",
    "segmentation",
    "outputs",
]


class Lineage(TypedDict):
    """The checkpoints that one was narrowed from, step by step, and the effort with which each was trained."""

    effort: Effort
    checkpoints: list[dict[Text, GivenRate]]


class JobSpec(BaseModel):
    """What to prune, on which data, and how much loss is acceptable."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), allow_inf_nan=False, coerce_numbers_to_str=True
    )

    name: Text | None = Field(None, description="A label for lists and reports. Default: from the model.")
    model: Text = Field(
        description="A Hugging Face folder, FILE.py:callable, module:callable, or hf:, timm:, torchvision:, builtin:."
    )
    model_args: dict[str, Any] = Field({}, description="The callable's keyword arguments, as a JSON object.")
    weights: Text | None = Field(None, description="A safetensors file, a folder of shards, or a torch checkpoint.")
    data: Files = Field(
        description="Inputs, with or without labels: arrays, a table, an image folder, text, or two parallel files."
    )
    holdout: Files | None = Field(None, description="Your own held-out data. Default: a part of data.")
    train: Files | None = Field(None, description="Data for calibration and retraining; needs no y.")
    test: Files | None = Field(None, description="Data scored once at the end and never used for a choice.")
    vocabulary: Files | None = Field(
        None, description="For text: one token a line; the source's, then the target's. Default: rebuilt from train."
    )
    encoding: Text = Field(
        "utf-8", description="Of every table, text and vocabulary, such as cp1252 or utf-16. Default: utf-8."
    )
    window: int | None = Field(
        None,
        ge=1,
        le=65536,
        description="Tokens in a window, or the most of one text. Default: by model.",
    )
    prefix: str | None = Field(
        None, max_length=4096, description="Put before each text of an embedder, or each source of parallel text."
    )
    text_column: list[Text] = Field(
        [], max_length=2, description="A table's one or two text columns. Default: inferred."
    )
    input_columns: list[Text] = Field(
        [], description="A table's columns of numbers, in the model's order. Default: all but the labels and an index."
    )
    label_column: Text | None = Field(None, description="A table's column of labels. Default: inferred.")
    classes: list[Text] = Field([], description="Class names in the order of the model's outputs. Default: its own.")
    image_size: list[Annotated[int, Field(ge=1, le=8192)]] = Field(
        [], max_length=2, description="Resize images to this, or to height,width. Default: the model's, or as they are."
    )
    mean: list[float] = Field(
        [], max_length=4, description="Subtracted from pixels of 0 to 1; one, or one per channel."
    )
    std: list[Annotated[float, Field(gt=0)]] = Field([], max_length=4, description="Then pixels are divided by this.")
    max_examples: int | None = Field(
        None, ge=4, description="The most rows of data, holdout or test that are scored. Default: by the model's cost."
    )
    task: TaskName | None = Field(None, description="What the outputs mean; outputs fits any model. Default: inferred.")
    budget: list[Text] = Field(
        [], description="The loss you accept, as accuracy:1pt or, with no labels, agreement:1pt or cosine:0.02abs."
    )
    target: Text | None = Field(
        None,
        description="Instead of a budget: cut the cost by 50% or 10x, or reach a time or size, as 5ms or 200kB.",
    )
    rates: Text | dict[Text, GivenRate] | None = Field(
        None, description="Build these, with no search: a file with a point of a report's frontier, or a JSON map."
    )
    trunk: dict[Text, GivenRate] | Lineage | None = Field(
        None, description="With rates: the checkpoints that they are pruned from. Default: the point's own."
    )
    confidence: float = Field(
        DEFAULT_CONFIDENCE,
        ge=0.5,
        lt=1,
        description="How sure you must be that the true loss is within budget. 0.5 asks for the plain estimate.",
    )
    max_output_error: Text = Field(
        "10%", description="For outputs beside the one that the budget scores: the RMS error over their spread."
    )
    outputs: list[Text] = Field([], description="The outputs that count, by name, index or glob. Default: all.")
    ignore_outputs: list[Text] = Field([], description="Outputs that do not matter, by name, index or glob.")
    structure: Text | list[Text] = Field(
        "weights",
        description="What is removed: weights, channels, blocks, a pattern such as 2:4, or a list, as blocks,channels. "
        "Default: weights, or blocks,channels for latency.",
    )
    minimize: Literal["weights", "macs", "latency", "bytes"] | None = Field(
        None,
        description="The cost that is cut: latency, bytes, macs or weights. Default: by runtime, bits and structure.",
    )
    runtime: Literal["torch", "onnx"] = Field(
        "torch", description="Where the model will run, and so is timed and verified: torch, or onnx for onnxruntime."
    )
    bits: int | Literal["auto"] | None = Field(
        None,
        description="Of each weight: 2 to 8, 32 for float, or auto to search them. "
        "Default: auto for bytes, and for latency in onnx.",
    )
    effort: Effort = Field(
        "normal",
        description="quick, normal, thorough: about 0.2, 1 and 5 times the work. max: all of time_limit.",
    )
    round_to: int | None = Field(
        None, ge=1, le=4096, description="Widths are multiples of this. Default: 8, or less for a narrow layer."
    )
    uniform_widths: bool = Field(False, description="Only shapes that a Hugging Face model's config can state.")
    latency_batch_size: int | None = Field(
        None,
        ge=1,
        le=65536,
        description="Batch size at which latency is measured. Default: 64, or fewer for a costly model.",
    )
    latency_threads: int | None = Field(
        None, ge=1, le=1024, description="Threads with which latency is measured. Default: the job's cores."
    )
    method: Literal["auto", "magnitude", "wanda", "sparsegpt", "admm"] = Field(
        "auto", description="auto, magnitude, wanda, sparsegpt or admm."
    )
    distill_steps: int | None = Field(
        None,
        ge=0,
        le=10**6,
        description="Distil each checkpoint once, for so many steps. Default: by effort.",
    )
    groups: Literal["tensor", "layer", "role", "single"] | dict[Text, list[Text]] = Field(
        "tensor", description="What shares one rate: tensor, layer, role, single, or a JSON map from names to globs."
    )
    include: list[Text] = Field([], description="Prune only the weights that match one of these globs.")
    exclude: list[Text] = Field([], description="Leave the weights that match one of these globs as they are.")
    search: Literal["ncs", "classic", "rules"] = Field("ncs", description="ncs, classic or rules.")
    population: int | None = Field(None, ge=1, le=1024, description="Members. Default: one per GPU, at least 4.")
    generations: int | None = Field(None, ge=0, le=10**6, description="Run exactly this many, with no early stop.")
    step_size: float | None = Field(
        None, gt=0, le=10, description="A member's first step: in log density under ncs, in rate under classic."
    )
    initial_rate: Rate | dict[str, GivenRate] | None = Field(
        None, description="Where the search starts: a rate, or a JSON map from group to rate."
    )
    bounds: tuple[Rate, Rate] | None = Field(None, description="The lowest and highest rate of any group, as 0,0.99.")
    rounds: int = Field(1, ge=1, le=1000, description="How often to search and then retrain.")
    epochs: float = Field(0.0, ge=0, le=10**5, description="Passes over train in each round; may be a fraction.")
    optimizer: Literal["adamw", "adam", "sgd"] | None = Field(
        None, description="For retraining: adamw, adam or sgd. Default: adamw."
    )
    learning_rate: float | None = Field(
        None, gt=0, description="The peak of each round. Default: in proportion to each tensor's weights."
    )
    clip_norm: float | None = Field(None, ge=0, description="Clip gradients to this norm; 0 for none. Default: 1.")
    train_batch_size: int | None = Field(
        None, ge=2, le=65536, description="Rows in a step of retraining. Default: by the data and the model's cost."
    )
    time_limit: Text | None = Field(None, description="End by then with the best verified result, e.g. 10m.")
    workers: int | None = Field(None, ge=1, le=1024, description="How many GPUs or CPU processes. Default: all free.")
    export: list[Literal["onnx"]] = Field([], description="Further formats: onnx.")
    seed: int = Field(0, ge=0, lt=2**63, description="Fixes the split and every random choice.")

    def __init__(self, /, **values: Any) -> None:
        """Raises SpecError, with one sentence per wrong field."""
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems: dict[tuple[Any, ...], SpecError] = {}
            for each in error.errors():  # A union type fails once for each of its members: the first will do.
                problems.setdefault(each["loc"][:1], _explain(each))
            raise SpecError.of(list(problems.values())) from None

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> dict[str, Any]:
        if not isinstance(values, dict):
            raise SpecError("The spec must be a JSON object. Over HTTP, send it with Content-Type: application/json.")
        tidy = {coercion.field_name(key): value for key, value in values.items()}
        for key in tidy:
            if key not in cls.model_fields:
                hint = suggest(key, cls.model_fields) or f" Known: {', '.join(cls.model_fields)}."
                raise SpecError(f"Unknown field {key[:80]!r}.{hint}")
        if tidy.get("trunk") is None:
            with suppress(SpecError):  # The field's own check will say what is wrong.
                tidy["trunk"] = coercion.trunk_in(coercion.text_or_map(tidy.get("rates")))
        if tidy.get("structure") in (None, []) and _asks_for_speed(tidy):
            tidy["structure"] = ["blocks", "channels"]
        return {key: coercion.plain_path(value) for key, value in tidy.items() if value is not None}

    _words = _coerce(coercion.word, "task", "minimize", "method", "search", "optimizer", "effort")
    _paths = _coerce(coercion.one_or_two_paths, *PAIRED_FIELDS)
    _lists = _coerce(coercion.one_or_many, "budget", "include", "exclude")
    _commas = _coerce(
        coercion.listed,
        *("text_column", "input_columns", "classes", "outputs", "ignore_outputs", "image_size", "mean", "std"),
    )
    _maps = _coerce(coercion.json_text, "model_args", "initial_rate", "trunk")
    _structure = _coerce(coercion.structure, "structure")
    _bits = _coerce(coercion.bits, "bits")
    _runtime = _coerce(coercion.runtime, "runtime")
    _formats = _coerce(coercion.formats, "export")
    _grouping = _coerce(coercion.grouping, "groups")
    _rates = _coerce(coercion.file_or_rates, "rates")
    _bounds = _coerce(coercion.bounds, "bounds")
    _encoding = field_validator("encoding")(codec_name)

    @field_validator("target")
    @classmethod
    def _target(cls, text: str) -> str:
        parse_target(text)
        return text

    @field_validator("time_limit")
    @classmethod
    def _time_limit(cls, text: str) -> str:
        parse_duration(text)
        return text

    @field_validator("budget")
    @classmethod
    def _budget(cls, texts: list[str]) -> list[str]:
        budgets = [parse_budget(text) for each in texts for text in re.split(r",(?=\s*[A-Za-z])", each)]
        for budget in budgets:
            if budget.allows_everything:
                raise SpecError(
                    f"'{budget}' allows any loss of {budget.metric}, so every model would pass. Give the loss that "
                    f"you accept, as in {budget.metric}:1%, or a target such as 10x in place of a budget."
                )
        return [str(budget) for budget in budgets]

    @field_validator("max_output_error")
    @classmethod
    def _max_output_error(cls, text: str) -> str:
        return f"{100 * parse_percent(text):.12g}%"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_consistency(self)
        return self

    @property
    def structures(self) -> list[str]:
        return [self.structure] if isinstance(self.structure, str) else self.structure

    @property
    def target_ms(self) -> float | None:
        return parse_target(self.target).milliseconds if self.target else None

    @property
    def target_bytes(self) -> int | None:
        return parse_target(self.target).size_bytes if self.target else None

    @property
    def minimized(self) -> str:
        structure = structure_named(self.structures[-1])
        if self.minimize or self.target_ms or self.target_bytes:
            return self.minimize or ("latency" if self.target_ms else "bytes")
        if self.runtime == "onnx" and structure.changes_shapes:
            return "latency"
        if self.bits == "auto" or (self.bits not in (None, FLOAT_BITS) and not structure.changes_shapes):
            return "bytes"
        return structure.minimize

    @property
    def bits_change_the_cost(self) -> bool:
        return self.minimized == "bytes" or (self.minimized, self.runtime) == ("latency", "onnx")

    @property
    def bit_options(self) -> tuple[int, ...]:
        """What each group may take, in rising order. Empty where nothing is quantised."""
        if isinstance(self.bits, int):
            return () if self.bits == FLOAT_BITS else (self.bits,)
        if not self.bits_change_the_cost:
            return ()
        return (*range(2, 9), FLOAT_BITS) if self.minimized == "bytes" else (8, FLOAT_BITS)

    @property
    def output_error_limit(self) -> float:
        return parse_percent(self.max_output_error)

    @property
    def budgets(self) -> list[Budget]:
        return [parse_budget(text) for text in self.budget]

    @property
    def labelled_budgets(self) -> list[Budget]:
        """Those that need labels. A score of the user's own may do without."""
        return [each for each in self.budgets if each.metric != OWN_SCORE and not metric_named(each.metric).label_free]

    @property
    def is_label_free(self) -> bool:
        """Whether it has budgets, and all of them compare with the dense model's outputs."""
        return bool(self.budget) and all(metric_named(each.metric).label_free for each in self.budgets)

    @property
    def rate_bounds(self) -> tuple[float, float]:
        return self.bounds or (0.0, 0.999 if self.search == "classic" else HIGHEST_RATE)

    @property
    def label(self) -> str:
        model = self.model.partition("@")[0] if self.model.lower().startswith("hf:") else self.model
        return self.name or PurePath(model.rpartition(":")[2]).name or self.model

    def paths(self, field: str) -> list[str]:
        value = getattr(self, field)
        return [value] if isinstance(value, str) else value if isinstance(value, list) else []

    def files(self, model: bool = True) -> dict[str, str]:
        """Each file by its field, or by `field.source` and `field.target`.

        Pass `model=False` where the model is a Python object, and so has no file.
        """
        files: dict[str, str] = {}
        for field in FILE_FIELDS:
            paths = self.paths(field)
            files |= zip([f"{field}.source", f"{field}.target"] if len(paths) == 2 else [field], paths, strict=False)
        reference = parse_model(self.model) if model else None
        return {"model": reference.location, **files} if reference and reference.is_path else files

    def with_files(self, files: dict[str, str]) -> Self:
        """The spec with other files, given as `files` names them."""
        changes: dict[str, Any] = {}
        for name, path in files.items():
            field, _, side = name.partition(".")
            changes[field] = [*changes.get(field, []), path] if side else path
        if "model" in changes:
            changes["model"] = parse_model(self.model).at(changes["model"])
        return self.model_copy(update=changes)


def _asks_for_speed(values: dict[str, Any]) -> bool:
    with suppress(SpecError):  # The field's own check will say what is wrong.
        target = parse_target(str(values.get("target")))
        if target.share is None:
            return bool(target.milliseconds)
    if values.get("minimize") is None:
        return coercion.runtime(values.get("runtime")) == "onnx"
    return coercion.word(values["minimize"]) == "latency"


def _explain(error: Mapping[str, Any]) -> SpecError:
    field = str(error["loc"][0]) if error["loc"] else None
    if error["type"] == "missing":
        return SpecError(f"is required. {JobSpec.model_fields[error['loc'][0]].description}", field=field)
    if error["type"] != "value_error":
        return SpecError(f"{error['msg']}, not {ascii(error['input'])[:80]}.", field=field)
    cause = error["ctx"]["error"]
    return cause if field is None and isinstance(cause, SpecError) else SpecError(str(cause), field=field)
