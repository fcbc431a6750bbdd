"""Reading a checkpoint without running anything in it, and fitting it to a model: wholly, or not at all."""

import argparse
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from evoprune.pruning.models.tensors import same_values, tied_names
from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.spec.files import shard_names

State = dict[str, Tensor]
_WRAPPERS = ("module.", "_orig_mod.", "model.")  # from DataParallel, torch.compile and Lightning
_MOST_PARTS = 4  # of a checkpoint that are tried together: every subset is, with and without its prefixes
_CONVERT = "torch.save(torch.load(PATH, weights_only=False).state_dict(), 'weights.pt')"


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_safetensors(path: Path, field: str) -> State:
    try:
        return load_file(path)
    except (SafetensorError, ValueError) as error:
        raise SpecError(f"'{path}' is cut off or damaged ({error}). Write or copy it again.", field=field) from None


def read_checkpoint(path: Path) -> dict[str, State]:
    """Every set of named tensors in the file, by where it lies ('' at the top, 'state_dict', 'ema/model')."""
    content = _read_shards(path) if path.is_dir() or path.name.endswith(".index.json") else _read_file(path)
    sets = dict(_tensor_sets(content, "", depth=3))
    if not sets:
        raise SpecError(f"'{path}' holds no named tensors. Save the model's state_dict().", field="weights")
    return sets


def _read_file(path: Path) -> Any:
    return read_safetensors(path, "weights") if is_safetensors(path) else _read_torch(path)


def _read_shards(path: Path) -> Any:
    """The files that an index names, or else a folder's only checkpoint or all its safetensors files."""
    folder = path if path.is_dir() else path.parent
    indices = sorted(path.glob("*.index.json")) if path.is_dir() else [path]
    try:
        names = sorted({Path(name).name for name in shard_names(indices[0])}) if indices else []
    except ValueError:
        raise SpecError(f"'{indices[0].name}' has no weight_map. Write or copy it again.", field="weights") from None
    others = [each for each in folder.iterdir() if each.suffix in (".pt", ".pth", ".bin", ".ckpt")]
    files = [folder / name for name in names] or sorted(folder.glob("*.safetensors")) or sorted(others)
    absent = [each.name for each in files if not each.is_file()]
    if absent:
        raise SpecError(
            f"the shards {listing(absent)} are missing. Give the whole folder; over HTTP, as a zip.", field="weights"
        )
    if len(files) == 1:
        return _read_file(files[0])
    merged: dict[str, Any] = {}
    for file in files:
        shard = _read_file(file)
        if not isinstance(shard, Mapping) or merged.keys() & shard.keys():
            raise SpecError(
                f"{listing([each.name for each in files])} are not shards of one model. Give one.", field="weights"
            )
        merged |= shard
    return merged


