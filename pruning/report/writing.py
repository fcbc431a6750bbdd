"""report.json. docs/outputs.md describes its fields."""

import json
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.export.artifacts import PACKED, PAGE, REPORT
from evoprune.pruning.export.weight_files import dense_bytes
from evoprune.pruning.report.budgets import as_shown
from evoprune.pruning.report.outcome import PLAIN_INT8, Outcome
from evoprune.pruning.report.page import write_page
from evoprune.pruning.runtime.events import plain
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.search.rounds import Round
from evoprune.pruning.spec.metrics import COSINE, LABEL, PREDICTION
from evoprune.pruning.tasks.budgets import ESTIMATE, BudgetCheck, Loss
from evoprune.pruning.tasks.scores import class_counts, class_figures
from evoprune.pruning.training.checkpoints import Checkpoint
from evoprune.pruning.verification.comparison import budget_rows
from evoprune.pruning.verification.held_out import Trial

REPORT_FORMAT = 1
Json = dict[str, Any]


def write_report(outcome: Outcome, folder: Path) -> Json:
    """And report.html beside it."""
    report = plain(_report(outcome, folder))
    (folder / REPORT).write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    write_page(report, folder / PAGE)
    return report


def _report(outcome: Outcome, folder: Path) -> Json:
    workload, searched, selection, delivery = outcome.workload, outcome.searched, outcome.selection, outcome.delivery
    confidence = outcome.spec.confidence if selection.chosen else ESTIMATE  # The input's own weights need no bound.
    check = BudgetCheck(workload.budgets, workload.metrics, delivery.dense["holdout"], confidence)
    libraries = {name: version(name) for name in ("evoprune", "torch", "numpy", "safetensors")}
    return {
        "format": REPORT_FORMAT,
        "verdict": _verdict(outcome),
        "budgets": _budgets(outcome, check),
        "spec": _spec(outcome),
        "metrics": {split: _metrics(outcome, split) for split in delivery.dense},
        "classes": _classes(outcome),
        "size": _size(outcome, folder),
        "latency": delivery.latency | {"table": outcome.compression.latency_table},
        "comparison": delivery.comparison,
        "onnx": delivery.onnx,
        "groups": _groups(outcome),
        "trunk": _trunk(outcome, selection.chosen.checkpoint) if selection.chosen else None,
        "recovery": _recovery(outcome),
        "skipped": _skipped(outcome),
        "baselines": _baselines(outcome),
        "frontier": _frontier(outcome),
        "rounds": [_round(outcome, each) for each in searched.rounds],
        "epochs_trained": searched.epochs + selection.epochs,
        "ladder": [_trial(outcome, trial) for trial in selection.trials],
        "search": {
            "rates_from": selection.origin,
            "dense_cost": dense_bytes(workload.dense, folder)
            if delivery.file_bytes
            else outcome.compression.dense_cost,
            "generations": searched.generations,
            "evaluations": searched.evaluations + selection.built,
            "seconds": searched.seconds,
            "calibration_examples": len(workload.splits["calibration"]),
            "probe_examples": len(workload.splits["probe"]),
            "history": outcome.history,
        },
        "plan": asdict(workload.plan),
        "seconds": outcome.clock.elapsed(),
        "time_limit_reached": outcome.clock.intervened,
        "warnings": outcome.warnings,
        "notes": [*_notes(outcome), *_limiting_outputs(outcome, check), *_other_domains(outcome)],
        "checkpoint": workload.dense.checkpoint,
        "revision": workload.dense.revision,
        "transformers_class": outcome.facts.transformers_class if delivery.opens_with_transformers else None,
        "opens_narrow": delivery.opens_narrow,
        "devices": outcome.devices,
        "usage": outcome.usage,
        "versions": {"python": platform.python_version(), **libraries},
        "inputs": {field: {"sha256": digest} for field, digest in outcome.hashes.items()},
        "fingerprint": outcome.fingerprint,
    }


def _verdict(outcome: Outcome) -> str:
    chosen = outcome.selection.chosen
    if chosen is None:
        return "unchanged"
    return "verified" if chosen.spent <= 1 else "measured"


def _budgets(outcome: Outcome, check: BudgetCheck) -> list[Json]:
    rows, chosen = budget_rows(check, outcome.delivery.pruned["holdout"]), outcome.selection.chosen
    for miss in chosen.misses if chosen else ():
        row = rows[check.budgets.index(miss.budget)]
        if miss.on != "holdout":
            bound = miss.use.bound if check.confidence > ESTIMATE else None
            row["missed_elsewhere"] = {
                "on": miss.on,
                "allowed": miss.use.allowed,
                "used": miss.use.used,
                "bound": bound,
            }
    return rows


