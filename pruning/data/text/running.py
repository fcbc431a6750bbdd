"""Running text: one stream of ids, cut into windows, through which a recurrent model's state is carried."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from evoprune.pruning.data.examples import PADDING, Batch, Collator, Examples, Rows
from evoprune.pruning.models.outputs import Convention, ModelInput, Tokens
from evoprune.pruning.spec.errors import SpecError

T = TypeVar("T")
_LEAST_LINE_TOKENS = 4  # Shorter lines, such as blank ones, recur in any text.


@dataclass(frozen=True)
class TextCollator(Collator):
    end: int  # the id that ends a line
    convention: Convention

    def cut(self, ids: list[int], window: int, source: str) -> Examples:
        """Every id but the first is a target once. The last window is padded."""
        if len(ids) < 2:
            raise SpecError(f"{source} leaves no text to work on. Give more, and other text than is held out.")
        stream, missing = torch.tensor(ids), -(len(ids) - 1) % window
        x, y = (
            nn.functional.pad(part, (0, missing), value=value).view(-1, window)
            for part, value in ((stream[:-1], self.end), (stream[1:], PADDING))
        )
        return Examples(x, y, source, collator=self, running=True)

    def without_lines_of(self, examples: Examples, other: Examples) -> tuple[Examples, int]:
        """The text less the lines that also occur in `other`, wherever windows cut them, and how many those were."""
        known = {tuple(line) for line in self._lines(other) if len(line) >= _LEAST_LINE_TOKENS}
        lines = self._lines(examples)
        kept = [line for line in lines if tuple(line) not in known]
        ids = [each for line in kept for each in line]
        return self.cut(ids, examples.x.shape[1], examples.source), len(lines) - len(kept)

    def _lines(self, examples: Examples) -> list[list[int]]:
        lines: list[list[int]] = [[]]
        for each in [int(examples.x[0, 0]), *examples.targets[examples.targets != PADDING].tolist()]:
            lines[-1].append(each)
            if each == self.end:
                lines.append([])
        return lines

    def epoch(self, examples: Examples, batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        """As in truncated backpropagation through time: row i of a batch goes on from row i of the one before."""
        rows = min(batch_size, len(examples))
        steps, start = len(examples) // rows, torch.randint(len(examples), (), generator=generator)
        return [(start + torch.arange(rows) * steps + step) % len(examples) for step in range(steps)]

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        return replace(super().batch(examples, rows), x=Tokens((examples.x[rows],), self.convention))


class StatefulRunner:
    """Runs a model so that each recurrent layer starts where it ended in the call before, whatever `forward` takes."""

    def __init__(self, model: nn.Module, examples: Examples) -> None:
        self._model = model
        kinds = nn.RNNBase | nn.RNNCellBase
        self._layers: list[nn.Module] = [
            m for m in model.modules() if isinstance(m, kinds) and not getattr(m, "bidirectional", False)
        ]
        if isinstance(examples.collator, TextCollator) and examples.collator.convention.takes_state:
            self._layers.append(model)  # It is given back the state that it returns.
        self._states: dict[nn.Module, Any] = {}

    @property
    def has_state(self) -> bool:
        return bool(self._layers)

    def step(self, x: ModelInput, run: Callable[[nn.Module, ModelInput], T]) -> T:
        """Row i goes on from row i of the call before. Gradients stop at the border."""
        # A model that returns its state passes it to its layers itself. Otherwise the hooks do.
        waiting = {self._model: self._states[self._model]} if self._model in self._states else self._states
        self._states = {}

        def restore(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # Only in its first call: a cell is called once for each position.
            others = {name: value for name, value in kwargs.items() if name != "hx"}
            return ((args[0], waiting.pop(layer)), others) if layer in waiting else None

        def keep(layer: nn.Module, _: Any, output: Any) -> None:
            if isinstance(layer, nn.RNNCellBase):
                self._states[layer] = tree_map_only(Tensor, Tensor.detach, output)
            elif isinstance(output, tuple) and len(output) == 2:
                self._states[layer] = tree_map_only(Tensor, Tensor.detach, output[1])

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(restore, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(keep))
            return run(self._model, x)
