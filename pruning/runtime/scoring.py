"""Scoring a model on a split."""

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.data.text import Seq2SeqCollator
from evoprune.pruning.models.outputs import Tokens
from evoprune.pruning.runtime.replica import Replica, Runner, Teacher
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.quantities import BLEU, OWN_SCORE, output_error
from evoprune.pruning.tasks.scores import DIVERGENCE, Array, Scores, observe_bleu


def score(
    runner: Runner,
    teacher: Teacher,
    split: Split,
    *,
    metrics: bool = True,
    divergence: bool = False,
    decode: bool = False,
    fast: bool = False,
    predictions: list[Tensor] | None = None,
) -> Scores:
    """Rows come in the order of the batches. With `decode`, translations are generated and BLEU is observed.

    Each batch's predictions are appended to `predictions`, flattened.
    """
    workload, batches = runner.data.workload, runner.data.batches(split)
    task, other_outputs = workload.task, [output_error(name).observation for name in workload.divergence.axes]
    own_score = workload.own_score if metrics else None
    compares = runner is not teacher and (divergence or bool(other_outputs))
    observed, sizes, main_outputs, targets = [], [], [], teacher.targets(split)
    for batch, outputs in zip(batches, runner.outputs(split, fast), strict=True):
        # Observations stay on the device until the last batch is done, so that a GPU never waits for the host.
        observed.append(task.observe(outputs[0], batch.targets) if metrics else {})
        sizes.append(task.counts(batch.targets))
        if compares:
            main, *others = workload.divergence.per_row(outputs, next(targets), task.mask(batch.y))
            others = [each * sizes[-1] for each in others]  # Scores are means over targets, not over rows.
            observed[-1][DIVERGENCE] = main + workload.divergence.other_weight * sum(others)
            observed[-1] |= {name: 2 * each for name, each in zip(other_outputs, others, strict=True)}
        if predictions is not None:
            predictions.append(task.predict(outputs[0]).flatten())
        if own_score:
            main_outputs.append(outputs[0])

    counts = _to_array(sizes)
    sums = dict.fromkeys(other_outputs, np.zeros_like(counts))
    sums |= {key: _to_array([each[key] for each in observed]) for key in observed[0]}
    sums |= task.derive(sums)
    examples = workload.splits[split]
    if own_score and examples.given is not None:
        own = own_score.observe(torch.cat(main_outputs).cpu(), examples.given[batches.order()])
        sums[OWN_SCORE] = _weighted(own, counts)
    if decode and isinstance(examples.collator, Seq2SeqCollator):
        translations: list[str] = []
        for batch in batches:
            assert isinstance(batch.x, Tokens)
            translations += examples.collator.translate(runner.model, batch.x)
        references = [examples.references[row] for row in batches.order().tolist()]
        sums[BLEU] = _weighted(observe_bleu(translations, references, examples.collator.bleu_tokenizer), counts)
    return Scores(sums, counts)


def score_dense(split: Split, replica: Replica) -> Scores:
    return score(replica.teacher, replica.teacher, split, decode=True)


def probe_divergence(replica: Replica) -> float:
    """Of the student from the dense model."""
    return score(replica.student, replica.teacher, "probe", metrics=False, divergence=True).divergence


def _to_array(batches: list[Tensor]) -> Array:
    return torch.cat(batches).cpu().double().numpy()


def _weighted(observations: Array, counts: Array) -> Array:
    """Scores are weighted by each row's targets. These sums have the observations' own mean and spread all the same."""
    mean = np.mean(observations)
    return mean * counts + (observations - mean) * counts.mean()
