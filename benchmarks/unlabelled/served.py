"""Timing and scoring a job's model.onnx beside plain int8, without evoprune's code."""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.quantization.served import Feeds, Runner, dynamic_int8, in_onnxruntime, in_turns
from benchmarks.records import Record

Rows = list[Any]  # texts, or pairs of them
Compare = Callable[[list[Any], list[Any], Any], Record]  # from each row's dense output and new one, and the rows
_BATCH_SIZE, _TIMED_TOKENS, _NEIGHBOURS = 64, 24, 10


@dataclass(frozen=True)
class Subject:
    model: str
    auto_class: str
    budget: str
    data: Rows
    tests: dict[str, Rows]  # by source, that of `data` first
    compare: Compare


class _Served(nn.Module):
    """What a user would export: the logits, or the mean of the states, normalised."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.model = getattr(transformers, subject.auto_class).from_pretrained(subject.model)
        self.pools = subject.auto_class == "AutoModel"

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]
        return nn.functional.normalize((output * attention_mask.unsqueeze(2)).sum(1)) if self.pools else output


def compare_served(subject: Subject, folders: dict[str, Path]) -> Record:
    """By name: `ms`, the `speedup` over plain int8 with its quartiles, and the figures for each source of text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.model)
    length = _TIMED_TOKENS * (1 if isinstance(subject.data[0], str) else 2)
    timed = _feeds(tokenizer, subject.data[:_BATCH_SIZE], padding="max_length", max_length=length)
    with tempfile.TemporaryDirectory() as scratch:
        dense, int8 = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        tensors = {name: torch.from_numpy(each) for name, each in timed.items()}
        shapes = {name: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for name in tensors}
        options: dict[str, Any] = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
        torch.onnx.export(_Served(subject).eval(), (), dense, kwargs=tensors, **options)
        dynamic_int8(dense, int8)
        files = {"float": dense, "plain int8": int8} | {name: each / "model.onnx" for name, each in folders.items()}
        runners = {name: in_onnxruntime(path) for name, path in files.items()}
    timings = in_turns(runners, timed)
    figures = {
        name: {
            "ms": statistics.median(each),
            "speedup": np.quantile(np.divide(timings["plain int8"], each), [0.25, 0.5, 0.75]).tolist(),
        }
        for name, each in timings.items()
    }
    for source, rows in subject.tests.items():
        outputs = {name: _outputs(runner, tokenizer, rows) for name, runner in runners.items()}
        for name in runners:
            figures[name][source] = subject.compare(outputs["float"], outputs[name], rows)
    return figures


def _feeds(tokenizer: Any, rows: Rows, **options: Any) -> Feeds:
    sides = [rows] if isinstance(rows[0], str) else [list(side) for side in zip(*rows, strict=True)]
    return dict(tokenizer(*sides, truncation=True, return_token_type_ids=True, return_tensors="np", **options))


def _outputs(runner: Runner, tokenizer: Any, rows: Rows) -> list[Any]:
    """In padded batches of like lengths, as a server would make them. A tagger's are by word."""
    order, found = sorted(range(len(rows)), key=lambda row: len(str(rows[row]))), {}
    for start in range(0, len(rows), _BATCH_SIZE):
        part = order[start : start + _BATCH_SIZE]
        outputs = runner(_feeds(tokenizer, [rows[row] for row in part], padding=True))
        for row, output in zip(part, outputs, strict=True):
            if output.ndim == 2:
                words = tokenizer(rows[row]).word_ids()
                output = output[[words.index(word) for word in sorted(set(words) - {None})]]
            found[row] = output
    return [found[row] for row in range(len(rows))]


def compare_vectors(dense: list[Any], new: list[Any], _: Rows) -> Record:
    index, queries = np.stack(dense), np.stack(new)
    others = np.where(np.eye(len(index)), -np.inf, 0)
    true, found = (np.argsort(-(each @ index.T + others))[:, :_NEIGHBOURS] for each in (index, queries))
    kept = np.mean([len({*one} & {*other}) for one, other in zip(true, found, strict=True)]) / _NEIGHBOURS
    return {"cosine": float((index * queries).sum(1).mean()), "neighbours kept": float(kept)}


def compare_rankings(dense: list[Any], new: list[Any], rows: Rows) -> Record:
    queries = np.array([query for query, _ in rows])
    before, after = (
        [np.ravel(side)[queries == each].argmax() for each in dict.fromkeys(queries)] for side in (dense, new)
    )
    return {"first passage kept": float(np.mean(np.equal(before, after)))}


def compare_entities(tags: dict[int, str], dense: list[Any], new: list[Any], _: Rows) -> Record:
    from seqeval.metrics import f1_score

    sides = ([[tags[each] for each in row.argmax(1)] for row in side] for side in (dense, new))
    return {"entity F1 against the dense model": float(f1_score(*sides))}


def compare_classes(labels: list[int], dense: list[Any], new: list[Any], _: Rows) -> Record:
    before, after = np.argmax(dense, 1), np.argmax(new, 1)
    return {"agreement": float(np.mean(before == after)), "accuracy": float(np.mean(after == labels))}
