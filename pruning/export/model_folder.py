"""model/: the weights with their zeros in place, as a Hugging Face folder where one that opens can be written."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from evoprune.pruning.export.artifacts import MODEL
from evoprune.pruning.export.base import CompressedModel, Format, NotExportableError
from evoprune.pruning.export.packed import check_reads_back, load_file_into, metadata
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.pretrained.huggingface import HuggingFace
from evoprune.pruning.models.tensors import same_values
from evoprune.pruning.spec.errors import describe


@dataclass(frozen=True)
class ModelFolder(Format):
    """`ModelFolder(Pretrained())` writes model/model.safetensors alone, whatever the model."""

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
        narrow = bool(model.resized) and pretrained.states_shapes(model.settings, model.state)
        state = model.state if narrow else _padded(model)
        pretrained.save(state, model.settings if narrow else {}, path.parent)
        if narrow:  # save_pretrained takes no metadata, and load.py needs it to narrow a dense model.
            tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}  # They map the file.
            save_file(tensors, path, {"format": "pt"} | metadata(model, settings=model.settings))
        opened = pretrained.open(path.parent).state_dict()
    except Exception:  # transformers raises many kinds. A full disk will fail the plain file too.
        return False
    return opened.keys() == state.keys() and all(same_values(opened[name], state[name]) for name in state)


def _padded(model: CompressedModel) -> State:
    """The state at the dense shapes, with zeros where units were cut. Nothing reads those, so outputs are the same."""
    state = {}
    for names in model.dense.tied:
        tensor = model.state[names[0]]
        for axis in range(tensor.dim()):
            mask = next((model.kept[name, axis] for name in names if (name, axis) in model.kept), None)
            if mask is not None and not mask.all():
                shape = [*tensor.shape[:axis], len(mask), *tensor.shape[axis + 1 :]]
                tensor = torch.zeros(shape, dtype=tensor.dtype).index_copy_(axis, mask.nonzero().flatten(), tensor)
        state.update(dict.fromkeys(names, tensor))
    return state
