"""What is exported, and the contract of a file format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor, nn

from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.compression.quantization.decisions import STEPS
from evoprune.pruning.export.coding import Grid
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.normalised import unfolded
from evoprune.pruning.models.parallel import cores
from evoprune.pruning.models.standalone import Stored, fill_model
from evoprune.pruning.models.tensors import Attributes, resize


class NotExportableError(Exception):
    """The format cannot hold this model. The message is the cause alone, to go into a sentence."""


@dataclass(frozen=True)
class CompressedModel:
    """A dense model and how it was changed. With no changes, it is the dense model itself."""

    dense: DenseModel
    changed: State = field(default_factory=dict)  # Keys that are not in `dense.state` are ignored.
    attributes: Attributes = field(default_factory=dict)
    settings: dict[str, int] = field(default_factory=dict)  # of a Hugging Face config: {"intermediate_size": 12}
    # For each (tensor, axis) that was cut, a mask over the dense axis.
    kept: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    grids: dict[str, Grid] | None = None  # of the quantised weights; None where the packed file is not entropy-coded

    @cached_property
    def state(self) -> State:
        """The whole state dict. Tied keys hold one tensor, whichever of them was changed."""
        state = dict(self.dense.state)
        for names in self.dense.tied:
            tensor = next((self.changed[name] for name in names if name in self.changed), state[names[0]])
            state.update(dict.fromkeys(names, tensor))
        return state

    @property
    def resized(self) -> dict[str, list[int]]:
        """The dense shape of each tensor that now has another."""
        dense = self.dense.state
        return {name: list(dense[name].shape) for name in dense if dense[name].shape != self.state[name].shape}

    def with_own_keys(self) -> "CompressedModel":
        """As files hold it: for the user's model, with its weight_norm and spectral_norm in place."""
        layers, grids = self.dense.normalised, self.grids and dict(self.grids)
        if not layers:
            return self
        for layer in layers:
            if grids and (grid := grids.pop(layer.name, None)):
                weight = self.state[layer.name]
                in_use = (weight.T if grid.transposed else weight.flatten(1)).any(1)  # The other rows may get a 1.
                grids[layer.direction] = replace(grid, steps=grid.steps.where(in_use, 1))
        tied = [keys for layer in layers for keys in layer.tied_keys]
        dense = replace(self.dense.with_state(unfolded(self.dense.state, layers), tied), normalised=())
        return replace(self, dense=dense, changed=unfolded(self.state, layers), kept={}, grids=grids)

    def build(self) -> nn.Module:
        """A fresh module on the CPU, in eval mode and without gradients."""
        model = self.unfilled()
        stored: dict[str, Stored] = {}
        for names in self.dense.tied:
            stored |= dict.fromkeys(names, Stored.of(self.state[names[0]]))
        fill_model(model, stored, cores())
        return model

    def unfilled(self) -> nn.Module:
        """As `build` gives it, but with any values in its state."""
        model = self.dense.unfilled()
        own = model.state_dict()
        resize(model, {name: own[name].new_empty(self.state[name].shape) for name in self.resized}, self.attributes)
        for parameter in model.parameters():
            parameter.requires_grad_(False)
        model.eval()
        return model


def compressed_model(dense: DenseModel, compression: Compression, changed: State) -> CompressedModel:
    before = compression.attributes({})
    attributes = {name: value for name, value in compression.attributes(changed).items() if value != before[name]}
    settings: dict[str, int] = {}
    kept: dict[tuple[str, int], Tensor] = {}
    for compressor in compression.compressors:
        settings |= dict(compressor.config_settings(changed).items() - compressor.config_settings({}).items())
        kept |= compressor.kept_indices(dense.state, changed)
    grids = {
        weight.name: Grid(changed[weight.name + STEPS], weight.layout.transposed)
        for weight in compression.layers
        if weight.name + STEPS in changed
    }
    is_coded = bool(changed) and bool(compression.quantization or compression.coded_size)
    return CompressedModel(dense, changed, attributes, settings, kept, grids if is_coded else None)


class Format(ABC):
    """One kind of file. It is picklable, and it scores and times nothing."""

    @abstractmethod
    def write(self, model: CompressedModel, folder: Path) -> None:
        """Into an empty folder of its own, under the names that users get. Raises NotExportableError."""

    @abstractmethod
    def load(self, dense: DenseModel, folder: Path) -> nn.Module:
        """Open what `write` left, the way a user would. The module is in eval mode and is called like the dense one."""
