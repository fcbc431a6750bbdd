"""From the spec to a dense model with its weights in place."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from pruning.architectures.shapes import Shapes
from pruning.errors import SpecError, describe, listing
from pruning.models.checkpoints import State, read_checkpoint
from pruning.models.matching import match_checkpoint
from pruning.models.sources import BuiltinModel, CodeModel, CopiedModel, LiveModel, ModelSource
from pruning.models.ties import overlapping_names, tie, tied_names
from pruning.spec.files import existing_file
from pruning.spec.job import JobSpec
from pruning.spec.references import parse_model


@dataclass(frozen=True)
class DenseModel:
    source: ModelSource
    state: State  # The input's tensors in their stored dtypes: all that a job does not prune is exported from here.
    tied: list[list[str]]  # all keys, those of one tensor together
    overlapping: set[str]
    checkpoint: dict[str, Any]  # how the checkpoint's keys were read, for the report

    def build(self) -> nn.Module:
        """A fresh copy for scoring: in eval mode, without gradients."""
        model = self.source.build().cpu()
        tie(model, self.tied)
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


def load_model(spec: JobSpec, live: nn.Module | None = None) -> DenseModel:
    sets = read_checkpoint(existing_file(spec.weights, "weights")) if spec.weights else None
    source = _source(spec, sets) if live is None else LiveModel(live)
    original = source.build() if live is None else live
    if lazy := [name for name, each in original.named_parameters() if nn.parameter.is_lazy(each) or each.is_meta]:
        raise SpecError(f"model: {listing(lazy)} have no values yet. Run the model once before you hand it over.")
    if live is None and _share_memory(original, source.build()):
        source = CopiedModel(source)
    model = (original if isinstance(source, CodeModel | BuiltinModel) else source.build()).cpu()
    # From the original: copying separates parameters that share their memory without being one object.
    tied, overlapping = tied_names(original), overlapping_names(original)
    tie(model, tied)
    state, checkpoint = dict(model.state_dict()), {}
    if sets:
        match = match_checkpoint(model, sets, str(spec.weights))
        state, checkpoint = match.state, {"found_under": match.place, "renamed": match.renamed}
    if broken := [name for name, _ in model.named_parameters() if name in state and not state[name].isfinite().all()]:
        raise SpecError(f"weights: {listing(broken)} hold NaN or infinite values. Use an earlier checkpoint.")
    # Live models travel to the members as the CPU copy, whose tensors are the state's own.
    return DenseModel(source if live is None else LiveModel(model), state, tied, overlapping, checkpoint)


def _share_memory(first: nn.Module, second: nn.Module) -> bool:
    places = [{each.data_ptr() for each in model.parameters() if each.numel()} for model in (first, second)]
    return bool(places[0] & places[1])


def _source(spec: JobSpec, sets: dict[str, State] | None) -> ModelSource:
    reference = parse_model(spec.model)
    if reference.kind == "file":
        existing_file(reference.location, "model")
    if reference.kind != "builtin":
        return CodeModel(reference, spec.model_args, spec.seed)
    if not sets:
        raise SpecError(f"model: {spec.model} reads its sizes from the checkpoint. Give that as weights.")
    largest = max(sets.values(), key=lambda state: sum(tensor.numel() for tensor in state.values()))
    return BuiltinModel(Shapes.of(reference.name, largest, spec.model_args))
