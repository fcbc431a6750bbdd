"""Reusing a transformer's activations ahead of the first block that a candidate changes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.models.recording.recorder import Recorder

_CAPACITY_BYTES = 128 << 20


class Prefixes:
    """A block's output depends only on the batch and on the weights that were used before it ended.

    That holds where every batch takes the same path and blocks keep no state, as in Hugging Face's models.
    """

    def __init__(self, model: nn.Module, weights: list[str], x: ModelInput) -> None:
        self._model, self._outputs, self._size_bytes = model, OrderedDict[Hashable, Any](), 0
        blocks = [block for name, stack in model.named_modules() if _is_stack(name, stack, model) for block in stack]
        ends: dict[nn.Module, list[list[int]]] = {block: [] for block in blocks}
        with Recorder(model, lambda *_: None) as recorder:

            def ended(block: nn.Module, *_: Any) -> None:
                ends[block].append([index for index, name in enumerate(weights) if name in recorder.touched])

            hooks = [block.register_forward_hook(ended) for block in ends]
            try:
                forward(model, x)
            finally:
                for hook in hooks:
                    hook.remove()
        self._upstream = {block: calls[0] for block, calls in ends.items() if len(calls) == 1}
        self._seen: set[Hashable] = set()

    @contextmanager
    def reusing(self, batch: Hashable, marks: Sequence[Hashable]) -> Iterator[None]:
        """For one forward pass of that batch through the candidate with these levels."""
        self._seen.clear()
        for block, upstream in self._upstream.items():
            key = batch, id(block), tuple(marks[index] for index in upstream)
            block.forward = partial(self._through, key, block.forward)
        try:
            yield
        finally:
            for block in self._upstream:
                del block.forward

    def _through(self, key: Hashable, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key = key, *(each.shape for each in args[:1] if isinstance(each, Tensor))
        if key in self._seen:  # The batch was cut into parts.
            return run(*args, **kwargs)
        self._seen.add(key)
        if key not in self._outputs:
            self._outputs[key] = run(*args, **kwargs)
            self._size_bytes += _bytes(self._outputs[key])
        self._outputs.move_to_end(key)
        output = tree_map_only(Tensor, Tensor.clone, self._outputs[key])  # What follows may change it in place.
        while self._size_bytes > _CAPACITY_BYTES:
            self._size_bytes -= _bytes(self._outputs.popitem(last=False)[1])
        return output


def _is_stack(name: str, module: nn.Module, model: nn.Module) -> bool:
    """An outermost list of like blocks."""
    path = name.split(".")
    within = any(isinstance(model.get_submodule(".".join(path[:end])), nn.ModuleList) for end in range(1, len(path)))
    return isinstance(module, nn.ModuleList) and len({type(block) for block in module}) == 1 and not within


def _bytes(output: Any) -> int:
    return sum(each.nbytes for each in tree_leaves(output) if isinstance(each, Tensor))
