"""Scoring a model on a split."""

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.data.text.translation import Seq2SeqCollator
from evoprune.pruning.models.outputs import Tokens
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.metrics import BLEU, OWN_SCORE
from evoprune.pruning.tasks.bleu import observe_bleu
from evoprune.pruning.tasks.scores import DIVERGENCE, Array, Scores


def score(
    replica: Replica,
    model: nn.Module,
    split: Split,
    metrics: bool = True,
    divergence: bool = False,
    decode: bool = False,
    predictions: list[Tensor] | None = None,
    rough: bool = False,
) -> Scores:
    """Rows come in the order of the batches. Observations stay on the device until the last batch is done.

    Each batch's predictions are added to `predictions`, flattened.
    """
    workload, batches = replica.workload, replica.batches(split)
    task, own, examples = workload.task, workload.own_score if metrics else None, workload.splits[split]
    observed, kept, sizes, dense = [], [], [], replica.references(split)
    for batch, outputs in zip(batches, replica.outputs(model, split, rough), strict=True):
        observed.append(task.observe(outputs, batch.targets) if metrics else {})
        sizes.append(task.counts(batch.targets))
        if divergence:
            observed[-1][DIVERGENCE] = task.divergence(outputs, next(dense), batch.y)
        if predictions is not None:
            predictions.append(task.predict(outputs).flatten())
        if own:
            kept.append(outputs)
    sums = {key: torch.cat([each[key] for each in observed]).cpu().double().numpy() for key in observed[0]}
    counts = torch.cat(sizes).cpu().double().numpy()
    sums |= task.derive(sums) if metrics else {}
    if own and examples.given is not None:
        sums[OWN_SCORE] = _weighted(own.observe(torch.cat(kept).cpu(), examples.given[batches.order()]), counts)
    if decode and isinstance(examples.collator, Seq2SeqCollator):
        said: list[str] = []
        for batch in batches:
            assert isinstance(batch.x, Tokens)
            said += examples.collator.translate(model, batch.x)
        meant = [examples.references[row] for row in batches.order().tolist()]
        sums[BLEU] = _weighted(observe_bleu(said, meant, examples.collator.bleu_tokenizer), counts)
    return Scores(sums, counts)


def probe_divergence(replica: Replica) -> float:
    """Of `replica.model` from the dense model."""
    return score(replica, replica.model, "probe", metrics=False, divergence=True).divergence


def _weighted(observations: Array, counts: Array) -> Array:
    """Scores are weighted by each row's targets. These sums have the observations' own mean and spread all the same."""
    mean = np.mean(observations)
    return mean * counts + (observations - mean) * counts.mean()
