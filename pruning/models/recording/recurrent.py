"""The matrices inside torch's fused recurrent layers, whose inputs are found by replaying each step."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from evoprune.pruning.models.recording.layout import Use, product


def cell(input: Tensor, hx: Tensor | Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, *_: Any) -> Iterator[Use]:
    yield product(w_ih, input)
    yield product(w_hh, hx if isinstance(hx, Tensor) else hx[0])


def stack(kind: str, *args: Any) -> Iterator[Use]:
    """`kind` is lstm, gru, rnn_tanh or rnn_relu, and `args` are those of torch's function of that name."""
    if isinstance(args[3], bool):
        x, start, parameters, biased, layers, _, _, bidirectional, batch_first = args
        x = x.transpose(0, 1) if batch_first else x
        real = None
    else:
        data, batch_sizes, start, parameters, biased, layers, _, _, bidirectional = args
        x, lengths = pad_packed_sequence(PackedSequence(data, batch_sizes))
        real = (torch.arange(len(x))[:, None] < lengths).to(x.device)
    directions = 2 if bidirectional else 1
    each = len(parameters) // (layers * directions)
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            state = [part[index] for part in ([start] if isinstance(start, Tensor) else start)]
            own = parameters[index * each : (index + 1) * each]
            outputs.append((yield from _replay(kind, x, real, state, own, biased, reverse=direction == 1)))
        x = torch.cat(outputs, -1)


def _replay(
    kind: str,
    x: Tensor,
    real: Tensor | None,
    state: list[Tensor],
    parameters: list[Tensor],
    biased: bool,
    reverse: bool,
) -> Generator[Use, None, Tensor]:
    """One direction of one layer. `x` is [time, batch, inputs]; `real` is false at padding, if there is any."""
    w_ih, w_hh, *rest = parameters
    biases, projection = (rest[:2], rest[2:]) if biased else ([None, None], rest)
    before, inner, after = [], [], []
    for time in reversed(range(len(x))) if reverse else range(len(x)):
        before.append(state[0])
        if kind == "lstm":
            gates = torch.nn.functional.linear(x[time], w_ih, biases[0])
            i, f, g, o = (gates + torch.nn.functional.linear(state[0], w_hh, biases[1])).chunk(4, -1)
            memory = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
            inner.append(o.sigmoid() * memory.tanh())
            step = [inner[-1] @ projection[0].T if projection else inner[-1], memory]
        else:
            step = [getattr(torch, f"{kind}_cell")(x[time], state[0], w_ih, w_hh, *biases)]
        if real is not None:
            step = [new.where(real[time, :, None], old) for new, old in zip(step, state, strict=True)]
        state = step
        after.append(state[0])

    def in_time_order(steps: list[Tensor]) -> Tensor:
        return torch.stack(steps[::-1] if reverse else steps)

    rows = ... if real is None else real
    yield product(w_ih, x[rows])
    yield product(w_hh, in_time_order(before)[rows])
    if projection:
        yield product(projection[0], in_time_order(inner)[rows])
    return in_time_order(after)
