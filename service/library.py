"""`evoprune.prune`: a job in the caller's own program."""

import copy
import os
import shutil
import sys
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evoprune.pruning.data.arrays import collect
from evoprune.pruning.export.artifacts import PACKED
from evoprune.pruning.export.weight_files import load_file_into
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.pipeline import Finished
from evoprune.pruning.models.pretrained.huggingface import quiet_transformers
from evoprune.pruning.models.standalone import load_pruned
from evoprune.pruning.runtime.events import Event
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import DATA_FIELDS, JobSpec
from evoprune.pruning.tasks.own_score import OwnScore
from evoprune.service.cli.progress import show_progress
from evoprune.service.in_memory import as_table, is_sentence_transformer, names_files
from evoprune.service.out_folder import claim_folder, copy_artifacts
from evoprune.workers.devices import RAY, devices_for, without_native_jit
from evoprune.workers.dispatch import CannotTravelError
from evoprune.workers.launch import launch

_IN_MEMORY = "(in memory)"


class Result:
    """`model` is the pruned model as reloaded from its packed file, in eval mode. `report` is report.json."""

    def __init__(self, model: nn.Module, report: dict[str, Any], artifacts: Path) -> None:
        self.model, self.report = model, report
        self._artifacts, self._fingerprint = artifacts, report["fingerprint"]
        weakref.finalize(self, shutil.rmtree, artifacts, ignore_errors=True)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the files that were verified. A folder that holds another job's files is refused."""
        path = Path(folder).expanduser()
        claim_folder(path, self._fingerprint)
        copy_artifacts(self._artifacts, path)
        return path

    def __repr__(self) -> str:
        return f"<evoprune.Result: {self.report['verdict']}, {self.report['size']['compression']:.1f}x fewer weights>"


def prune(
    model: nn.Module | str,
    data: Any,
    budget: str | list[str] | None = None,
    *,
    score: Callable[[Any, Any], Any] | None = None,
    higher_is_better: bool | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Result:
    """Prune a copy of `model`, and verify it on a part of `data` that the search never sees.

    Args:
        model: A module, which is left untouched, or `FILE.py:callable` with `weights=`.
        data: Inputs `x` or an `(x, y)` pair, as tensors or arrays; a dict or a tuple of several inputs; a Dataset or
            DataLoader of any of those; a list of texts; a file; or the two files of parallel text.
            `holdout=`, `train=` and `test=` take the same.
        budget: The loss that you accept, as in `perplexity:5%` or, with no labels, `agreement:1pt`.
            Without it or a `target=`, `accuracy:1pt`.
        score: Your own metric, for a budget such as `score:2%`. It is called as `score(outputs, y)` on a whole
            split, and returns one number, or one per row. Under `task="outputs"` it gets all that `forward` returns.
        higher_is_better: The direction of `score`; required with it.
        progress: Whether to show progress on standard error. By default, if that is a terminal.
        **options: Any other field of `JobSpec`.

    Raises:
        SpecError: The input is bad.
        JobError: The job could not finish.
    """
    started = time.time()
    if score is not None and higher_is_better is None:
        raise SpecError("say which way it points, with higher_is_better=True or False.", field="score")
    has_goal = budget is not None or options.get("target") or options.get("rates")
    if score is not None and not has_goal:
        raise SpecError("is needed with score, as in score:2% or score:0.01abs.", field="budget")
    if not has_goal:
        budget = "accuracy:1pt"
    own_score = OwnScore(score, bool(higher_is_better)) if score is not None else None
    values = {"data": data, "budget": budget, **options}
    artifacts = Path(tempfile.mkdtemp(prefix="evoprune-result-"))
    try:
        with tempfile.TemporaryDirectory(prefix="evoprune-inputs-") as scratch:
            inputs = _inputs(model, values, own_score, Path(scratch))
            finished = _run(inputs, artifacts, started, sys.stderr.isatty() if progress is None else progress)
        with isolated():
            if isinstance(model, nn.Module) and is_sentence_transformer(model):
                pruned = load_pruned(copy.deepcopy(model), artifacts / PACKED).eval()
            else:
                pruned = load_file_into(finished.dense, artifacts / PACKED)
            if isinstance(model, nn.Module):
                pruned.to(next(model.parameters()).device)
    except BaseException:
        shutil.rmtree(artifacts, ignore_errors=True)
        raise
    return Result(pruned, finished.report, artifacts)


def _inputs(model: nn.Module | str, values: dict[str, Any], own_score: OwnScore | None, scratch: Path) -> Inputs:
    """Texts and a model of sentence-transformers are saved in `scratch`, to be read as their files would be."""
    if not isinstance(model, nn.Module | str):
        raise SpecError(
            f"a {type(model).__name__} is no model. Give a torch.nn.Module or FILE.py:callable.", field="model"
        )
    live = {field: values.get(field) for field in DATA_FIELDS}
    live = {field: value for field, value in live.items() if value is not None and not names_files(value)}
    tables = {field: path for field, value in live.items() if (path := as_table(value, scratch / f"{field}.jsonl"))}
    live = {field: value for field, value in live.items() if field not in tables}
    name = model if isinstance(model, str) else type(model).__name__
    if is_sentence_transformer(model):
        with quiet_transformers():
            model.save(str(scratch / name), create_model_card=False)  # type: ignore[operator, union-attr]
        model = name = str(scratch / name)
    spec = JobSpec(model=name, **values | dict.fromkeys(live, _IN_MEMORY) | tables)
    with isolated():
        torch.default_generator.manual_seed(spec.seed)  # A loader may shuffle.
        arrays = {field: collect(value, field) for field, value in live.items()}
    return Inputs(spec, None if isinstance(model, str) else model, arrays, own_score)


def _run(inputs: Inputs, artifacts: Path, started: float, visible: bool) -> Finished:
    with show_progress(visible) as show, without_native_jit():

        def emit(event: Event) -> None:
            if event.kind == "warning" and not visible:
                warnings.warn(event.message, stacklevel=1)
            show(event)

        devices = devices_for(inputs.spec, lambda problem: emit(Event("check", "warning", problem)))
        if len(devices) > 1 and devices[0] != RAY:
            try:
                return launch(inputs, devices, artifacts, emit, started)
            except CannotTravelError as error:
                emit(Event("check", "warning", f"{error} It runs in this process instead, on one device."))
        return launch(inputs, devices, artifacts, emit, started, in_process=True)