def _spec(outcome: Outcome) -> Json:
    spec, found, plan = outcome.spec, outcome.searched.found, outcome.workload.plan
    filled: Json = {
        "method": spec.method if plan.calibrates else "magnitude",
        "distill_steps": plan.distill_steps,
        "population": plan.population,
        "latency_threads": plan.latency_threads,
        "generations": found.generations if spec.search == "classic" else spec.generations,
        "step_size": found.step_size,
        "bounds": spec.rate_bounds,
        "workers": len(outcome.devices),
    }
    if outcome.searched.rounds:
        settings = outcome.searched.rounds[-1].settings
        filled.update(optimizer=settings.optimizer, clip_norm=settings.clip_norm, train_batch_size=settings.batch_size)
    return dict(spec) | outcome.settled | filled


def _metrics(outcome: Outcome, split: Split) -> Json:
    dense, pruned, workload = outcome.delivery.dense[split], outcome.delivery.pruned[split], outcome.workload
    losses: Json = {}
    for name in workload.values(pruned):  # In onnxruntime, text is decoded only if a budget needs that.
        metric = workload.metrics[name]
        loss = Loss.between(metric, dense, pruned)
        losses[name] = {"estimate": loss.estimate, "interval": loss.interval()}
        if split == "holdout" and outcome.spec.budget:
            losses[name]["bound"] = loss.upper(outcome.spec.confidence)
    return {
        "examples": len(dense.counts),
        "dense": workload.values(dense),
        "pruned": workload.values(pruned),
        "lost": losses,
    }


def _classes(outcome: Outcome) -> list[Json]:
    """On the held-out data."""
    classes, counts = outcome.facts.classes, {}
    if classes is None or LABEL not in outcome.delivery.dense["holdout"].sums:
        return []
    for side, scores in (("dense", outcome.delivery.dense), ("pruned", outcome.delivery.pruned)):
        y, predicted = (scores["holdout"].sums[key].astype(int) for key in (LABEL, PREDICTION))
        counts[side] = class_counts(y, predicted, len(classes.names))
    figures = {side: class_figures(each) for side, each in counts.items()}
    return [
        {"name": name, "index": index, "examples": int(counts["dense"][0, index])}
        | {side: {key: float(values[index]) for key, values in each.items()} for side, each in figures.items()}
        for index, name in enumerate(classes.names)
        if counts["dense"][0, index]
    ]


def _size(outcome: Outcome, folder: Path) -> Json:
    dense, facts, dense_weights = outcome.workload.dense, outcome.facts, outcome.compression.weights
    other_macs = facts.dense_size["macs"] - sum(weight.macs for weight in dense_weights)
    sizes: Json = {}
    for side, state, size_bytes in (
        ("dense", dense.state, dense_bytes(dense, folder)),
        ("pruned", outcome.delivery.model.state, (folder / PACKED).stat().st_size),
    ):
        weights = [weight.holding(state[weight.name]) for weight in dense_weights]
        sizes[side] = {
            "parameters": sum(state[name].numel() for name in facts.parameters),
            "nonzero": sum(int(state[name].count_nonzero()) for name in facts.parameters),
            "bytes": size_bytes,
            "macs": round(other_macs + sum(weight.macs for weight in weights)),
            "nonzero_macs": round(
                other_macs + sum(weight.macs * weight.nonzero / max(weight.size, 1) for weight in weights)
            ),
            "latency_ms": outcome.delivery.latency[f"{side}_ms"]["median"],
        }
        if outcome.delivery.comparison and outcome.spec.minimized != "bytes":  # Under runtime: onnx, model.onnx counts.
            sizes[side]["bytes"] = outcome.delivery.comparison[side]["bytes"]
    parameters, nonzero = facts.dense_size["parameters"], sizes["pruned"]["nonzero"]
    return sizes | {
        "compression": parameters / nonzero,
        "sparsity": 1 - nonzero / parameters,
        "prunable": {
            "parameters": sum(weight.size for weight in dense_weights),
            "nonzero": sum(weight.nonzero for weight in weights),
        },
    }


def _groups(outcome: Outcome) -> list[Json]:
    model = outcome.delivery.model
    recipe = _as_served(outcome, outcome.compression.measure(model.changed | model.state))
    # The widths inside a block that was removed have gone with it. Their rates stay, so that they build it again.
    gone = [not any(model.state[name].numel() for name in each.weights) for each in outcome.compression.decisions]
    return [
        {
            "name": decision.name,
            "rate": rate,
            "size": decision.size,
            "kept": 0 if is_gone else kept,
            "unit": decision.unit,
            "weights": decision.weights,
            "nonzero": sum(int(model.state[name].count_nonzero()) for name in decision.weights),
        }
        for decision, kept, rate, is_gone in zip(
            outcome.compression.decisions, recipe.options, recipe.rates, gone, strict=True
        )
    ]


