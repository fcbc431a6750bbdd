"""A set of examples: turning its rows into batches, and dividing it so that nothing held out reaches the search."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.models.outputs import ModelInput, Named, moved, tensors_of
from evoprune.pruning.models.tensors import as_bytes
from evoprune.pruning.spec.errors import SpecError

PADDING = -100  # PyTorch's ignore_index
MASK = "attention_mask"
# A batch's `extras`. GROUP is [rows]: rows with one number, such as a query's passages, are split and scored together.
GROUP = "group"
WORD_TOKEN, WORD_START = "word token", "word start"  # [rows, time]: whether it is part of a word, and the first part
Rows = Tensor | slice
_CACHE_BYTES = 128 << 20  # of each split's batches

LEAST_ROWS = 2


@dataclass(frozen=True)
class Batch:
    x: ModelInput
    y: Tensor | None
    extras: dict[str, Tensor] = field(default_factory=dict)  # what a task must know of the rows, and the model not

    @property
    def targets(self) -> Tensor:
        assert self.y is not None
        return self.y

    @property
    def size_bytes(self) -> int:
        return sum(each.nbytes for each in (*tensors_of(self.x), self.y, *self.extras.values()) if each is not None)

    def __getitem__(self, rows: Rows) -> "Batch":
        extras = {name: each[rows] for name, each in self.extras.items()}
        return Batch(self.x[rows], None if self.y is None else self.y[rows], extras)

    def to(self, device: torch.device) -> "Batch":
        x = moved(self.x, device) if isinstance(self.x, Tensor) else self.x.to(device)
        return Batch(x, *moved((self.y, self.extras), device))


@dataclass(frozen=True)
class Collator:
    """For an `x` that is the model's input as it is. In some subclasses `x` only numbers rows kept elsewhere."""

    def divide(self, examples: "Examples", batch_size: int) -> Sequence[Rows]:
        """The batches for scoring, of nearly equal size: a last one of a single row would trip models that squeeze."""
        count = max(1, min(math.ceil(len(examples) / batch_size), len(examples) // min(batch_size, 2)))
        size, larger = divmod(len(examples), count)
        edges = [index * size + min(index, larger) for index in range(count + 1)]
        return [slice(edges[index], edges[index + 1]) for index in range(count)]

    def epoch(self, examples: "Examples", batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        """The batches of one pass of training. Every epoch has equally many."""
        order = torch.randperm(len(examples), generator=generator)
        return [order[rows] for rows in self.divide(examples, batch_size)]

    def batch(self, examples: "Examples", rows: Rows) -> Batch:
        return Batch(examples.x[rows], None if examples.y is None else examples.y[rows])

    def identity(self, examples: "Examples", row: int) -> bytes:
        """Equal for equal inputs, so that copies of a held-out row can be kept from the search."""
        return row_bytes(examples.x[row])


@dataclass(frozen=True)
class Examples:
    x: Tensor  # [rows, ...]
    y: Tensor | None  # [rows, ...]
    source: str  # how messages name it, as in "data 'valid.npz'"
    given: Tensor | None = None  # `y` as the user gave it, for their own scoring function
    collator: Collator = field(default_factory=Collator)
    running: bool = False  # whether each row goes on where the one before it ends
    references: tuple[str, ...] = ()  # of parallel text: each row's translation, with its unknown words

    def __len__(self) -> int:
        return len(self.x)

    @property
    def targets(self) -> Tensor:
        assert self.y is not None, f"{self.source} has no targets"
        return self.y

    @property
    def groups(self) -> list[int] | None:
        extras = self.collator.extras if isinstance(self.collator, NamedInputCollator) else {}
        return extras[GROUP][self.x].tolist() if GROUP in extras else None

    @property
    def units(self) -> int:
        """How many independent examples these are."""
        groups = self.groups
        return len(self) if groups is None else len(set(groups))

    def joined(self, other: "Examples") -> "Examples":
        """With other rows of the same file."""
        pairs = (self.y, other.y), (self.given, other.given)
        y, given = (None if first is None or second is None else torch.cat([first, second]) for first, second in pairs)
        references = self.references + other.references
        return replace(self, x=torch.cat([self.x, other.x]), y=y, given=given, references=references)

    def take(self, rows: Sequence[int]) -> "Examples":
        index = torch.tensor(rows, dtype=torch.long)
        y, given = (None if each is None else each[index] for each in (self.y, self.given))
        running = self.running and bool((index.diff() > 0).all())
        references = tuple(self.references[row] for row in rows) if self.references else ()
        return replace(self, x=self.x[index], y=y, given=given, running=running, references=references)

    def inputs(self, batch_size: int) -> list[ModelInput]:
        return [batch.x for batch in self.batches(batch_size)]

    def batches(self, batch_size: int, device: torch.device | None = None) -> "Batches":
        return Batches(self, self.collator.divide(self, batch_size), device)


class Batches:
    """Made on demand. With a device, the first are cached on the host as far as they fit; the latest always is.

    An LRU cache would never hit, since every candidate scans the batches in the same order.
    """

    def __init__(self, examples: Examples, parts: Sequence[Rows], device: torch.device | None) -> None:
        self._examples, self._parts, self._device = examples, parts, device
        self._cache: dict[int, Batch] = {}
        self._free_bytes = _CACHE_BYTES
        self._latest = -1

    def __len__(self) -> int:
        return len(self._parts)

    def order(self) -> Tensor:
        """The examples' rows as the batches give them."""
        rows = torch.arange(len(self._examples))
        return torch.cat([rows[part] for part in self._parts])

    def divided(self, most_rows: int) -> "Batches":
        """The same rows in the same order, in batches of at most so many."""
        rows, parts = torch.arange(len(self._examples)), list[Rows]()
        for part in self._parts:
            count = math.ceil(len(rows[part]) / most_rows)
            parts += rows[part].tensor_split(count) if count > 1 else [part]
        return Batches(self._examples, parts, self._device)

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Batch:
        if index not in self._cache:
            self._cache[index] = self._examples.collator.batch(self._examples, self._parts[index])
            self._free_bytes -= self._cache[index].size_bytes
            if self._device is None or self._free_bytes < 0:
                self._cache.pop(self._latest, None)
                self._latest = index
        if self._device is None or self._device.type == "cpu":
            return self._cache[index]
        return self._cache[index].to(self._device)


def row_bytes(row: Tensor) -> bytes:
    return as_bytes(row).numpy().tobytes()


def by_length(lengths: Tensor, order: Tensor, batch_size: int, generator: torch.Generator) -> list[Tensor]:
    """Shuffled batches whose rows have one length. Rows that are near in `order` go together."""
    alike = [order[lengths[order] == length] for length in lengths.unique()]
    parts = [part for rows in alike for part in rows.tensor_split(math.ceil(len(rows) / batch_size))]
    return [parts[index] for index in torch.randperm(len(parts), generator=generator)]


@dataclass(frozen=True)
class MemmapCollator(Collator):
    """An array too large to convert at once. `x` numbers its rows."""

    array: Tensor
    convert: Callable[[Tensor], Tensor]

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        return replace(super().batch(examples, rows), x=self.convert(self.array[examples.x[rows]]))

    def identity(self, examples: Examples, row: int) -> bytes:
        return row_bytes(self.convert(self.array[examples.x[row : row + 1]]))


@dataclass(frozen=True)
class NamedInputCollator(Collator):
    """Several named inputs, whose rows `x` numbers.

    With `lengths`, a batch's rows all have one length, so no padding enters calibration statistics.
    """

    arrays: dict[str, Tensor]
    as_keywords: bool = True  # or else as one dict
    lengths: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)

    def examples(self, y: Tensor | None, source: str) -> Examples:
        return Examples(torch.arange(len(next(iter(self.arrays.values())))), y, source, collator=self)

    def unpadded(self, examples: Examples) -> Examples:
        """The examples with `lengths` from their attention mask, and any left padding moved to the right."""
        mask = self.arrays[MASK] != 0
        if mask.dim() != 2 or not mask.any(1).all():
            raise SpecError(f"{examples.source}: {MASK} must be [n, time], with a 1 in every row. Check it.")
        order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
        rows = torch.arange(len(mask)).unsqueeze(1)
        arrays = {name: each[rows, order] if self._by_token(each) else each for name, each in self.arrays.items()}
        y = examples.y
        if y is not None and y.shape[1:] == mask.shape[1:]:
            y = y.long().where(mask, PADDING)[rows, order]
        return replace(examples, y=y, collator=replace(self, arrays=arrays, lengths=mask.sum(1)))

    def _by_token(self, array: Tensor) -> bool:
        return array.shape[1:2] == self.arrays[MASK].shape[1:]

    def divide(self, examples: Examples, batch_size: int) -> Sequence[Rows]:
        if self.lengths is None:
            return super().divide(examples, batch_size)
        return self.epoch(examples, batch_size, torch.Generator().manual_seed(0))

    def epoch(self, examples: Examples, batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        if self.lengths is None:
            return super().epoch(examples, batch_size, generator)
        order = torch.randperm(len(examples), generator=generator)
        return by_length(self.lengths[examples.x], order, batch_size, generator)

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        index, y = examples.x[rows], super().batch(examples, rows).y
        arrays = {name: array[index] for name, array in self.arrays.items()}
        extras = {name: array[index] for name, array in self.extras.items()}
        if self.lengths is not None:
            length = int(self.lengths[index].max())
            extras |= {name: each[:, :length] for name, each in extras.items() if each.dim() > 1}
            arrays |= {name: each[:, :length].contiguous() for name, each in arrays.items() if self._by_token(each)}
            if y is not None and y.dim() == 2 and self._by_token(y):
                y = y[:, :length]
        return Batch(Named(arrays, self.as_keywords), y, extras)

    def identity(self, examples: Examples, row: int) -> bytes:
        if GROUP in self.extras:
            return row_bytes(self.extras[GROUP][examples.x[row]])
        x = self.batch(examples, slice(row, row + 1)).x
        assert isinstance(x, Named)
        return b"".join(row_bytes(array) for _, array in sorted(x.arrays.items()))


def group_numbers(texts: Sequence[str]) -> Tensor:
    """Equal for equal texts in any file, and small enough to be exact as a float64."""
    digests = (hashlib.blake2b(text.encode(), digest_size=6).digest() for text in texts)
    return torch.tensor([int.from_bytes(each) for each in digests])


def fingerprints(examples: Examples, rows: list[int] | None = None) -> Iterator[bytes]:
    """One digest per row, equal for equal inputs."""
    identities = (examples.collator.identity(examples, row) for row in (range(len(examples)) if rows is None else rows))
    return (hashlib.blake2b(identity, digest_size=16).digest() for identity in identities)


def hold_out(examples: Examples, strata: list[int] | None, search_share: float, seed: int) -> tuple[Examples, Examples]:
    """The search data and the held-out data, with equal inputs on one side.

    With `strata`, rows are drawn by seed and evenly from each stratum. Without, both are contiguous.
    """
    search_rows = max(int(len(examples) * search_share), min(LEAST_ROWS, len(examples) // 2))
    if examples.running and len(examples) >= 2 * LEAST_ROWS:  # Any other cut would break the text.
        return examples.take(range(search_rows)), examples.take(range(search_rows, len(examples)))
    copies = defaultdict(list)
    for row, fingerprint in enumerate(fingerprints(examples)):
        copies[fingerprint].append(row)
    groups = list(copies.values())  # of rows with equal inputs
    search: list[int] = []
    held: list[int] = []
    if strata is None:
        for group in groups:
            (search if len(search) < search_rows else held).extend(group)
    else:
        shuffled = [groups[index] for index in np.random.default_rng([seed, 0]).permutation(len(groups))]
        # Within a class the largest groups are dealt first, so that single rows can even the shares out.
        for group in sorted(shuffled, key=lambda group: (strata[group[0]], -len(group))):
            is_behind = len(search) * (1 - search_share) <= len(held) * search_share
            (search if is_behind else held).extend(group)
    if min(len(search), len(held)) < LEAST_ROWS:
        raise SpecError(
            f"{examples.source} has only {len(groups)} different examples, too few to split into search data and "
            "held-out data. Give more; a few thousand are best."
        )
    return examples.take(sorted(search)), examples.take(sorted(held))


def draw(examples: Examples, count: int, avoid: set[bytes], seed: int) -> tuple[list[int], int]:
    """Up to `count` rows in seeded order whose inputs are not in `avoid`, and how many were passed over."""
    order = np.random.default_rng([seed, 1]).permutation(len(examples)).tolist()
    if (groups := examples.groups) is not None:  # Group by group, so that the rest is whole groups too.
        places = {
            group: place for place, group in enumerate(np.random.default_rng([seed, 1]).permutation(np.unique(groups)))
        }
        order.sort(key=lambda row: places[groups[row]])
    allowed = (row for row, digest in zip(order, fingerprints(examples, order), strict=True) if digest not in avoid)
    rows = list(islice(allowed, count))
    looked_at = order.index(rows[-1]) + 1 if len(rows) == count else len(order)
    return rows, looked_at - len(rows)
