"""From the spec to a dense model with its weights in place. Its *source* builds a fresh one in any process."""

import copy
import hashlib
import importlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import nn

from evoprune.pruning.models.architectures import ARCHITECTURES, Shapes
from evoprune.pruning.models.checkpoints import State, read_checkpoint
from evoprune.pruning.models.matching import match_checkpoint
from evoprune.pruning.models.named_devices import OnOneDevice
from evoprune.pruning.models.normalised import Normalised, find_normalised, fold, folded
from evoprune.pruning.models.parallel import in_threads
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.pretrained.hub import download
from evoprune.pruning.models.pretrained.huggingface import (
    HuggingFace,
    HuggingFaceModel,
    is_hugging_face,
    quiet_transformers,
    with_keys_in_memory,
)
from evoprune.pruning.models.pretrained.opening import has_one_encoder, open_folder, wants_embeddings, with_pooling
from evoprune.pruning.models.pretrained.origin import origin_folder
from evoprune.pruning.models.pretrained.pooling import Pooling
from evoprune.pruning.models.pretrained.sentence_embedders import SentenceEmbedder
from evoprune.pruning.models.pretrained.vision import VisionModel
from evoprune.pruning.models.surroundings import surround
from evoprune.pruning.models.tensors import overlapping_names, tensors_in, tie, tied_names
from evoprune.pruning.spec.errors import SpecError, about, describe, listing, suggest
from evoprune.pruning.spec.files import existing_path, files_under, package_root
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.references import ModelReference, parse_model

_ABSENT_FILE = "A server has only what was sent: zip the project, and give PROJECT.zip:FILE.py:callable."
Locate = Callable[[str, str], Path]  # from a path and its field to the file, or to the folder that it zips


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
            for value in tensors_in(vars(module))
            if not value.is_leaf
        }
        plain = [each for each in self.model.parameters() if type(each) is nn.Parameter and each.is_cpu]
        try:
            # What deepcopy would do with each of them, but side by side.
            size_bytes = sum(each.numel() * each.element_size() for each in plain)
            copies = dict(zip(map(id, plain), in_threads(copy.deepcopy, plain, size_bytes), strict=True))
            return copy.deepcopy(self.model, computed | copies).cpu()
        except Exception as error:
            raise SpecError(
                f"it cannot be copied ({describe(error)}). Give it as FILE.py:callable, with weights.", field="model"
            ) from error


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
    shared: bool = False  # whether the callable hands out the same module, or parts of it, on every call

    def sources(self) -> tuple[Path, list[Path]]:
        """A folder, and the files in it that another machine needs: all of a zip, or else the Python files."""
        assert self.file is not None
        if self.project:
            return self.project, files_under(self.project)
        root = package_root(self.file.parent)
        return root, list({self.file, *_python_files(root)})

    def build(self) -> nn.Module:
        return LiveModel(self._call()).build() if self.shared else self._call()

    def _call(self) -> nn.Module:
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
            raise SpecError(f"importing '{location}' failed with {describe(error)}.{hint}", field="model") from error
        try:
            builder = reduce(getattr, name.split("."), module)
        except AttributeError:
            known = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            hint = suggest(name, known) or f" It defines: {listing(known) or 'nothing'}."
            raise SpecError(f"'{location}' has no '{name}'.{hint}", field="model") from None
        if isinstance(builder, nn.Module):
            return builder
        try:
            model = builder(**self.arguments)  # type: ignore[operator]
        except (Exception, SystemExit) as error:
            hint = _ABSENT_FILE if isinstance(error, FileNotFoundError) else "Check model_args."
            field = "model_args" if self.arguments and isinstance(error, TypeError | ValueError) else "model"
            raise SpecError(f"calling '{name}' failed with {describe(error)}. {hint}", field=field) from error
        if not isinstance(model, nn.Module):
            raise SpecError(
                f"'{name}' returned a {type(model).__name__}. It must return a torch.nn.Module.", field="model"
            )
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
            f"in '{reference.location}', {listing(found) or 'no file'} {'fit' if found else 'fits'} "
            f"'{reference.inner or reference.name}'. Name one, as in {reference.location}:FILE.py:{reference.name}. "
            f"It has {listing(list(sources)) or 'no Python file'}.",
            field="model",
        )
    return replace(reference, location=str(sources[found[0]]))


