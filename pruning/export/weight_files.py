"""The two safetensors files that every job delivers."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save, save_file
from torch import Tensor, nn

from evoprune.pruning.export.artifacts import LOADER, MODEL, PACKED
from evoprune.pruning.export.base import CompressedModel, Format, NotExportableError
from evoprune.pruning.export.coding import encode, row_blocks, same_bits
from evoprune.pruning.export.packing import pack
from evoprune.pruning.models import standalone
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.normalised import fold, unfolded
from evoprune.pruning.models.parallel import cores, in_threads
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.pretrained.huggingface import HuggingFace
from evoprune.pruning.models.standalone import Stored
from evoprune.pruning.models.tensors import same_values, tie
from evoprune.pruning.spec.errors import JobError, describe


class Packed(Format):
    """packed.safetensors: the weights with their zeros left out. load.py reads it; docs/outputs.md has the format."""

    def write(self, model: CompressedModel, folder: Path) -> None:
        model = model.with_own_keys()
        tensors, stated = _packed(model)
        save_file(tensors, folder / PACKED, stated)
        del tensors  # Reading back needs the room.
        shutil.copyfile(standalone.__file__, folder / LOADER)
        check_reads_back(model.state, folder / PACKED)

    def load(self, dense: DenseModel, folder: Path) -> nn.Module:
        return fold(load_file_into(dense, folder / PACKED), dense.normalised)


def packed_bytes(model: CompressedModel) -> int:
    """The size on disk of what `Packed` writes."""
    tensors, stated = _packed(model.with_own_keys())
    # Saving them would copy them. Empty ones show in which order safetensors puts them, and how it names their dtypes.
    header = json.loads(save({name: each.new_empty(0) for name, each in tensors.items()}, stated)[8:])
    end = 0
    for name in header:
        if name in tensors:
            header[name] |= {"shape": list(tensors[name].shape), "data_offsets": [end, end + tensors[name].nbytes]}
            end += tensors[name].nbytes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    return 8 + len(text) + -len(text) % 8 + end


def _packed(model: CompressedModel) -> tuple[State, dict[str, str]]:
    """The file's tensors and its metadata."""
    state = {name: model.state[name] for name, *_ in model.dense.tied}
    aliases = {alias: name for name, *others in model.dense.tied for alias in others}
    if model.grids is not None:
        header = {"tied": aliases, "resized": model.resized, "attributes": dict(sorted(model.attributes.items()))}
        coded = encode(state, model.grids, {key: value for key, value in header.items() if value})
        return {"#": coded}, {"evoprune": '{"format":4}'}
    tensors, packed = dict(state), {}
    found = in_threads(lambda tensor: pack(tensor.cpu().contiguous()), state.values(), _size_bytes(state))
    for name, each in zip(state, found, strict=True):
        if each is not None:
            tensors[name], tensors[f"{name}#"] = each.values, each.code
            packed[name] = [each.low_bits, *state[name].shape]
    return _saveable(tensors), metadata(model, packed=packed, tied=aliases)


def _size_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def _saveable(tensors: State) -> State:
    """safetensors refuses tensors that are not contiguous or that share memory. Only those are copied."""
    awkward, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if tensor.is_cpu and tensor.is_contiguous() and tensor.numel() and tensor.data_ptr() >= end:
            end = tensor.data_ptr() + tensor.nbytes
        else:
            awkward[name] = tensor
    copies = in_threads(lambda tensor: Stored.of(tensor).read(), awkward.values(), _size_bytes(awkward))
    return tensors | dict(zip(awkward, copies, strict=True))


def metadata(model: CompressedModel, **entries: Any) -> dict[str, str]:
    """The safetensors metadata that load.py reads, in the oldest format that can describe the model."""
    header = {"format": 1, **entries}
    if model.resized or model.attributes:
        header |= {"format": 2, "resized": model.resized, "attributes": dict(sorted(model.attributes.items()))}
    if any(not isinstance(value, int) for value in model.attributes.values()):
        header["format"] = 3
    return {"evoprune": json.dumps(header, separators=(",", ":"))}


def check_reads_back(state: State, path: Path) -> None:
    """By load.py. A thread holds only the tensor that it compares."""
    _, stored = standalone.open_file(path, cores())
    if stored.keys() != state.keys() or not all(
        in_threads(lambda name: same_bits(stored[name].read(), state[name]), state, _size_bytes(state))
    ):
        raise JobError(f"{path.name} did not read back as it was written. Check the disk, and run the job again.")


def load_file_into(dense: DenseModel, path: Path) -> nn.Module:
    """A new model of the user's, filled by load.py."""
    model = dense.pooled(standalone.load_pruned(dense.source.build().cpu(), path, cores()))
    tie(model, dense.tied)
    model.eval()
    return model


