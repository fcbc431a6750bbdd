"""Finding the file that builds the model in a zipped project."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from evoprune.pruning.spec.archives import files_under
from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.spec.references import ModelReference


def python_files(folder: Path, depth: int = 4) -> Iterator[Path]:
    """Those that a file in the folder could import by name. Virtual environments are left out."""
    with suppress(OSError):
        for each in folder.iterdir():
            if each.suffix == ".py" and each.is_file():
                yield each
            elif depth and each.name.isidentifier() and each.is_dir() and not (each / "pyvenv.cfg").exists():
                yield from python_files(each, depth - 1)


def within_project(reference: ModelReference, folder: Path) -> ModelReference:
    sources = {path.relative_to(folder).as_posix(): path for path in files_under(folder) if path.suffix == ".py"}
    if reference.inner:
        # The name may still start with the folder that was zipped.
        found = [name for name in sources if f"/{reference.inner}".endswith(f"/{name}")]
        found = sorted(found, key=len)[-1:] or [name for name in sources if name.endswith(f"/{reference.inner}")]
    else:
        name = re.escape(reference.name.partition(".")[0])
        definition = re.compile(rf"^((def|class) +{name}\b|{name} *=)".encode(), re.MULTILINE)
        found = [name for name, path in sources.items() if definition.search(path.read_bytes())]
    if len(found) != 1:
        raise SpecError(
            f"model: in '{reference.location}', {listing(found) or 'no file'} {'fit' if found else 'fits'} "
            f"'{reference.inner or reference.name}'. Name one, as in {reference.location}:FILE.py:{reference.name}. "
            f"It has {listing(list(sources)) or 'no Python file'}."
        )
    return replace(reference, location=str(sources[found[0]]))
