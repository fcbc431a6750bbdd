"""The two safetensors files that every job delivers."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save, save_file
from torch import nn

from evoprune.pruning.export.artifacts import LOADER, MODEL, PACKED
from evoprune.pruning.export.base import CompressedModel, Format, NotExportableError
from evoprune.pruning.export.coding import encode
from evoprune.pruning.models import standalone
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.pretrained.huggingface import HuggingFace
from evoprune.pruning.models.tensors import as_bytes, same_values, tie
from evoprune.pruning.spec.errors import JobError, describe

_BITMASK = -1
_ENTRY_BYTES = 96  # about what one more tensor costs in the file's header


class Packed(Format):
    """packed.safetensors: the weights with their zeros left out. load.py reads it; docs/outputs.md has the format."""

    def write(self, model: CompressedModel, folder: Path) -> None:
        tensors, stated = _packed(model)
        save_file(tensors, folder / PACKED, stated)
        shutil.copyfile(standalone.__file__, folder / LOADER)
        check_reads_back(model.state, folder / PACKED)

    def load(self, dense: DenseModel, folder: Path) -> nn.Module:
        return load_file_into(dense, folder / PACKED)


def packed_bytes(model: CompressedModel) -> int:
    """The size on disk of what `Packed` writes."""
    return len(save(*_packed(model)))


def _packed(model: CompressedModel) -> tuple[State, dict[str, str]]:
    """The file's tensors and its metadata."""
    tensors = {name: model.state[name].cpu().contiguous() for name, *_ in model.dense.tied}
    aliases = {alias: name for name, *others in model.dense.tied for alias in others}
    if model.grids is not None:
        header = {"tied": aliases, "resized": model.resized, "attributes": dict(sorted(model.attributes.items()))}
        coded = encode(tensors, model.grids, {key: value for key, value in header.items() if value})
        return {"#": coded}, {"evoprune": '{"format":4}'}
    packed = {}
    for name, tensor in list(tensors.items()):
        tensors[name] = tensor.clone()
        # By bits and not by value, so that -0.0 comes back as it was.
        places = as_bytes(tensor).any(1).nonzero().flatten()
        saved_bytes = (tensor.numel() - len(places)) * tensor.element_size()
        if saved_bytes > _ENTRY_BYTES:
            low_bits, code = _encode(places.numpy(), tensor.numel())
            if code.nbytes + _ENTRY_BYTES < saved_bytes:
                tensors[name], tensors[f"{name}#"] = tensor.flatten()[places], torch.from_numpy(code)
                packed[name] = [low_bits, *tensor.shape]
    return tensors, metadata(model, packed=packed, tied=aliases)


def metadata(model: CompressedModel, **entries: Any) -> dict[str, str]:
    """The safetensors metadata that load.py reads, in the oldest format that can describe the model."""
    header = {"format": 1, **entries}
    if model.resized or model.attributes:
        header |= {"format": 2, "resized": model.resized, "attributes": dict(sorted(model.attributes.items()))}
    if any(not isinstance(value, int) for value in model.attributes.values()):
        header["format"] = 3
    return {"evoprune": json.dumps(header, separators=(",", ":"))}


def check_reads_back(state: State, path: Path) -> None:
    found = standalone.read_state(path)
    if found.keys() != state.keys() or not all(as_bytes(found[name]).equal(as_bytes(state[name])) for name in state):
        raise JobError(f"{path.name} did not read back as it was written. Check the disk, and run the job again.")


def load_file_into(dense: DenseModel, path: Path) -> nn.Module:
    """A new model, filled by load.py."""
    model = dense.pooled(standalone.load_pruned(dense.source.build().cpu(), path))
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


class PlainInt8Weights(Format):
    """What a user would try first for a smaller file: every matrix rounded to a byte a weight, with a step per row."""

    def write(self, model: CompressedModel, folder: Path) -> None:
        tensors: State = {}
        for name, *_ in model.dense.tied:
            tensor = tensors[name] = model.state[name].clone(memory_format=torch.contiguous_format)
            if tensor.dim() > 1 and tensor.is_floating_point() and tensor.numel() and tensor.isfinite().all():
                steps = tensor.float().abs().amax(tuple(range(1, tensor.dim())), keepdim=True).clamp(min=1e-30) / 127
                tensors[name], tensors[f"{name}#"] = (tensor / steps).round().to(torch.int8), steps
        save_file(tensors, folder / PACKED)

    def load(self, dense: DenseModel, folder: Path) -> nn.Module:
        stored = load_file(folder / PACKED)
        changed = {name: (stored[name] * stored[f"{name}#"]) for name in dense.state if f"{name}#" in stored}
        return CompressedModel(dense, changed).build()