class PlainInt8Weights(Format):
    """What a user would try first for a smaller file: every matrix rounded to a byte a weight, with a step per row."""

    def write(self, model: CompressedModel, folder: Path) -> None:
        state = {name: model.state[name] for name, *_ in model.dense.tied}
        tensors = dict(state)
        for name, rounded in zip(state, in_threads(_to_int8, state.values(), _size_bytes(state)), strict=True):
            if rounded is not None:
                tensors[name], tensors[f"{name}#"] = rounded
        save_file(_saveable(tensors), folder / PACKED)

    def load(self, dense: DenseModel, folder: Path) -> nn.Module:
        tensors, model = load_file(folder / PACKED), CompressedModel(dense).unfilled()
        own = model.state_dict()
        stored: dict[str, Stored] = {}
        for names in dense.tied:
            name = names[0]
            each = Stored.of(dense.state[name])
            if f"{name}#" in tensors:
                each = Stored(own[name].dtype, each.shape, partial(_from_int8, tensors[name], tensors[f"{name}#"]))
            stored |= dict.fromkeys(names, each)
        standalone.fill_model(model, stored, cores())
        return model


def _to_int8(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """The codes and the steps, if it is a matrix of finite numbers."""
    if tensor.dim() < 2 or not tensor.is_floating_point() or not tensor.numel():
        return None
    matrix = tensor.flatten(1)
    codes, steps = torch.empty(matrix.shape, dtype=torch.int8), torch.empty(len(matrix), 1, dtype=torch.float32)
    for some in row_blocks(matrix.shape):
        largest = matrix[some].float().abs().amax(1, keepdim=True)
        if not largest.isfinite().all():
            return None
        steps[some] = largest.clamp(min=1e-30) / 127
        codes[some] = (matrix[some] / steps[some]).round_()
    return codes.view(tensor.shape), steps.view(-1, *[1] * (tensor.dim() - 1))


def _from_int8(codes: Tensor, steps: Tensor, out: Tensor) -> None:
    for some in row_blocks(codes.flatten(1).shape):
        out[some] = codes[some] * steps[some]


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
        _write_plain(model.with_own_keys(), path)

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
    return header_bytes + dense.size_bytes


def _write_plain(model: CompressedModel, path: Path) -> None:
    """Tied tensors stand under each of their keys, so that a strict `load_state_dict` works."""
    stated = metadata(model) if model.resized or model.attributes else {}
    save_file(_saveable(model.state), path, {"format": "pt"} | stated)
    check_reads_back(model.state, path)


def _write_pretrained(pretrained: HuggingFace, model: CompressedModel, path: Path) -> bool:
    """Whether `from_pretrained` gives these weights back. It does not where the model was rebuilt by hand."""
    if pretrained.stock_class is None:
        return False
    try:
        own = model.with_own_keys()
        state, settings = _without_empty_layers(pretrained, model, own.state)
        narrow = bool(model.resized) and pretrained.states_shapes(model.settings | settings, state)
        if not narrow:
            state, settings = _without_empty_layers(pretrained, model, unfolded(_padded(model), model.dense.normalised))
        pretrained.save(state, model.settings | settings if narrow else settings, path.parent)
        if narrow or settings:  # save_pretrained takes no metadata, and load.py needs it to narrow a dense model.
            entries = {"settings": model.settings, "narrow": narrow} | ({"renumbered": True} if settings else {})
            second = path.with_suffix(".part")  # The tensors map the first file, so it cannot be written over.
            save_file(load_file(path), second, {"format": "pt"} | metadata(own, **entries))
            second.replace(path)
        opened = pretrained.open(path.parent).state_dict()
    except Exception:  # transformers raises many kinds. A full disk will fail the plain file too.
        return False

    def is_same(name: str) -> bool:
        return same_bits(opened[name], state[name]) or same_values(opened[name], state[name])

    return opened.keys() == state.keys() and all(in_threads(is_same, state, _size_bytes(state)))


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

    def pad(names: list[str]) -> Tensor:
        tensor = model.state[names[0]]
        if not tensor.numel():  # Its block was removed.
            return torch.zeros_like(model.dense.state[names[0]])
        for axis in range(tensor.dim()):
            mask = next((model.kept[name, axis] for name in names if (name, axis) in model.kept), None)
            if mask is not None and not mask.all():
                shape = [*tensor.shape[:axis], len(mask), *tensor.shape[axis + 1 :]]
                tensor = torch.zeros(shape, dtype=tensor.dtype).index_copy_(axis, mask.nonzero().flatten(), tensor)
        return tensor

    padded = in_threads(pad, model.dense.tied, _size_bytes(model.dense.state))
    return {name: tensor for names, tensor in zip(model.dense.tied, padded, strict=True) for name in names}
