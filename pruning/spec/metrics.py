"""The metrics that a budget can name. Each is a function of the mean of one observation that a task makes."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Metric:
    name: str
    observation: str
    higher_is_better: bool = False
    point: float | None = 1.0  # What `1pt` is worth; None where only the user knows the scale.
    transform: Literal["exp", "sqrt"] | None = None  # from the mean to the metric
    spread: float | None = None  # The most that one target can change, where that is known.
    stand_in: str | None = None  # For a metric that needs decoding: the cheap one that the search goes by.

    def from_mean(self, mean: float) -> float:
        if self.transform == "exp":
            return math.exp(min(mean, 700.0))  # Any more would overflow.
        return math.sqrt(max(mean, 0.0)) if self.transform == "sqrt" else mean


OWN_SCORE, BLEU = "score", "bleu"
MACRO_F1, TOP_5, WORST_RECALL = "macro-f1", "top-5", "worst-class-recall"
LABEL, PREDICTION = "label", "prediction"  # observations of classification
METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "correct", higher_is_better=True, point=0.01, spread=1.0),
        Metric(MACRO_F1, MACRO_F1, higher_is_better=True, point=0.01, spread=1.0),
        Metric(TOP_5, TOP_5, higher_is_better=True, point=0.01, spread=1.0),
        Metric(WORST_RECALL, WORST_RECALL, higher_is_better=True, point=0.01),
        Metric("loss", "loss"),
        Metric("perplexity", "loss", transform="exp"),
        Metric("mse", "loss"),
        Metric(BLEU, BLEU, higher_is_better=True, stand_in="accuracy"),
        Metric(OWN_SCORE, OWN_SCORE, higher_is_better=True, point=None),
    )
}
ALIASES = {
    "acc": "accuracy",
    "ppl": "perplexity",
    "meansquarederror": "mse",
    "crossentropy": "loss",
    "tokenaccuracy": "accuracy",
    "sacrebleu": BLEU,
    "top1": "accuracy",
    **dict.fromkeys(("macrof1", "f1", "f1macro"), MACRO_F1),
    **dict.fromkeys(("top5", "top5accuracy"), TOP_5),
    **dict.fromkeys(("worstclassrecall", "worstrecall", "minrecall"), WORST_RECALL),
}


def output_error(output: str) -> Metric:
    """For an output that no label scores: its root mean square error over the dense output's standard deviation."""
    name = f"output-error[{output}]"
    return Metric(name, name, transform="sqrt")