@dataclass(frozen=True)
class DenseModel:
    source: ModelSource
    state: State  # The input's tensors in their stored dtypes: all that a job does not prune is exported from here.
    tied: list[list[str]]  # all keys, those of one tensor together
    overlapping: set[str]
    checkpoint: dict[str, Any]  # how the checkpoint's keys were read, for the report
    by_keywords: bool  # whether it is a Hugging Face model
    revision: str | None = None  # the hub's commit that it was loaded from
    pooling: Pooling | None = None  # which makes an embedder of what the source builds
    names_a_device: bool = False  # whether its code does, so that it runs only under `OnOneDevice`
    normalised: tuple[Normalised, ...] = ()  # the layers that `state` and `tied` have as plain weights

    @property
    def size_bytes(self) -> int:
        """Of its tensors, with tied ones once."""
        return sum(self.state[names[0]].nbytes for names in self.tied)

    def with_state(self, state: State, newly_tied: list[list[str]]) -> "DenseModel":
        """In which tensors may have other keys."""
        groups = {names[0]: names for names in (*self.tied, *newly_tied)}
        aliases = {name for names in groups.values() for name in names[1:]}
        return replace(self, state=state, tied=[groups.get(name, [name]) for name in state if name not in aliases])

    def pooled(self, model: nn.Module) -> nn.Module:
        """A fresh model as the job runs it."""
        if self.names_a_device:
            surround(model, OnOneDevice)
        return self.pooling.attach(model) if self.pooling else model

    def unfilled(self) -> nn.Module:
        """A fresh model on the CPU with the keys and the ties of `state`, but any values."""
        model = self.pooled(fold(self.source.build(), self.normalised)).cpu()
        tie(model, self.tied)
        return model

    def build(self, own: set[str] | None = None) -> nn.Module:
        """A fresh copy for scoring: in eval mode, without gradients.

        `own` promises that only those parameters will be written to. A Hugging Face model then shares the others with
        `state`, to save memory. A user's `forward` might write to any parameter, so other models never share.
        """
        model = self.unfilled()
        if own is not None and self.by_keywords:
            for name, parameter in model.named_parameters():
                if name not in own and parameter.dtype == self.state[name].dtype:
                    parameter.data = self.state[name]
        try:
            model.load_state_dict(self.state)
        except RuntimeError as error:
            raise SpecError(
                f"it does not load its own state_dict ({describe(error)}). Make it do so.", field="model"
            ) from error
        for parameter in model.parameters():
            parameter.requires_grad_(False)
        model.eval()
        return model


@about("model")
def load_model(
    spec: JobSpec, live: nn.Module | None = None, locate: Locate = existing_path, revision: str | None = None
) -> tuple[DenseModel, Pretrained]:
    """`revision` overrides that of an `hf:` model, so that a resumed job meets the commit that it began with."""
    sets = read_checkpoint(locate(spec.weights, "weights")) if spec.weights else None
    source: ModelSource
    if live is None:
        source, original, pretrained = _open(spec, sets, locate, revision)
    else:
        source, original, pretrained = LiveModel(live), live, _pretrained_of(live, spec)
    lazy = [name for name, each in original.named_parameters() if nn.parameter.is_lazy(each) or each.is_meta]
    if lazy:
        raise SpecError(
            f"{listing(lazy)} have no values yet. Run the model once before you hand it over.", field="model"
        )

    # The user's own module is never changed, not even moved to the CPU.
    is_users = live is not None or (isinstance(source, CodeModel) and source.shared)
    model = (source.build() if is_users else original).cpu()
    # From the original: copying separates parameters that share their memory without being one object.
    tied, overlapping = tied_names(original), overlapping_names(original)
    tie(model, tied)
    if live is not None:
        source = LiveModel(model)  # Workers get the CPU copy, whose tensors are those of `state`.

    state, checkpoint = dict(model.state_dict()), {}
    if sets:
        if pretrained.keywords:
            sets = {place: with_keys_in_memory(model, saved) for place, saved in sets.items()}
        match = match_checkpoint(model, sets, str(spec.weights))
        state, checkpoint = match.state, {"found_under": match.place, "renamed": match.renamed}
    if isinstance(source, BuiltinModel) and model.extra_repr():
        checkpoint["layers"] = model.extra_repr()
    names = [name for name, _ in model.named_parameters() if name in state]
    finite = in_threads(_is_finite, [state[name] for name in names], sum(state[name].nbytes for name in names))
    broken = [name for name, is_finite in zip(names, finite, strict=True) if not is_finite]
    if broken:
        raise SpecError(f"{listing(broken)} hold NaN or infinite values. Use an earlier checkpoint.", field="weights")
    pooling = pretrained.pooling if isinstance(pretrained, HuggingFace) else None
    dense = DenseModel(source, state, tied, overlapping, checkpoint, pretrained.keywords, pretrained.revision, pooling)
    return _with_plain_weights(dense, model, spec.exclude), pretrained


