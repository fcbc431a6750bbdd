"""report.json. docs/outputs.md describes its fields."""

import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from evoprune.pruning.export.artifacts import PACKED, REPORT
from evoprune.pruning.export.model_folder import dense_bytes
from evoprune.pruning.job.outcome import Outcome
from evoprune.pruning.job.points import Points
from evoprune.pruning.runtime.events import plain
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.metrics import LABEL, PREDICTION
from evoprune.pruning.tasks.budgets import Loss
from evoprune.pruning.tasks.class_metrics import class_counts, class_figures

REPORT_FORMAT = 1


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
        outcome, workload, verified, points = self._outcome, self._workload, self._verified, Points(self._outcome)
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
            "trunk": points.rates(verified.chosen.rung.trunk if verified.chosen else None),
            "skipped": [{"name": name, "reason": reason} for name, reason in outcome.checked.skipped.items()],
            "baselines": points.baselines(),
            "frontier": points.frontier(),
            "rounds": [points.round(each) for each in outcome.pruning.rounds],
            "epochs_trained": outcome.pruning.epochs,
            "ladder": [points.trial(trial) for trial in verified.trials],
            "search": {
                "rates_from": verified.origin,
                "dense_cost": outcome.dense_cost,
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
            "dense": self._workload.values(dense),
            "pruned": self._workload.values(pruned),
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

    def _size(self) -> dict[str, Any]:
        outcome, dense = self._outcome, self._workload.dense
        sizes, dense_size, dense_weights = {}, outcome.checked.dense_size, self._workload.weights
        pruned_weights = [weight.holding(outcome.state[weight.name]) for weight in dense_weights]
        nonzero = sum(int(outcome.state[name].count_nonzero()) for name in outcome.checked.parameters)
        packed_bytes = (self._folder / PACKED).stat().st_size
        for side, state, weights, count, size_bytes in (
            ("dense", dense.state, dense_weights, dense_size["nonzero"], dense_bytes(dense, self._folder)),
            ("pruned", outcome.state, pruned_weights, nonzero, packed_bytes),
        ):
            macs = dense_size["macs"] - sum(w.macs for w in dense_weights) + sum(w.macs for w in weights)
            sizes[side] = {
                "parameters": sum(state[name].numel() for name in outcome.checked.parameters),
                "nonzero": count,
                "bytes": size_bytes,
                "macs": round(macs),
                "nonzero_macs": round(macs - sum(w.macs * (1 - w.nonzero / w.size) for w in weights)),
                "latency_ms": outcome.latency[f"{side}_ms"]["median"],
            }
        prunable = sum(weight.size for weight in dense_weights)
        return sizes | {
            "compression": self._parameters / nonzero,
            "sparsity": 1 - nonzero / self._parameters,
            "prunable": {"parameters": prunable, "nonzero": sum(weight.nonzero for weight in pruned_weights)},
        }

    def _groups(self) -> list[dict[str, Any]]:
        workload, state = self._workload, self._outcome.state
        return [
            {"name": group.name, "rate": 1 - each["kept"] / each["size"], **each}
            | {"nonzero": sum(int(state[name].count_nonzero()) for name in each["weights"])}
            for group, each in zip(workload.groups, workload.structure.figures(workload, state), strict=True)
        ]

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
            "The config does not state the new shapes, so model/ has zeros for the removed units. Use load.py, or "
            "run the job with uniform_widths.": narrower
            and self._workload.dense.by_keywords
            and not spec.uniform_widths,
            "The time limit cut the work short: more time may prune further, and the same seed may give another "
            "answer.": self._outcome.clock.intervened,
        }
        return [note for note, applies in notes.items() if applies]
