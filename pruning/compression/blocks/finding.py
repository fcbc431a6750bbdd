"""From a model's residual branches to what can be removed: which modules stop working, and what they return instead.

The model's own code stays as it is, so a branch goes by way of its modules. Each such removal is tried, and must give
what the model gives with that branch's term set to zero.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.base import InspectedModel
from evoprune.pruning.compression.blocks.graph import Branch, Graph, ModuleCall
from evoprune.pruning.models.modes import seeded, shortened, training_error, unfused
from evoprune.pruning.models.outputs import ModelInput, Tokens, call, named_outputs, tensor_at
from evoprune.pruning.models.precision import widened
from evoprune.pruning.models.pretrained.huggingface import is_hugging_face, quiet_transformers
from evoprune.pruning.models.tensors import Attributes, differ, own_forward, resize
from evoprune.pruning.models.weights import Weight, matches
from evoprune.pruning.spec.errors import SpecError, describe

_FEW_LAYERS = 8  # With no more, trying each block alone is as quick as trying them together.
_TOLERANCE = 1e-3  # of an output's norm: more than summing in another order explains in fp32
# Between a branch's modules, these would run on what the removed ones return, and they need its real shape.
_NEEDS_SHAPES = re.compile(r"view|reshape|mm$|attention|convolution|split|unbind|cat$|stack")
_ALONG_CHANNELS = re.compile(r"convolution|batch_norm|group_norm")


@dataclass(frozen=True)
class Block:
    """What goes together: a residual branch, or a whole layer with all its branches."""

    name: str
    forwards: dict[str, Any]  # by module: what it returns instead, as `_Removed` in standalone.py reads that
    tensors: tuple[str, ...]  # that become empty
    bias: str | None = None  # of the last module. It stays, and holds the mean of what the branch added.
    axis: int = -1  # of that module's output, along which the bias lies
    is_layer: bool = False
    parts: tuple[str, ...] = ()  # of a layer: its branches, if it goes as soon as they all have

    @property
    def attributes(self) -> Attributes:
        """That remove it."""
        return {f"{path}.forward": {"kind": "removed", "returns": form} for path, form in self.forwards.items()}

    def attributes_in(self, model: nn.Module) -> Attributes:
        """As they are while it is there."""
        return {f"{path}.forward": own_forward(model, path) for path in self.forwards}


Trial = tuple[Block, Branch | None]  # with no branch for a whole layer


def find_blocks(inspected: InspectedModel, weights: list[Weight]) -> tuple[list[Block], dict[str, str]]:
    """In the order of the pass. Also, for the weights of branches that must stay, why."""
    model = inspected.module
    batches = sorted(inspected.sample.take(range(min(len(inspected.sample), 5))).inputs(3), key=len, reverse=True)
    try:
        with unfused(model), widened(model):  # In half precision, rounding would hide a wrong removal.
            finder = _Finder(inspected, weights, [shortened(x) for x in batches[:2]])
            return finder.blocks(), finder.reasons
    except Exception as error:  # The user's code can fail in any way.
        raise SpecError(
            f"the model's blocks could not be followed ({describe(error)}). Try structure: channels.", field="structure"
        ) from error


class _Finder:
    def __init__(self, inspected: InspectedModel, weights: list[Weight], batches: list[ModelInput]) -> None:
        self._model, self._spec, self._dense = inspected.module, inspected.spec, inspected.dense
        self._batches, self._allowed = batches, {weight.name for weight in weights}
        self._macs = {name: macs for name, macs in inspected.inspection.macs.items() if macs}
        self._graph = Graph(self._model, batches[0])
        self._times_called = Counter(each.path for each in self._graph.calls)
        self._modules = dict(self._model.named_modules())
        self._shared = {name for names in self._dense.tied if len(names) > 1 for name in names}
        self._dense_error, self._dense_decodes = training_error(self._model, batches[0]), self._decodes_with_cache()
        self._noted: list[Trial] | None = None  # While this is a list, trials are only noted in it, and pass.
        self._cleared: list[Block] = []
        self.reasons: dict[str, str] = {}

    def blocks(self) -> list[Block]:
        by_layer: dict[str, list[Branch]] = {}
        branches = self._graph.branches(self._macs)
        for branch in branches:
            by_layer.setdefault(self._layer_of(branch), []).append(branch)
        if len(by_layer) > _FEW_LAYERS:
            # The first layer often does more than the others, such as making a bias that they all use.
            self._noted = []
            self._blocks_of(dict(list(by_layer.items())[1:]), branches)
            noted, self._noted, self.reasons = self._noted, None, {}
            for is_layer in (False, True):
                self._clear_together([(block, branch) for block, branch in noted if block.is_layer == is_layer])
        blocks = self._blocks_of(by_layer, branches)
        for name in (name for branch in branches for name in branch.matrices):
            self.reasons.setdefault(name, "its block is not a whole layer, and a config can state only those")
        return blocks

    def _clear_together(self, trials: list[Trial]) -> None:
        """One trial for each block would take a time that grows with the square of the depth.

        Half of them go at once, by one bit of their number, so that each has gone while each other one stayed.
        """
        halves = (
            [trial for number, trial in enumerate(trials) if number >> bit & 1 == value]
            for bit in range((len(trials) - 1).bit_length())
            for value in (0, 1)
        )
        if len(trials) > 1 and not any(map(self._fault, halves)):
            self._cleared += [block for block, _ in trials]

    def _blocks_of(self, by_layer: dict[str, list[Branch]], branches: list[Branch]) -> list[Block]:
        blocks = []
        for path, own in by_layer.items():
            layer = self._layer(path, own)
            if self._spec.uniform_widths or (layer and len(own) == 1):  # A config can state only whole layers.
                blocks += [layer] if layer else []
                continue
            parts = [block for branch in own if (block := self._branch(branch, branches))]
            blocks += parts
            if layer:
                # With a branch that cannot go alone, the layer is a decision of its own.
                blocks.append(
                    replace(layer, parts=tuple(each.name for each in parts)) if len(parts) == len(own) else layer
                )
        return blocks

    def _layer_of(self, branch: Branch) -> str:
        """The innermost entry of a list of modules that holds the branch and its sum, or else the innermost module."""
        around = [e.path for e in self._graph.calls if e.holds(min(branch.operations)) and e.holds(branch.term[0])]
        listed = [path for path in around if path and self._is_list(path.rpartition(".")[0])]
        return (listed[:1] if self._spec.uniform_widths and listed else listed or around or [""])[-1]

    def _is_list(self, path: str) -> bool:
        return isinstance(self._modules[path], nn.ModuleList | nn.Sequential)

    def _layer(self, path: str, branches: list[Branch]) -> Block | None:
        """The module as a whole, passing its input on. That also saves its sums and the norms after them."""
        called = next((each for each in self._graph.calls if each.path == path), None)
        given = called and _first_tensor(called)
        if not path or not called or not given or not all(each.has_plain_shortcut for each in branches):
            return None
        tensors = self._tensors_of([path])
        if (set(tensors) & self._macs.keys()) - {name for each in branches for name in each.matrices}:
            return None
        block = Block(path, {path: self._returns(called, {"argument": given[:2]})}, tensors, is_layer=True)
        results = [each for each in named_outputs(called.output).values() if self._is_result(called, each)]
        if [each.shape for each in results] != [given[2].shape]:
            return None
        return block if self._passes(block, None) else None

    def _branch(self, branch: Branch, everyone: list[Branch]) -> Block | None:
        calls = self._calls_within(branch)
        tensors = self._tensors_of([each.path for each in calls])
        graph = self._graph
        between = [graph.operations[i] for i in branch.operations if not any(each.holds(i) for each in calls)]
        if branch.matrices - set(tensors) or any(
            _NEEDS_SHAPES.search(each.name) and each.ancestors >> branch.fork & 1 for each in between
        ):
            self._explain(branch.matrices, "its branch is written out in forward; move it into a module of its own")
            return None
        bias, axis = self._last_bias(calls[-1])
        block = Block(self._name(calls, branch, everyone), {}, tuple(e for e in tensors if e != bias), bias, axis)
        # A constant that broadcasts is the cheapest. One that is added to in place needs the shortcut's shape.
        for expanded in (False, True) if branch.has_plain_shortcut else (False,):
            forwards = {each.path: self._stand_in(each, block, each is calls[-1], expanded) for each in calls}
            if self._passes(replace(block, forwards=forwards), branch):
                return replace(block, forwards=forwards)
        return None

    def _calls_within(self, branch: Branch) -> list[ModuleCall]:
        """The outermost modules with parameters that work for this branch alone."""
        calls: list[ModuleCall] = []
        for each in self._graph.calls:
            if each.start <= branch.fork or (calls and each.start < calls[-1].end):
                continue
            live = set(filter(self._graph.is_live, range(each.start, each.end)))
            if live and live <= branch.operations and _first_tensor(each) and self._tensors_of([each.path]):
                calls.append(each)
        return calls

    def _name(self, calls: list[ModuleCall], branch: Branch, everyone: list[Branch]) -> str:
        """The module that holds just this branch, or else its first with a weight."""
        around = [e.path for e in self._graph.calls if e.holds(calls[0].start) and e.holds(calls[-1].end - 1)]
        common = calls[0].path if len(calls) == 1 else around[-1]
        others = (name for each in everyone if each is not branch for name in each.matrices)
        if common and not any(name.startswith(f"{common}.") for name in others):
            return common
        return next(each.path for each in calls if not branch.matrices.isdisjoint(self._tensors_of([each.path])))

    def _last_bias(self, called: ModuleCall) -> tuple[str | None, int]:
        """The one that no layer comes after, and its axis in the module's output."""
        output = next(each for each in named_outputs(called.output).values() if self._is_result(called, each))
        for place in filter(self._graph.is_live, reversed(range(called.start, called.end))):
            operation = self._graph.operations[place]
            axis = 1 if _ALONG_CHANNELS.search(operation.name) and output.dim() > 1 else -1
            for name in sorted(operation.stored):
                if name.endswith("bias") and tensor_at(self._model, name).shape == (output.shape[axis],):
                    return (name if name in self._dense.state else None), axis
            if operation.stored & self._macs.keys():
                break
        return None, -1

    def _stand_in(self, called: ModuleCall, block: Block, is_last: bool, expanded: bool) -> Any:
        given = _first_tensor(called)
        assert given is not None
        form: dict[str, Any] = {"argument": given[:2]}
        if is_last or not expanded:
            output = next(each for each in named_outputs(called.output).values() if self._is_result(called, each))
            form["shape"] = [1] * output.dim()
        if is_last and block.bias:
            form["bias"], form["shape"][block.axis] = block.bias.removeprefix(f"{called.path}."), -1
        if is_last and expanded:
            form["expanded"] = True
        return self._returns(called, form)

    def _returns(self, called: ModuleCall, result: dict[str, Any]) -> Any:
        """The module's output, with `result` for what it computed, its arguments passed on, and None for the rest."""

        def form(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [form(each) for each in value]
            if self._is_result(called, value):
                return result
            passed_on = [key for *key, argument in called.arguments if argument is value and value is not None]
            return {"argument": passed_on[0]} if passed_on else None

        return form(called.output)

    def _is_result(self, called: ModuleCall, value: Any) -> bool:
        place = called.made_by.get(id(value), -1)
        return called.holds(place) and self._graph.is_live(place)

    def _tensors_of(self, paths: list[str]) -> tuple[str, ...]:
        """Counters and other scalars stay."""
        prefixes = tuple(f"{path}." for path in paths)
        state = self._dense.state
        return tuple(name for name in state if name.startswith(prefixes) and state[name].dim())

    def _passes(self, block: Block, branch: Branch | None) -> bool:
        reason = self._objection(block)
        if not reason and self._noted is not None:
            self._noted.append((block, branch))
        elif not reason and block not in self._cleared:
            reason = self._fault([(block, branch)])
        if reason:
            self._explain(set(block.tensors) & self._macs.keys(), reason)
        return not reason

    def _explain(self, names: frozenset[str] | set[str], reason: str) -> None:
        self.reasons |= dict.fromkeys(names, reason)

    def _objection(self, block: Block) -> str | None:
        tensors = [*block.tensors, *filter(None, [block.bias])]
        if any(self._times_called[path] > 1 for path in block.forwards):
            return "its block runs more than once in a pass"
        if not (self._shared | self._dense.overlapping).isdisjoint(tensors):
            return "its block shares weights with another part of the model"
        if matches(tensors, self._spec.exclude) or set(tensors) & self._macs.keys() - self._allowed:
            return "its block has a tensor that must stay, as by include or exclude"
        return None

    def _fault(self, trials: list[Trial]) -> str | None:
        """What goes wrong without those blocks. Without whole layers, the outputs need only keep their shapes."""
        (first, *others), terms = self._batches, [branch.term for _, branch in trials if branch]
        expected = Graph(self._model, first, terms).outputs if terms else self._graph.outputs
        try:
            with ExitStack() as removed, seeded():
                for block, _ in trials:
                    removed.enter_context(self._without(block))
                found = list(named_outputs(call(self._model, first)).values())
                for x in others:
                    call(self._model, x)
                error, decodes = training_error(self._model, first), self._decodes_with_cache()
        except Exception:  # The user's code can fail in any way.
            return "without its block the model failed"
        tolerance, pairs = _TOLERANCE if terms else torch.inf, zip(expected, found, strict=False)
        if len(found) != len(expected) or any(differ(a.double(), b.double(), tolerance) for a, b in pairs):
            return "its block does more than add to the residual stream"
        if error and error != self._dense_error:
            return "without its block the model failed in training mode"
        if self._dense_decodes and not decodes:
            return "the model reads the length of its key-value cache from this block"
        return None

    @contextmanager
    def _without(self, block: Block) -> Iterator[None]:
        before = {name: tensor_at(self._model, name).data for name in [*block.tensors, *filter(None, [block.bias])]}
        tensors = {
            name: torch.zeros_like(each) if name == block.bias else emptied(each) for name, each in before.items()
        }
        own = block.attributes_in(self._model)
        try:
            resize(self._model, tensors, block.attributes)
            yield
        finally:
            resize(self._model, before, own)

    def _decodes_with_cache(self) -> bool:
        """Whether it is a Hugging Face model that reads on from its key-value cache as it does without one."""
        model: Any = self._model
        x = self._batches[0]
        if not (is_hugging_face(model) and model.can_generate() and isinstance(x, Tokens)):
            return False
        *given, (name, ids) = zip(x.convention.names, x.ids, strict=True)
        run, half = partial(model, **dict(given), use_cache=True), max(ids.shape[1] // 2, 1)
        try:
            with quiet_transformers():
                cache = run(**{name: ids[:, :half]}).past_key_values
                cached = run(**{name: ids[:, half:]}, past_key_values=cache).logits
                return not differ(run(**{name: ids}).logits[:, half:], cached, _TOLERANCE)
        except Exception:  # Each model fails in its own way.
            return False


def emptied(tensor: Tensor) -> Tensor:
    return tensor.new_empty([0] * tensor.dim())


def _first_tensor(called: ModuleCall) -> tuple[int | None, str | None, Tensor] | None:
    return next((e for e in called.arguments if isinstance(e[2], Tensor) and e[2].is_floating_point()), None)
