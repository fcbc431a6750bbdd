"""Fitting a checkpoint to a model: wholly, or not at all."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product

import torch
from torch import Tensor, nn

from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.ties import tied_names
from evoprune.pruning.spec.errors import SpecError, listing

_WRAPPERS = ("module.", "_orig_mod.", "model.")
_MOST_PARTS = 4


@dataclass(frozen=True)
class Match:
    state: State  # under the model's keys, in the checkpoint's dtypes
    place: str  # where in the checkpoint the tensors lay
    renamed: dict[str, str]  # checkpoint key -> model key, where they differ
    problems: list[str]
    misfits: int


def match_checkpoint(model: nn.Module, sets: dict[str, State], file: str) -> Match:
    """The one set of tensors that covers the model exactly, whatever wrappers its keys passed through."""
    sets = {place: _masks_folded(state, model) for place, state in sets.items()}
    best = [_best_reading(model, state, place) for place, state in sets.items()]
    if all(each.misfits for each in best):
        best += [_best_reading(model, state, place) for place, state in _merged(sets)]
    fitting = list({each.place: each for each in best if not each.misfits}.values())
    if len(fitting) > 1:
        raise SpecError(
            f"weights: '{file}' holds several sets that fit the model: {listing([each.place for each in fitting])}. "
            f"Which is meant? Save that one alone: torch.save(checkpoint['{fitting[0].place}'], 'weights.pt')"
        )
    if not fitting:
        closest = min(best, key=lambda each: each.misfits)
        raise SpecError(
            f"weights: '{file}' does not fit the model. {' '.join(closest.problems)} "
            "Check that model and model_args build the architecture that was saved."
        )
    return fitting[0]


def _best_reading(model: nn.Module, state: State, place: str) -> Match:
    return min(
        (_match(model, state, keys, place) for keys in key_readings(state, model)), key=lambda each: each.misfits
    )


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
    for parts in (parts for count in range(2, len(places) + 1) for parts in combinations(places, count)):
        children = [re.sub(r"_?state(_dict)?$", "", place.rpartition("/")[2]) for place in parts]
        for prefixes in product(*(("", f"{child}." if child else "") for child in children)):
            pairs = zip(prefixes, parts, strict=True)
            state = {prefix + key: tensor for prefix, place in pairs for key, tensor in sets[place].items()}
            if len(state) == sum(len(sets[place]) for place in parts):
                yield " + ".join(parts), state


def key_readings(state: State, model: nn.Module) -> Iterator[dict[str, str]]:
    """Ways to rename the keys, the least changed first, so that a real child named `module` keeps its name."""
    keys = {key: key for key in state}
    yield keys
    while wrapper := _shared_wrapper(list(keys.values())):
        keys = {key: name.removeprefix(wrapper) for key, name in keys.items()}
        yield keys
    # Wrappers around an inner module, or around the model but not the checkpoint.
    wanted = {bare_key(key): key for key in model.state_dict()}
    if len({bare_key(key) for key in state}) == len(state):
        yield {key: wanted.get(bare_key(key), key) for key in state}


def _shared_wrapper(keys: list[str]) -> str | None:
    return next((wrapper for wrapper in _WRAPPERS if all(key.startswith(wrapper) for key in keys)), None)


def bare_key(key: str) -> str:
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if f"{part}." not in _WRAPPERS), leaf])


def _match(model: nn.Module, saved: State, keys: dict[str, str], place: str) -> Match:
    wanted = model.state_dict()
    state = {keys[key]: tensor for key, tensor in saved.items()}
    untied = []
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


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.nan_to_num(), second.nan_to_num().to(first.dtype))
