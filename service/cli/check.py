"""`evoprune check`"""

import json
from collections import defaultdict
from typing import Annotated, Any

import typer

from evoprune.pruning.report.wording import shown_value
from evoprune.pruning.spec.errors import listing
from evoprune.pruning.spec.metrics import metric_named
from evoprune.service.cli.exits import plain_errors
from evoprune.service.cli.flags import checked_spec, with_spec_flags
from evoprune.service.cli.terminal import console, stdout_to_stderr, text

_OR = {"outputs": "; or agreement:1pt if the outputs are scores of classes, or cosine:0.02abs if they are embeddings"}


@with_spec_flags
def check(
    job_file: Annotated[str | None, typer.Argument(help="A YAML or JSON job spec. Flags override it.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    **flags: Any,
) -> None:
    """Load the model and the data, score the dense model, and say what a job would do. It needs no budget."""
    with plain_errors(as_json):
        spec, has_goal = checked_spec(job_file, flags, needs_goal=False)
        with stdout_to_stderr():
            from evoprune.pruning.job.inputs import Inputs
            from evoprune.pruning.job.preview import preview_job
            from evoprune.workers.devices import grant, local_devices, without_native_jit

            gpu_problems: list[str] = []
            devices = grant(local_devices(gpu_problems.append), spec.workers, spec.population)
            with without_native_jit():
                preview = preview_job(Inputs(spec), devices)
        preview["warnings"] = [*gpu_problems, *preview["warnings"]]
        preview["spec"] |= {} if has_goal else {"target": None}
        if as_json:
            print(json.dumps(preview, indent=2))
        else:
            for heading, line in _lines(preview):
                console().print(text(f"{heading}: ", "yellow" if heading == "Warning" else "bold") + text(line))


def _group(group: dict[str, Any]) -> str:
    return group["name"] if group["unit"] == "weights" else f"{group['name']} ({group['size']:,} {group['unit']})"


def _lines(preview: dict[str, Any]) -> list[tuple[str, str]]:
    spec, examples, estimate = preview["spec"], preview["examples"], preview["estimate"]
    prunable = preview["prunable_parameters"]
    read = [
        f"{name} {json.dumps(spec[name], ensure_ascii=False)}"
        for name in ("text_column", "label_column", "window", "prefix", "max_examples")
        if spec[name]
    ]
    labelled = {name: value for name, value in preview["dense"].items() if not metric_named(name).label_free}
    scores = ", ".join(f"{name} {shown_value(name, value)}" for name, value in labelled.items())
    lines = [
        ("Model", f"{spec['name']}, {spec['task']}, {preview['parameters']:,} parameters"),
        (
            "Data",
            f"{examples['search']:,} examples to search on and {examples['holdout']:,} held out ({', '.join(read)})",
        ),
    ]
    if spec["input_columns"]:
        lines.append(("Input columns", listing(spec["input_columns"], 40)))
    if scores:
        lines.append(("Dense score", f"{scores}, on {examples['scored']:,} examples of the search data"))
    else:
        lines.append(("Labels", "none, so candidates are compared with the dense model's outputs"))
    if classes := preview["classes"]:
        names = [f"{index} = {name}" for index, name in enumerate(classes["names"])]
        lines.append(("Classes", f"{listing(names, 20)}; from {classes['from']}"))
    if preview["other_outputs"]:
        outputs = listing(preview["other_outputs"])
        lines.append(("Further outputs", f"{outputs}; under a budget, each is held within {spec['max_output_error']}"))
    groups = listing([_group(group) for group in preview["groups"]], 4)
    lines.append(("To prune", f"{prunable:,} weights ({prunable / preview['parameters']:.1%} of all) in {groups}"))
    reasons = defaultdict(list)
    for each in preview["skipped"]:
        reasons[each["reason"]].append(each["name"])
    lines += [("Skipped", f"{listing(names)}: {reason}") for reason, names in reasons.items()]
    if preview["tightest_budgets"]:
        lines.append(("Tightest budgets that this data resolves", ", ".join(preview["tightest_budgets"])))
    lines.append(("A budget to start with", preview["suggested_budget"] + _OR.get(spec["task"], "")))
    time = f"{estimate['seconds']} seconds" if estimate["seconds"] < 120 else f"{estimate['seconds'] / 60:.0f} minutes"
    memory = f"{estimate['bytes_per_process'] / 1e9:.1f} GB in each process"
    lines.append(("Rough estimate", f"{time} on {listing(estimate['devices'])}, with {memory}"))
    return lines + [("Warning", warning) for warning in preview["warnings"]]
