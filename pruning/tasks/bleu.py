"""BLEU through sacrebleu."""

import numpy as np
from sacrebleu.metrics.bleu import BLEU

from evoprune.pruning.tasks.scores import Array

_ORDER = 4


def observe_bleu(hypotheses: list[str], references: list[str], tokenizer: str = "none") -> Array:
    """[sentences] whose mean is the corpus's BLEU, from 0 to 100, and whose spread gives its standard error.

    BLEU is no mean over sentences, so these are jackknife pseudo-values.
    """
    metric = BLEU(tokenize=tokenizer, effective_order=True)
    sentences = (metric.sentence_score(said, [meant]) for said, meant in zip(hypotheses, references, strict=True))
    counts = np.array([[*each.counts, *each.totals, each.sys_len, each.ref_len] for each in sentences])
    total = counts.sum(0)
    deviations = -(len(counts) - 1) * np.array([_corpus_score((total - row).tolist()) for row in counts])
    return _corpus_score(total.tolist()) + deviations - deviations.mean()


def _corpus_score(counts: list[int]) -> float:
    return BLEU.compute_bleu(counts[:_ORDER], counts[_ORDER:-2], counts[-2], counts[-1], smooth_method="exp").score
