"""From the spec to a dense model with its weights in place."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from evoprune.pruning.models.architectures.shapes import Shapes
from evoprune.pruning.models.checkpoints import State, match_checkpoint, read_checkpoint
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.pretrained.hub import cached_folder, download
from evoprune.pruning.models.pretrained.huggingface import (
    HuggingFace,
    HuggingFaceModel,
    is_hugging_face,
    open_folder,
    quiet_transformers,
    with_keys_in_memory,
)
from evoprune.pruning.models.pretrained.vision import VisionModel
from evoprune.pruning.models.sources import BuiltinModel, CodeModel, CopiedModel, LiveModel, ModelSource, within_project
from evoprune.pruning.models.tensors import overlapping_names, tie, tied_names
from evoprune.pruning.spec.errors import SpecError, describe, listing
from evoprune.pruning.spec.files import existing_path
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.references import parse_model

Locate = Callable[[str, str], Path]  # from a path and its field to the file, or to the folder that it zips


@dataclass(frozen=True)
class DenseModel:
    source: ModelSource
    state: State  # The input's tensors in their stored dtypes: all that a job does not prune is exported from here.
    tied: list[list[str]]  # all keys, those of one tensor together
    overlapping: set[str]
    checkpoint: dict[str, Any]  # how the checkpoint's keys were read, for the report
    by_keywords: bool  # whether it is a Hugging Face model
    revision: str | None = None  # the hub's commit that it was loaded from

    def build(self, own: set[str] | None = None) -> nn.Module:
        """A fresh copy for scoring: in eval mode, without gradients.

        `own` promises that only those parameters will be written to. A Hugging Face model then shares the others with
        `state`, to save memory. A user's `forward` might write to any parameter, so other models never share.
        """
        model = self.source.build().cpu()
        tie(model, self.tied)
        if own is not None and self.by_keywords:
            for name, parameter in model.named_parameters():
                if name not in own and parameter.dtype == self.state[name].dtype:
                    parameter.data = self.state[name]
        try:
            model.load_state_dict(self.state)
        except RuntimeError as error:
            raise SpecError(
                f"model: it does not load its own state_dict ({describe(error)}). Make it do so."
            ) from error
        for parameter in model.parameters():
            parameter.requires_grad_(False)
        model.eval()
        return model


def load_model(
    spec: JobSpec, live: nn.Module | None = None, locate: Locate = existing_path, revision: str | None = None
) -> tuple[DenseModel, Pretrained]:
    """`revision` overrides that of an `hf:` model, so that a resumed job meets the commit that it began with."""
    sets = read_checkpoint(locate(spec.weights, "weights")) if spec.weights else None
    source: ModelSource
    if live is None:
        source, original, pretrained = _open(spec, sets, locate, revision)
    else:
        source, original, pretrained = LiveModel(live), live, _pretrained_of(live)
    lazy = [name for name, each in original.named_parameters() if nn.parameter.is_lazy(each) or each.is_meta]
    if lazy:
        raise SpecError(f"model: {listing(lazy)} have no values yet. Run the model once before you hand it over.")

    # The user's own module is never changed, not even moved to the CPU.
    model = (source.build() if isinstance(source, LiveModel | CopiedModel) else original).cpu()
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
    broken = [name for name, _ in model.named_parameters() if name in state and not state[name].isfinite().all()]
    if broken:
        raise SpecError(f"weights: {listing(broken)} hold NaN or infinite values. Use an earlier checkpoint.")
    dense = DenseModel(source, state, tied, overlapping, checkpoint, pretrained.keywords, pretrained.revision)
    return dense, pretrained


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
        model = open_folder(folder, spec.model, spec.task, spec.model_args, needs_weights=not sets)
        pretrained = HuggingFace.of(model, folder, folder.name if reference.kind == "hf" else None)
        return HuggingFaceModel(type(model), pretrained.config, pretrained.generation_config), model, pretrained
    if reference.kind in ("timm", "torchvision"):
        named = VisionModel(reference.kind, reference.name, spec.model_args)
        model = named.build(pretrained=not sets)
        return named, model, named.preprocessing_and_labels(model, pretrained=not sets)
    if reference.kind == "builtin":
        if not sets:
            raise SpecError(f"model: {spec.model} reads its sizes from the checkpoint. Give that as weights.")
        # A training checkpoint also holds smaller sets of tensors, such as its losses.
        largest = max(sets.values(), key=lambda state: sum(tensor.numel() for tensor in state.values()))
        built = BuiltinModel(Shapes.of(reference.name, largest, spec.model_args))
        return built, built.build(), Pretrained()
    file, project = None, None
    if reference.kind == "file":
        found = locate(reference.location, "model")
        if found.is_dir():
            project = found.resolve()
            reference = within_project(reference, project)
        file = Path(reference.location).expanduser().resolve()
    code: ModelSource = CodeModel(reference, spec.model_args, spec.seed, file, project)
    model = code.build()
    if _share_memory(model, code.build()):  # Pruning one would then prune the dense model too.
        code = CopiedModel(code)
    return code, model, _pretrained_of(model)


def _pretrained_of(model: nn.Module) -> Pretrained:
    """A Hugging Face model that was loaded elsewhere still says where from."""
    if not is_hugging_face(model):
        return Pretrained()
    commit = getattr(model.config, "_commit_hash", None)
    return HuggingFace.of(model, cached_folder(str(model.name_or_path), commit), commit)
