"""Keeping the rungs that rounds of retraining leave."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.evaluation.rungs import Rung
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.tasks.scores import Scores

_SPLITS = ("search", "guide")
_FIELDS = ("nonzero", "sound", "hurried", "fixed_seconds", "epochs")


def remembered_rung(
    snapshots: Snapshots, step: str, candidate: Candidate, path: Path, build: Callable[[], Rung]
) -> Rung:
    """The rung that the snapshot has for this step and candidate, at `path`, or else a new one."""
    if (saved := snapshots.get(step)) and tuple(saved["keeps"]) == candidate.keeps:
        shutil.copyfile(snapshots.path(saved["weights"]), partial := path.with_suffix(".part"))
        partial.replace(path)
        arrays = load_file(snapshots.path(saved["scores"]))
        search, guide = (
            Scores({key: arrays[f"{split}.{key}"] for key in saved["observed"][split]}, arrays[split])
            for split in _SPLITS
        )
        return Rung(candidate, path, search=search, guide=guide, **{name: saved[name] for name in _FIELDS})
    rung = build()
    scores = {split: getattr(rung, split) for split in _SPLITS}
    arrays = {split: each.counts for split, each in scores.items()}
    arrays |= {f"{split}.{key}": sums for split, each in scores.items() for key, sums in each.sums.items()}
    save_file({key: np.ascontiguousarray(each) for key, each in arrays.items()}, scored := path.with_suffix(".scores"))
    saved = {"keeps": candidate.keeps, "weights": snapshots.keep(path), "scores": snapshots.keep(scored)}
    saved |= {"observed": {split: list(each.sums) for split, each in scores.items()}}
    scored.unlink()
    snapshots.put(step, saved | {name: getattr(rung, name) for name in _FIELDS}, urgent=True)
    return rung