@dataclass(frozen=True)
class ModelFolder(Format):
    """model/: the weights with their zeros in place, as a Hugging Face folder where one that opens can be written."""

    pretrained: Pretrained

    def write(self, model: CompressedModel, folder: Path) -> None:
        path = folder / MODEL
        path.parent.mkdir()
        if isinstance(self.pretrained, HuggingFace) and _write_pretrained(self.pretrained, model, path):
            self.pretrained.save_preprocessing(path.parent)
            return
        # A config.json that is left would promise what from_pretrained cannot keep.
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        _write_plain(model, path)

    def load(self, dense: DenseModel, folder: Path) -> nn.Module:
        if not isinstance(self.pretrained, HuggingFace) or not is_hugging_face_folder(folder):
            return load_file_into(dense, folder / MODEL)
        try:
            return self.pretrained.open((folder / MODEL).parent)
        except Exception as error:  # transformers raises many kinds.
            raise NotExportableError(describe(error)) from error


def is_hugging_face_folder(folder: Path) -> bool:
    """Whether the model/ that was written into `folder` is laid out as one."""
    return (folder / MODEL).with_name("config.json").exists()


def has_the_narrow_shapes(folder: Path) -> bool:
    """Whether `from_pretrained` opens the model/ in `folder` without zeros in place of what was removed."""
    return bool(standalone.read_header(folder / MODEL).get("narrow"))


def dense_bytes(dense: DenseModel, folder: Path) -> int:
    """The size that the model.safetensors in `folder` would have for the dense model, with tied tensors once."""
    with (folder / MODEL).open("rb") as file:
        header_bytes = 8 + int.from_bytes(file.read(8), "little")
    return header_bytes + sum(dense.state[names[0]].nbytes for names in dense.tied)


def _write_plain(model: CompressedModel, path: Path) -> None:
    """Tied tensors stand under each of their keys, so that a strict `load_state_dict` works."""
    shared = {alias for _, *aliases in model.dense.tied for alias in aliases} | model.dense.overlapping
    tensors = {name: tensor.contiguous() for name, tensor in model.state.items()}
    tensors |= {name: tensors[name].clone() for name in shared}  # safetensors refuses shared memory.
    save_file(tensors, path, {"format": "pt"} | (metadata(model) if model.resized or model.attributes else {}))
    check_reads_back(model.state, path)


def _write_pretrained(pretrained: HuggingFace, model: CompressedModel, path: Path) -> bool:
    """Whether `from_pretrained` gives these weights back. It does not where the model was rebuilt by hand."""
    if pretrained.stock_class is None:
        return False
    try:
        state, settings = _without_empty_layers(pretrained, model, model.state)
        narrow = bool(model.resized) and pretrained.states_shapes(model.settings | settings, state)
        if not narrow:
            state, settings = _without_empty_layers(pretrained, model, _padded(model))
        pretrained.save(state, model.settings | settings if narrow else settings, path.parent)
        if narrow or settings:  # save_pretrained takes no metadata, and load.py needs it to narrow a dense model.
            entries = {"settings": model.settings, "narrow": narrow} | ({"renumbered": True} if settings else {})
            tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}  # They map the file.
            save_file(tensors, path, {"format": "pt"} | metadata(model, **entries))
        opened = pretrained.open(path.parent).state_dict()
    except Exception:  # transformers raises many kinds. A full disk will fail the plain file too.
        return False
    return opened.keys() == state.keys() and all(same_values(opened[name], state[name]) for name in state)


def _without_empty_layers(
    pretrained: HuggingFace, model: CompressedModel, state: State
) -> tuple[State, dict[str, Any]]:
    """The state with the layers that are left numbered anew, and the settings of the config that say so."""
    settings: dict[str, Any] = {}
    for stack, count in pretrained.stack_lengths().items() if model.resized else ():
        left = [
            index
            for index in range(count)
            if any(
                each.dim() and each.numel()
                for name, each in model.state.items()
                if name.startswith(f"{stack}.{index}.")
            )
        ]
        if len(left) < count and (stating := pretrained.stating_layers(stack, left)):
            settings |= stating
            state = _renumbered(state, f"{stack}.", left)
    return state, settings


def _renumbered(state: State, prefix: str, left: list[int]) -> State:
    renumbered = {name: tensor for name, tensor in state.items() if not name.startswith(prefix)}
    for name, tensor in state.items():
        index, _, rest = name.removeprefix(prefix).partition(".")
        if name.startswith(prefix) and int(index) in left:
            renumbered[f"{prefix}{left.index(int(index))}.{rest}"] = tensor
    return renumbered


def _padded(model: CompressedModel) -> State:
    """The state at the dense shapes, with zeros where units were cut. Nothing reads those, so outputs are the same."""
    state = {}
    for names in model.dense.tied:
        tensor = model.state[names[0]]
        if not tensor.numel():  # Its block was removed.
            state.update(dict.fromkeys(names, torch.zeros_like(model.dense.state[names[0]])))
            continue
        for axis in range(tensor.dim()):
            mask = next((model.kept[name, axis] for name in names if (name, axis) in model.kept), None)
            if mask is not None and not mask.all():
                shape = [*tensor.shape[:axis], len(mask), *tensor.shape[axis + 1 :]]
                tensor = torch.zeros(shape, dtype=tensor.dtype).index_copy_(axis, mask.nonzero().flatten(), tensor)
        state.update(dict.fromkeys(names, tensor))
    return state
