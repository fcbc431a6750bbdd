"""The reference workloads: each a dense model with its data, for jobs and for training and scoring here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks import nets, translation
from benchmarks.arrays import array_files
from evoprune.pruning.models.architectures import Translator

DEFAULT_CACHE = Path.home() / ".cache" / "evoprune-benchmarks"
Batch = tuple[tuple[Tensor, ...], Tensor]  # the model's arguments, and the targets


@dataclass(frozen=True)
class Recipe:
    architecture: str
    data: str
    epochs: int  # this and the next two: how the dense model was trained
    batch_size: int
    peak_rate: float


RECIPES = {
    "lenet300-fashion": Recipe("lenet300", "fashion", 20, 128, 2e-3),
    "lenet5-fashion": Recipe("lenet5", "fashion", 6, 128, 2e-3),
    "resnet14-fashion": Recipe("resnet14", "fashion", 5, 128, 5e-3),
    "wordlstm-captions": Recipe("WordLSTM", "captions", 3, 16, 6e-3),
    "lenet300-mnist": Recipe("lenet300", "mnist", 20, 128, 2e-3),
    "lenet5-mnist": Recipe("lenet5", "mnist", 4, 128, 2e-3),
    "luong": Recipe("luong", "multi30k", 6, 64, 8e-3),
    "rnnsearch": Recipe("rnnsearch", "multi30k", 6, 64, 5e-3),
}
BUDGETS = {  # of the small workloads, with no retraining
    "lenet300-fashion": "accuracy:1pt",
    "lenet5-fashion": "accuracy:1pt",
    "resnet14-fashion": "accuracy:1pt",
    "wordlstm-captions": "perplexity:5%",
}


class Workload(ABC):
    def __init__(self, name: str, folder: Path, cache: Path) -> None:
        self.name, self.recipe, self.folder, self.cache = name, RECIPES[name], folder, cache
        cache.mkdir(parents=True, exist_ok=True)

    @property
    def weights(self) -> Path:
        """The workloads folder's own, or else where `benchmarks.train` leaves them."""
        given = self.folder / "models" / f"{self.name}.safetensors"
        return given if given.exists() else self.cache / given.name

    def dense(self) -> nn.Module:
        model = self.build()
        model.load_state_dict(load_file(self.weights))
        return model

    @abstractmethod
    def build(self) -> nn.Module:
        """Untrained."""

    @abstractmethod
    def flags(self) -> list[str]:
        """Of `evoprune run`: the model, its weights and its data."""

    @abstractmethod
    def epoch(self) -> Iterator[Batch]:
        """The train file, shuffled by torch's random state."""

    @abstractmethod
    def score(self, model: nn.Module, split: str) -> dict[str, float]:
        """Accuracy in percent and perplexity, or BLEU."""


class Arrays(Workload):
    @cached_property
    def _files(self) -> dict[str, Path]:
        return array_files(self.folder, self.cache, self.recipe.data)

    @cached_property
    def _arrays(self) -> dict[str, list[Tensor]]:
        return {split: [torch.from_numpy(np.load(path)[key]) for key in "xy"] for split, path in self._files.items()}

    def build(self) -> nn.Module:
        return getattr(nets, self.recipe.architecture)()

    def flags(self) -> list[str]:
        files = {"data": self._files["valid"], "train": self._files["train"], "test": self._files["test"]}
        job = {"model": f"{nets.__file__}:{self.recipe.architecture}", "weights": self.weights, **files}
        return [f"--{field}={value}" for field, value in job.items()]

    def epoch(self) -> Iterator[Batch]:
        x, y = self._arrays["train"]
        return (((x[rows],), y[rows]) for rows in torch.randperm(len(x)).split(self.recipe.batch_size))

    def score(self, model: nn.Module, split: str) -> dict[str, float]:
        return score_arrays(model, *self._arrays[split])


class Translation(Workload):
    @cached_property
    def _corpus(self) -> translation.Corpus:
        return translation.Corpus.read(self.folder)

    @cached_property
    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return self._corpus.pairs("train")

    def build(self) -> nn.Module:
        return translation.initialised(self._corpus.model(self.recipe.architecture))

    def flags(self) -> list[str]:
        corpus = self._corpus
        files = {"data": corpus.files("valid"), "train": corpus.files("train"), "test": corpus.files("test")}
        files |= {"vocabulary": corpus.write_vocabularies(self.cache), "weights": [self.weights]}
        named = [f"--{field}={path}" for field, paths in files.items() for path in paths]
        return [f"--model=builtin:{self.recipe.architecture}", *named]

    def epoch(self) -> Iterator[Batch]:
        return translation.epoch(self._pairs, self.recipe.batch_size)

    def score(self, model: nn.Module, split: str) -> dict[str, float]:
        assert isinstance(model, Translator)
        return {"bleu": self._corpus.bleu(model, split)}


def open_workload(name: str, folder: Path, cache: Path) -> Workload:
    return (Translation if RECIPES[name].data == "multi30k" else Arrays)(name, folder, cache)


@torch.no_grad()
def score_arrays(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, float]:
    """Accuracy in percent, and perplexity."""
    logits, y = torch.cat([model.eval()(part).flatten(0, -2) for part in x.split(200)]), y.flatten()
    accuracy = 100 * float((logits.argmax(1) == y).double().mean())
    return {"accuracy": accuracy, "perplexity": math.exp(nn.functional.cross_entropy(logits, y))}


def lost(budget: str, dense: dict[str, float], pruned: dict[str, float]) -> float:
    """In the budget's own unit: points of accuracy or BLEU, or percent of perplexity."""
    metric = budget.partition(":")[0]
    return 100 * (pruned[metric] / dense[metric] - 1) if budget.endswith("%") else dense[metric] - pruned[metric]