def _harmless_types() -> list[Any]:
    """What training scripts often save beside the weights: their arguments, and a best score from numpy."""
    scalar = np.float64(0).__reduce__()[0]
    kinds = {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    # numpy 1 pickled its scalars under another module's name.
    return [argparse.Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar"), *kinds]


def _read_torch(path: Path) -> Any:
    try:
        with (
            torch.serialization.safe_globals(_harmless_types()),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,  # Given a path, torch would go by its suffix.
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if found or "TorchScript" in str(error):
            raise SpecError(
                f"'{path}' holds pickled code or objects ({found[1] if found else 'TorchScript'}), which are "
                f"never loaded. If you trust the file, convert it: {_CONVERT}",
                field="weights",
            ) from None
        raise SpecError(
            f"'{path}' is cut off, damaged, or neither a safetensors file nor a torch checkpoint. "
            "Write or copy it again.",
            field="weights",
        ) from None


def _tensor_sets(content: Any, place: str, depth: int) -> Iterator[tuple[str, State]]:
    if not isinstance(content, Mapping) or depth < 0:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {key: value.detach() for key, value in named.items() if isinstance(value, Tensor)}
    if tensors:
        yield place, tensors
    for key, value in named.items():
        yield from _tensor_sets(value, f"{place}/{key}".lstrip("/"), depth - 1)


@dataclass(frozen=True)
class Match:
    state: State  # under the model's keys, in the checkpoint's dtypes
    place: str  # where in the checkpoint the tensors lay
    renamed: dict[str, str]  # checkpoint key -> model key, where they differ
    problems: list[str]
    misfits: int  # the number of keys that those are about


def match_checkpoint(model: nn.Module, sets: dict[str, State], file: str) -> Match:
    """The one set of tensors that covers the model exactly, whatever wrappers its keys passed through."""
    sets = {place: _masks_folded(state, model) for place, state in sets.items()}
    best = [_best_match(model, state, place) for place, state in sets.items()]
    if all(each.misfits for each in best):
        best += [_best_match(model, state, place) for place, state in _merged(sets)]
    # Merged parts can fit in several ways, which count as one.
    fitting = list({each.place: each for each in best if not each.misfits}.values())
    if len(fitting) > 1:
        raise SpecError(
            f"'{file}' holds several sets that fit the model: {listing([each.place for each in fitting])}. "
            f"Which is meant? Save that one alone: torch.save(checkpoint['{fitting[0].place}'], 'weights.pt')",
            field="weights",
        )
    if not fitting:
        closest = min(best, key=lambda each: each.misfits)
        raise SpecError(
            f"'{file}' does not fit the model. {' '.join(closest.problems)} "
            "Check that model and model_args build the architecture that was saved.",
            field="weights",
        )
    return fitting[0]


def _best_match(model: nn.Module, state: State, place: str) -> Match:
    matches = (_match(model, state, keys, place) for keys in _renamings(state, model))
    return min(matches, key=lambda each: each.misfits)


def _masks_folded(state: State, model: nn.Module) -> State:
    """`weight_orig` times `weight_mask`, as torch.nn.utils.prune leaves them, unless the model has them too."""
    state, own = dict(state), {bare_key(key) for key in model.state_dict()}
    for key in [key.removesuffix("_mask") for key in state if key.endswith("_mask") and bare_key(key) not in own]:
        if f"{key}_orig" in state and state[f"{key}_orig"].shape == state[f"{key}_mask"].shape:
            weight, mask = state.pop(f"{key}_orig"), state.pop(f"{key}_mask")
            state[key] = (weight * mask).to(weight.dtype).where(mask != 0, 0)
    return state


def _merged(sets: dict[str, State]) -> Iterator[tuple[str, State]]:
    """Sets of tensors taken together, each under its own keys or as the child that its place names."""
    places = [place for place in sets if "optim" not in place][:_MOST_PARTS]
    for count in range(2, len(places) + 1):
        for parts in combinations(places, count):
            # The part "encoder_state_dict" may belong to the child `encoder`.
            children = [re.sub(r"_?state(_dict)?$", "", place.rpartition("/")[2]) for place in parts]
            for prefixes in product(*(("", f"{child}." if child else "") for child in children)):
                pairs = zip(prefixes, parts, strict=True)
                state = {prefix + key: tensor for prefix, place in pairs for key, tensor in sets[place].items()}
                if len(state) == sum(len(sets[place]) for place in parts):  # No key was in two parts.
                    yield " + ".join(parts), state


def _renamings(state: State, model: nn.Module) -> Iterator[dict[str, str]]:
    """Ways to rename the keys, the least changed first, so that a real child named `module` keeps its name."""
    keys = {key: key for key in state}
    yield keys
    while any(all(name.startswith(wrapper) for name in keys.values()) for wrapper in _WRAPPERS):
        keys = {key: name.partition(".")[2] for key, name in keys.items()}
        yield keys
    # Wrappers around an inner module, or around the model but not the checkpoint.
    wanted = {bare_key(key): key for key in model.state_dict()}
    if len({bare_key(key) for key in state}) == len(state):
        yield {key: wanted.get(bare_key(key), key) for key in state}


def bare_key(key: str) -> str:
    """Without wrappers' names, at any depth."""
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if f"{part}." not in _WRAPPERS), leaf])


def _match(model: nn.Module, saved: State, keys: dict[str, str], place: str) -> Match:
    wanted = model.state_dict()
    state = {keys[key]: tensor for key, tensor in saved.items()}
    untied = []
    # A tied tensor may be stored under any of its keys.
    for names in tied_names(model):
        present = [name for name in names if name in state]
        if any(not same_values(state[present[0]], state[name]) for name in present[1:]):
            untied.append(" and ".join(present))
        elif present:
            state |= dict.fromkeys(names, state[present[0]])
    shared = [key for key in wanted if key in state]
    faults = {
        "Missing": [key for key in wanted if key not in state],
        "Surplus": [key for key in state if key not in wanted],
        "Wrong shape": [
            f"{key} is {list(state[key].shape)} but the model needs {list(wanted[key].shape)}"
            for key in shared
            if state[key].shape != wanted[key].shape
        ],
        "Wrong type": [
            f"{key} is {state[key].dtype}"
            for key in shared
            if wanted[key].is_floating_point() and not state[key].is_floating_point()
        ],
        "Tied in the model but different in the file": untied,
    }
    return Match(
        state={key: state[key] for key in shared},
        place=place,
        renamed={key: name for key, name in keys.items() if key != name},
        problems=[f"{kind}: {listing(names)}." for kind, names in faults.items() if names],
        misfits=sum(map(len, faults.values())),
    )
