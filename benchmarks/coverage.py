"""Does the bound hold? python -m benchmarks.coverage

Small models are trained here on generated data, of which there is no end. So each can be pruned on many samples, and
the true loss of each result can be measured. At a confidence of 0.9, at most a tenth should be over budget.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor, nn

import evoprune
from benchmarks.records import Record, RunLog, comma_separated, markdown_table
from benchmarks.workloads import lost, score_arrays
from evoprune.pruning.spec.job import DEFAULT_CONFIDENCE
from evoprune.pruning.spec.quantities import parse_budget

Examples = tuple[Tensor, Tensor]
_JOB_ROWS, _TRAINING_ROWS = 3000, 30_000
_FRESH_ROWS = 200_000  # Their standard error is a tenth of that of a job's held-out rows.
_TRAINING_STEPS, _BATCH_SIZE = 600, 128
_TRAINING_SEED, _FRESH_SEED, _FIRST_JOB_SEED = 1, 2, 3  # Seed 0 draws the classes' centres and the like.
_CLASSES, _FEATURES, _SIDE, _VOCABULARY, _WINDOW = 6, 20, 4, 16, 4
_WRONG_LABELS = 0.1  # the share that is drawn again at random
_COLUMNS = ["model", "budget", "over budget", "chance allows", "mean budget used", "worst", "compression", "unchanged"]


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _with_noise(labels: Tensor, random: torch.Generator) -> Tensor:
    redrawn = torch.rand(len(labels), generator=random) < _WRONG_LABELS
    return torch.randint(_CLASSES, labels.shape, generator=random).where(redrawn, labels)


def clusters(rows: int, random: torch.Generator) -> Examples:
    """Overlapping Gaussians, three for each class, so that no linear model will do."""
    centres = 0.8 * torch.randn(3 * _CLASSES, _FEATURES, generator=_seeded(0))
    cluster = torch.randint(len(centres), (rows,), generator=random)
    return centres[cluster] + torch.randn(rows, _FEATURES, generator=random), _with_noise(cluster % _CLASSES, random)


def stamps(rows: int, random: torch.Generator) -> Examples:
    """Noisy images, each with one of its class's three 3 x 3 patterns at a random place."""
    patterns = 1.5 * torch.randn(3 * _CLASSES, 3, 3, generator=_seeded(0))
    padded = nn.functional.pad(patterns, (0, _SIDE - 3, 0, _SIDE - 3))
    shifts = range(_SIDE - 2)
    placed = torch.stack([padded.roll((down, right), (1, 2)) for down in shifts for right in shifts])
    place, pattern = (torch.randint(count, (rows,), generator=random) for count in placed.shape[:2])
    images = placed[place, pattern] + torch.randn(rows, _SIDE, _SIDE, generator=random)
    return images.unsqueeze(1), _with_noise(pattern % _CLASSES, random)


def sentences(rows: int, random: torch.Generator) -> Examples:
    """Windows of a Markov chain in which each token is drawn by the two before it."""
    by_last, by_second_last = 1.5 * torch.randn(2, _VOCABULARY, _VOCABULARY, generator=_seeded(0))
    tokens = list(torch.randint(_VOCABULARY, (2, rows), generator=random))
    for _ in range(_WINDOW):
        odds = (by_last[tokens[-1]] + by_second_last[tokens[-2]]).softmax(1)
        tokens.append(torch.multinomial(odds, 1, generator=random).squeeze(1))
    text = torch.stack(tokens[1:], 1)
    return text[:, :-1], text[:, 1:]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(_FEATURES, 96), nn.ReLU(), nn.Linear(96, _CLASSES))


def cnn() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 96, 3), nn.ReLU(), nn.MaxPool2d(_SIDE - 2), nn.Flatten(), nn.Linear(96, _CLASSES))


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, 16)
        self.rnn = nn.RNN(16, 32, batch_first=True)
        self.head = nn.Linear(32, _VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.rnn(self.embedding(tokens))[0])


