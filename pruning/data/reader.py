"""Choosing the reader for each data field, by what the file holds and what the model takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from evoprune.pruning.data import columns, questions, sentences, tagged, tokenized
from evoprune.pruning.data.arrays import Parameters, holds_arrays, read_examples
from evoprune.pruning.data.examples import GROUP, Examples, group_numbers
from evoprune.pruning.data.images import ImageCollator, Transform, choose_transform, image_names, list_images
from evoprune.pruning.data.masks import has_masks, list_masked_images, read_masks
from evoprune.pruning.data.pairs import Pairs, read_pairs
from evoprune.pruning.data.shapes import takes_columns
from evoprune.pruning.data.tables import (
    LABEL_NAMES,
    Table,
    is_surely_table,
    looks_like_table,
    read_table,
    read_text_lines,
)
from evoprune.pruning.data.words import read_parallel
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import files_under, text_lines
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import AGREEMENT, KL, MRR, NDCG, OUTPUT_ERROR, RECALL, family

_MOST_CHARACTERS = 16 << 20  # of plain text for a tokenizer: about four million tokens
_RANKING_METRICS = {AGREEMENT, KL, OUTPUT_ERROR, RECALL, NDCG, MRR}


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
        self.task = inputs.spec.task or pretrained.task  # as far as the model and the kind of file tell
        self.settled: dict[str, Any] = {}  # the spec's fields that reading made use of, with their values

    def read(self, name: str) -> RawDataset:
        if name in self._inputs.data:
            return RawDataset(read_examples(self._inputs.data[name], name, Parameters.of(self._model)))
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
            named = paths[0] if path == Path(paths[0]).expanduser() else path
            return RawDataset(read_examples(named, name, Parameters.of(self._model)))
        if not self._pretrained.keywords:
            return self._numbers(self._read_table(path, source), name)
        if self._pretrained.task == "token-classification":
            return self._tagged(path, source, name)
        if self._pretrained.task == "question-answering":
            return self._questions(path, source)
        if self._pretrained.embedder:
            return self._sentences(self._texts(path, source, name))
        if self._generates and not self._model.config.is_encoder_decoder:
            return self._running_text(path, source)
        return self._classified(self._texts(path, source, name), name)

    def general_text(self) -> Examples | None:
        """For a job on an embedder's texts: others, which are of many kinds."""
        if not (self._pretrained.embedder and "window" in self.settled):
            return None
        return self._embedded(sentences.general_text(), ["text"], [])

    def _read_table(self, path: Path, source: str) -> Table:
        return read_table(path, source, self._spec.encoding, self._spec.seed, self._notes)

    def _texts(self, path: Path, source: str, name: str) -> Table:
        """A table, or else a text on each line. Commas alone make a table only where labels may be wanted."""
        spec = self._spec
        has_no_labels = name == "train" or spec.is_label_free or self.task in ("embedding", "outputs")
        takes_pairs = len(self.settled.get("text_column", spec.text_column)) == 2 or self.task == "ranking"
        is_named = name == "data" and (spec.text_column or spec.label_column)
        separators = "\t" if has_no_labels else "\t;,|"
        if takes_pairs or is_named or looks_like_table(path, source, spec.encoding, separators):
            return self._read_table(path, source)
        return read_text_lines(path, source, spec.encoding, spec.seed, self._notes)

    def _window(self, source: str, usual: int | None = None) -> int:
        if self._tokenizer is None:
            raise SpecError(f"{source} is text, but the model comes with no tokenizer. Save that into its folder.")
        window = tokenized.window_for(
            self._spec, self._model.config, self._tokenizer, usual or tokenized.DEFAULT_WINDOW
        )
        return self.settled.setdefault("window", window)

    def _text_columns(self, table: Table) -> list[str]:
        given = self.settled.get("text_column", self._spec.text_column)
        if len(table.columns) == 1 and len(given) == 1 and "text_column" in self.settled:
            return list(table.columns)
        if given and not self._spec.text_column and not all(columns.column_named(table, [each]) for each in given):
            if len(own := columns.text_columns(table, [], self._spec.label_column)) == len(given) == 1:
                return own  # as where data is lines of text, and this is a table
        names = columns.text_columns(table, given, self._spec.label_column)
        self.settled.setdefault("text_column", names)
        return names

    def _label_column(self, table: Table, taken: list[str], name: str) -> str | None:
        """Where no budget needs labels, only a column that is likely to hold them counts."""
        given = self.settled.get("label_column", self._spec.label_column)
        required = name != "train" and bool(self._spec.labelled_budgets)
        if (
            name != "data"
            and not required
            and (given or name == "train")
            and not columns.column_named(table, [given or "?"])
        ):
            return None
        if self._spec.is_label_free and not given and not columns.column_named(table, LABEL_NAMES):
            return None
        label = columns.label_column(table, given, taken, required)
        if label:
            self.settled.setdefault("label_column", label)
        return label

    def _labels(self, table: Table, label: str | None, name: str) -> list[str] | None:
        """Only retraining uses those of train, and only if every row has one."""
        if not label or (name == "train" and not self._spec.epochs) or not any(table.columns[label]):
            return None
        if self.task == "multi-label":
            return table.columns[label]
        if "" in table.columns[label] and (name == "train" or self._spec.is_label_free):
            return None
        return table.filled(label)

    def _label_sets(self, table: Table) -> tuple[list[str], list[str]] | None:
        """Where a multi-label model's classes have a column each: those columns, and each row's flags as one cell."""
        names = self._spec.classes or self._pretrained.label_names() or []
        found = [column for each in names if (column := columns.column_named(table, [each]))]
        if self.task != "multi-label" or not names or len(found) < len(names) or self._spec.label_column:
            return None
        return found, [
            "|".join(cell or "0" for cell in cells)
            for cells in zip(*map(table.columns.__getitem__, found), strict=True)
        ]

    def _numbers(self, table: Table, name: str) -> RawDataset:
        flags, label = self._label_sets(table), None
        if flags is None and not self._is_all_features(table):
            label = self._label_column(table, [], name)
        features = [each for each in columns.feature_columns(table, label) if not flags or each not in flags[0]]
        self._features = self._features or features
        examples = Examples(columns.features(table, self._features), None, table.source)
        return RawDataset(examples, flags[1] if flags else self._labels(table, label, name))

    def _is_all_features(self, table: Table) -> bool:
        """Whether the model takes every column, so that none can be the labels."""
        if self._spec.label_column or columns.column_named(table, LABEL_NAMES):
            return False
        count = len(columns.feature_columns(table, None))
        if self._features:
            return count == len(self._features)
        return takes_columns(self._model, count) and not takes_columns(self._model, count - 1)

    def _classified(self, table: Table, name: str) -> RawDataset:
        window = self._window(table.source)
        if pairs := self._pairs(table, name):
            encoded = tokenized.encoded_texts(
                self._tokenizer, [pairs.queries, pairs.passages], window, table.source, self._notes
            )
            examples = tokenized.as_examples(encoded, table.source, {GROUP: group_numbers(pairs.queries)})
            return RawDataset(examples, pairs.relevance)
        names = self._text_columns(table)
        if self._generates:
            if len(names) == 1:  # The labels are the texts to generate.
                names = [*names, columns.label_column(table, self._spec.label_column, names) or ""]
                self.settled.setdefault("label_column", names[1])
            if not names[1]:
                raise SpecError(f"{table.source} has no column of target texts, which a seq2seq model's decoder needs.")
            return self._parallel_text([table.filled(each) for each in names], table.source)
        texts = [table.columns[each] for each in names]
        examples = tokenized.classified_texts(self._tokenizer, texts, window, table.source, self._notes)
        if flags := self._label_sets(table):
            return RawDataset(examples, flags[1])
        return RawDataset(examples, self._labels(table, self._label_column(table, names, name), name))

    def _pairs(self, table: Table, name: str) -> Pairs | None:
        """A model with one score is a reranker if the queries in `data` have several passages, and the budgets agree."""
        spec, wanted = self._spec, {family(each.metric) for each in self._spec.budgets}
        may_rank = name == "data" and not (spec.task or self._generates) and self._model.config.num_labels == 1
        if self.task != "ranking" and not (may_rank and wanted <= _RANKING_METRICS):
            return None
        is_asked = self.task == "ranking" or bool(wanted & {RECALL, NDCG, MRR})
        try:
            pairs = read_pairs(table, spec.text_column, spec.label_column)
        except SpecError:
            if is_asked:
                raise
            return None
        if not pairs.has_rankings and name != "train":
            if not is_asked:
                return None
            raise SpecError(
                f"{table.source} has {len(pairs.queries):,} passages for {len(set(pairs.queries)):,} queries, which "
                "leaves no order to score. Give several for each query, or task: outputs with output-error:5%."
            )
        self.task = "ranking"
        self.settled |= {
            "text_column": self.settled.get("text_column", pairs.columns),
            "label_column": spec.label_column,
        }
        return pairs

    def _sentences(self, table: Table) -> RawDataset:
        names = self._spec.text_column if len(table.columns) > 1 else []
        names = columns.text_columns(table, names, self._spec.label_column)
        self.settled.setdefault("text_column", names)
        return RawDataset(self._embedded(table, names, self._notes))

    def _embedded(self, table: Table, names: list[str], notes: list[str]) -> Examples:
        embedder = self._pretrained.embedder
        assert embedder is not None
        window = self._window(table.source, embedder.most_tokens)
        self.settled["prefix"] = self._spec.prefix
        texts = sentences.prompted_texts(table, names, embedder, self._spec.prefix)
        return sentences.embedded_texts(self._tokenizer, embedder, texts, window, table.source, notes)

    def _tagged(self, path: Path, source: str, name: str) -> RawDataset:
        spec, window = self._spec, self._window(source)
        self.settled |= {"text_column": spec.text_column, "label_column": spec.label_column}
        is_json = is_surely_table(path, source, spec.encoding) and path.suffix.lower() != ".tsv"
        found = None if is_json else tagged.read_conll(path, source, spec.encoding, spec.label_column)
        found = found or tagged.sentences_in(self._texts(path, source, name), spec.text_column, spec.label_column)
        examples, tags = tagged.tagged_examples(self._tokenizer, found, window, source, self._notes)
        return RawDataset(examples, tags if name != "train" or spec.epochs else None)

    def _questions(self, path: Path, source: str) -> RawDataset:
        spec, window = self._spec, self._window(source, questions.USUAL_WINDOW)
        self.settled |= {"text_column": spec.text_column, "label_column": spec.label_column}
        found = questions.read_squad(path, source, spec.encoding) if path.suffix.lower() != ".parquet" else None
        if found is None:
            found = questions.questions_in(self._read_table(path, source), spec.text_column, spec.label_column)
        return RawDataset(questions.question_examples(self._tokenizer, found, window, source, spec.seed))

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
        labels, classes, masks = None, set[str](), None
        if self.task == "segmentation" or (self.task is None and has_masks(folder)):
            self.task = "segmentation"
            names, masks = list_masked_images(folder, source)
        elif self.task in ("embedding", "outputs") and not self._inputs.own_score:
            names = list_masked_images(folder, source)[0] if has_masks(folder) else image_names(folder, source)
        else:
            names, labels, classes = list_images(folder, source)
        own = self._pretrained.image_transform()
        if self._transform is None:
            if own is None and self._pretrained.keywords and not self._spec.mean:
                self._notes.append("The model has no image processor, so pixels were only scaled. Check mean and std.")
            self._transform = choose_transform(self._spec, self._model, own, folder / names[0], source)
            self.settled |= {"image_size": self._spec.image_size, "mean": self._spec.mean, "std": self._spec.std}
        collator, y = ImageCollator(folder.absolute(), tuple(names), self._transform), None
        if masks and (name != "train" or self._spec.epochs):
            y = read_masks(
                collator, masks, None if self._spec.image_size else self._pretrained.mask_transform(), source
            )
        return RawDataset(Examples(torch.arange(len(names)), y, source, collator=collator), labels, classes)
