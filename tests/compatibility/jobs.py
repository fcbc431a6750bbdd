"""One small job of each kind, through the public API alone, so that an earlier release can run them too.

Each returns the pruned model and how far it is from the dense one, measured here on inputs that the job never saw.
To print a release's figures, run this in a checkout of it:

    PYTHONPATH=$PWD:PATH/TO/THIS/REPOSITORY .venv/bin/python -m tests.compatibility.jobs weights channels
"""

import copy
import functools
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import evoprune
from tests import models, texts
from tests.support import blobs, chains, trained

PICTURE = (1, 8, 8)


class Figures(NamedTuple):
    report: dict
    model: torch.nn.Module
    divergence: float  # mean KL from the dense model's answers, in nats


def _pruned(model, data, **options):
    with warnings.catch_warnings(action="ignore"):
        return evoprune.prune(model, data, workers=1, **options)


def _figures(result, dense_logits, logits):
    dense, pruned = dense_logits.double().log_softmax(-1), logits.double().log_softmax(-1)
    divergence = (dense.exp() * (dense - pruned)).sum(-1).mean().item()
    return Figures(result.report, result.model, divergence)


def _run(model, draw, **options):
    result = _pruned(model, draw(1000, seed=1), holdout=draw(2000, seed=2), **options)
    unseen, _ = draw(4000, seed=3)
    with torch.no_grad():
        return _figures(result, model(unseen), result.model(unseen))


@functools.cache
def _mlp():
    return trained(models.mlp, *blobs(2000, seed=0))


@functools.cache
def _cnn():
    return trained(models.cnn, *blobs(2000, seed=0, shape=PICTURE))


@functools.cache
def _language_model():
    return trained(models.TiedLm, *chains(1000, seed=0))


def weights(**options):
    return _run(_mlp(), blobs, **{"target": "10x"} | options)


def refit_alone(**options):
    return weights(**{"target": "5x", "search": "rules", "distill_steps": 0} | options)


class Distracted(torch.nn.Module):
    """The MLP beside a branch of the same size that hardly matters, which no rule on weights or shapes can tell."""

    def __init__(self, main):
        super().__init__()
        self.main, self.side = main, copy.deepcopy(main)

    def forward(self, x):
        return self.main(x) + 0.001 * self.side(x)


def search_alone(**options):
    """With no refit or distillation to make up for poor rates."""
    return _run(Distracted(_mlp()), blobs, **{"target": "8x", "method": "magnitude", "distill_steps": 0} | options)


def two_of_four(**options):
    return _run(_mlp(), blobs, **{"structure": "2:4", "target": "2x"} | options)


def channels(**options):
    return _run(_cnn(), functools.partial(blobs, shape=PICTURE), **{"structure": "channels", "target": "4x"} | options)


def channels_in_budget(**options):
    return _run(_mlp(), blobs, **{"structure": "channels", "budget": "loss:20%"} | options)


def rounds(**options):
    return _run(_mlp(), blobs, **{"target": "25x", "train": blobs(2000, seed=0), "rounds": 3, "epochs": 2} | options)


def _language_job(**options):
    def draw(rows, seed):
        return chains(rows // 5, seed)

    return _run(_language_model(), draw, **{"generations": 3, "distill_steps": 60} | options)


def language_model(**options):
    return _language_job(**{"target": "5x"} | options)


def weights_in_budget(**options):
    return _language_job(**{"budget": "perplexity:10%"} | options)


def hugging_face(**options):
    from tests import hub  # Importing transformers takes seconds, which the other jobs need not wait for.

    model, words = hub.language_model("gpt2")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        result = _pruned(
            hub.saved((model, words), folder / "model"),
            texts.write(folder / "valid.txt", texts.sentences(400, seed=1)),
            holdout=texts.write(folder / "holdout.txt", texts.sentences(200, seed=2)),
            **{"target": "4x", "window": 32, "generations": 3, "distill_steps": 60} | options,
        )
    text = " ".join(word for line in texts.sentences(1000, seed=3) for word in line)
    unseen = words(text, return_tensors="pt")["input_ids"][0, : 128 * 32].view(128, 32)
    with torch.no_grad():
        return _figures(result, model(unseen).logits, result.model(unseen).logits)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        for seed in range(3):
            figures = globals()[name](seed=seed)
            print(name, seed, figures.report["size"]["prunable"]["nonzero"], figures.divergence)
