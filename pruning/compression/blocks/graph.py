"""One forward pass as a graph of operations, and the residual branches in it.

A *branch* is a term of a sum, with all the operations that serve nothing else: the f of `x + f(x)`.
"""

import inspect
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from evoprune.pruning.models.modes import seeded
from evoprune.pruning.models.outputs import ModelInput, call, named_outputs
from evoprune.pruning.models.tensors import tensors_in

Term = tuple[int, int]  # an addition's place among the operations, and which of its two operands


@dataclass(frozen=True)
class Operation:
    """One of ATen's that depends on the model's input. The first stands for that input itself."""

    name: str
    inputs: list[int]  # earlier operations
    stored: frozenset[str]  # the parameters and buffers that it reads, also by way of a transpose or the like
    ancestors: int  # a bit for each operation that it depends on, and for itself


@dataclass
class ModuleCall:
    path: str
    arguments: list[tuple[int | None, str | None, Any]]  # each with its place and its name, as far as it has those
    start: int  # this and the next: in the operations
    end: int = 0
    output: Any = None
    made_by: dict[int, int] = field(default_factory=dict)  # for the id of each tensor in `output`, its operation

    def holds(self, operation: int) -> bool:
        return self.start <= operation < self.end


@dataclass(frozen=True)
class Branch:
    term: Term
    fork: int  # the last operation that it shares with the shortcut
    operations: frozenset[int]
    matrices: frozenset[str]
    has_plain_shortcut: bool  # as against one through a layer, like that of a ResNet's first block of a stage


class Graph(TorchDispatchMode):
    """Runs the model on `x`, with zeros for the `silenced` terms."""

    def __init__(self, model: nn.Module, x: ModelInput, silenced: Collection[Term] = ()) -> None:
        super().__init__()
        self.operations = [Operation("input", [], frozenset(), 1)]
        self.calls: list[ModuleCall] = []  # in the order in which they began
        self._silenced, self._open = silenced, list[ModuleCall]()
        self._made_by = WeakIdKeyDictionary()
        self._stems_from = WeakIdKeyDictionary()
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._stems_from[tensor] = frozenset({name})
        with ExitStack() as stack:
            for path, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave))
            with seeded(), self:
                self.outputs = list(named_outputs(call(model, x)).values())
        self.readers = self._count_readers()

    def is_live(self, operation: int) -> bool:
        """Whether an output depends on it."""
        return self.readers[operation] > 0

    def branches(self, macs: dict[str, float]) -> list[Branch]:
        """In the order of the pass. Of nested ones, as in a U-Net, only the innermost."""
        found = []
        for terms in self._sums():
            own = {term: self._serving_only(term) for term in terms}
            layers = {term: frozenset(self._stored(own[term]) & macs.keys()) for term in terms}
            shortcut = min(terms, key=lambda term: sum(macs[name] for name in layers[term]))
            for term in terms:
                fork = (self._operand(term).ancestors & self._operand(shortcut).ancestors).bit_length() - 1
                operations = frozenset(each for each in own[term] if each > fork)
                matrices = frozenset(self._stored(operations) & macs.keys())
                if term != shortcut and matrices:
                    found.append(Branch(term, fork, operations, matrices, not layers[shortcut]))
        innermost = [each for each in found if not any(other.term[0] in each.operations for other in found)]
        return sorted(innermost, key=lambda each: min(each.operations))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors, place = tensors_in([args, kwargs]), len(self.operations)
        inputs = [self._made_by[each] for each in tensors if each in self._made_by]
        stored = frozenset[str]().union(*(self._stems_from.get(each, ()) for each in tensors))
        name = func.overloadpacket.__name__.strip("_")
        for operand in (0, 1):
            if inputs and (place, operand) in self._silenced:
                args = list(args)
                in_place = operand == 0 and func._schema.is_mutable
                args[operand] = args[operand].zero_() if in_place else torch.zeros_like(args[operand])
        result = func(*args, **kwargs or {})
        if name == "add" and (len(inputs) != 2 or args[0].shape != args[1].shape):
            name = "shift"  # by a bias, a mask or the like
        if inputs:
            ancestors = 1 << place
            for each in inputs:
                ancestors |= self.operations[each].ancestors
            self.operations.append(Operation(name, inputs, stored, ancestors))
        for output in tensors_in(result):
            if inputs:
                self._made_by[output] = place
                self._stems_from.pop(output, None)
            else:
                self._stems_from[output] = stored
        return result

    def _enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.calls:
            self._made_by.update((tensor, 0) for tensor in tensors_in([args, kwargs]))
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        arguments: list[tuple[int | None, str | None, Any]] = [
            (place, names[place] if place < len(names) else None, value) for place, value in enumerate(args)
        ]
        arguments += [(names.index(name) if name in names else None, name, value) for name, value in kwargs.items()]
        self.calls.append(ModuleCall(path, arguments, len(self.operations)))
        self._open.append(self.calls[-1])

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        ended = self._open.pop()
        ended.end, ended.output = len(self.operations), output
        ended.made_by = {id(each): self._made_by[each] for each in tensors_in(output) if each in self._made_by}

    def _count_readers(self) -> Counter[int]:
        """How often each operation's result is read on the way to an output."""
        readers = Counter(self._made_by[each] for each in self.outputs if each in self._made_by)
        for place in reversed(range(len(self.operations))):
            if readers[place]:
                readers.update(self.operations[place].inputs)
        return readers

    def _sums(self) -> Iterator[list[Term]]:
        """The terms of each. A chain of additions is one sum, as in `x + attention(x) + mlp(x)`."""
        sums: dict[int, list[Term]] = {}
        for place, operation in enumerate(self.operations):
            if operation.name == "add" and self.is_live(place):
                sums[place] = []
                for operand, source in enumerate(operation.inputs):
                    chained = source in sums and self.readers[source] == 1
                    sums[place] += sums.pop(source) if chained else [(place, operand)]
        yield from sums.values()

    def _operand(self, term: Term) -> Operation:
        return self.operations[self.operations[term[0]].inputs[term[1]]]

    def _serving_only(self, term: Term) -> set[int]:
        """The operations that nothing would read if that term were dropped."""
        lost, unread, waiting = Counter[int](), set(), [self.operations[term[0]].inputs[term[1]]]
        while waiting:
            place = waiting.pop()
            lost[place] += 1
            if lost[place] == self.readers[place]:
                unread.add(place)
                waiting += self.operations[place].inputs
        return unread

    def _stored(self, operations: Collection[int]) -> set[str]:
        return {name for place in operations for name in self.operations[place].stored}
