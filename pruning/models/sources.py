"""Where a model comes from. A source builds a fresh one each time, in any process."""

import copy
import hashlib
import importlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import nn

from evoprune.pruning.models.architectures import ARCHITECTURES
from evoprune.pruning.models.architectures.shapes import Shapes
from evoprune.pruning.spec.archives import files_under, package_root
from evoprune.pruning.spec.errors import SpecError, describe, listing, suggest
from evoprune.pruning.spec.references import ModelReference

_ABSENT_FILE = "A server has only what was sent: zip the project, and give PROJECT.zip:FILE.py:callable."


class ModelSource(Protocol):
    def build(self) -> nn.Module:
        """A model on any device."""


@dataclass(frozen=True)
class LiveModel:
    model: nn.Module

    def build(self) -> nn.Module:
        # Hooks such as weight_norm's leave computed tensors on a module, which deepcopy refuses.
        computed = {
            id(value): value.detach().clone()
            for module in self.model.modules()
            for value in vars(module).values()
            if isinstance(value, torch.Tensor) and not value.is_leaf
        }
        try:
            return copy.deepcopy(self.model, computed).cpu()
        except Exception as error:
            raise SpecError(
                f"model: it cannot be copied ({describe(error)}). Give it as FILE.py:callable, with weights."
            ) from error


@dataclass(frozen=True)
class CopiedModel:
    """For a callable that hands out the same module, or parts of it, on every call."""

    source: ModelSource

    def build(self) -> nn.Module:
        return LiveModel(self.source.build()).build()


@dataclass(frozen=True)
class BuiltinModel:
    shapes: Shapes

    def build(self) -> nn.Module:
        try:
            return ARCHITECTURES[self.shapes.architecture](self.shapes)
        except SpecError:
            raise
        except (AttributeError, KeyError, RuntimeError, ValueError) as error:
            raise self.shapes.misfit(f"needs keys that can name its layers ({describe(error)})") from error


@dataclass(frozen=True)
class CodeModel:
    reference: ModelReference
    arguments: dict[str, Any]
    seed: int
    file: Path | None  # where the reference's file lies on this machine, with no link in its path
    project: Path | None = None  # the unpacked zip that it lies in

    def sources(self) -> tuple[Path, list[Path]]:
        """A folder, and the files in it that another machine needs: all of a zip, or else the Python files."""
        assert self.file is not None
        if self.project:
            return self.project, files_under(self.project)
        root = package_root(self.file.parent)
        return root, list({self.file, *_python_files(root)})

    def build(self) -> nn.Module:
        location, name = self.reference.location, self.reference.name
        folder = self.file.parent if self.file else Path.cwd()
        # For the file's neighbours. Last, so that they shadow no library.
        roots = [folder, package_root(folder), self.project]
        sys.path += [root for root in dict.fromkeys(str(root) for root in roots if root) if root not in sys.path]
        torch.default_generator.manual_seed(self.seed)  # Random tensors outside the state must agree in all processes.
        try:
            module = _import_file(self.file) if self.file else importlib.import_module(location)
        except (Exception, SystemExit) as error:
            hint = " Check that it imports on its own, with its packages installed."
            raise SpecError(f"model: importing '{location}' failed with {describe(error)}.{hint}") from error
        try:
            builder = reduce(getattr, name.split("."), module)
        except AttributeError:
            known = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            hint = suggest(name, known) or f" It defines: {listing(known) or 'nothing'}."
            raise SpecError(f"model: '{location}' has no '{name}'.{hint}") from None
        if isinstance(builder, nn.Module):
            return builder
        try:
            model = builder(**self.arguments)  # type: ignore[operator]
        except (Exception, SystemExit) as error:
            hint = _ABSENT_FILE if isinstance(error, FileNotFoundError) else "Check model_args."
            raise SpecError(f"model: calling '{name}' failed with {describe(error)}. {hint}") from error
        if not isinstance(model, nn.Module):
            raise SpecError(f"model: '{name}' returned a {type(model).__name__}. It must return a torch.nn.Module.")
        return model


def _import_file(path: Path) -> ModuleType:
    """Import within a private package, so that the file may be called anything and may import relatively."""
    # Named by the file's contents, so that an edited file is imported anew.
    package = f"_evoprune_model_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    folders = [path.parent]
    while folders[0] != package_root(path.parent):
        folders.insert(0, folders[0].parent)
    for depth, folder in enumerate(folders):
        package += f".{folder.name.replace('.', '_')}" if depth else ""
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(folder)]
    name = f"{package}.{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _python_files(folder: Path, depth: int = 4) -> Iterator[Path]:
    """Those that a file in the folder could import by name. Virtual environments are left out."""
    with suppress(OSError):
        for each in folder.iterdir():
            if each.suffix == ".py" and each.is_file():
                yield each
            elif depth and each.name.isidentifier() and each.is_dir() and not (each / "pyvenv.cfg").exists():
                yield from _python_files(each, depth - 1)


def within_project(reference: ModelReference, folder: Path) -> ModelReference:
    """The reference to the one Python file of an unpacked zip that it names, or that defines its callable."""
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
