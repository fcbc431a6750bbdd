"""The user's output folder. Nothing here imports torch."""

import json
import shutil
import tempfile
from collections.abc import Container
from pathlib import Path

from evoprune.pruning.export.names import ARTIFACTS, EXTRAS, REPORT, artifacts_in
from evoprune.pruning.runtime.snapshots import read_snapshot
from evoprune.pruning.spec.errors import JobError, SpecError

RESUME = ".resume"  # the folder of an unfinished job's snapshot


def check_writable(folder: Path) -> None:
    try:
        with tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.absolute().parents) if each.exists())):
            pass
    except OSError as error:
        raise SpecError(f"out: cannot write to '{folder}' ({error.strerror}). Choose another folder.") from None


def claim_folder(folder: Path, fingerprint: str | None, own: Container[str] = ()) -> None:
    """Make sure that the job's files can go into `folder` without overwriting any but its own earlier ones.

    Those are known by the report beside them, or with no `fingerprint` only by being named in `own`.
    """
    check_writable(folder)
    taken = [name for name in (*ARTIFACTS, *EXTRAS) if name not in own and (folder / name).exists()]
    if (snapshot := read_snapshot(folder / RESUME)) and snapshot.get("fingerprint") != fingerprint:
        raise SpecError(
            f"out: '{folder}' already holds a different job, which has not finished. Run that one again to resume it, "
            f"choose another folder, or remove {folder / RESUME}."
        )
    if taken and (fingerprint is None or _fingerprint_in(folder) != fingerprint):
        raise SpecError(
            f"out: '{folder}' already holds {', '.join(taken)}, and not from this job. "
            "Choose another folder, or remove those files."
        )


def copy_artifacts(source: Path, folder: Path) -> None:
    """Copy all under temporary names first, so that a full disk leaves nothing half written."""
    partials = {name: folder / f"{name}.part" for name in artifacts_in(source)}
    try:
        for name, partial in partials.items():
            partial.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, partial)
        for name, partial in partials.items():
            partial.replace(folder / name)
    except OSError as error:
        raise JobError(f"Could not write to '{folder}' ({error.strerror}). Free space or choose another.") from error
    finally:
        for partial in partials.values():
            if partial.is_file():
                partial.unlink()


def _fingerprint_in(folder: Path) -> str | None:
    try:
        return json.loads((folder / REPORT).read_text(encoding="utf-8"))["fingerprint"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
