"""Layers under weight_norm or spectral_norm, by either of torch's APIs.

A job *folds* each into a plain `weight`, and prunes that. Its files have the model's own keys again, with values from
which the wrapper computes that weight.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.nn.utils.spectral_norm import SpectralNorm, SpectralNormLoadStateDictPreHook, SpectralNormStateDictHook
from torch.nn.utils.weight_norm import WeightNorm

from evoprune.pruning.models.checkpoints import State

_POWER_ITERATIONS = 15  # as torch starts a spectral norm with


@dataclass(frozen=True)
class Normalised:
    name: str  # of the plain weight
    direction: str  # the key of the tensor that is normalised, which has the weight's shape and zeros
    others: tuple[str, ...]  # those of weight_norm's g, or of spectral_norm's u and v
    dim: int
    aliases: tuple["Normalised", ...] = ()  # the same layer by its other paths, as where a Sequential holds it too

    @property
    def keys(self) -> tuple[str, ...]:
        return self.direction, *self.others

    @property
    def tied_names(self) -> list[str]:
        """The plain weight's name by each path."""
        return [each.name for each in (self, *self.aliases)]

    @property
    def tied_keys(self) -> list[list[str]]:
        """For each of `keys`, that key by each path."""
        return [list(keys) for keys in zip(*(each.keys for each in (self, *self.aliases)), strict=True)]

    def weight(self, state: State) -> Tensor:
        """As the wrapper computes it in eval mode."""
        direction, *others = (state[key] for key in self.keys)
        if not direction.numel():  # Its block was removed.
            return direction
        if len(others) == 1:
            return torch._weight_norm(direction, others[0].to(direction), self.dim)
        u, v = (each.to(direction) for each in others)
        return direction / u.dot(self._matrix(direction) @ v)

    def stored(self, weight: Tensor) -> State:
        """The inverse of `weight`."""
        if not weight.numel():
            return {self.direction: weight} | {key: weight.new_empty(0) for key in self.others}
        tensors = self._with_lengths(weight) if len(self.others) == 1 else self._with_singular_vectors(weight)
        return dict(zip(self.keys, tensors, strict=True))

    def _with_lengths(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """A slice of zeros has no direction and would give 0 / 0, so it gets a single 1 beside its length of 0."""
        lengths, direction = torch.norm_except_dim(weight, 2, self.dim), weight.clone()
        direction[tuple(map(slice, lengths.shape or [1] * weight.dim()))].masked_fill_(lengths == 0, 1)
        return direction, lengths

    def _with_singular_vectors(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pruning moves the largest singular value from 1, so u is scaled until the wrapper divides by 1."""
        matrix = self._matrix(weight).double()
        v = matrix[matrix.norm(dim=1).argmax()]
        for _ in range(_POWER_ITERATIONS):
            v = nn.functional.normalize(matrix.T @ (matrix @ v), dim=0)
        image = matrix @ v
        return weight, (image / image.dot(image)).to(weight), v.to(weight)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).flatten(1)


def find_normalised(model: nn.Module) -> Iterator[Normalised]:
    prefixes = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        prefixes[id(module)].append(f"{path}." if path else "")
    for module in model.modules():
        for first, *aliases in zip(*(_in_module(module, each) for each in prefixes[id(module)]), strict=True):
            yield replace(first, aliases=tuple(aliases))


def _in_module(module: nn.Module, prefix: str) -> Iterator[Normalised]:
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            name = prefix + hook.name
            yield Normalised(name, f"{name}_v", (f"{name}_g",), hook.dim)
        elif isinstance(hook, SpectralNorm):
            name = prefix + hook.name
            yield Normalised(name, f"{name}_orig", (f"{name}_u", f"{name}_v"), hook.dim)
    for leaf, (step, *further) in _parametrizations(module).items():
        name, own = prefix + leaf, f"{prefix}parametrizations.{leaf}"
        if isinstance(step, _WeightNorm) and not further:
            yield Normalised(name, f"{own}.original1", (f"{own}.original0",), step.dim)
        elif isinstance(step, _SpectralNorm) and not further and hasattr(step, "_u"):  # A vector has none.
            yield Normalised(name, f"{own}.original", (f"{own}.0._u", f"{own}.0._v"), step.dim)


def _parametrizations(module: nn.Module) -> dict[str, Sequence[nn.Module]]:
    return dict(module.parametrizations) if parametrize.is_parametrized(module) else {}  # type: ignore[arg-type]


def folded(state: State, layers: Sequence[Normalised]) -> State:
    """With each plain weight in the place of its direction."""
    replacements: dict[str, State] = {}
    for layer in layers:
        weight = layer.weight(state)
        for each in (layer, *layer.aliases):
            replacements |= {key: {} for key in each.others} | {each.direction: {each.name: weight}}
    return _replaced(state, replacements)


def unfolded(state: State, layers: Sequence[Normalised]) -> State:
    replacements: dict[str, State] = {}
    for layer in layers:
        tensors = layer.stored(state[layer.name]).values()
        replacements |= {each.name: dict(zip(each.keys, tensors, strict=True)) for each in (layer, *layer.aliases)}
    return _replaced(state, replacements)


def _replaced(state: State, replacements: dict[str, State]) -> State:
    """In the same order."""
    result: State = {}
    for key, tensor in state.items():
        result |= replacements.get(key, {key: tensor})
    return result


def fold(model: nn.Module, layers: Sequence[Normalised]) -> nn.Module:
    """Remove those wrappers in place, and return the model."""
    state = model.state_dict() if layers else {}
    for layer in layers:
        path, _, leaf = layer.name.rpartition(".")
        module = model.get_submodule(path)
        if parametrize.is_parametrized(module, leaf):
            _remove_parametrization(module, leaf)
        else:
            _remove_hooks(module, leaf)
            for key in (*layer.keys, layer.name):
                delattr(module, key.rpartition(".")[2])
        setattr(module, leaf, nn.Parameter(layer.weight(state)))
    return model


def _remove_parametrization(module: nn.Module, leaf: str) -> None:
    """Torch's own function deletes a property from the module's class, which a copy shares with the user's model."""
    shared = type(module)
    del module.get_submodule("parametrizations")._modules[leaf]
    if parametrize.is_parametrized(module):
        module.__class__ = type(shared.__name__, shared.__bases__, {k: v for k, v in vars(shared).items() if k != leaf})
    else:
        module.__class__ = shared.__bases__[0]
        del module.parametrizations


def _remove_hooks(module: nn.Module, leaf: str) -> None:
    """Torch's own function leaves spectral_norm's hook on loading, which then asks for the old keys."""
    for hooks in (module._forward_pre_hooks, module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, wrapped in list(hooks.items()):
            hook = getattr(wrapped, "hook", wrapped)
            norm = hook.fn if isinstance(hook, SpectralNormStateDictHook | SpectralNormLoadStateDictPreHook) else hook
            if isinstance(norm, WeightNorm | SpectralNorm) and norm.name == leaf:
                del hooks[key]