def _as_served(outcome: Outcome, recipe: Recipe) -> Recipe:
    """A layer whose weights were rounded for speed may yet be float in model.onnx."""
    if outcome.spec.minimized != "latency" or outcome.spec.runtime != "onnx" or not outcome.delivery.comparison:
        return recipe
    in_int8 = set(outcome.delivery.comparison["pruned"]["int8_layers"])
    pairs = zip(outcome.compression.decisions, recipe.options, strict=True)
    options = (each.size if each.is_precision and in_int8.isdisjoint(each.weights) else kept for each, kept in pairs)
    return outcome.compression.recipe(tuple(options))


def _skipped(outcome: Outcome) -> list[Json]:
    rows: list[Json] = [{"name": name, "reason": reason} for name, reason in outcome.compression.skipped.items()]
    shares = outcome.delivery.time_shares
    for row in rows if shares else ():
        weight = row["name"].removesuffix(" (outputs)")
        row.update(time_share=shares["dense"].get(weight, 0.0), result_time_share=shares["pruned"].get(weight, 0.0))
    return rows


def _rates(outcome: Outcome, recipe: Recipe | None) -> dict[str, float] | None:
    names = (decision.name for decision in outcome.compression.decisions)
    return dict(zip(names, recipe.rates, strict=True)) if recipe else None


def _trunk(outcome: Outcome, checkpoint: Checkpoint) -> Json | None:
    """With its rates, all that it takes to build it again."""
    if checkpoint.effort is None:
        return _rates(outcome, checkpoint.parent)
    return {"effort": checkpoint.effort, "checkpoints": [_rates(outcome, each.recipe) for each in checkpoint.ancestors]}


def _recovery(outcome: Outcome) -> Json | None:
    recovered, chosen = outcome.selection.recovered, outcome.selection.chosen
    if recovered is None or chosen is None:
        return None
    sides = {"before": recovered.before, "after": chosen.checkpoint.search}
    return {"effort": chosen.checkpoint.effort, "rounds": recovered.rounds, "steps": recovered.steps} | {
        side: outcome.workload.values(scores) | {"divergence": scores.divergence} for side, scores in sides.items()
    }


def _point(outcome: Outcome, checkpoint: Checkpoint) -> Json:
    return {
        "nonzero": checkpoint.nonzero,
        "compression": outcome.facts.dense_size["parameters"] / max(checkpoint.nonzero, 1),
        "cost": outcome.delivery.file_bytes.get(checkpoint.path, checkpoint.recipe.cost),
        "search": outcome.workload.values(checkpoint.search),
        "divergence": checkpoint.validation.divergence,
        "rates": _rates(outcome, checkpoint.recipe),
        "trunk": _trunk(outcome, checkpoint),
    }


def _frontier(outcome: Outcome) -> list[Json]:
    rounds = outcome.searched.rounds
    labels = {each.checkpoint.path: {"round": each.number, "status": each.status} for each in rounds}
    checkpoints = {each.path: each for each in [*outcome.selection.frontier, *(each.checkpoint for each in rounds)]}
    ordered = sorted(checkpoints.values(), key=lambda checkpoint: -checkpoint.recipe.cost)
    points = [_point(outcome, checkpoint) | labels.get(checkpoint.path, {}) for checkpoint in ordered]
    return sorted(points, key=lambda point: -point["cost"])


def _round(outcome: Outcome, each: Round) -> Json:
    chosen = outcome.selection.chosen
    return {
        "round": each.number,
        "status": each.status,
        "returned": chosen is not None and chosen.checkpoint.path == each.checkpoint.path,
        **_point(outcome, each.checkpoint),
        "budget_spent": each.spent,
        "rates_from": each.origin,
        "epochs": each.checkpoint.epochs,
        "used_labels": each.settings.uses_labels,
    }


def _trial(outcome: Outcome, trial: Trial) -> Json:
    point = _point(outcome, trial.checkpoint)
    row = {key: point[key] for key in ("nonzero", "compression", "cost", "search")}
    row["holdout"] = outcome.workload.values(trial.holdout)
    if outcome.spec.budget:
        row.update(budget_spent=trial.spent, within_budget=trial.spent <= 1)
        row["missed"] = [str(as_shown(each.budget)) for each in trial.misses]
    return row


