"""packed.safetensors: the weights with their zeros left out. `load.py` reads it; docs/outputs.md has the format."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import nn

from evoprune.pruning.export import load
from evoprune.pruning.export.artifacts import LOADER, PACKED
from evoprune.pruning.export.base import CompressedModel, Format
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.tensors import as_bytes, tie
from evoprune.pruning.spec.errors import JobError

_BITMASK = -1
_ENTRY_BYTES = 96  # about what one more tensor costs in the file's header


class Packed(Format):
    """packed.safetensors and load.py."""

    def write(self, model: CompressedModel, folder: Path) -> None:
        tensors: State = {}
        packed = {}
        for name, *_ in model.dense.tied:
            tensor = tensors[name] = model.state[name].contiguous().clone()
            # By bits and not by value, so that -0.0 comes back as it was.
            places = as_bytes(tensor).any(1).nonzero().flatten()
            saved_bytes = (tensor.numel() - len(places)) * tensor.element_size()
            if saved_bytes > _ENTRY_BYTES:
                low_bits, code = _encode(places.numpy(), tensor.numel())
                if code.nbytes + _ENTRY_BYTES < saved_bytes:
                    tensors[name], tensors[f"{name}#"] = tensor.flatten()[places], torch.from_numpy(code)
                    packed[name] = [low_bits, *tensor.shape]
        aliases = {alias: name for name, *others in model.dense.tied for alias in others}
        save_file(tensors, folder / PACKED, metadata(model, packed=packed, tied=aliases))
        shutil.copyfile(load.__file__, folder / LOADER)
        check_reads_back(model.state, folder / PACKED)

    def load(self, dense: DenseModel, folder: Path) -> nn.Module:
        return load_file_into(dense, folder / PACKED)


def metadata(model: CompressedModel, **entries: Any) -> dict[str, str]:
    """The safetensors metadata that load.py reads, in the oldest format that can describe the model."""
    header = {"format": 1, **entries}
    if model.resized or model.attributes:
        header |= {"format": 2, "resized": model.resized, "attributes": dict(sorted(model.attributes.items()))}
    return {"evoprune": json.dumps(header, separators=(",", ":"))}


def check_reads_back(state: State, path: Path) -> None:
    found = load.read_state(path)
    if found.keys() != state.keys() or not all(as_bytes(found[name]).equal(as_bytes(state[name])) for name in state):
        raise JobError(f"{path.name} did not read back as it was written. Check the disk, and run the job again.")


def load_file_into(dense: DenseModel, path: Path) -> nn.Module:
    """A new model, filled by load.py."""
    model = load.load_pruned(dense.source.build().cpu(), path)
    tie(model, dense.tied)
    model.eval()
    return model


def _encode(places: NDArray[np.int64], size: int) -> tuple[int, NDArray[np.uint8]]:
    """The shorter of a bitmask and Rice-coded gaps, which come within a few percent of the entropy at any density."""
    gaps = np.diff(places, prepend=-1) - 1
    lengths: list[int] = []  # in bits, by the number of low bits
    while len(lengths) < 2 or lengths[-1] < lengths[-2]:  # They fall and then rise.
        lengths.append(len(gaps) * (len(lengths) + 1) + int((gaps >> len(lengths)).sum()))
    low_bits = int(np.argmin(lengths))
    if size <= lengths[low_bits]:
        bits = np.zeros(size, np.uint8)
        bits[places] = 1
        return _BITMASK, np.packbits(bits, bitorder="little")
    bits = np.zeros(lengths[low_bits], np.uint8)
    for plane in range(low_bits):
        bits[plane * len(gaps) : (plane + 1) * len(gaps)] = (gaps >> plane) & 1
    bits[low_bits * len(gaps) + np.cumsum((gaps >> low_bits) + 1) - 1] = 1
    return low_bits, np.packbits(bits, bitorder="little")
