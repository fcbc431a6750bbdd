"""`evoprune.prune`: a job in the caller's own program."""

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
from torch import Tensor, nn

from evoprune.pruning.data.arrays import read_examples
from evoprune.pruning.export.weight_files import Packed
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.pipeline import Finished
from evoprune.pruning.runtime.events import Event
from evoprune.pruning.runtime.pool import isolated
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import DATA_FIELDS, JobSpec
from evoprune.pruning.tasks.scores import OwnScore
from evoprune.service.cli.progress import show_progress
from evoprune.service.out_folder import claim_folder, copy_artifacts
from evoprune.workers.devices import RAY, devices_for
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
    score: Callable[[Tensor, Tensor], Any] | None = None,
    higher_is_better: bool | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Result:
    """Prune a copy of `model`, and verify it on a part of `data` that the search never sees.

    Args:
        model: A module, which is left untouched, or `FILE.py:callable` with `weights=`.
        data: An `(x, y)` pair of tensors or arrays, a Dataset or DataLoader of such pairs, an array file, a text file,
            or the two files of parallel text.
            `holdout=`, `train=` and `test=` take the same.
        budget: The loss that you accept, as in `perplexity:5%`. Without it or a `target=`, `accuracy:1pt`.
        score: Your own metric, for a budget such as `score:2%`. It is called as `score(outputs, y)` on a whole
            split, and returns one number, or one per row.
        higher_is_better: The direction of `score`; required with it.
        progress: Whether to show progress on standard error. By default, if that is a terminal.
        **options: Any other field of `JobSpec`.

    Raises:
        SpecError: The input is bad.
        JobError: The job could not finish.
    """
    started = time.time()
    if score is not None and higher_is_better is None:
        raise SpecError("score: say which way it points, with higher_is_better=True or False.")
    has_goal = budget is not None or options.get("target") or options.get("rates")
    if score is not None and not has_goal:
        raise SpecError("budget: is needed with score, as in score:2% or score:0.01abs.")
    if not has_goal:
        budget = "accuracy:1pt"
    own_score = OwnScore(score, bool(higher_is_better)) if score is not None else None
    inputs = _inputs(model, {"data": data, "budget": budget, **options}, own_score)
    artifacts = Path(tempfile.mkdtemp(prefix="evoprune-result-"))
    try:
        finished = _run(inputs, artifacts, started, sys.stderr.isatty() if progress is None else progress)
        with isolated():
            pruned = Packed().load(finished.dense, artifacts)
            if isinstance(model, nn.Module):
                pruned.to(next(model.parameters()).device)
    except BaseException:
        shutil.rmtree(artifacts, ignore_errors=True)
        raise
    return Result(pruned, finished.report, artifacts)


def _inputs(model: nn.Module | str, values: dict[str, Any], own_score: OwnScore | None) -> Inputs:
    if not isinstance(model, nn.Module | str):
        raise SpecError(f"model: a {type(model).__name__} is no model. Give a torch.nn.Module or FILE.py:callable.")
    live = {field: values.get(field) for field in DATA_FIELDS}
    live = {field: value for field, value in live.items() if value is not None and not _names_files(value)}
    name = model if isinstance(model, str) else type(model).__name__
    spec = JobSpec(model=name, **values | dict.fromkeys(live, _IN_MEMORY))
    with isolated():
        torch.default_generator.manual_seed(spec.seed)  # A loader may shuffle.
        arrays = {field: read_examples(value, field) for field, value in live.items()}
    return Inputs(spec, None if isinstance(model, str) else model, arrays, own_score)


def _names_files(value: Any) -> bool:
    many = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(each, str | os.PathLike) for each in many)


def _run(inputs: Inputs, artifacts: Path, started: float, visible: bool) -> Finished:
    devices = devices_for(inputs.spec)
    with show_progress(visible) as show:

        def emit(event: Event) -> None:
            if event.kind == "warning" and not visible:
                warnings.warn(event.message, stacklevel=1)
            show(event)

        if len(devices) > 1 and devices[0] != RAY:
            try:
                return launch(inputs, devices, artifacts, emit, started)
            except CannotTravelError as error:
                emit(Event("check", "warning", f"{error} It runs in this process instead, on one device."))
        return launch(inputs, devices, artifacts, emit, started, in_process=True)
