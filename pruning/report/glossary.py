"""The terms that a summary uses, each in a sentence."""

import re

_TERMS = {
    "held out": "The part of the data that is kept from the search and from training. Budgets are tested on it.",
    "search data": "The part of the data that is not held out, often half. The search compares candidates on it.",
    "bound": "The most that the true loss can be at the job's confidence, given the held-out examples.",
    "plain int8": "The dense model with its weights rounded to 8 bits and nothing pruned: the usual first try.",
    "MACs": "Multiply-accumulates: how many multiplications by a weight one example takes.",
    "latency table": "Timings of single layers at several widths, from which the search foresees a model's time.",
    "packed file": "packed.safetensors, which stores the weights without their zeros.",
    "frontier": "The checkpoints that the job built, from the largest to the smallest.",
    "group": "Weights, channels or heads that share one rate, which is the share of them that is removed.",
    "fixed rule": "A formula that gives each layer its rate with no search. The search has to beat the best of them.",
    "LAMP": "Layer-adaptive magnitude pruning: a fixed rule that ranks a weight against the larger ones of its layer.",
    "ERK": "Erdős-Rényi-kernel: a fixed rule that keeps a larger share of small layers than of large ones.",
    "global magnitude": "A fixed rule that removes the smallest weights of the whole model, wherever they are.",
    "member": "One of the searches that run side by side. Each holds its own rates, and is pushed away from the rest.",
    "generation": "One step of the search, in which each member tries new rates.",
    "fitness": "What the search lowers. It grows with a candidate's size and its distance from the dense model.",
    "divergence": "How far a model's outputs are from the dense model's. It needs no labels, and 0 is the same.",
    "refitted": "With the weights that remain solved anew, so that each layer's outputs change the least.",
    "distilled": "Trained to give the dense model's outputs.",
    "round": "One step of pruning followed by training. The next goes on from its checkpoint.",
    "recall": "The share of a class's examples that the model gets right.",
}


def glossary_of(text: str) -> dict[str, str]:
    """Those that occur in it."""
    words = text.replace("-", " ")
    return {term: said for term, said in _TERMS.items() if re.search(rf"\b{term}s?\b(?!@)", words, re.IGNORECASE)}