@dataclass(frozen=True)
class Problem:
    build: Callable[[], nn.Module]
    draw: Callable[[int, torch.Generator], Examples]
    budget: str
    structure: str = "weights"

    @cached_property
    def model(self) -> nn.Module:
        torch.manual_seed(0)
        model, (x, y) = self.build(), self.draw(_TRAINING_ROWS, _seeded(_TRAINING_SEED))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=_TRAINING_STEPS)
        for rows in torch.randint(len(x), (_TRAINING_STEPS, _BATCH_SIZE)):
            nn.functional.cross_entropy(model(x[rows]).flatten(0, -2), y[rows].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return model.eval()

    @cached_property
    def _fresh(self) -> Examples:
        return self.draw(_FRESH_ROWS, _seeded(_FRESH_SEED))

    @cached_property
    def _dense_scores(self) -> dict[str, float]:
        return score_arrays(self.model, *self._fresh)

    def prune(self, split: int, confidence: float) -> Record:
        """One job, on examples that no other job has."""
        random, model = _seeded(_FIRST_JOB_SEED + split), self.model
        data = self.draw(_JOB_ROWS, random)
        options: dict[str, Any] = {"structure": self.structure, "seed": split, "workers": 1}
        if split % 2:  # With `train`, a job holds out more of `data`.
            options["train"] = self.draw(_JOB_ROWS, random)
        if confidence != DEFAULT_CONFIDENCE:
            options["confidence"] = confidence
        started = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            result = evoprune.prune(model, data, self.budget, progress=False, **options)
        cpu_seconds = time.process_time() - started
        true_loss = lost(self.budget, self._dense_scores, score_arrays(result.model, *self._fresh))
        return {
            "budget_used": true_loss / parse_budget(self.budget).amount,
            "compression": result.report["size"]["compression"],
            "verdict": result.report["verdict"],
            "stopped_by_budget": not all(trial["within_budget"] for trial in result.report["ladder"]),
            "held_out_rows": result.report["metrics"]["holdout"]["examples"],
            "cpu_seconds": cpu_seconds,
        }


PROBLEMS = {
    "mlp": Problem(mlp, clusters, "accuracy:2pt"),
    "cnn": Problem(cnn, stamps, "accuracy:2pt", structure="channels"),
    "rnn": Problem(LanguageModel, sentences, "perplexity:3%"),
}


def table_row(name: str, runs: list[Record], confidence: float) -> list[str]:
    """A bound that is exactly right exceeds the count that chance allows in at most one benchmark of twenty."""
    used = [run["budget_used"] for run in runs]
    over = sum(each > 1 for each in used)
    return [
        name,
        f"`{PROBLEMS[name].budget}`",
        f"{over} of {len(runs)} ({over / len(runs):.0%})",
        f"{binom.ppf(0.95, len(runs), 1 - confidence):.0f}",
        f"{statistics.mean(used):.0%}",
        f"{max(used):.0%}",
        f"{statistics.median(run['compression'] for run in runs):.1f}x",
        str(sum(run["verdict"] == "unchanged" for run in runs)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=100, help="jobs for each model")
    parser.add_argument("--confidence", type=float, default=DEFAULT_CONFIDENCE)
    parser.add_argument(
        "--models", type=comma_separated(str, PROBLEMS), default=list(PROBLEMS), help=f"default: {','.join(PROBLEMS)}"
    )
    parser.add_argument("--log", type=Path, help="each run is added to this file, and those in it are not repeated")
    options = parser.parse_args()
    if options.splits < 1:
        parser.error("--splits must be 1 or more")
    torch.set_num_threads(1)  # so that the trained models do not depend on the number of cores

    log, rows = RunLog(options.log), []
    for name in options.models:
        runs = []
        for split in range(options.splits):
            settings = {"model": name, "confidence": options.confidence, "split": split}
            runs.append(log.figures(settings, partial(PROBLEMS[name].prune, split, options.confidence)))
        rows.append(table_row(name, runs, options.confidence))
    print(markdown_table(_COLUMNS, rows))


if __name__ == "__main__":
    main()
