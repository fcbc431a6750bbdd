"""report.json. docs/outputs.md describes its fields."""

import json
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pruning.evaluation.candidates import Candidate
from pruning.evaluation.clock import Clock
from pruning.evaluation.rungs import Rung
from pruning.evaluation.workload import Split
from pruning.events import plain
from pruning.export.names import MODEL, PACKED, REPORT
from pruning.job.check import Checked
from pruning.metrics.bounds import Loss
from pruning.metrics.catalog import LABEL, PREDICTION
from pruning.metrics.classes import class_counts, class_figures
from pruning.metrics.scores import Scores
from pruning.models.checkpoints import State
from pruning.retraining.history import Round
from pruning.search.loop import Found
from pruning.spec.job import JobSpec
from pruning.verification.verify import Trial, Verified

REPORT_FORMAT = 1


@dataclass(frozen=True)
class Pruning:
    """What the search, the rounds and verification came to."""

    found: Found  # on the dense model
    verified: Verified
    generations: int  # this and the next two: over all rounds
    evaluations: int
    search_seconds: float
    rounds: list[Round] = field(default_factory=list)
    epochs: float = 0.0  # of all training, the ladder's too


@dataclass(frozen=True)
class Outcome:
    spec: JobSpec
    fingerprint: str
    checked: Checked
    pruning: Pruning
    state: State  # as read back from the packed file
    dense: dict[Split, Scores]
    pruned: dict[Split, Scores]  # of the reloaded model
    latency: dict[str, Any]
    onnx: dict[str, Any] | None
    devices: list[str]
    clock: Clock
    notes: list[str]
    history: list[dict[str, Any]]


def write_report(outcome: Outcome, folder: Path) -> dict[str, Any]:
    report = plain(_Report(outcome, folder).build())
    (folder / REPORT).write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return report


