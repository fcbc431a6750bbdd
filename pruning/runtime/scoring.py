"""Scoring a model on a split."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.data.examples import Batch
from evoprune.pruning.data.text import Seq2SeqCollator
from evoprune.pruning.models.outputs import Outputs, Tokens, moved
from evoprune.pruning.models.surroundings import surrounded
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.runners import Runner, Teacher
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.spec.metrics import BLEU, OUTPUT_ERROR, OWN_SCORE, RECALL, USUAL_ANSWER, family, output_error
from evoprune.pruning.tasks.any_outputs import AnyOutputs
from evoprune.pruning.tasks.base import Observations
from evoprune.pruning.tasks.divergences import Target
from evoprune.pruning.tasks.own_score import NestedOutputs, joined_batches
from evoprune.pruning.tasks.scores import DIVERGENCE, Array, Scores, observe_bleu, weighted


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
    task, examples, names = workload.task, workload.splits[split], workload.metric_names
    own_score = workload.own_score if metrics else None
    compares = metrics and workload.compares
    measures = runner is not teacher and (divergence or bool(workload.limited_outputs))
    observed, sizes, main_outputs = [], [], []
    dense_outputs, dense_targets = teacher.cached_outputs(split), teacher.targets(split)
    own_outputs = dense_outputs if runner is teacher and compares else runner.outputs(split, fast)
    for batch, outputs in zip(batches, own_outputs, strict=True):
        # Observations stay on the device until the last batch is done, so that a GPU never waits for the host.
        observed.append(task.observe(outputs, batch) if metrics and batch.y is not None else {})
        sizes.append(moved(task.counts(batch), outputs[0].device))
        if compares:
            dense = outputs if runner is teacher else next(dense_outputs)
            observed[-1] |= _comparisons(workload, outputs, dense, batch)
        if measures:
            targets = workload.divergence.target(dense) if compares else next(dense_targets)
            observed[-1] |= _distances(workload, outputs, targets, batch, sizes[-1])
        if predictions is not None:
            predictions.append(task.predict(outputs[0]).flatten().cpu())
        if own_score and not isinstance(task, AnyOutputs):
            main_outputs.append(outputs[0].cpu())

    counts = _to_array(sizes)
    sums = {output_error(each.name).observation: np.zeros_like(counts) for each in workload.limited_outputs}
    sums |= {key: _to_array([each[key] for each in observed]) for key in observed[0]}
    if USUAL_ANSWER in sums:
        sums[USUAL_ANSWER] = sums[USUAL_ANSWER][:, sums[USUAL_ANSWER].sum(0).argmax()]
    given = None if examples.given is None else examples.given[batches.order()]
    if own_score and isinstance(task, AnyOutputs):
        nested = NestedOutputs(runner.model, teacher.dense, [batch.x for batch in batches])
        sums[OWN_SCORE] = weighted(own_score.observe(nested, given), counts)
    elif own_score and (given is not None or workload.splits["search"].given is None):
        sums[OWN_SCORE] = weighted(own_score.observe(joined_batches(main_outputs, axis=0), given), counts)
    if decode and isinstance(examples.collator, Seq2SeqCollator):
        references = [examples.references[row] for row in batches.order().tolist()]
        translations = list(_translations(runner, examples.collator, iter(batches)))
        sums[BLEU] = weighted(observe_bleu(translations, references, examples.collator.bleu_tokenizer), counts)
    if split == "other_text":  # Among so few and unrelated sentences, neighbours mean little.
        names = tuple(name for name in names if family(name) != RECALL)
    return task.finish(Scores(sums, counts), examples, names) if metrics else Scores(sums, counts)


def score_dense(split: Split, replica: Replica) -> Scores:
    return score(replica.teacher, replica.teacher, split, decode=True)


def probe_divergence(replica: Replica) -> float:
    """Of the student from the dense model."""
    return score(replica.student, replica.teacher, "probe", metrics=False, divergence=True).divergence


def _comparisons(workload: Workload, outputs: Outputs, dense: Outputs, batch: Batch) -> Observations:
    found = workload.task.compare(outputs, dense, batch, workload.metric_names)
    if OUTPUT_ERROR in workload.metric_names:
        error = workload.divergence.main_error.per_row(outputs[0], (dense[0],), workload.task.mask(batch))
        found[OUTPUT_ERROR] = 2 * error
    return found


def _distances(
    workload: Workload, outputs: Outputs, targets: list[Target], batch: Batch, sizes: Tensor
) -> Observations:
    """The divergence, and the error of each further output."""
    divergence = workload.divergence
    # Scores are means over targets, not over rows.
    errors = [each * sizes for each in divergence.further_errors(outputs, targets, batch.x)]
    main = divergence.main.per_row(outputs[0], targets[0], workload.task.mask(batch))
    pairs = zip(divergence.further, errors, strict=True)
    limited = {output_error(each.name).observation: 2 * error for each, error in pairs if each.limit is not None}
    return {DIVERGENCE: main + divergence.weighted(errors), **limited}


def _translations(runner: Runner, collator: Seq2SeqCollator, batches: Iterator[Batch]) -> Iterator[str]:
    for batch in batches:
        assert isinstance(batch.x, Tokens)
        with surrounded(runner.model, runner.data.device):
            translations = collator.translate(runner.model, batch.x)
        yield from translations


def _to_array(batches: list[Tensor]) -> Array:
    return torch.cat(batches).cpu().double().numpy()
