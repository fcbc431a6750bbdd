"""Writing weights with their zeros left out. `load.py` reads them back; docs/outputs.md describes the format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor

from evoprune.pruning.models.checkpoints import State

_BITMASK = -1
_ENTRY_BYTES = 96  # about what one more tensor costs in the file's header


def as_bytes(tensor: Tensor) -> Tensor:
    """[elements, bytes of one]"""
    return tensor.contiguous().flatten().view(torch.uint8).view(tensor.numel(), tensor.element_size())


def write_packed(state: State, tied: list[list[str]], path: Path, reshaping: dict[str, Any] | None = None) -> None:
    tensors, packed = {}, {}
    for name, *_ in tied:
        tensor = tensors[name] = state[name].contiguous().clone()
        # By bits and not by value, so that -0.0 comes back as it was.
        places = as_bytes(tensor).any(1).nonzero().flatten()
        saved_bytes = (tensor.numel() - len(places)) * tensor.element_size()
        if saved_bytes > _ENTRY_BYTES:
            low_bits, code = _encode(places.numpy(), tensor.numel())
            if code.nbytes + _ENTRY_BYTES < saved_bytes:
                tensors[name], tensors[f"{name}#"] = tensor.flatten()[places], torch.from_numpy(code)
                packed[name] = [low_bits, *tensor.shape]
    aliases = {alias: name for name, *others in tied for alias in others}
    save_file(tensors, path, metadata({"packed": packed, "tied": aliases}, reshaping))


def metadata(header: dict[str, Any], reshaping: dict[str, Any] | None) -> dict[str, str]:
    """In the oldest format that can say it."""
    whole = {"format": 2 if reshaping else 1} | header | (reshaping or {})
    return {"evoprune": json.dumps(whole, separators=(",", ":"))}


def _encode(places: NDArray[np.int64], size: int) -> tuple[int, NDArray[np.uint8]]:
    """The shorter of a bitmask and Rice-coded gaps, which come within a few percent of the entropy at any density."""
    gaps = np.diff(places, prepend=-1) - 1
    lengths: list[int] = []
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