class _Report:
    def __init__(self, outcome: Outcome, folder: Path) -> None:
        self._outcome, self._folder = outcome, folder
        self._workload = outcome.checked.workload
        self._parameters = outcome.checked.dense_size["parameters"]
        self._found, self._verified = outcome.pruning.found, outcome.pruning.verified

    def build(self) -> dict[str, Any]:
        outcome, workload, verified = self._outcome, self._workload, self._verified
        return {
            "format": REPORT_FORMAT,
            "verdict": self._verdict(),
            "spec": self._spec(),
            "metrics": {split: self._metrics(split) for split in outcome.dense},
            "classes": self._classes(),
            "size": self._size(),
            "latency": outcome.latency | {"table": workload.structure.timings()},
            "onnx": outcome.onnx,
            "groups": self._groups(),
            "trunk": self._rates(verified.chosen and verified.chosen.rung.trunk),
            "skipped": [{"name": name, "reason": reason} for name, reason in outcome.checked.skipped.items()],
            "baselines": self._baselines(),
            "frontier": self._frontier(),
            "rounds": [self._round(each) for each in outcome.pruning.rounds],
            "epochs_trained": outcome.pruning.epochs,
            "ladder": [self._trial(trial) for trial in verified.trials],
            "search": {
                "rates_from": verified.origin,
                "dense_cost": workload.structure.space(workload, outcome.spec).dense_cost,
                "generations": outcome.pruning.generations,
                "evaluations": outcome.pruning.evaluations,
                "seconds": outcome.pruning.search_seconds,
                "calibration_examples": len(workload.splits["calibration"]),
                "probe_examples": len(workload.splits["probe"]),
                "history": outcome.history,
            },
            "seconds": outcome.clock.elapsed(),
            "time_limit_reached": outcome.clock.intervened,
            "warnings": outcome.notes,
            "notes": self._notes(),
            "checkpoint": workload.dense.checkpoint,
            "transformers_class": outcome.checked.transformers_class if workload.dense.by_keywords else None,
            "devices": outcome.devices,
            "versions": {"python": platform.python_version()}
            | {name: version(name) for name in ("evoprune", "torch", "numpy", "safetensors")},
            "inputs": {field: {"sha256": digest} for field, digest in outcome.checked.hashes.items()},
            "fingerprint": outcome.fingerprint,
        }

    def _verdict(self) -> str:
        chosen = self._verified.chosen
        return "unchanged" if chosen is None else "verified" if chosen.spent <= 1 else "measured"

    def _spec(self) -> dict[str, Any]:
        spec, found, effort = self._outcome.spec, self._found, self._workload.effort
        retraining = {}
        for last in self._outcome.pruning.rounds[-1:]:
            training = last.training
            retraining = {
                "optimizer": training.optimizer,
                "clip_norm": training.clip_norm,
                "train_batch_size": training.batch_size,
            }
        return (
            vars(spec)
            | retraining
            | {
                "name": spec.label,
                "task": self._workload.task.name,
                "method": spec.method if effort.calibrates else "magnitude",
                "distill_steps": effort.distill_steps,
                "generations": found.generations if spec.search == "classic" else spec.generations,
                "step_size": found.step_size,
                "bounds": spec.rate_bounds,
                "workers": len(self._outcome.devices),
            }
        )

    def _values(self, scores: Scores) -> dict[str, float]:
        return {name: metric.value(scores) for name, metric in self._workload.observed(scores).items()}

    def _metrics(self, split: Split) -> dict[str, Any]:
        dense, pruned, confidence = (
            self._outcome.dense[split],
            self._outcome.pruned[split],
            self._outcome.spec.confidence,
        )
        losses = {}
        for name, metric in self._workload.metrics.items():
            loss = Loss.between(metric, dense, pruned)
            losses[name] = {"estimate": loss.estimate, "interval": loss.interval()}
            if confidence and split == "holdout":
                losses[name]["bound"] = loss.upper(confidence)
        return {
            "examples": len(dense.counts),
            "dense": self._values(dense),
            "pruned": self._values(pruned),
            "lost": losses,
        }

    def _classes(self) -> list[dict[str, Any]]:
        """On the held-out half."""
        if (classes := self._outcome.checked.classes) is None:
            return []
        counts = {}
        for side, scores in (("dense", self._outcome.dense), ("pruned", self._outcome.pruned)):
            y, predicted = (scores["holdout"].sums[key].astype(int) for key in (LABEL, PREDICTION))
            counts[side] = class_counts(y, predicted, len(classes.names))
        figures = {side: class_figures(each) for side, each in counts.items()}
        return [
            {"name": name, "index": index, "examples": int(counts["dense"][0, index])}
            | {side: {key: float(values[index]) for key, values in each.items()} for side, each in figures.items()}
            for index, name in enumerate(classes.names)
            if counts["dense"][0, index]
        ]

    def _nonzero(self, state: State) -> int:
        return sum(int(state[name].count_nonzero()) for name in self._outcome.checked.parameters)

    def _size(self) -> dict[str, Any]:
        outcome, dense = self._outcome, self._workload.dense
        copies = sum(dense.state[name].nbytes for _, *aliases in dense.tied for name in aliases)
        copies *= not dense.by_keywords  # Such a model's file has them once.
        once = [names[:1] if dense.by_keywords else names for names in dense.tied]
        cut = sum(dense.state[name].nbytes - outcome.state[name].nbytes for names in once for name in names)
        sizes = {}
        for side, state, size_bytes in (
            ("dense", dense.state, (self._folder / MODEL).stat().st_size + cut - copies),
            ("pruned", outcome.state, (self._folder / PACKED).stat().st_size),
        ):
            weights = [weight.holding(state[weight.name]) for weight in self._workload.weights]
            macs = (
                outcome.checked.dense_size["macs"]
                - sum(w.macs for w in self._workload.weights)
                + sum(w.macs for w in weights)
            )
            sizes[side] = {
                "parameters": sum(state[name].numel() for name in outcome.checked.parameters),
                "nonzero": self._nonzero(state),
                "bytes": size_bytes,
                "macs": round(macs),
                "nonzero_macs": round(macs - sum(w.macs * (1 - w.nonzero / w.size) for w in weights)),
                "latency_ms": outcome.latency[f"{side}_ms"]["median"],
            }
        nonzero = self._nonzero(outcome.state)
        prunable = sum(weight.size for weight in self._workload.weights)
        return sizes | {
            "compression": self._parameters / nonzero,
            "sparsity": 1 - nonzero / self._parameters,
            "prunable": {"parameters": prunable, "nonzero": sum(weight.nonzero for weight in weights)},
        }

    def _groups(self) -> list[dict[str, Any]]:
        workload, state = self._workload, self._outcome.state
        return [
            {"name": group.name, "rate": 1 - each["kept"] / each["size"], **each}
            | {"nonzero": sum(int(state[name].count_nonzero()) for name in each["weights"])}
            for group, each in zip(workload.groups, workload.structure.figures(workload, state), strict=True)
        ]

    def _point(self, rung: Rung) -> dict[str, Any]:
        return {
            "nonzero": rung.nonzero,
            "compression": self._parameters / max(rung.nonzero, 1),
            "cost": rung.candidate.cost,
            "search": self._values(rung.search),
            "divergence": rung.guide.divergence,
            "rates": self._rates(rung.candidate),
            "trunk": self._rates(rung.trunk),
        }

    def _rates(self, candidate: Candidate | None) -> dict[str, float] | None:
        return candidate and dict(zip((each.name for each in self._workload.groups), candidate.rates, strict=True))

    def _frontier(self) -> list[dict[str, Any]]:
        rounds = self._outcome.pruning.rounds
        labels = {each.rung.path: {"round": each.number, "status": each.status} for each in rounds}
        rungs = {rung.path: rung for rung in [*self._verified.frontier, *(each.rung for each in rounds)]}
        ordered = sorted(rungs.values(), key=lambda rung: -rung.candidate.cost)
        return [self._point(rung) | labels.get(rung.path, {}) for rung in ordered]

    def _round(self, each: Round) -> dict[str, Any]:
        chosen = self._verified.chosen
        return {
            "round": each.number,
            "status": each.status,
            "returned": chosen is not None and chosen.rung.path == each.rung.path,
            **self._point(each.rung),
            "budget_spent": each.spent,
            "rates_from": each.origin,
            "epochs": each.rung.epochs,
            "used_labels": each.training.labelled,
        }

    def _trial(self, trial: Trial) -> dict[str, Any]:
        point = self._point(trial.rung)
        tested = {key: point[key] for key in ("nonzero", "compression", "cost", "search")} | {
            "holdout": self._values(trial.holdout)
        }
        if not self._outcome.spec.budget:
            return tested
        return tested | {"budget_spent": trial.spent, "within_budget": trial.spent <= 1}

    def _baselines(self) -> list[dict[str, Any]]:
        """The best rule first, finished like the result and as small. The others only as the search compared them."""
        found, rule = self._found, self._verified.rule
        names = sorted(found.rule_divergences, key=found.rule_divergences.__getitem__) or filter(None, [found.rule])
        rows = [
            {"name": name, "best": name == found.rule, "probe_divergence": found.rule_divergences.get(name)}
            for name in names
        ]
        return [row | self._point(rule.rung) | self._trial(rule) if rule and row["best"] else row for row in rows]

    def _notes(self) -> list[str]:
        spec, chosen = self._outcome.spec, self._verified.chosen
        narrower = bool(chosen) and self._workload.structure.reshapes
        sparse = bool(chosen) and not narrower
        notes = {
            "Nothing could be pruned within the budget, so the weights are the input's. A wider budget or more data "
            "may help.": chosen is None,
            "The budget holds for the held-out estimate, so the true loss may be somewhat over it. Set confidence to "
            "hold a bound within it.": self._verdict() == "verified" and not spec.confidence,
            "The bound does not allow for rates that were chosen by these held-out scores. If they were, rely on test "
            "data.": bool(spec.rates and spec.confidence),
            "Zeros make the packed file smaller. They do not make the model faster on ordinary hardware.": sparse,
            f"{spec.structure} saves time only in kernels that are made for it, and none of those was timed.": sparse
            and spec.structure != "weights",
            "No clear speed-up was measured. minimize: latency searches for one.": narrower
            and not self._outcome.latency["faster"]
            and spec.minimize != "latency",
            "The config does not state the new shapes, so from_pretrained cannot open model/. Use load.py, or run the "
            "job with uniform_widths.": narrower and self._workload.dense.by_keywords and not spec.uniform_widths,
            "The time limit cut the work short: more time may prune further, and the same seed may give another "
            "answer.": self._outcome.clock.intervened,
        }
        return [note for note, applies in notes.items() if applies]
