"""Extractive question answering: the span of a passage that answers a question."""

import re
import string
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.data.examples import GROUP, Batch, Examples
from evoprune.pruning.data.questions import CHARACTERS, QUESTION, QuestionCollator
from evoprune.pruning.models.outputs import Outputs
from evoprune.pruning.spec.metrics import AGREEMENT, ANSWER_F1, EXACT_MATCH, KL, OUTPUT_ERROR
from evoprune.pruning.tasks.base import Observations, Task
from evoprune.pruning.tasks.divergences import KlDivergence
from evoprune.pruning.tasks.scores import Array, Scores, rows_by_group

_LONGEST_ANSWER = 30  # tokens, as in BERT's own evaluation
_SPAN, _DENSE_SPAN = "span", "dense span"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class QuestionAnswering(Task):
    """A row is one window of a passage, with a question. Its outputs are the start and end logits, each [rows, time].

    Finished scores have a row for each passage, since its questions are not independent.
    """

    name = "question-answering"
    metrics = (ANSWER_F1, EXACT_MATCH)
    comparisons = (AGREEMENT, KL)
    on_request = (OUTPUT_ERROR,)
    suggested = ("answer-f1:1pt", "agreement:5pt")
    f1 = ANSWER_F1
    further_outputs = ("end_logits",)
    learns_from_labels = False

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        return cls() if asked and outputs.dim() == 2 else None

    @property
    def divergence(self) -> KlDivergence:
        return KlDivergence(width=None)

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        return {_SPAN: best_spans(outputs, batch), GROUP: batch.extras[GROUP], QUESTION: batch.extras[QUESTION]}

    def compare(self, outputs: Outputs, dense: Outputs, batch: Batch, metrics: Collection[str]) -> Observations:
        classes = self.divergence
        start, end = (classes.per_row(outputs[side], classes.target(dense[side]), None) for side in (0, 1))
        return self.observe(outputs, batch) | {
            _DENSE_SPAN: best_spans(dense, batch),
            KL: (start + end).clamp(min=0) / 2,
        }

    def finish(self, scores: Scores, examples: Examples, metrics: Collection[str]) -> Scores:
        collator, sums = examples.collator, dict(scores.sums)
        assert isinstance(collator, QuestionCollator)
        passages, numbers = sums.pop(GROUP), sums.pop(QUESTION)
        spans, dense_spans = sums.pop(_SPAN), sums.pop(_DENSE_SPAN, None)
        windows, figures = rows_by_group(numbers), []
        for rows in windows:
            question = collator.questions[int(numbers[rows[0]])]
            answer = _answer(spans[rows], question.passage, collator.may_abstain)
            figures.append({name: each[rows].mean() for name, each in sums.items()})
            if dense_spans is not None:
                figures[-1][AGREEMENT] = answer == _answer(dense_spans[rows], question.passage, collator.may_abstain)
            if examples.y is not None:
                figures[-1][EXACT_MATCH], figures[-1][ANSWER_F1] = answer_scores(answer, question.answers or ("",))
        broken = np.nan if np.isnan(spans).any() else 1.0
        groups = rows_by_group(passages[[rows[0] for rows in windows]])
        by_question = {name: broken * np.array([each[name] for each in figures]) for name in figures[0]}
        sums = {name: np.array([each[rows].sum() for rows in groups]) for name, each in by_question.items()}
        return Scores(sums, np.array([len(rows) for rows in groups], float))

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        return f"an F1 of {scores.mean(ANSWER_F1):.1%}" if scores.mean(ANSWER_F1) < 0.1 else None


def best_spans(outputs: Outputs, batch: Batch) -> Tensor:
    """[rows, 4]: the best span's score, its first character and the one after its last, and the score of no answer."""
    start, end, characters = outputs[0], outputs[1], batch.extras[CHARACTERS]
    outside, time = characters[..., 0] < 0, start.shape[1]
    ends = torch.nn.functional.pad(end.masked_fill(outside, -torch.inf), (0, _LONGEST_ANSWER - 1), value=-torch.inf)
    totals = start.masked_fill(outside, -torch.inf).unsqueeze(2) + ends.unfold(1, _LONGEST_ANSWER, 1)
    score, best = totals.flatten(1).max(1)
    first, rows = best // _LONGEST_ANSWER, torch.arange(len(start), device=start.device)
    last = (first + best % _LONGEST_ANSWER).clamp(max=time - 1)
    parts = score, characters[rows, first, 0], characters[rows, last, 1], start[:, 0] + end[:, 0]
    return torch.stack([each.double() for each in parts], 1)


def _answer(windows: Array, passage: str, may_abstain: bool) -> str:
    """It abstains only if every window would rather."""
    score, first, end, _ = windows[windows[:, 0].argmax()]
    return "" if may_abstain and windows[:, 3].min() > score else passage[int(first) : int(end)]


def answer_scores(answer: str, accepted: Collection[str]) -> tuple[float, float]:
    """SQuAD's exact match and F1 against the best of the accepted answers."""
    said, scores = _words(answer), []
    for meant in map(_words, accepted):
        shared = (Counter(said) & Counter(meant)).total()
        scores.append((float(said == meant), 2 * shared / (len(said) + len(meant)) if said or meant else 1.0))
    return max(each for each, _ in scores), max(each for _, each in scores)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
