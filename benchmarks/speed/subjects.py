"""The models that are made faster, each with what it takes to score and time it without evoprune's help."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.pretrained import DISTILBERT, DISTILGPT2, accuracy_on, labelled_batches, perplexity_on
from benchmarks.train import ensure_trained
from benchmarks.workloads import BUDGETS, open_workload

NAMES = "lenet5-fashion", "resnet14-fashion", "wordlstm-captions", "distilbert", "minilm-l12", "distilgpt2"
_MINILM = "sentence-transformers/all-MiniLM-L12-v2"
_BATCH_SIZE, _SENTENCE_TOKENS, _WINDOW = 64, 24, 256  # The second is the mean length in SST-2.


@dataclass(frozen=True)
class Subject:
    fields: dict[str, Any]  # of the job spec: the model and its data
    budget: str
    dense: Callable[[], nn.Module]
    batch: Tensor
    score: Callable[[nn.Module], float]  # on the test file: accuracy in percent, or perplexity
    images: tuple[Tensor, ...] = ()  # batches of the train file, if it has images

    def lost(self, dense_score: float, model: nn.Module) -> float:
        """In the budget's unit."""
        return (
            100 * (self.score(model) / dense_score - 1)
            if self.budget.endswith("%")
            else dense_score - self.score(model)
        )

    def speedup(self, dense: nn.Module, model: nn.Module, seconds: float) -> float:
        """The median of turns, of which the first only warms up."""
        ratios, started = list[float](), time.perf_counter()
        while len(ratios) < 4 or time.perf_counter() - started < seconds:
            marks = [time.perf_counter()]
            for each in (dense, model):
                each(self.batch)
                marks.append(time.perf_counter())
            ratios.append((marks[1] - marks[0]) / (marks[2] - marks[1]))
        return statistics.median(ratios[1:])


def open_subject(name: str, folder: Path, cache: Path) -> Subject:
    if name == "distilgpt2":
        return _language_model(folder / "data/wikitext-2")
    if name in ("distilbert", "minilm-l12"):
        return _encoder(DISTILBERT if name == "distilbert" else _tuned_minilm(folder, cache), folder / "data/sst-2")
    ensure_trained(workload := open_workload(name, folder, cache))
    fields = dict(flag.removeprefix("--").split("=", 1) for flag in workload.flags())
    torch.manual_seed(0)
    train, metric = tuple(x for (x,), _ in islice(workload.epoch(), 32)), BUDGETS[name].partition(":")[0]
    batch, images = torch.cat(train)[:_BATCH_SIZE], train if train[0].is_floating_point() else ()
    return Subject(fields, BUDGETS[name], workload.dense, batch, lambda m: workload.score(m, "test")[metric], images)


def _encoder(model: str | Path, data: Path) -> Subject:
    fields = {field: f"{data}/{name}.tsv" for field, name in {"data": "test", "train": "train", "test": "dev"}.items()}
    fields["model"] = str(model) if isinstance(model, Path) else f"hf:{model}"
    dense = partial(transformers.AutoModelForSequenceClassification.from_pretrained, model)
    batch = torch.randint(1000, 20000, (_BATCH_SIZE, _SENTENCE_TOKENS))
    return Subject(fields, "accuracy:1pt", dense, batch, accuracy_on(data / "dev.tsv"))


def _language_model(data: Path) -> Subject:
    fields = {"model": f"hf:{DISTILGPT2}", "data": str(data / "valid.txt"), "window": _WINDOW}
    dense = partial(transformers.AutoModelForCausalLM.from_pretrained, DISTILGPT2)
    batch = torch.randint(1000, 20000, (2, _WINDOW))
    return Subject(fields, "perplexity:5%", dense, batch, perplexity_on(DISTILGPT2, data / "test.txt"))


@torch.enable_grad()
def _tuned_minilm(folder: Path, cache: Path) -> Path:
    """Twelve layers, fine-tuned for an epoch of SST-2's sentences. It has DistilBERT's vocabulary."""
    path = cache / "minilm-l12-sst2"
    if not path.exists():
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(_MINILM, num_labels=2).train()
        batches = labelled_batches(folder / "data/sst-2/train.tsv")
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        for step, index in enumerate(torch.randperm(len(batches)).tolist()):
            optimizer.param_groups[0]["lr"] = 1e-4 * min((step + 1) / 20, math.cos(step / len(batches) * math.pi / 2))
            x, y = batches[index]
            model(**x, labels=y).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        transformers.AutoTokenizer.from_pretrained(_MINILM).save_pretrained(path)
        model.save_pretrained(path)
    return path
