"""The contract of a task: what a model's outputs mean, and so how labels and the dense model's outputs score them."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar, Self

import torch
from torch import Tensor

from evoprune.pruning.data.examples import Batch, Examples
from evoprune.pruning.models.outputs import Outputs
from evoprune.pruning.spec.metrics import AGREEMENT, COSINE, KL, OUTPUT_ERROR, USUAL_ANSWER, family
from evoprune.pruning.tasks.divergences import Divergence, KlDivergence, over_positions
from evoprune.pruning.tasks.scores import Scores

Observations = dict[str, Tensor]  # [rows], each summed over the row's targets; or [rows, any] for `finish` to work on
_FEW_CLASSES = 256  # With more, none is likely to be nearly every answer.


class Task(ABC):
    """A new one is a subclass and an entry in `TASKS`."""

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]] = ()  # that need labels
    comparisons: ClassVar[tuple[str, ...]] = (OUTPUT_ERROR,)  # that need none, and that a job without labels reports
    on_request: ClassVar[tuple[str, ...]] = (OUTPUT_ERROR, COSINE)  # more of those, for a budget that names one
    suggested: ClassVar[tuple[str, str]] = ("", "output-error:5%")  # a first budget, with labels and without
    f1: ClassVar[str | None] = None  # what a budget on `f1` means
    further_outputs: ClassVar[tuple[str, ...]] = ()  # that it scores as it does the main one
    temperature: ClassVar[float] = 1.0  # of distillation
    learns_from_labels: ClassVar[bool] = True  # in retraining, by `label_loss`

    @classmethod
    @abstractmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        """The task, if the outputs for a few rows and all of `y` fit it. `asked` admits readings that are ambiguous."""

    @property
    @abstractmethod
    def divergence(self) -> Divergence:
        """What the search and distillation minimise in place of the metrics, which are noisy."""

    def tuned(self, outputs: Tensor) -> Self:
        """The task with what it needs to know about the dense outputs, learnt from rows of the search data."""
        return self

    def has_metric(self, name: str) -> bool:
        return family(name) in map(family, (*self.metrics, *self.comparisons, *self.on_request))

    def targets(self, y: Tensor, source: str) -> Tensor:
        """`y` in the form that `observe` takes. Raises SpecError where it cannot be right."""
        return y

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        """What the metrics need of a batch that has labels."""
        return {}

    def compare(self, outputs: Outputs, dense: Outputs, batch: Batch, metrics: Collection[str]) -> Observations:
        """What those metrics need that go by the dense model's outputs."""
        mask, classes, found = self.mask(batch), self.divergence, {}
        if COSINE in metrics:
            found[COSINE] = over_positions(cosines(self.vectors(outputs[0]), self.vectors(dense[0])), mask)
        if isinstance(classes, KlDivergence) and KL in metrics:
            found[KL] = classes.per_row(outputs[0], classes.target(dense[0]), mask).clamp(min=0)
        if isinstance(classes, KlDivergence) and AGREEMENT in metrics:
            logits, answers = classes.logits(outputs[0]), classes.logits(dense[0]).argmax(-1)
            same = (logits.argmax(-1) == answers) & ~logits.isnan().any(-1)
            found[AGREEMENT] = over_positions(same.double(), mask)
            if outputs is dense and logits.shape[2] <= _FEW_CLASSES:
                shares = torch.ones_like(answers) / answers.shape[1] if mask is None else mask.float()
                found[USUAL_ANSWER] = shares.new_zeros(len(same), logits.shape[2]).scatter_add(1, answers, shares)
        return found

    def finish(self, scores: Scores, examples: Examples, metrics: Collection[str]) -> Scores:
        """Add the observations that need those of all rows, and leave only one number a row in each."""
        return scores

    def vectors(self, output: Tensor) -> Tensor:
        """[rows, positions, width], for the cosine."""
        classes = self.divergence
        return classes.by_position(output) if isinstance(classes, KlDivergence) else output.reshape(len(output), 1, -1)

    def observe_constant(self, y: Tensor) -> Scores | None:
        """The scores of the best answer that ignores the input, where that might pass for a model."""
        return None

    def label_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The scalar that training on labels minimises, in the units of the divergence."""
        raise NotImplementedError

    def predict(self, outputs: Tensor) -> Tensor:
        """For `near_chance`. It is empty where the scores say enough."""
        return outputs.new_zeros(0)

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        """How the dense model scores, if that is about what guessing would. The tensors are flattened."""
        return None

    def mask(self, batch: Batch) -> Tensor | None:
        """[rows, positions]: true at the positions that are scored. None where a row counts once."""
        return None

    def counts(self, batch: Batch) -> Tensor:
        """[rows]: how many targets each row has."""
        mask = self.mask(batch)
        return torch.ones(len(batch.x)) if mask is None else mask.sum(1)

    def positions(self, examples: Examples) -> int:
        """How many predictions the model makes for one row."""
        return 1

    def strata(self, examples: Examples) -> list[int] | None:
        """What each split should hold equal shares of; None to keep the rows in order."""
        return [0] * len(examples)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """Along the last axis. Equal vectors have exactly 1, even vectors of zeros."""
    first, second = first.double(), second.double()
    return torch.cosine_similarity(first, second, dim=-1, eps=1e-30).where((first != second).any(-1), 1.0)


def is_whole(y: Tensor) -> bool:
    return not y.is_floating_point() or torch.equal(y, y.round())


def are_probabilities(outputs: Tensor) -> bool:
    """Whether the model ends in a softmax or, with one output, in a sigmoid. Classes lie along the last axis."""
    inside = bool(((outputs >= 0) & (outputs <= 1)).all())
    return inside and (outputs.shape[-1] == 1 or bool(((outputs.sum(-1) - 1).abs() < 0.01).all()))
