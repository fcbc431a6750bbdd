"""Running and parallel text as ids: batching it, and running models over it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from evoprune.pruning.data.examples import PADDING, Batch, Collator, Examples, Rows, by_length, row_bytes
from evoprune.pruning.models.architectures import Translator
from evoprune.pruning.models.outputs import Convention, ModelInput, Outputs, Tokens, forward
from evoprune.pruning.spec.errors import SpecError

_LEAST_LINE_TOKENS = 4  # Shorter lines, such as blank ones, recur in any text.

_CHECK_END_EVERY = 4  # decoding steps: each check makes a GPU wait


@dataclass(frozen=True)
class TextCollator(Collator):
    """One stream of ids, cut into windows, through which a recurrent model's state is carried."""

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


def in_stretches(rows: int, batch_size: int, least_rows: int) -> list[Tensor]:
    """Batches of running text in which row i goes on from row i of the batch before, for at least `least_rows`.

    A recurrent model then reads several stretches at once, and begins each with no state. The last may end early.
    """
    steps = max(-(-rows // batch_size), min(least_rows, rows))
    return [torch.arange(step, rows, steps) for step in range(steps)]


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
        self._rows = 0

    @property
    def has_state(self) -> bool:
        return bool(self._layers)

    def step(self, x: ModelInput, run: Callable[[nn.Module, ModelInput], Outputs]) -> Outputs:
        """Row i goes on from row i of the call before. Gradients stop at the border."""
        if len(x) < self._rows:  # A stretch has ended, but the state still has its row.
            filled = x[torch.arange(self._rows).clamp(max=len(x) - 1)]
            return tuple(each[: len(x)] for each in self.step(filled, run))
        self._rows = len(x)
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


@dataclass(frozen=True)
class Seq2SeqCollator(Collator):
    """`x` holds the sources and `y` the targets, each with its end mark and then padding.

    A batch's sources all have one length, so no model needs a mask and no score depends on padding.
    """

    start: int  # what the decoder reads first
    end: int
    words: tuple[str, ...]  # of the targets
    convention: Convention
    bleu_tokenizer: ClassVar[str] = "none"

    def translate(self, model: nn.Module, x: Tokens) -> list[str]:
        return [" ".join(self.words[each] for each in row) for row in decode_greedily(model, x, self.start, self.end)]

    def identity(self, examples: Examples, row: int) -> bytes:
        return row_bytes(_trimmed(examples.x[row : row + 1]))

    def divide(self, examples: Examples, batch_size: int) -> Sequence[Rows]:
        return self.epoch(examples, batch_size, torch.Generator().manual_seed(0))

    def epoch(self, examples: Examples, batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        sources, targets = ((side != PADDING).sum(1) for side in (examples.x, examples.targets))
        # Sorted by a blurred length: targets need little padding, and batches still differ between epochs.
        order = (targets + 2 * torch.rand(len(targets), generator=generator)).argsort(stable=True)
        return by_length(sources, order, batch_size, generator)

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        source, y = _trimmed(examples.x[rows]), _trimmed(examples.targets[rows])
        decoder_input = nn.functional.pad(y.where(y != PADDING, self.end), (1, -1), value=self.start)
        return Batch(Tokens((source, decoder_input), self.convention), y)


def padded(lines: list[list[int]], width: int | None = None) -> Tensor:
    width = width or max(map(len, lines))
    return torch.tensor([line + [PADDING] * (width - len(line)) for line in lines])


def _trimmed(ids: Tensor) -> Tensor:
    return ids[:, : int((ids != PADDING).sum(1).max())].contiguous()


def decode_greedily(model: nn.Module, x: Tokens, start: int, end: int) -> list[list[int]]:
    """One sentence per row of the source in `x`, of at most twice its length and ten words."""
    source = x.ids[0]
    words = source.new_full((len(source), 1), start)
    if isinstance(model, Translator):
        memory, state = model.encode(source)
    for step in range(1, 2 * source.shape[1] + 11):
        if isinstance(model, Translator):
            features, state = model.advance(model.target_embedding(words[:, -1]), memory, state)
            scores = model.read_out(features)
        else:  # A user's model has only `forward`, which reads all words again for each new one.
            scores = forward(model, replace(x, ids=(source, words)))[:, -1]
        words = torch.cat([words, scores.argmax(1, keepdim=True)], 1)
        if step % _CHECK_END_EVERY == 0 and (words[:, 1:] == end).any(1).all():
            break
    return [row[: row.index(end)] if end in row else row for row in words[:, 1:].tolist()]
