"""Calls of torch's recurrent functions. These hide their products, so they are taken apart and replayed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # as torch.nn.functional.linear
_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT = {getattr(torch, kind + cell): kind + cell for kind in _KINDS for cell in ("", "_cell")}


class Cell(NamedTuple):
    """One direction of one layer."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None  # an LSTM's projection


@dataclass(frozen=True)
class Recurrence:
    """The arguments of one call."""

    kind: str
    x: Tensor
    start: list[Tensor]  # the hidden state, and an LSTM's memory
    cells: list[Cell]  # layer by layer, the forward direction first
    directions: int = 1
    stacked: bool = False  # as against one step of a cell, whose states have no axis for the layers
    batch_first: bool = False
    batch_sizes: Tensor | None = None  # of a packed sequence

    @classmethod
    def of(cls, func: Any, args: Sequence[Any]) -> Self:
        kind = RECURRENT[func]
        if kind.endswith("_cell"):
            return cls(kind.removesuffix("_cell"), args[0], _listed(args[1]), [Cell(*args[2:])])
        if isinstance(args[3], bool):
            x, start, parameters, biased, layers, _, _, bidirectional, batch_first = args
            batch_sizes = None
        else:
            x, batch_sizes, start, parameters, biased, layers, _, _, bidirectional = args
            batch_first = False
        directions, cells = 2 if bidirectional else 1, []
        count = len(parameters) // (layers * directions)
        for first in range(0, len(parameters), count):
            w_ih, w_hh, *rest = parameters[first : first + count]
            cells.append(Cell(w_ih, w_hh, *rest) if biased else Cell(w_ih, w_hh, None, None, *rest))
        return cls(kind, x, _listed(start), cells, directions, True, batch_first, batch_sizes)

    def run(self) -> Any:
        """By torch's own function, in eval mode."""
        start = self.start if self.kind == "lstm" else self.start[0]
        if not self.stacked:
            return getattr(torch, f"{self.kind}_cell")(self.x, start, *self.cells[0][:4])
        parameters = [each for cell in self.cells for each in cell if each is not None]
        biased, layers = self.cells[0].b_ih is not None, len(self.cells) // self.directions
        shared = start, parameters, biased, layers, 0.0, False, self.directions == 2
        if self.batch_sizes is None:
            return getattr(torch, self.kind)(self.x, *shared, self.batch_first)
        return getattr(torch, self.kind)(self.x, self.batch_sizes, *shared)

    def replay(self, linear: Linear) -> Any:
        """What `run` gives, with each product computed by `linear`, on [vectors, inputs] and never on padding."""
        if not self.stacked:
            (cell,) = self.cells
            state = self._step(cell, linear(self.x, cell.w_ih, cell.b_ih), self.start, linear)
            return tuple(state) if self.kind == "lstm" else state[0]
        if self.batch_sizes is None:
            by_time = self.x.transpose(0, 1) if self.batch_first else self.x
            x, sizes = by_time.flatten(0, 1), [by_time.shape[1]] * len(by_time)
        else:
            x, sizes = self.x, self.batch_sizes.tolist()
        ends = []
        for first in range(0, len(self.cells), self.directions):
            passes = [self._pass(first + each, x, sizes, linear) for each in range(self.directions)]
            x = torch.cat([outputs for outputs, _ in passes], 1)
            ends += [state for _, state in passes]
        if self.batch_sizes is None:
            x = x.unflatten(0, (len(sizes), -1)).transpose(0, int(self.batch_first))
        return x, *(torch.stack(part) for part in zip(*ends, strict=True))

    def _pass(self, index: int, x: Tensor, sizes: list[int], linear: Linear) -> tuple[Tensor, list[Tensor]]:
        """One cell's outputs and last state. `x` is packed: each step has the first so many rows of the batch."""
        cell, state = self.cells[index], [part[index] for part in self.start]
        order = -1 if index % self.directions else 1
        outputs = []
        for gates in linear(x, cell.w_ih, cell.b_ih).split(sizes)[::order]:
            rows = len(gates)
            moved = self._step(cell, gates, [part[:rows] for part in state], linear)
            state = [torch.cat([new, old[rows:]]) for new, old in zip(moved, state, strict=True)]
            outputs.append(moved[0])
        return torch.cat(outputs[::order]), state

    def _step(self, cell: Cell, from_input: Tensor, state: list[Tensor], linear: Linear) -> list[Tensor]:
        from_state = linear(state[0], cell.w_hh, cell.b_hh)
        if self.kind == "lstm":
            i, f, g, o = (from_input + from_state).chunk(4, -1)
            memory = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
            hidden = o.sigmoid() * memory.tanh()
            return [hidden if cell.w_hr is None else linear(hidden, cell.w_hr, None), memory]
        if self.kind == "gru":
            (r_x, z_x, n_x), (r_h, z_h, n_h) = from_input.chunk(3, -1), from_state.chunk(3, -1)
            reset, update = (r_x + r_h).sigmoid(), (z_x + z_h).sigmoid()
            return [(1 - update) * (n_x + reset * n_h).tanh() + update * state[0]]
        total = from_input + from_state
        return [total.tanh() if self.kind == "rnn_tanh" else total.relu()]


def _listed(state: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)
