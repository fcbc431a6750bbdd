"""Reusing a transformer's activations ahead of the first block that a candidate changes."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from evoprune.pruning.models.outputs import ModelInput, device_of, forward, moved
from evoprune.pruning.models.recording import Recorder
from evoprune.pruning.models.tensors import stacks_of
from evoprune.pruning.runtime.memory import Cache
from evoprune.pruning.runtime.placement import HOST

_CAPACITY_BYTES = 128 << 20


class PrefixCache:
    """A block's output depends only on the batch and on the weights that were used before it ended.

    That holds where every batch takes the same path and blocks keep no state, as in Hugging Face's models.
    """

    def __init__(self, model: nn.Module, dense: nn.Module, x: ModelInput) -> None:
        """`dense` shows which weights come first, since `model` may lack some blocks just now."""
        self._outputs, self._device = Cache(_CAPACITY_BYTES), device_of(x)
        blocks = [block for stack in stacks_of(dense).values() for block in stack]
        used_by_end: dict[nn.Module, list[list[str]]] = {block: [] for block in blocks}
        with Recorder(dense, lambda *_: None) as recorder, ExitStack() as hooks:

            def ended(block: nn.Module, *_: Any) -> None:
                used_by_end[block].append(sorted(recorder.touched))

            for block in used_by_end:
                hooks.enter_context(block.register_forward_hook(ended))
            forward(dense, x)
        own = dict(zip(dense.modules(), model.modules(), strict=True))
        self._upstream = {own[block]: calls[0] for block, calls in used_by_end.items() if len(calls) == 1}

    @contextmanager
    def reusing(self, batch: int, versions: Mapping[str, Hashable]) -> Iterator[None]:
        """For one forward pass of that batch. `versions` tells apart the values that each changed weight may have."""
        replaced = {block: block.forward for block in self._upstream if "forward" in vars(block)}
        for block, upstream in self._upstream.items():
            key = batch, id(block), tuple(versions.get(name) for name in upstream)
            block.forward = partial(self._through, key, block.forward)
        try:
            yield
        finally:
            for block in self._upstream:
                del block.forward
            for block, forward_before in replaced.items():
                block.forward = forward_before

    def _through(self, key: Hashable, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = self._outputs.get(key, lambda: moved(run(*args, **kwargs), HOST))
        # A copy, since what follows may change it in place.
        return tree_map_only(Tensor, lambda each: each.to(self._device, copy=True, non_blocking=True), output)
