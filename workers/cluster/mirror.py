"""A scratch folder that has a copy on each machine. Paths travel relative to it, and files in pieces."""

import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

PIECE_BYTES = 32 << 20
Stamps = dict[str, tuple[int, int, int]]  # by relative name: size, time and inode
_UNFINISHED, _INPUTS = ".part", "inputs"


class Mirror:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.attached: dict[Path, Path] = {}  # folders from outside, and where under the root they are linked
        self.named: set[str] = set()  # the paths in what has been pickled, until this is cleared

    def stamps(self, inputs: bool = False) -> Stamps:
        """With the attached files only if `inputs`: they never change, and may be many."""
        found: Stamps = {}
        for folder, inner, names in os.walk(self.root):
            inner[:] = [each for each in inner if inputs or each != _INPUTS]
            prefix = Path(folder).relative_to(self.root)
            paths = (str(prefix / name) for name in names if not name.endswith(_UNFINISHED))
            found |= {path: self.stamp(path) for path in paths}
        return found

    def stamp(self, name: str) -> tuple[int, int, int]:
        facts = (self.root / name).stat()
        return facts.st_size, facts.st_mtime_ns, facts.st_ino

    def attach(self, folder: Path, files: list[Path]) -> None:
        inside = self.attached.setdefault(folder, Path(_INPUTS, str(len(self.attached)), folder.name))
        for file in files:
            if not (link := self.root / inside / file.relative_to(folder)).is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.absolute())

    def read(self, name: str, start: int) -> bytes:
        with (self.root / name).open("rb") as file:
            file.seek(start)
            return file.read(PIECE_BYTES)

    def write(self, name: str, start: int, piece: bytes) -> None:
        """A short piece is the last, and puts the file in its place."""
        (partial := self.root / f"{name}{_UNFINISHED}").parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab" if start else "wb") as file:
            file.write(piece)
        if len(piece) < PIECE_BYTES:
            partial.replace(self.root / name)

    def pickling(self) -> Any:
        """Stands in for the pickle module, also for torch.save and torch.load."""
        mirror = self

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, Path) and (name := mirror._relative(value)) is not None:
                    mirror.named.add(name)
                    return _under_root, (name,)
                return super().reducer_override(value)

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                ours = (module, name) == (__name__, _under_root.__name__)
                return mirror.root.joinpath if ours else super().find_class(module, name)

        return type("pickling", (), {"Pickler": Pickler, "Unpickler": Unpickler})

    def dumps(self, value: Any) -> bytes:
        self.pickling().Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return self.pickling().Unpickler(io.BytesIO(data)).load()

    def _relative(self, path: Path) -> str | None:
        for folder, inside in {self.root: Path(), **self.attached}.items():
            if path.is_relative_to(folder):
                return str(inside / path.relative_to(folder))
        return None


def pieces(read: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    start = 0
    while True:
        yield start, (piece := read(start))
        if len(piece) < PIECE_BYTES:
            return
        start += len(piece)


def _under_root(name: str) -> Path:
    raise pickle.UnpicklingError("only a mirror knows the root")
