"""Fitting a checkpoint's tensors to a model: wholly, or not at all."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product

from torch import nn

from evoprune.pruning.models.checkpoints import State, versions_of, with_versions
from evoprune.pruning.models.tensors import same_values, tied_names
from evoprune.pruning.spec.errors import SpecError, listing

_WRAPPERS = ("module.", "_orig_mod.", "model.")  # from DataParallel, torch.compile and Lightning
_MOST_PARTS = 4  # of a checkpoint that are tried together: every subset is, with and without its prefixes


@dataclass(frozen=True)
class Match:
    state: State  # under the model's keys, in the checkpoint's dtypes
    place: str  # where in the checkpoint the tensors lay
    renamed: dict[str, str]  # checkpoint key -> model key, where they differ
    problems: list[str]
    misfits: int  # the number of keys that those are about
    offered: State  # all of the set's tensors, renamed, for `load_state_dict`
    loses_values: bool  # whether that would take integers for weights, or overwrite a tied tensor with another
    prefix: str = ""  # of the keys, where only those were taken


def match_checkpoint(model: nn.Module, sets: dict[str, State], file: str) -> Match:
    """The one set of tensors that covers the model, whatever wrappers its keys passed through.

    It may overwrite the model's values.
    """
    sets = {place: _masks_folded(state, model) for place, state in sets.items()}
    tried: list[Match] = []

    def fitting(matches: Iterable[Match]) -> list[Match]:
        found = list(matches)
        tried.extend(found)
        return [fit for each in found if (fit := _as_torch_loads(model, each) if each.misfits else each)]

    # Every set is tried in every way, or an average of the weights would silently win for having plainer keys.
    fits: list[Match] = []
    for place, state in sets.items():
        fits += fitting([_best_match(model, state, place)]) or fitting(_under_prefixes(model, state, place))
    fits = fits or fitting(_best_match(model, state, place) for place, state in _merged(sets))
    if fits:
        return _the_only(fits, file)
    raise SpecError(
        f"'{file}' does not fit the model. {' '.join(min(tried, key=lambda each: each.misfits).problems)} "
        "Check that model and model_args build the architecture that was saved.",
        field="weights",
    )


def _the_only(fitting: list[Match], file: str) -> Match:
    # Merged parts can fit in several ways, which count as one.
    by_name = {"/".join(filter(None, [each.place, each.prefix and f"{each.prefix}*"])): each for each in fitting}
    first, *others = by_name.values()
    if not others:
        return first
    example = next((each for each in fitting if each.place or each.prefix), first)
    part = "checkpoint" + "".join(f"['{key}']" for key in example.place.split("/") if key)
    if example.prefix:
        part = f"{{k: v for k, v in {part}.items() if k.startswith('{example.prefix}')}}"
    raise SpecError(
        f"'{file}' holds several sets that fit the model: {listing([name or 'the top level' for name in by_name])}. "
        f"Which is meant? Save that one alone, as in: torch.save({part}, 'weights.pt')",
        field="weights",
    )


def _as_torch_loads(model: nn.Module, match: Match) -> Match | None:
    """If a strict `load_state_dict` takes it. Modules convert what their older versions saved, as BatchNorm does."""
    if match.loses_values:
        return None
    try:
        nn.Module.load_state_dict(model, match.offered)  # The model's own may not be strict, and take anything.
    except Exception:  # A module's own conversion can fail in any way.
        return None
    state = dict(model.state_dict())
    for names in tied_names(model):
        own, saved = state[names[0]], match.state.get(names[0])
        state |= dict.fromkeys(names, saved if saved is not None and same_values(own, saved) else own.clone())
    return replace(match, state=state)


def _under_prefixes(model: nn.Module, state: State, place: str) -> Iterator[Match]:
    """The model as the child of a wrapper with any name, beside whatever else that held; or the other way round."""
    wanted = model.state_dict()
    counts = Counter(prefix for key in state for prefix in _prefixes(key) if key.removeprefix(prefix) in wanted)
    prefixes = [prefix for prefix, count in counts.items() if 2 * count > max(counts.values())]
    for prefix in prefixes:
        # A copy within it, such as an average of the weights, is a set of its own.
        copies = tuple(each for each in prefixes if each != prefix and each.startswith(prefix))
        own = (key for key in state if key.startswith(prefix) and not (copies and key.startswith(copies)))
        yield replace(_match(model, state, {key: key.removeprefix(prefix) for key in own}, place), prefix=prefix)
    # No tensor may be left over here, or a model of one layer would fit any like layer in the file.
    pairs = product(shared_prefixes(state), shared_prefixes(wanted)[1:]) if not prefixes else ()
    for old, new in pairs:
        yield _match(model, state, {key: new + key.removeprefix(old) for key in state}, place)


def _prefixes(key: str) -> list[str]:
    """'', 'a.' and 'a.b.' for 'a.b.c'."""
    return ["", *(key[: index + 1] for index, letter in enumerate(key) if letter == ".")]


def shared_prefixes(state: State) -> list[str]:
    """Those that all its keys have, from '' on."""
    return [each for each in _prefixes(next(iter(state), "")) if all(key.startswith(each) for key in state)]


def _best_match(model: nn.Module, state: State, place: str) -> Match:
    matches = (_match(model, state, keys, place) for keys in _renamings(state, model))
    return min(matches, key=lambda each: each.misfits)


def _masks_folded(state: State, model: nn.Module) -> State:
    """`weight_orig` times `weight_mask`, as torch.nn.utils.prune leaves them, unless the model has them too."""
    state, own = with_versions(state, versions_of(state)), {bare_key(key) for key in model.state_dict()}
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
    state = {name: saved[key] for key, name in keys.items()}
    paths = {key.rpartition(".")[0]: name.rpartition(".")[0] for key, name in keys.items()}
    versions = {paths.get(path, path): each for path, each in versions_of(saved).items()}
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
        offered=with_versions(state, versions),
        loses_values=bool(faults["Wrong type"] or untied),
    )
