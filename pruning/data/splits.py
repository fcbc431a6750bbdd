"""Dividing the data so that nothing held out reaches the search."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.spec.errors import SpecError

LEAST_ROWS = 2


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
    allowed = (row for row, digest in zip(order, fingerprints(examples, order), strict=True) if digest not in avoid)
    rows = list(islice(allowed, count))
    looked_at = order.index(rows[-1]) + 1 if len(rows) == count else len(order)
    return rows, looked_at - len(rows)