def _baselines(outcome: Outcome) -> list[Json]:
    """The best rule first, finished like the result and as small. The others only as the search compared them."""
    found, built, rows = outcome.searched.found, outcome.selection.rule, []
    for name in found.rule_divergences or filter(None, [found.rule]):
        rows.append({"name": name, "best": name == found.rule, "probe_divergence": found.rule_divergences.get(name)})
        if built and name == found.rule:
            rows[-1] |= _point(outcome, built.checkpoint) | _trial(outcome, built)
    return rows


def _notes(outcome: Outcome) -> list[str]:
    """On reading the result."""
    spec, delivery, notes = outcome.spec, outcome.delivery, []
    holds_a_bound = bool(spec.budget) and spec.confidence > ESTIMATE
    if outcome.selection.chosen is None and spec.target:
        notes.append("The dense model already meets the target, so the weights are the input's.")
    elif outcome.selection.chosen is None and any(trial.spent <= 1 for trial in outcome.selection.trials):
        notes.append("What was within the budget ran slower than the dense model, so the weights are the input's.")
    elif outcome.selection.chosen is None:
        notes.append(
            "Nothing could be pruned within the budget, so the weights are the input's. A wider budget or more data "
            "may help."
        )
    elif outcome.selection.origin == PLAIN_INT8:
        notes.append(
            "No pruned model within the budget was faster than plain int8, so model.onnx is that, and the other files "
            "hold the input's weights. A wider budget, more effort or more data may help."
        )
    elif outcome.compression.changes_shapes or spec.minimized == "latency":
        if not delivery.latency["faster"] and spec.minimized != "latency":
            notes.append("No clear speed-up was measured. minimize: latency searches for one.")
        if delivery.opens_with_transformers and not delivery.opens_narrow:
            notes.append(
                "The config cannot state the new shapes, so from_pretrained gives zeros for the removed units, and not "
                "the speed-up. Use load.py, or run the job with uniform_widths."
            )
    else:
        saving = "Zeros and fewer bits" if outcome.compression.quantization and spec.runtime == "torch" else "Zeros"
        notes.append(f"{saving} make the packed file smaller. They do not make the model faster on ordinary hardware.")
        if any(":" in structure for structure in spec.structures):
            notes.append(f"{spec.structure} saves time only in kernels that are made for it, and none was timed.")
    if spec.runtime == "onnx" and outcome.selection.chosen and delivery.comparison:
        in_int8 = delivery.comparison["pruned"]["int8_layers"]
        if outcome.compression.quantization and not in_int8:
            notes.append("model.onnx is all float: int8 was no faster here, lost too much, or fits none of its layers.")
        if spec.minimized == "bytes" and not outcome.compression.changes_shapes:
            notes.append(
                "model.onnx stores every weight in at least a byte, zeros too. To shrink that file and not only the "
                "packed one, give structure: blocks,channels and bits: 8."
            )
    if _verdict(outcome) == "verified" and not holds_a_bound:
        notes.append(
            "At a confidence of 0.5 only the held-out estimate is within budget, so the true loss is over it about as "
            "often as not."
        )
    if spec.rates and holds_a_bound:
        notes.append(
            "The bound does not allow for rates that were chosen by these held-out scores. If they were, rely on test "
            "data."
        )
    if outcome.clock.intervened:
        notes.append(
            "The time limit cut the work short: more time may prune further, and the same seed may give another answer."
        )
    return notes


def _other_domains(outcome: Outcome) -> list[str]:
    """A model that was distilled on one kind of input keeps the others less well."""
    workload, scores = outcome.workload, outcome.delivery.pruned
    if not (workload.compares and outcome.selection.chosen):
        return []
    advice = "Put every kind that you serve into data, and give another as test to measure it."
    if "other_text" not in scores:
        return [f"The figures are for inputs like those in data, and other kinds may lose much more. {advice}"]
    own, other = (scores[split].value(workload.metrics[COSINE]) for split in ("holdout", "other_text"))
    return [f"The mean cosine is {own:.3f} on text like that in data, and {other:.3f} on general English. {advice}"]


def _limiting_outputs(outcome: Outcome, check: BudgetCheck) -> list[str]:
    """A note if the largest checkpoint that missed did so only by limits that the user never wrote down."""
    misses = [trial for trial in outcome.selection.trials if trial.spent > 1]
    if not misses:
        return []
    largest = max(misses, key=lambda trial: trial.checkpoint.recipe.cost)
    missed = [use.metric for use in check.uses(largest.holdout) if use.spent > 1]
    if not missed or any(budget.metric in missed for budget in outcome.spec.budgets):
        return []
    return [
        f"What stopped the pruning was not the budget but {' and '.join(missed)}. To prune further, raise "
        "max_output_error, or name outputs that do not matter in ignore_outputs."
    ]
