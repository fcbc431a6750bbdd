"""The user's folder that a job's files go into. Nothing here imports torch."""

import json
import shutil
import tempfile
from collections.abc import Container, Sequence
from pathlib import Path

from evoprune.pruning.export.artifacts import ARTIFACTS, EXTRAS, MODEL, REPORT, RESUME
from evoprune.pruning.spec.errors import JobError, SpecError


def artifacts_in(folder: Path) -> list[str]:
    """Those that every job has, after what a Hugging Face model keeps beside its weights, and further formats."""
    files = [path for path in (folder / MODEL).parent.rglob("*") if path.is_file() and path != folder / MODEL]
    beside = sorted(path.relative_to(folder).as_posix() for path in files)
    return [*beside, *(name for name in EXTRAS if (folder / name).exists()), *ARTIFACTS]


def check_writable(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SpecError(f"out: cannot write to '{folder}' ({error.strerror}). Choose another folder.") from None


def claim_folder(folder: Path, fingerprint: str | None, own: Container[str] = (), aliases: Sequence[str] = ()) -> None:
    """Make sure that the job's files can go into `folder` without overwriting any but its own earlier ones.

    Those are known by the report beside them, or with no `fingerprint` only by being named in `own`.
    `aliases` are other fingerprints of the same job.
    """
    check_writable(folder)
    if _fingerprint_in(folder / RESUME / "snapshot.json") not in (None, fingerprint, *aliases):
        raise SpecError(
            f"out: '{folder}' already holds a different job, which has not finished. Run that one again to resume it, "
            f"choose another folder, or remove {folder / RESUME}."
        )
    taken = [name for name in (*ARTIFACTS, *EXTRAS) if name not in own and (folder / name).exists()]
    if taken and (fingerprint is None or _fingerprint_in(folder / REPORT) not in (fingerprint, *aliases)):
        raise SpecError(
            f"out: '{folder}' already holds {', '.join(taken)}, and not from this job. "
            "Choose another folder, or remove those files."
        )


def copy_artifacts(source: Path, folder: Path) -> None:
    """Into a claimed folder. All go under temporary names first, so that a full disk leaves nothing half written."""
    partials = {name: folder / f"{name}.part" for name in artifacts_in(source)}
    try:
        for name, partial in partials.items():
            partial.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, partial)
        # An earlier run of this job may have delivered files that this report says nothing about.
        for name in set(EXTRAS) - partials.keys():
            (folder / name).unlink(missing_ok=True)
        for name, partial in partials.items():
            partial.replace(folder / name)
    except OSError as error:
        raise JobError(f"Could not write to '{folder}' ({error.strerror}). Free space or choose another.") from error
    finally:
        for partial in partials.values():
            if partial.is_file():
                partial.unlink()


def _fingerprint_in(path: Path) -> str | None:
    try:
        return json.loads(path.read_text(encoding="utf-8"))["fingerprint"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
