"""How a weight acts on its inputs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Every known layer is a stack of matrices, [blocks, outputs, inputs], each block with inputs of its own.

    A linear layer has one block, a grouped convolution one per group, and attention's in_proj three.
    """

    multiplies: bool = False  # whether its inputs can be recorded, so that it can be refitted
    embeds: bool = False  # whether its rows are looked up; a tied weight does both
    blocks: int = 1
    transposed: bool = False  # stored [inputs, outputs]

    def matrices(self, weight: Tensor) -> Tensor:
        return (weight.T if self.transposed else weight.flatten(1)).unflatten(0, (self.blocks, -1))

    def stored(self, matrices: Tensor, shape: tuple[int, ...]) -> Tensor:
        flat = matrices.flatten(0, 1)
        return (flat.T if self.transposed else flat).reshape(shape)


@dataclass(frozen=True)
class Use:
    """One application of a weight during a forward pass."""

    weight: Tensor
    layout: Layout
    inputs: Callable[[], Tensor] | None = None  # [blocks, vectors, inputs]; for an embedding, the ids
    block: int | None = None  # the one block that the inputs belong to, if not all
