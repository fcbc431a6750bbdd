"""What a checkpoint tells about the architecture that wrote it."""

import re
from dataclasses import dataclass
from typing import Any, Self

from evoprune.pruning.models.checkpoints import State, bare_key
from evoprune.pruning.models.tensors import same_values
from evoprune.pruning.spec.errors import SpecError, listing


@dataclass(frozen=True)
class Shapes:
    architecture: str
    by_key: dict[str, tuple[int, ...]]  # without wrappers' prefixes, in the checkpoint's order
    equal: frozenset[tuple[str, str]]  # pairs of matrices with the same values, each pair sorted
    arguments: dict[str, Any]  # the spec's model_args, for what a checkpoint cannot tell

    @classmethod
    def of(cls, architecture: str, state: State, arguments: dict[str, Any]) -> Self:
        named = {bare_key(key): tensor for key, tensor in state.items()}
        matrices = sorted(key for key, tensor in named.items() if tensor.dim() == 2)
        equal = {(a, b) for a in matrices for b in matrices if a < b and same_values(named[a], named[b])}
        return cls(architecture, {key: tuple(each.shape) for key, each in named.items()}, frozenset(equal), arguments)

    def matrix(self, key: str) -> tuple[int, int]:
        shape = self.by_key.get(key, ())
        if len(shape) != 2 or 0 in shape:
            raise self.misfit(f"needs a matrix {key}")
        return shape[0], shape[1]

    def count(self, pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, key)) for key in self.by_key)

    @property
    def ordered(self) -> bool:
        """Whether the checkpoint has kept the order of its layers, which safetensors does not."""
        return list(self.by_key) != sorted(self.by_key)

    def layers(self, dimensions: int) -> list[str]:
        """The modules whose weight has this many dimensions, in the checkpoint's order.

        safetensors keeps only an alphabetical one, in which numbers are put in their numeric order.
        """
        names = [
            key.removesuffix(".weight")
            for key, shape in self.by_key.items()
            if key.endswith(".weight") and len(shape) == dimensions
        ]
        if self.ordered:
            return names
        return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name))

    def option(self, name: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        value = str(self.arguments.get(name, choices[0])).lower()
        if value not in choices:
            raise SpecError(f"model_args: {name} is '{value}', but must be one of {', '.join(choices)}.")
        return value

    def takes(self, *names: str) -> None:
        """Refuse any model_args but these."""
        unknown = [name for name in self.arguments if name not in names]
        if unknown:
            raise SpecError(
                f"model_args: builtin:{self.architecture} reads its sizes from the checkpoint, and takes "
                f"{'only ' + ', '.join(names) if names else 'no model_args'}. Remove {listing(unknown)}."
            )

    def misfit(self, expectation: str) -> SpecError:
        keys = sorted(self.by_key, key=lambda key: len(self.by_key[key]) < 2)
        return SpecError(
            f"builtin:{self.architecture} {expectation}, but the checkpoint has {listing(keys)}. "
            "Rename its keys as docs/architectures.md lists them, or give your own model as FILE.py:callable."
        )
