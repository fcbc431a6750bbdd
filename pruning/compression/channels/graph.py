"""What a job may cut from a model, and to which widths."""

import math
from dataclasses import dataclass

from evoprune.pruning.compression.channels.consumers import Consumer
from evoprune.pruning.compression.channels.cutting import Attribute
from evoprune.pruning.compression.channels.sets import ChannelSet

_WIDEST_STEP = 8  # channels: one AVX register of fp32, and what tensor cores ask for
_LEAST_STEPS = 8
_SPACING = 0.96


@dataclass(frozen=True)
class ChannelGraph:
    sets: list[ChannelSet]
    widths: list[list[int]]  # by set: how many units it may keep, in rising order
    consumers: list[Consumer]
    attributes: list[Attribute]  # of modules
    settings: list[Attribute]  # of a Hugging Face model's config

    @property
    def dense_units(self) -> list[int]:
        return [each[-1] for each in self.widths]

    @property
    def tensors(self) -> list[str]:
        """All that may change."""
        cut = [name for each in self.sets for name, _ in each.places]
        return list(dict.fromkeys([*cut, *(each.shift[0] for each in self.consumers if each.shift)]))


def allowed_widths(channels: ChannelSet, round_to: int | None) -> list[int]:
    """In units, and at least 4% apart. By default the multiple is 8 channels, or less where that leaves few steps."""
    width = channels.units * channels.channels_each
    multiple = round_to or min(_WIDEST_STEP, 2 ** int(math.log2(max(width / _LEAST_STEPS, 1))))
    step = multiple // math.gcd(multiple, channels.channels_each)
    widths = [channels.units]
    for units in reversed(range(step, channels.units, step)):
        if channels.fewest <= units <= widths[-1] * _SPACING:
            widths.append(units)
    return widths[::-1]
