"""Token classification: a tag for each word, and the entities that runs of tags mark."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.data.examples import PADDING, WORD_START, WORD_TOKEN, Batch, Examples
from evoprune.pruning.data.padding import Padding
from evoprune.pruning.models.outputs import Outputs
from evoprune.pruning.spec.metrics import AGREEMENT, ENTITY_AGREEMENT, ENTITY_F1, KL
from evoprune.pruning.tasks.base import Observations, Task
from evoprune.pruning.tasks.kinds import LanguageModel
from evoprune.pruning.tasks.scores import Scores, f1_of_counts, jackknifed, ratio_of_counts

Entity = tuple[str, int, int]  # its type, and its first and last word


def entities(tags: Sequence[str]) -> set[Entity]:
    """As conlleval reads IOB1, IOB2, IOE and IOBES. BILOU's L and U are E and S. A tag with no prefix is inside."""
    found: set[Entity] = set()
    open_kind, first = None, 0
    for place, tag in enumerate([*tags, "O"]):
        prefix, kind = (tag[0].upper(), tag[2:]) if _has_prefix(tag) else ("I", tag)
        is_outside = tag.upper() == "O"
        if open_kind is not None and (is_outside or kind != open_kind or prefix in "BSU"):
            found.add((open_kind, first, place - 1))
            open_kind = None
        if open_kind is None and not is_outside:
            open_kind, first = kind, place
        if open_kind is not None and prefix in "ESLU":
            found.add((open_kind, first, place))
            open_kind = None
    return found


def _has_prefix(tag: str) -> bool:
    return tag[:1].upper() in "BIESLU" and tag[1:2] in ("", "-", "_") and bool(tag)


@dataclass(frozen=True)
class TokenClassification(LanguageModel):
    """Outputs are [rows, time, tags]. A word's tag is that of its first token, and `y` is -100 at all others."""

    name = "token-classification"
    metrics = (ENTITY_F1, "accuracy", "loss")
    comparisons = (AGREEMENT, ENTITY_AGREEMENT, KL)
    suggested = ("entity-f1:1pt", "entity-agreement:5pt")
    f1 = ENTITY_F1
    temperature = 2.0

    tags: tuple[str, ...] = ()  # by output
    padding: Padding | None = None  # of arrays

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        if y is None:
            return cls(outputs.shape[2]) if asked and outputs.dim() == 3 else None
        return super().recognise(outputs, y, asked) if asked else None

    @property
    def has_entities(self) -> bool:
        """Not with tags such as parts of speech, or with numbers for names."""
        return "O" in map(str.upper, self.tags)

    def has_metric(self, name: str) -> bool:
        return super().has_metric(name) and (self.has_entities or name not in (ENTITY_F1, ENTITY_AGREEMENT))

    def mask(self, batch: Batch) -> Tensor | None:
        """Every token of a word, since pipelines read the later ones too."""
        if WORD_TOKEN in batch.extras:
            return batch.extras[WORD_TOKEN]
        return self.padding.mask(batch.x) if self.padding and batch.y is None else super().mask(batch)

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        words, sums = batch.targets != PADDING, super().observe(outputs, batch)
        found = {name: torch.stack([each.double(), words.sum(1).double()], 1) for name, each in sums.items()}
        if self.has_entities:
            found[ENTITY_F1] = self._entity_counts(outputs[0], batch.targets, words)
        return found

    def compare(self, outputs: Outputs, dense: Outputs, batch: Batch, metrics: Collection[str]) -> Observations:
        found = Task.compare(self, outputs, dense, batch, metrics)
        if ENTITY_AGREEMENT in metrics:
            words = batch.extras.get(WORD_START, self.mask(batch) if batch.y is None else batch.y != PADDING)
            found[ENTITY_AGREEMENT] = self._entity_counts(outputs[0], dense[0].argmax(-1), words)
        return found

    def _entity_counts(self, output: Tensor, wanted: Tensor, words: Tensor | None) -> Tensor:
        """[rows, 3]: how many entities are wanted, found, and both."""
        words = torch.ones_like(wanted, dtype=torch.bool) if words is None else words
        counts = []
        for *sides, is_word in zip(wanted.cpu(), output.argmax(-1).cpu(), words.cpu(), strict=True):
            true, found = (entities([self.tags[each] for each in side[is_word].tolist()]) for side in sides)
            counts.append([len(true), len(found), len(true & found)])
        return torch.tensor(counts, dtype=torch.float64) * (torch.nan if output.isnan().any() else 1)

    def finish(self, scores: Scores, examples: Examples, metrics: Collection[str]) -> Scores:
        by_name = dict.fromkeys((ENTITY_F1, ENTITY_AGREEMENT), f1_of_counts)
        return jackknifed(scores, by_name | dict.fromkeys(("correct", "loss"), ratio_of_counts))

    def observe_constant(self, y: Tensor) -> Scores | None:
        return None

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        """Most words are outside any entity, so tags in the wrong order still score a fair accuracy."""
        if self.has_entities and (f1 := scores.mean(ENTITY_F1)) < 0.1 and np.isfinite(f1):
            return f"an entity F1 of {f1:.1%}"
        return super().near_chance(scores, predictions, y)

    def positions(self, examples: Examples) -> int:
        return 1

    def strata(self, examples: Examples) -> list[int] | None:
        return [0] * len(examples)
