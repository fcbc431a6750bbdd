"""Trial cuts, which catch what no trace shows, such as a width written into `forward`.

With some units of a set cut out, the model must answer as it does with those units masked, and must still run in
training mode. Where it does not, an attribute such as `self.num_heads` may hold the width, so the trial is repeated
with likely attributes scaled along with the cut, and then with the sizes that are written into its views rewritten.

Masking is no reference for units that a norm spans. Those must be exchangeable: shuffled in all their places, they
leave the outputs as they are. And the model must run without some of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import combinations

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.channels.attributes import Adjustments, Attribute, layer_attributes
from evoprune.pruning.compression.channels.forwards import Attention, Replacement, own_forwards
from evoprune.pruning.compression.channels.remedies import Remedies, rewrites_of
from evoprune.pruning.compression.channels.sets import ChannelSet, axis_masks, cut
from evoprune.pruning.compression.channels.tracer import Tracer
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.modes import seeded, training_error
from evoprune.pruning.models.outputs import ModelInput, call, named_outputs, tensor_at
from evoprune.pruning.models.precision import widened
from evoprune.pruning.models.tensors import Attributes, differ, fusing_attributes, resize

_TOLERANCE = 1e-3  # of an output's norm: more than summing in another order explains in fp32
_IN_EVAL = "without some of them the model failed or answered wrongly; look for a fixed size in forward"
_IN_ORDER = "their order matters, as where a position encoding is computed or is a buffer outside the state dict"
_DIVIDED = "{} divides or reorders them, and with fewer they land in other places; look for a fixed size or shift"
_IN_TRAINING = "without some of them the model failed in training mode; look for a fixed size in forward"


class Trials:
    """Tries sets on the batches `parts`, and leaves the model as it was."""

    def __init__(self, model: nn.Module, state: State, parts: list[ModelInput], tracer: Tracer) -> None:
        self._model, self._state, self._parts = model, state, parts
        self.workings = tracer.workings  # the outputs that are not compared
        self._attentions = list(tracer.attentions.values())
        self._rewrites: dict[ChannelSet, Sequence[Replacement]] = {}
        self.passed: list[ChannelSet] = []
        self.failed: dict[ChannelSet, str] = {}  # with the reason
        self._attributes: dict[ChannelSet, list[Attribute]] = {}
        self._remedies = Remedies(model, state)
        self._retried: set[ChannelSet | tuple[ChannelSet, ...]] = set()
        with widened(model):
            self._dense_errors = self._training_errors()

    def admit(self, sets: list[ChannelSet]) -> None:
        """As the first release did, whose checkpoints rely on the same sets passing in the same order."""
        self._attributes |= {each: self._remedies.likely(each) for each in sets}
        with widened(self._model):  # In half precision, rounding would hide a wrong cut.
            self._bisect(sets)

    def admit_further(self, sets: list[ChannelSet]) -> None:
        """With a wider search for attributes. Sets that have failed alone may share one, and are tried as one."""
        self._remedies.further = True
        again = [each for each in self.failed if each not in self._retried and rewrites_of([each], loose=False)]
        for each in again:
            del self.failed[each]
        self._retried.update(sets, again)
        for each in (each for each in sets if each.norms and not self._exchangeable(each)):
            self.failed[each] = _IN_ORDER
        # Once a set that a norm spans has passed, outputs are no longer compared.
        for spanned in (False, True):
            self.admit([each for each in (*again, *sets) if bool(each.norms) == spanned and each not in self.failed])
            failed = [each for each in self.failed if (spanned or not each.norms) and not each.queries]
            for division in sorted({number for each in failed for number in each.divisions}):
                self._join([each for each in failed if division in each.divisions])
            self._join(failed)

    def _join(self, failed: list[ChannelSet]) -> None:
        by_units = defaultdict(list)
        for each in (each for each in failed if each in self.failed):
            if self.failed[each] != _IN_ORDER and not any(map(each.overlaps, self.passed)):
                by_units[each.units, each.heads].append(each)
        for members in (each for each in by_units.values() if len(each) > 1):
            if tuple(members) in self._retried or any(a.overlaps(b) for a, b in combinations(members, 2)):
                continue
            self._retried.add(tuple(members))
            joined = ChannelSet.joining(members)
            self.admit([joined])
            for each in members if joined in self.passed else [joined]:
                del self.failed[each]

    def adjustments(self, sets: list[ChannelSet]) -> Adjustments:
        """All that must follow when these sets are cut."""
        guessed = [attribute for each in sets for attribute in self._attributes[each]]
        replacements: list[list[Replacement]] = [
            [*self._attentions_of(each), *self._rewrites.get(each, [])] for each in sets
        ]
        own = own_forwards(self._model, (each for some in replacements for each in some))
        sizes = {axis: self._state[axis[0]].shape[axis[1]] for each in sets for axis in each.consumers}
        return Adjustments(sets, layer_attributes(self._model, sets, self._state) + guessed, replacements, own, sizes)

    def _attentions_of(self, channels: ChannelSet) -> list[Attention]:
        names = {name for name, _ in channels.places}
        return [each for each in self._attentions if not names.isdisjoint(each.weights)]

    def _bisect(self, sets: list[ChannelSet]) -> None:
        """Most sets pass, so they are tried together, and halved only to find those that do not."""
        fault = self._fault([*self.passed, *sets]) if sets else None
        if fault is None:
            self.passed += sets
        elif len(sets) > 1:
            self._bisect(sets[: len(sets) // 2])
            self._bisect(sets[len(sets) // 2 :])
        else:
            (channels,) = sets
            for attributes, rewrites in self._remedies.of(channels, self.passed):
                self._attributes[channels], self._rewrites[channels] = attributes, rewrites
                if self._fault([*self.passed, channels]) is None:
                    self.passed.append(channels)
                    return
            if fault == _IN_EVAL and channels.divisions:
                fault = _DIVIDED.format(next(iter(channels.divisions.values())))
            self.failed[channels] = fault

    def _fault(self, sets: list[ChannelSet]) -> str | None:
        """What goes wrong when these sets are cut together, if anything."""
        adjustments = self.adjustments(sets)
        dense = adjustments.values([torch.ones(each.units, dtype=torch.bool) for each in sets])
        # Fused, torch's transformer layers would pass by a replaced forward.
        fused = fusing_attributes(self._model) if adjustments.own_forwards else {}
        unfused, spanned = dict.fromkeys(fused, 0), any(each.norms for each in sets)
        averaged = any(self._attentions_of(each) for each in sets if each.heads)
        for kept in _trial_cuts(sets, self._remedies.further):
            masks = axis_masks(sets, kept, self._state)
            masked: State = {}
            for name, axis in dict.fromkeys(axis for each in sets for axis in each.consumers):
                gone = (~masks[name, axis]).nonzero().flatten()
                masked[name] = masked.get(name, self._state[name]).index_fill(axis, gone, 0)
            try:
                with self._holding(cut(self._state, masks), adjustments.values(kept) | unfused, dense | fused):
                    found, errors = self._outputs(), self._training_errors()
                with self._holding(masked, unfused, fused):
                    expected = self._outputs()
            except Exception:  # The user's code can fail in any way.
                return _IN_EVAL
            if not _agree(expected, found, shapes_only=spanned, averaged=averaged):
                return _IN_EVAL
            if any(error and error != dense for error, dense in zip(errors, self._dense_errors, strict=True)):
                return _IN_TRAINING
        return None

    def _exchangeable(self, channels: ChannelSet) -> bool:
        order = torch.randperm(channels.units, generator=torch.Generator().manual_seed(0))
        order = order.roll(1)[order.argsort()]  # one cycle, so that no unit stays in its place
        shuffled: State = {}
        for (name, axis), places in channels.places.items():
            indices = torch.arange(self._state[name].shape[axis]).index_put_((places,), places[order])
            shuffled[name] = shuffled.get(name, self._state[name]).index_select(axis, indices)
        with widened(self._model):
            expected = self._outputs()
            with suppress(Exception), self._holding(shuffled, {}, {}):  # The user's code can fail in any way.
                return _agree(expected, self._outputs())
        return False

    @contextmanager
    def _holding(self, tensors: State, attributes: Attributes, afterwards: Attributes) -> Iterator[None]:
        before = {name: tensor_at(self._model, name).data for name in tensors}
        try:
            converted = {name: tensor.to(before[name]) for name, tensor in tensors.items()}
            resize(self._model, converted, attributes)
            yield
        finally:
            with suppress(RuntimeError):  # A scripted module's constants could not be set in the first place.
                resize(self._model, before, afterwards)

    def _outputs(self) -> list[Tensor]:
        with seeded():
            outputs = [pair for x in self._parts for pair in named_outputs(call(self._model, x)).items()]
        return [output.double() for name, output in outputs if name not in self.workings]

    def _training_errors(self) -> list[str | None]:
        """The outputs cannot be compared, since dropout draws other masks for other shapes."""
        return [training_error(self._model, x) for x in self._parts]


def _agree(expected: list[Tensor], found: list[Tensor], shapes_only: bool = False, averaged: bool = False) -> bool:
    """If `averaged`, a further output may be attention weights, whose mean over fewer heads is another."""
    if [each.shape for each in expected] != [each.shape for each in found]:
        return False
    for index, (want, got) in enumerate(zip(expected, found, strict=True)):
        weights = averaged and index > 0 and want.dim() > 1 and bool(((want.sum(-1) - 1).abs() < _TOLERANCE).all())
        if not shapes_only and not weights and differ(want, got, _TOLERANCE):
            return False
    return True


def _trial_cuts(sets: list[ChannelSet], last_alone: bool) -> Iterator[list[Tensor]]:
    """Two at random, and as many more as it takes for any two sets of one size to have had different widths."""
    generator = torch.Generator().manual_seed(0)
    first, second = ([_random_cut(each, narrowest, generator) for each in sets] for narrowest in (0.0, 0.5))
    yield from (first, second)
    if last_alone and len(sets) > 1:  # Its remedy must not rely on the others being cut too.
        yield [*map(torch.ones_like, first[:-1]), first[-1]]
    seen, numbers = Counter[tuple[int, int, int]](), []
    for each, one, other in zip(sets, first, second, strict=True):
        widths = each.units, int(one[0].sum()), int(other[0].sum())
        numbers.append(seen[widths])
        seen[widths] += 1
    for bit in range(max(numbers).bit_length()):
        yield [kept | bool(number >> bit & 1) for kept, number in zip(first, numbers, strict=True)]
    yield from _lopsided_cuts(sets)


def _lopsided_cuts(sets: list[ChannelSet]) -> Iterator[list[Tensor]]:
    """For sets that are divided, since a random cut may happen to take equally many from every piece.

    Each keeps an odd number of its last units, and of any two, one does so while the other stays whole.
    """
    divided = [each for each in sets if each.divisions]
    for bit in range(len(divided).bit_length()):
        chosen = {each for number, each in enumerate(divided, 1) if number >> bit & 1}
        counts = [max(each.units // 3, each.fewest) | 1 if each in chosen else each.units for each in sets]
        yield [
            (torch.arange(each.units) >= each.units - count).expand(len(each.parts), -1)
            for each, count in zip(sets, counts, strict=True)
        ]


def _random_cut(channels: ChannelSet, narrowest: float, generator: torch.Generator) -> Tensor:
    """A mask that keeps 50 to 95% of the units or, with the chance `narrowest`, as few as it may."""
    chance, share = torch.rand(2, generator=generator).tolist()
    count = 0 if chance < narrowest else int(channels.units * (0.5 + 0.45 * share))
    orders = torch.stack([torch.randperm(channels.units, generator=generator) for _ in channels.parts])
    return orders < max(count, channels.fewest)