def _with_plain_weights(dense: DenseModel, model: nn.Module, exclude: list[str]) -> DenseModel:
    """A wrapper stays if one of its tensors is shared with another layer, or is excluded by its own name."""
    tied = {names[0]: names for names in dense.tied if dense.overlapping.isdisjoint(names)}

    def is_free(keys: list[str]) -> bool:
        return tied.get(keys[0]) == keys and not any(fnmatchcase(key, glob) for key in keys for glob in exclude)

    layers = tuple(layer for layer in find_normalised(model) if all(map(is_free, layer.tied_keys)))
    if not layers:
        return dense
    plain = dense.with_state(folded(dense.state, layers), [layer.tied_names for layer in layers])
    return replace(plain, normalised=layers)


def _is_finite(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
        # A NaN or an infinity shows in the extremes, which are found many times faster and with no temporaries.
        tensor = torch.stack(tensor.aminmax())
    return bool(tensor.isfinite().all())


def _share_memory(first: nn.Module, second: nn.Module) -> bool:
    places = [{each.data_ptr() for each in model.parameters() if each.numel()} for model in (first, second)]
    return bool(places[0] & places[1])


def _open(
    spec: JobSpec, sets: dict[str, State] | None, locate: Locate, revision: str | None
) -> tuple[ModelSource, nn.Module, Pretrained]:
    """The source, a first model with the weights that its library has for it, and what else that library knows."""
    reference = parse_model(spec.model)
    if reference.kind in ("hf", "folder"):
        if reference.kind == "hf":
            with quiet_transformers():
                folder = download(reference.name, revision or reference.revision)
        else:
            folder = locate(reference.location, "model")
        model, opened = open_folder(folder, spec, needs_weights=not sets)
        opened = replace(opened, revision=folder.name if reference.kind == "hf" else None)
        return HuggingFaceModel(type(model), opened.config, opened.generation_config), model, opened
    if reference.kind in ("timm", "torchvision"):
        headless = {"num_classes": 0} if (reference.kind, spec.task) == ("timm", "embedding") else {}
        named = VisionModel(reference.kind, reference.name, headless | spec.model_args)
        model = named.build(pretrained=not sets)
        return named, model, named.preprocessing_and_labels(model, pretrained=not sets)
    if reference.kind == "builtin":
        if not sets:
            raise SpecError(f"{spec.model} reads its sizes from the checkpoint. Give that as weights.", field="weights")
        # A training checkpoint also holds smaller sets of tensors, such as its losses.
        largest = max(sets.values(), key=lambda state: sum(tensor.numel() for tensor in state.values()))
        with about("weights"):
            built = BuiltinModel(Shapes.of(reference.name, largest, spec.model_args))
            return built, built.build(), Pretrained()
    file, project = None, None
    if reference.kind == "file":
        found = locate(reference.location, "model")
        if found.is_dir():
            project = found.resolve()
            reference = within_project(reference, project)
        file = Path(reference.location).expanduser().resolve()
    code = CodeModel(reference, spec.model_args, spec.seed, file, project)
    model = code.build()
    # If two of its models share memory, pruning one would prune the dense model too.
    return replace(code, shared=_share_memory(model, code.build())), model, _pretrained_of(model, spec)


def _pretrained_of(model: nn.Module, spec: JobSpec) -> Pretrained:
    """A Hugging Face model that was loaded elsewhere still says where from."""
    if not is_hugging_face(model):
        return Pretrained()
    commit = getattr(model.config, "_commit_hash", None)
    folder = origin_folder(model, commit)
    pretrained = HuggingFace.of(model, folder, commit)
    is_backbone = pretrained.stock_class and model.base_model is model and "For" not in type(model).__name__
    if not is_backbone or not wants_embeddings(spec, has_one_encoder(pretrained.config.to_dict())):
        return pretrained
    return with_pooling(model, pretrained, SentenceEmbedder.read(folder, spec.model) if folder else None)
