"""The calls that are traced whole, because the operations that they come down to hide their channels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from evoprune.pruning.compression.channels.labels import FIXED, compact
from evoprune.pruning.compression.channels.operations import Operations
from evoprune.pruning.models.recording import attention_arguments, is_attention
from evoprune.pruning.models.recurrence import RECURRENT, Cell, Recurrence
from evoprune.pruning.models.standalone import narrow_attention, written_sizes
from evoprune.pruning.models.tensors import tensors_in

_PACKING = torch._pack_padded_sequence, torch._pad_packed_sequence
_PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class Calls(TorchFunctionMode):
    """Sees whole calls, before they are taken apart. Under any such mode, torch's transformer layers are not fused."""

    def __init__(self, tracer: Operations) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) > 1 and args[1].dim() == 2:
            args = args[0].contiguous(), *args[1:]  # Or the weight might be copied for each row, and not be known.
        elif func in RECURRENT and not kwargs:
            return self._recurrent(func, args)
        elif func in _PACKING and args:
            return self._packing(func, args, kwargs or {})
        elif is_attention(func) and (given := attention_arguments(args, kwargs)):
            return self._attention(given)
        result = func(*args, **kwargs or {})
        if sizes := written_sizes(func, args):
            self._tracer.note_view(args[0], sizes, result)
        return result

    def _attention(self, given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """nn.MultiheadAttention is traced as it will run once it is narrowed."""
        tracer = self._tracer
        weights = [tracer.name_of(each) for name, each in given.items() if name.endswith("proj_weight")]
        weights = [name for name in weights if name]
        tracer.further.update(weights)
        if tracer.name_of(given["out_proj_weight"]):
            tracer.note_attention(weights, tracer.name_of(given["out_proj_weight"]), given["num_heads"])
        by_head: dict[str, Any] = given | {"average_attn_weights": False}
        output, scores = narrow_attention(**by_head, linear=self._linear)
        if scores is not None and given.get("average_attn_weights", True):
            with tracer.pausing():  # Few models read this mean, which would couple all heads. A trial finds those.
                scores = scores.mean(-3)
        return output, scores

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: slice | None) -> Tensor:
        """With the whole weight, since a slice of one is not known as a layer."""
        self._tracer.watcher.share = 1.0 if rows is None else (rows.stop - rows.start) / len(weight)
        output = nn.functional.linear(x.contiguous(), weight, bias)
        self._tracer.watcher.share = 1.0
        return output if rows is None else output[..., rows]

    def _recurrent(self, func: Any, args: Any) -> Any:
        """Call one of torch's recurrent functions, and label what it gives."""
        recurrence = Recurrence.of(func, args)
        names = [self._tracer.name_of(each) for each in tensors_in(recurrence.cells)]
        if not all(names):
            for tensor in (recurrence.x, *recurrence.start):
                self._tracer.freeze(tensor, "they enter a recurrent layer whose weights are computed")
            return func(*args)
        self._tracer.used.update(names)
        self._tracer.further.update(names)
        with self._tracer.pausing():
            result = func(*args)
            for output, labels in zip(tensors_in(result), self._through_recurrence(recurrence), strict=True):
                self._tracer.label(output, compact(labels))
            self._tracer.watcher.recurrence(recurrence, names[0])
        return result

    def _packing(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Pack sequences or pad them again, which moves their steps and leaves their channels."""
        with self._tracer.pausing():
            result, x = func(*args, **kwargs), args[0]
            leading = 2 if func is torch._pack_padded_sequence else 1
            labels = self._tracer.labels.merge(self._tracer.labels_of(x), range(leading))[(0,) * leading]
            self._tracer.label(result[0], labels)
        return result

    def _through_recurrence(self, recurrence: Recurrence) -> list[Tensor]:
        """The labels of the outputs, unless it is a cell, and then of the states."""
        x, cells = recurrence.x, recurrence.cells
        if x in self._tracer.made_by:
            self._tracer.readers[self._tracer.made_by[x]].add(None)
        inputs = self._tracer.labels.merge(self._tracer.labels_of(x), range(x.dim() - 1)).flatten().expand(x.shape[-1])
        # Zeros stand in for what a later step will feed back, as in a decoder with input feeding.
        fixed = (inputs == 0) & x.flatten(0, -2).any(0)
        self._tracer.labels.freeze(
            self._tracer.labels.along((self._tracer.name_of(cells[0].w_ih), 1), len(inputs))[fixed], FIXED
        )
        states = []
        for first in range(0, len(cells), recurrence.directions):
            layer = [self._through_cell(cell, inputs) for cell in cells[first : first + recurrence.directions]]
            inputs = torch.cat([hidden for hidden, _ in layer])
            states += layer
        for weights in zip(*((cell.w_hh, cell.w_hr) for cell in cells), strict=True):
            self._tracer.equally_wide.append([(self._tracer.name_of(each), 0) for each in weights if each is not None])
        ends = [torch.stack(part).unsqueeze(1) for part in zip(*states, strict=True)][: len(recurrence.start)]
        for end, start in zip(ends, recurrence.start, strict=True):
            self._tracer.labels.join(end, self._tracer.labels_of(start))
        return [inputs, *ends] if recurrence.stacked else [end.flatten() for end in ends]

    def _through_cell(self, cell: Cell, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The labels of its hidden state and its memory. A unit has one row for each gate."""
        w_ih, w_hh = self._tracer.name_of(cell.w_ih), self._tracer.name_of(cell.w_hh)
        rows = [self._tracer.produced((name, 0), len(cell.w_ih)) for name in (w_ih, w_hh)]
        rows += [self._tracer.labels_of(bias).expand(len(bias)) for bias in (cell.b_ih, cell.b_hh) if bias is not None]
        width = (cell.w_hh if cell.w_hr is None else cell.w_hr).shape[1]
        hidden = memory = self._tracer.labels.merge(torch.cat(rows).view(-1, width), [0]).flatten().expand(width)
        if cell.w_hr is not None:
            self._tracer.consumed((self._tracer.name_of(cell.w_hr), 1), memory)
            hidden = self._tracer.produced((self._tracer.name_of(cell.w_hr), 0), len(cell.w_hr))
        self._tracer.consumers[w_ih, 1] = None
        self._tracer.labels.join(self._tracer.labels.along((w_ih, 1), len(inputs)), inputs)
        self._tracer.consumed((w_hh, 1), hidden)
        return hidden, memory
