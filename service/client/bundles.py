"""What has to travel with a file, and zips that are the same whenever their content is."""

import ast
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

from evoprune.pruning.spec.files import files_under, is_hidden, package_root, shard_names

Bundle = dict[str, Path]  # by the name within the zip


def folder_bundle(folder: Path) -> Bundle:
    """With its own sub-folders even if they are empty, since each is a class of images."""
    classes = (each for each in folder.iterdir() if each.is_dir() and not is_hidden((each.name,)))
    return {path.relative_to(folder).as_posix(): path for path in (*files_under(folder), *classes)}


def shards_bundle(index: Path) -> Bundle:
    """An index of shards with those that it names. The job says what is wrong with either."""
    try:
        names = {Path(name).name for name in shard_names(index)}
    except ValueError:
        names = set()
    return {name: path for name in (index.name, *sorted(names)) if (path := index.with_name(name)).is_file()}


def code_bundle(file: Path) -> Bundle:
    """A Python file, first, and the neighbours that its import statements reach. Nothing is run."""
    root = package_root((file := file.resolve()).parent)
    found, waiting = [], [file]
    while waiting:
        if (each := waiting.pop()) not in found and each.is_relative_to(root):
            found.append(each)
            markers = (folder / "__init__.py" for folder in each.parents if folder.is_relative_to(root))
            waiting += [path for path in (*markers, *_imported(each, [file.parent, root])) if path.is_file()]
    return {path.relative_to(root).as_posix(): path for path in found}


def _imported(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Where the modules that it imports would lie."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            starts, names = roots, [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            starts = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            names = [node.module or "__init__", *(f"{node.module or ''}.{each.name}" for each in node.names)]
        else:
            continue
        for path in (start.joinpath(*name.split(".")) for start in starts for name in names):
            yield from (path.with_name(f"{path.name}.py"), path / "__init__.py")


def write_zip(bundle: Bundle, path: Path) -> None:
    """Within one folder, which the server takes off again. Weights and images hardly compress, so nothing is."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, source in sorted(bundle.items()):
            entry = zipfile.ZipInfo(f"content/{name}{'/' * source.is_dir()}".encode(errors="replace").decode())
            if source.is_dir():
                archive.writestr(entry, b"")
                continue
            entry.file_size = source.stat().st_size
            with source.open("rb") as read, archive.open(entry, "w") as written:
                shutil.copyfileobj(read, written, 1 << 20)
