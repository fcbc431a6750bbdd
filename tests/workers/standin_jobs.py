"""One tiny job of each kind, for the stand-in device. `JOBS[name](folder)` gives its `Inputs`.

Run them inside `short_plans()`.
"""

import copy
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch import nn

from benchmarks.devices import memory
from evoprune.pruning.export import onnx
from tests import encoders, heads, hub, models, residual, texts
from tests.parts import inputs_of
from tests.support import blobs, trained

SHORT = {"workers": 1, "effort": "quick", "generations": 1, "distill_steps": 2}
# A job recovers in rounds only where `distill_steps` is not given.
RECOVERING = {"distill_steps": None}
# For jobs that are here for their task and not for the search.
FEW_CANDIDATES = {"groups": "single", "search": "rules"}


@contextmanager
def short_plans(**most):
    """With the ONNX exporter that takes a tenth of the time, too."""
    with memory.short_plans(**most), patch.object(onnx, "_by_export", onnx._by_tracing):
        yield


def _inputs(model, data, budget=None, **options):
    estimate = {"confidence": 0.5} if budget else {}  # A bound needs more data.
    return inputs_of(model, data, budget, **SHORT | estimate | options)


def _mlp(budget=None, **options):
    return _inputs(trained(models.mlp, *blobs(500, seed=0), steps=30), blobs(200, seed=1), budget, **options)


def _sentences(count=48):
    return encoders.sentences(count, seed=0, shortest=5, longest=5)


def channels(folder):
    model = trained(models.cnn, *blobs(500, 0, (1, 8, 8)), steps=30)
    return _inputs(model, blobs(96, 1, (1, 8, 8)), structure="channels")


def recovery(folder):
    model, _ = encoders.bert(folder / "model", "ForSequenceClassification", ["no", "yes"])
    return _inputs(model, _sentences(), structure="blocks,channels", target="1.5x", **RECOVERING)


def latency(folder):
    model = trained(lambda: residual.Stack(residual.PreNorm, 1), *blobs(500, 0, (6, 16)), steps=30)
    return _inputs(model, blobs(96, 1, (6, 16)), minimize="latency", target="1.2x", latency_batch_size=8)


def running_text(folder):
    job = texts.plain_job(folder) | {"data": texts.write(folder / "few.txt", texts.sentences(40, seed=1))}
    return _inputs(**job, window=6, **FEW_CANDIDATES)


def parallel_text(folder):
    job = texts.parallel_job(folder, "rnnsearch")
    job["data"] = texts.parallel_files(folder, "few", 16, seed=1)
    return _inputs(**job, **FEW_CANDIDATES, method="wanda")


def causal_lm_bfloat16(folder):
    model, words = hub.language_model("llama")
    saved = hub.saved((copy.deepcopy(model).bfloat16(), words), folder / "model")
    return _inputs(saved, texts.write(folder / "valid.txt", texts.sentences(60, seed=1)), window=16, **FEW_CANDIDATES)


def embedder(folder):
    return _inputs(encoders.bert(folder / "model")[0], _sentences(), **FEW_CANDIDATES)


def second_output(folder):
    return _inputs(heads.two_heads(), heads.two_labels(200, seed=1)[:2], "accuracy:5pt")


def token_classification(folder):
    model, _ = encoders.bert(folder / "model", "ForTokenClassification", encoders.TAGS)
    return _inputs(model, _sentences(), **FEW_CANDIDATES)


def ranking(folder):
    model, _ = encoders.bert(folder / "model", "ForSequenceClassification", ["score"])
    queries = encoders.sentences(12, 1, 3, 3)
    pairs = [{"question": queries[row // 4], "context": text} for row, text in enumerate(_sentences())]
    return _inputs(model, pairs, "agreement:25pt", structure="channels")


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(24))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


DEEP_BYTES = 24 * 2 * 65 * 64 * 4


def deep(folder, dtype=torch.float32, steps=0):
    inputs = torch.randn(96, 64), torch.randn(256, 64)
    return _inputs(Deep().to(dtype), inputs[0], train=inputs[1], target="50%", distill_steps=steps, **FEW_CANDIDATES)


class NamesItsDevice(nn.Sequential):
    """As on the machine of someone who has a GPU."""

    device = "cuda:3"

    def forward(self, x):
        return super().forward(x.to(self.device) + torch.zeros(12)) + torch.zeros(4, device=self.device)


def named_device(folder):
    return _inputs(NamesItsDevice(*trained(models.mlp, *blobs(500, seed=0), steps=30)), blobs(200, seed=1))


JOBS = {
    "deep": deep,
    "deep-bfloat16": partial(deep, dtype=torch.bfloat16),
    "deep-distilled": partial(deep, steps=24),
    "named-device": named_device,
    "weights": lambda folder: _mlp("accuracy:3pt"),
    "sparsegpt": lambda folder: _mlp(method="sparsegpt"),
    "2:4": lambda folder: _mlp(structure="2:4", target="25%"),
    "channels": channels,
    "recovery": recovery,
    "latency": latency,
    "bits": lambda folder: _mlp(minimize="bytes", bits="auto", target="4x", **RECOVERING),
    "retraining": lambda folder: _mlp(train=blobs(128, seed=2), epochs=1),
    "running-text": running_text,
    "parallel-text": parallel_text,
    "causal-lm-bfloat16": causal_lm_bfloat16,
    "embedder": embedder,
    "second-output": second_output,
    "token-classification": token_classification,
    "ranking": ranking,
    "onnx": lambda folder: _mlp(runtime="onnx", structure="channels", minimize="macs", bits=8),
}
