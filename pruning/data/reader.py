"""Choosing the reader for each data field, by what the file holds and what the model takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from evoprune.pruning.data import columns
from evoprune.pruning.data.arrays import holds_arrays, read_examples
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.images import ImageCollator, Transform, choose_transform, list_images
from evoprune.pruning.data.tables import Table, is_surely_table, read_table
from evoprune.pruning.data.text import tokenized as texts
from evoprune.pruning.data.text.vocabulary import is_text, read_lines, read_parallel
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.archives import files_under
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import text_encoding
from evoprune.pruning.spec.job import JobSpec

_MOST_CHARACTERS = 16 << 20  # of plain text for a tokenizer: about four million tokens


class DataInputs(Protocol):
    """What reading needs of a job's inputs."""

    @property
    def spec(self) -> JobSpec: ...

    @property
    def data(self) -> dict[str, Any]:
        """By field: the live objects that stand in for files."""

    @property
    def own_score(self) -> object: ...

    def open(self, text: str, field: str) -> Path: ...


@dataclass(frozen=True)
class RawDataset:
    examples: Examples
    labels: list[str] | None = None  # as the file writes them, where `y` is yet to be made
    folders: set[str] = field(default_factory=set)  # of an image folder: its classes


class Reader:
    def __init__(self, inputs: DataInputs, model: nn.Module, pretrained: Pretrained, notes: list[str]) -> None:
        self._inputs, self._spec, self._model, self._notes = inputs, inputs.spec, model, notes
        self._pretrained, self._tokenizer = pretrained, pretrained.tokenizer()
        self._transform: Transform | None = None
        self._features: list[str] = []
        self.settled: dict[str, Any] = {}  # the spec's fields that reading made use of, with their values

    def read(self, name: str) -> RawDataset:
        if name in self._inputs.data:
            return RawDataset(read_examples(self._inputs.data[name], name))
        paths = self._spec.paths(name)
        source = f"{name} '{paths[0]}'"
        if len(paths) == 2:
            sides = [[" ".join(line) for line in side.words] for side in read_parallel(paths, name)]
            return self._pairs(sides, source)
        path = self._inputs.open(paths[0], name)
        if path.is_dir() and len(inside := files_under(path)) == 1:  # a zipped table, say
            path = inside[0]
        if path.is_dir():
            return self._images(path, source, name)
        if holds_arrays(path) or not (is_surely_table(path) or is_text(path)):
            return RawDataset(read_examples(path if path != Path(paths[0]).expanduser() else paths[0], name))
        if self._generates() and not self._config.is_encoder_decoder:
            return self._running(path, source)
        if name == "train" and len(self.settled.get("text_column", ())) == 1 and paths[0].lower().endswith(".txt"):
            lines = [" ".join(words) for words in read_lines(paths[0], name).words if words]
            if self.settled["text_column"][0] not in lines[0].split():  # Without a header, each line is a text.
                return self._table(
                    Table({self.settled["text_column"][0]: lines}, list(range(len(lines))), source), name
                )
        return self._table(read_table(path, source, self._spec.seed, self._notes), name)

    @property
    def _config(self) -> Any:
        return self._model.config

    def _generates(self) -> bool:
        return self._pretrained.keywords and self._model.can_generate()  # type: ignore[operator]

    def _window(self, source: str) -> int:
        if self._tokenizer is None:
            raise SpecError(f"{source} is text, but the model comes with no tokenizer. Save that into its folder.")
        return self.settled.setdefault("window", texts.window_for(self._spec, self._config, self._tokenizer))

    def _text_columns(self, table: Table) -> list[str]:
        """Every table is read by the columns of the first."""
        given = self.settled.get("text_column", self._spec.text_column)
        self.settled.setdefault("text_column", names := columns.text_columns(table, given, self._spec.label_column))
        return names

    def _label_column(self, table: Table, name: str, taken: list[str]) -> str | None:
        given = self.settled.get("label_column", self._spec.label_column)
        if name == "train" and columns.plain_name(given or "") not in map(columns.plain_name, table.columns):
            return None
        self.settled.setdefault("label_column", label := columns.label_column(table, given, taken))
        return label

    def _table(self, table: Table, name: str) -> RawDataset:
        if not self._pretrained.keywords:
            label = self._label_column(table, name, [])
            self._features = self._features or columns.feature_columns(table, label)
            examples = Examples(columns.features(table, self._features), None, table.source)
        else:
            window, names = self._window(table.source), self._text_columns(table)
            if self._generates():
                names = names if len(names) == 2 else [*names, self._label_column(table, "data", names) or ""]
                return self._pairs([table.filled(each) for each in names], table.source)
            label, cells = self._label_column(table, name, names), [table.columns[each] for each in names]
            examples = texts.classified_texts(self._tokenizer, cells, window, table.source, self._notes)
        wanted = label is not None and (name != "train" or (self._spec.epochs and "" not in table.columns[label]))
        return RawDataset(examples, table.filled(label) if wanted and label else None)

    def _running(self, path: Path, source: str) -> RawDataset:
        window = self._window(source)
        if is_surely_table(path) or self._spec.text_column:
            table = read_table(path, source, self._spec.seed, self._notes)
            rows = zip(*(table.columns[each] for each in self._text_columns(table)), strict=True)
            text = "\n\n".join(" ".join(cells) for cells in rows)
        else:
            with path.open(encoding=text_encoding(path), errors="replace") as file:
                text = file.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            self._notes.append(f"Of {source}, the first {_MOST_CHARACTERS:,} characters were read.")
        return RawDataset(texts.running_text(self._tokenizer, text[:_MOST_CHARACTERS], window, source))

    def _pairs(self, sides: list[list[str]], source: str) -> RawDataset:
        if not self._generates() or not self._config.is_encoder_decoder:
            raise SpecError(f"{source} is parallel text, but the model is no seq2seq model. Check both.")
        if "prefix" not in self.settled:
            self.settled["prefix"] = texts.prefix_for(self._spec, self._config, sides[0][0], self._notes)
        sides = [[self.settled["prefix"] + line for line in sides[0]], sides[1]]
        return RawDataset(texts.parallel_text(self._tokenizer, self._model, sides, self._window(source), source))

    def _images(self, folder: Path, source: str, name: str) -> RawDataset:
        names, labels, classes = list_images(folder, source)
        if labels is None and name != "train":
            raise SpecError(f"{source} has no sub-folders. Put each class's images in a folder of its name.")
        if self._transform is None:
            own = self._pretrained.image_transform()
            if own is None and self._pretrained.keywords and not self._spec.mean:
                self._notes.append("The model has no image processor, so pixels were only scaled. Check mean and std.")
            self._transform = choose_transform(self._spec, self._model, own, folder / names[0], source)
            self.settled |= {field: getattr(self._spec, field) for field in ("image_size", "mean", "std")}
        collator = ImageCollator(folder.absolute(), tuple(names), self._transform)
        return RawDataset(Examples(torch.arange(len(names)), None, source, collator=collator), labels, classes)
