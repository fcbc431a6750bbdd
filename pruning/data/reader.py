"""Choosing the reader for each data field, by what the file holds and what the model takes."""

from pathlib import Path
from typing import Any, Protocol

import torch

from evoprune.pruning.data import columns
from evoprune.pruning.data.arrays import Parameters, holds_arrays, read_examples
from evoprune.pruning.data.context import RawDataset, ReadingContext
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.images import ImageCollator, Transform, choose_transform, image_names, list_images
from evoprune.pruning.data.label_columns import find_labels
from evoprune.pruning.data.masks import has_masks, list_masked_images, read_masks
from evoprune.pruning.data.shapes import takes_columns, with_y_as_input
from evoprune.pruning.data.tables import LABEL_NAMES, Table
from evoprune.pruning.data.text_reader import TextReader
from evoprune.pruning.data.words import read_parallel
from evoprune.pruning.spec.errors import about
from evoprune.pruning.spec.files import files_under
from evoprune.pruning.spec.job import JobSpec

_COLUMN_FIELDS = ("text_column", "input_columns", "label_column")


class DataInputs(Protocol):
    """What reading needs of a job's inputs."""

    @property
    def spec(self) -> JobSpec: ...

    @property
    def data(self) -> dict[str, Any]:
        """By field: the tensors, Datasets or loaders that a Python caller gave in place of files."""

    @property
    def own_score(self) -> object: ...

    def open(self, text: str, field: str) -> Path: ...


class Reader:
    """Reads a job's data fields. Read `data` first: the others use its columns, window and image transform."""

    def __init__(self, inputs: DataInputs, context: ReadingContext) -> None:
        self._inputs, self._context, self._spec = inputs, context, context.spec
        self._transform: Transform | None = None
        self._features: list[str] = []
        self.text = TextReader(context)

    def read(self, field: str) -> RawDataset:
        with about(field, instead_of=() if field == "data" else _COLUMN_FIELDS):  # Those have fitted `data`.
            return self._read(field)

    def _read(self, field: str) -> RawDataset:
        parameters = Parameters.of(self._context.model)
        if field in self._inputs.data:
            examples = read_examples(self._inputs.data[field], field, parameters)
            wants_no_labels = self._spec.is_label_free or self._context.task in ("embedding", "outputs")
            if wants_no_labels and not self._inputs.own_score:
                examples = with_y_as_input(self._context.model, examples, parameters)
            return RawDataset(examples)
        paths = self._spec.paths(field)
        source = f"{field} '{paths[0]}'"
        if len(paths) == 2:
            sides = read_parallel(paths, field, self._spec.encoding)
            return self.text.parallel_text([[" ".join(line) for line in side.words] for side in sides], source)
        path = self._inputs.open(paths[0], field)
        if path.is_dir():
            files = files_under(path)
            if len(files) != 1:
                return self._images(path, source, field)
            path = files[0]  # a zipped table, say
        if holds_arrays(path):
            named = paths[0] if path == Path(paths[0]).expanduser() else path
            return RawDataset(read_examples(named, field, parameters))
        if self._context.pretrained.keywords:
            return self.text.read(path, source, field)
        return self._numbers(self._context.table(path, source), field)

    def _numbers(self, table: Table, field: str) -> RawDataset:
        named = columns.input_columns(table, self._spec.input_columns, self._spec.label_column)
        has_no_labels = not named and self._is_all_features(table)
        taken, labels = ([], None) if has_no_labels else find_labels(self._context, table, named, field)
        self._features = self._features or named or columns.feature_columns(table, taken)
        self._context.settled["input_columns"] = self._features
        x = columns.features(table, self._features, self._context.notes)
        return RawDataset(Examples(x, None, table.source), labels)

    def _is_all_features(self, table: Table) -> bool:
        """Whether the model takes every column, so that none can be the labels."""
        if self._spec.label_column or columns.column_named(table, LABEL_NAMES):
            return False
        count, model = len(columns.feature_columns(table, [])), self._context.model
        if self._features:
            return count == len(self._features)
        return takes_columns(model, count) and (self._spec.is_label_free or not takes_columns(model, count - 1))

    def _images(self, folder: Path, source: str, field: str) -> RawDataset:
        context, spec = self._context, self._spec
        labels, classes, masks = None, set[str](), None
        if context.task == "segmentation" or (context.task is None and has_masks(folder)):
            context.task = "segmentation"
            names, masks = list_masked_images(folder, source)
        elif context.task in ("embedding", "outputs") and not self._inputs.own_score:
            names = list_masked_images(folder, source)[0] if has_masks(folder) else image_names(folder, source)
        else:
            names, labels, classes = list_images(folder, source)
        if self._transform is None:
            own = context.pretrained.image_transform()
            if own is None and context.pretrained.keywords and not spec.mean:
                context.notes.append(
                    "The model has no image processor, so pixels were only scaled. Check mean and std."
                )
            self._transform = choose_transform(spec, context.model, own, folder / names[0], source)
            context.settled |= {"image_size": spec.image_size, "mean": spec.mean, "std": spec.std}
        collator, y = ImageCollator(folder.absolute(), tuple(names), self._transform, field), None
        if masks and (field != "train" or spec.epochs):
            y = read_masks(collator, masks, None if spec.image_size else context.pretrained.mask_transform(), source)
        return RawDataset(Examples(torch.arange(len(names)), y, source, collator=collator), labels, classes)
