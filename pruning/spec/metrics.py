"""The metrics that a budget can name."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Metric:
    """A function of the mean of one observation that a task makes."""

    name: str
    observation: str
    higher_is_better: bool = False
    point: float | None = 1.0  # What `1pt` is worth; None where a point would mean nothing.
    transform: Literal["exp", "sqrt"] | None = None  # from the mean to the metric
    spread: float | None = None  # The most that one target can change, where that is known.
    stand_in: str | None = None  # For a metric that needs decoding: the cheap one that the search goes by.
    label_free: bool = False  # It compares with the dense model's outputs, so the dense model's own score is perfect.
    extent: tuple[float, float] | None = None  # Its worst and its best value, where it has a worst.

    def from_mean(self, mean: float) -> float:
        if self.transform == "exp":
            return math.exp(min(mean, 700.0))  # Any more would overflow.
        return math.sqrt(max(mean, 0.0)) if self.transform == "sqrt" else mean


OWN_SCORE, BLEU = "score", "bleu"
MACRO_F1, TOP_5, WORST_RECALL = "macro-f1", "top-5", "worst-class-recall"
MICRO_F1, ENTITY_F1, ANSWER_F1, EXACT_MATCH, MIOU = "micro-f1", "entity-f1", "answer-f1", "exact-match", "miou"
F1 = "f1"  # stands for the one that the job's task has
AGREEMENT, KL, COSINE, OUTPUT_ERROR = "agreement", "kl", "cosine", "output-error"
ENTITY_AGREEMENT, MASK_AGREEMENT = "entity-agreement", "mask-agreement"
RECALL, NDCG, MRR = "recall@K", "ndcg@K", "mrr@K"  # A budget gives a number for K.
USUAL_DEPTH = 10
LABEL, PREDICTION = "label", "prediction"  # observations of classification
USUAL_ANSWER = "usual answer"  # observed beside agreement: how often the dense model gives its commonest class


def _share(name: str, spread: float | None = 1.0, label_free: bool = False) -> Metric:
    return Metric(name, name, higher_is_better=True, point=0.01, spread=spread, label_free=label_free, extent=(0, 1))


METRICS = {
    metric.name: metric
    for metric in (
        replace(_share("accuracy"), observation="correct"),
        *map(_share, (MACRO_F1, TOP_5, F1, MICRO_F1, ENTITY_F1, ANSWER_F1, EXACT_MATCH, MIOU, NDCG, MRR)),
        _share(WORST_RECALL, spread=None),
        Metric("loss", "loss"),
        Metric("perplexity", "loss", transform="exp"),
        Metric("mse", "loss"),
        Metric(BLEU, BLEU, higher_is_better=True, stand_in="accuracy", extent=(0, 100)),
        Metric(OWN_SCORE, OWN_SCORE, higher_is_better=True, point=None),
        *(_share(name, label_free=True) for name in (AGREEMENT, ENTITY_AGREEMENT, MASK_AGREEMENT, RECALL)),
        Metric(KL, KL, point=None, label_free=True),
        Metric(COSINE, COSINE, higher_is_better=True, point=None, label_free=True, extent=(-1, 1)),
        Metric(OUTPUT_ERROR, OUTPUT_ERROR, point=0.01, transform="sqrt", label_free=True),
    )
}
_SPELLINGS = {name.replace("-", ""): name for name in METRICS} | {
    "acc": "accuracy",
    "ppl": "perplexity",
    "meansquarederror": "mse",
    "crossentropy": "loss",
    "sacrebleu": BLEU,
    "f1macro": MACRO_F1,
    "f1micro": MICRO_F1,
    "top5accuracy": TOP_5,
    "em": EXACT_MATCH,
    "kldivergence": KL,
    **dict.fromkeys(("top1", "tokenaccuracy", "pixelaccuracy"), "accuracy"),
    **dict.fromkeys(("worstrecall", "minrecall"), WORST_RECALL),
    **dict.fromkeys(("iou", "meaniou"), MIOU),
    **dict.fromkeys(("cos", "cosinesimilarity"), COSINE),
}
_AT_DEPTH = re.compile(r"(recall|ndcg|mrr)@0*([1-9][0-9]{0,3})")


def spelled(word: str) -> str | None:
    """The name of the metric that a word in lower case stands for."""
    word = re.sub(r"(?<=[a-z0-9])[-_]", "", word)
    match = _AT_DEPTH.fullmatch(f"{word}@{USUAL_DEPTH}" if word in ("ndcg", "mrr") else word)
    return f"{match[1]}@{match[2]}" if match else _SPELLINGS.get(word)


def family(name: str) -> str:
    """`recall@K` for `recall@10`. Any other name is its own family."""
    return _AT_DEPTH.sub(r"\1@K", name) if _AT_DEPTH.fullmatch(name) else name


def depth(name: str) -> int:
    return int(name.rpartition("@")[2])


def is_metric(name: str) -> bool:
    """False for the error of a further output."""
    return family(name) in METRICS


def metric_named(name: str) -> Metric:
    known = METRICS[family(name)]
    return known if known.name == name else replace(known, name=name, observation=name)


def output_error(output: str, whole_numbers: bool = False) -> Metric:
    """For a further output: its root mean square error over the dense output's standard deviation."""
    name = f"{OUTPUT_ERROR}[{output}]"
    # Whole numbers either differ or do not, so a sample in which none differs must still leave the bound a width.
    return Metric(name, name, transform="sqrt", spread=1.0 if whole_numbers else None)
