"""Choosing the reader for each data field, by what the file holds and what the model takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from evoprune.pruning.data import tables, tokenized
from evoprune.pruning.data.arrays import holds_arrays, read_examples
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.images import ImageCollator, Transform, choose_transform, list_images
from evoprune.pruning.data.tables import Table, is_surely_table, plain_name, read_table
from evoprune.pruning.data.words import read_lines, read_parallel
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import files_under, text_lines
from evoprune.pruning.spec.job import JobSpec

_MOST_CHARACTERS = 16 << 20  # of plain text for a tokenizer: about four million tokens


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


@dataclass(frozen=True)
class RawDataset:
    """One data field as it was read, before it is adapted to the model."""

    examples: Examples
    labels: list[str] | None = None  # as the file writes them, where `y` is yet to be made
    folders: set[str] = field(default_factory=set)  # of an image folder: its classes


class Reader:
    """Reads a job's data fields. Read `data` first: the others use its columns, window and image transform."""

    def __init__(self, inputs: DataInputs, model: nn.Module, pretrained: Pretrained, notes: list[str]) -> None:
        self._inputs = inputs
        self._spec = inputs.spec
        self._model: Any = model
        self._pretrained = pretrained
        self._notes = notes
        self._tokenizer = pretrained.tokenizer()
        self._generates = pretrained.keywords and model.can_generate()  # type: ignore[operator]
        self._transform: Transform | None = None
        self._features: list[str] = []
        self.settled: dict[str, Any] = {}  # the spec's fields that reading made use of, with their values

    def read(self, name: str) -> RawDataset:
        if name in self._inputs.data:
            return RawDataset(read_examples(self._inputs.data[name], name))
        paths = self._spec.paths(name)
        source = f"{name} '{paths[0]}'"
        if len(paths) == 2:
            sides = read_parallel(paths, name, self._spec.encoding)
            return self._parallel_text([[" ".join(line) for line in side.words] for side in sides], source)
        path = self._inputs.open(paths[0], name)
        if path.is_dir():
            files = files_under(path)
            if len(files) != 1:
                return self._images(path, source, name)
            path = files[0]  # a zipped table, say
        if holds_arrays(path):
            return RawDataset(read_examples(paths[0] if path == Path(paths[0]).expanduser() else path, name))
        if self._generates and not self._model.config.is_encoder_decoder:
            return self._running_text(path, source)
        if name == "train" and len(self.settled.get("text_column", ())) == 1 and paths[0].lower().endswith(".txt"):
            (column,) = self.settled["text_column"]
            lines = [words for words in read_lines(paths[0], name, self._spec.encoding).words if words]
            if column not in lines[0]:  # Without a header, each line is a text.
                texts = [" ".join(words) for words in lines]
                return self._from_table(Table({column: texts}, list(range(len(texts))), source), name)
        return self._from_table(self._read_table(path, source), name)

    def _read_table(self, path: Path, source: str) -> Table:
        return read_table(path, source, self._spec.encoding, self._spec.seed, self._notes)

    def _window(self, source: str) -> int:
        if self._tokenizer is None:
            raise SpecError(f"{source} is text, but the model comes with no tokenizer. Save that into its folder.")
        return self.settled.setdefault("window", tokenized.window_for(self._spec, self._model.config, self._tokenizer))

    def _text_columns(self, table: Table) -> list[str]:
        given = self.settled.get("text_column", self._spec.text_column)
        names = tables.text_columns(table, given, self._spec.label_column)
        self.settled.setdefault("text_column", names)
        return names

    def _label_column(self, table: Table, taken: list[str], required: bool) -> str | None:
        given = self.settled.get("label_column", self._spec.label_column)
        if not required and plain_name(given or "") not in map(plain_name, table.columns):
            return None
        label = tables.label_column(table, given, taken)
        self.settled.setdefault("label_column", label)
        return label

    def _from_table(self, table: Table, name: str) -> RawDataset:
        if not self._pretrained.keywords:
            label = self._label_column(table, [], required=name != "train")
            self._features = self._features or tables.feature_columns(table, label)
            examples = Examples(tables.features(table, self._features), None, table.source)
        else:
            window = self._window(table.source)
            names = self._text_columns(table)
            if self._generates:
                if len(names) == 1:  # The labels are the texts to generate.
                    names = [*names, self._label_column(table, names, required=True) or ""]
                return self._parallel_text([table.filled(each) for each in names], table.source)
            label = self._label_column(table, names, required=name != "train")
            texts = [table.columns[each] for each in names]
            examples = tokenized.classified_texts(self._tokenizer, texts, window, table.source, self._notes)
        # Only retraining uses the labels of train, and only if every row has one.
        if not label or (name == "train" and (not self._spec.epochs or "" in table.columns[label])):
            return RawDataset(examples)
        return RawDataset(examples, table.filled(label))

    def _running_text(self, path: Path, source: str) -> RawDataset:
        window = self._window(source)
        if self._spec.text_column or is_surely_table(path, source, self._spec.encoding):
            table = self._read_table(path, source)
            rows = zip(*(table.columns[each] for each in self._text_columns(table)), strict=True)
            text = "\n\n".join(" ".join(cells) for cells in rows)
        else:
            lines, length = [], 0
            for line in text_lines(path, source, self._spec.encoding):
                lines.append(line)
                length += len(line)
                if length > _MOST_CHARACTERS:
                    break
            text = "".join(lines)
        if len(text) > _MOST_CHARACTERS:
            self._notes.append(f"Of {source}, the first {_MOST_CHARACTERS:,} characters were read.")
        return RawDataset(tokenized.running_text(self._tokenizer, text[:_MOST_CHARACTERS], window, source))

    def _parallel_text(self, sides: list[list[str]], source: str) -> RawDataset:
        if not self._generates or not self._model.config.is_encoder_decoder:
            raise SpecError(f"{source} is parallel text, but the model is no seq2seq model. Check both.")
        if "prefix" not in self.settled:
            self.settled["prefix"] = tokenized.prefix_for(self._spec, self._model.config, sides[0][0], self._notes)
        sides = [[self.settled["prefix"] + line for line in sides[0]], sides[1]]
        return RawDataset(tokenized.parallel_text(self._tokenizer, self._model, sides, self._window(source), source))

    def _images(self, folder: Path, source: str, name: str) -> RawDataset:
        names, labels, classes = list_images(folder, source)
        if labels is None and name != "train":
            raise SpecError(f"{source} has no sub-folders. Put each class's images in a folder of its name.")
        if self._transform is None:
            own = self._pretrained.image_transform()
            if own is None and self._pretrained.keywords and not self._spec.mean:
                self._notes.append("The model has no image processor, so pixels were only scaled. Check mean and std.")
            self._transform = choose_transform(self._spec, self._model, own, folder / names[0], source)
            self.settled |= {"image_size": self._spec.image_size, "mean": self._spec.mean, "std": self._spec.std}
        collator = ImageCollator(folder.absolute(), tuple(names), self._transform)
        return RawDataset(Examples(torch.arange(len(names)), None, source, collator=collator), labels, classes)
