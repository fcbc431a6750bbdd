"""Where Python and its packages are, without the files that merely lie beside them."""

import os
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path

from evoprune.service.scheduler.landlock import Access

_OF_A_PREFIX = ("bin", "lib", "lib64", "include", "ssl", "pyvenv.cfg")
_OUR_PACKAGES = ("evoprune", "evoprune.service", "evoprune.workers", "evoprune.pruning")
_NAMESPACE_DEPTH = 2  # Any folder may be a package without an __init__.py, but so might a tree of a million images.


def installed_paths(private: Collection[Path]) -> Iterator[tuple[Path, Access]]:
    prefixes = {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}
    whole = [Path(prefix, name).resolve() for prefix in prefixes for name in _OF_A_PREFIX]
    whole += [Path(sys.executable), *_editable_packages()]
    for entry in (Path(each).resolve() for each in sys.path):
        if entry.is_file() or any(entry.glob("*.dist-info")):  # a zip, or a folder that pip has filled
            whole.append(entry)
        elif entry.is_dir() and not any(map(entry.is_relative_to, whole)):  # a project's own folder
            yield from _importable(entry, private, _NAMESPACE_DEPTH)
    yield from ((each, Access.READ) for each in whole)


def link_import_folders(private: Collection[Path], into: Path) -> None:
    """Python imports only from a folder that it can list, and the right to list one holds for all beneath it.

    So a folder of the import path that holds something private is replaced by one of links to its entries.
    """
    for index, entry in enumerate(Path(each).resolve() for each in sys.path):
        if entry.is_dir() and any(each.is_relative_to(entry) for each in private):
            (linked := into / str(index)).mkdir(parents=True)
            for child in entry.iterdir():
                (linked / child.name).symlink_to(child)
            sys.path[index] = str(linked)
            os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for members


def _editable_packages() -> Iterator[Path]:
    """Those that setuptools finds by a hook instead of the import path, and ours however they are found."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            for place in getattr(module, "MAPPING", {}).values():
                yield from (Path(place), Path(f"{place}.py"))
    for spec in filter(None, map(find_spec, _OUR_PACKAGES)):
        yield from map(Path, spec.submodule_search_locations or [])


def _importable(folder: Path, private: Collection[Path], depth: int) -> Iterator[tuple[Path, Access]]:
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    yield folder, Access.LIST
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((*all_suffixes(), ".egg-info")):
                yield Path(entry), Access.READ
            elif entry.name.isidentifier() and entry.is_dir() and Path(entry).resolve() not in private:
                if os.access(Path(entry, "__init__.py"), os.F_OK):
                    yield Path(entry), Access.READ
                elif depth:
                    yield from _importable(Path(entry), private, depth - 1)
