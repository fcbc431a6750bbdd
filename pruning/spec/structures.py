"""The values of the spec's `structure`. This is where a kind of compression is registered."""

import re
from dataclasses import dataclass

from evoprune.pruning.spec.errors import SpecError, suggest


@dataclass(frozen=True)
class Structure:
    folder: str  # under compression/; it has `plan_compressor(model, structure)`
    minimize: str = "weights"  # the default cost
    changes_shapes: bool = False


# In the order in which they compose: each works on what the earlier ones left.
STRUCTURES = {
    "blocks": Structure("blocks", minimize="macs", changes_shapes=True),
    "channels": Structure("channels", minimize="macs", changes_shapes=True),
    "weights": Structure("sparsity"),
    "N:M": Structure("sparsity"),
}


def structure_named(text: str) -> Structure:
    if text in STRUCTURES and text != "N:M":
        return STRUCTURES[text]
    parse_pattern(text)
    return STRUCTURES["N:M"]


def parse_pattern(text: str) -> tuple[int, int]:
    """How many of how many are kept."""
    match = re.fullmatch(r"([0-9]{1,4}):([0-9]{1,4})", text)
    if not match:
        names = [name for name in STRUCTURES if name != "N:M"]
        raise SpecError(
            f"'{text[:80]}' is no structure.{suggest(text, names)} Give {', '.join(names)}, or a pattern such as 2:4."
        )
    if not 0 < int(match[1]) < int(match[2]):
        raise SpecError(f"'{text}' must keep some and not all. 2:4 keeps two of every four inputs.")
    return int(match[1]), int(match[2])
