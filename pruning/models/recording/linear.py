"""Uses of a weight in matrix products and look-ups. Argument names are torch's."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from evoprune.pruning.models.recording.layout import Layout, Use, product


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Iterator[Use]:
    if weight.dim() == 2:
        yield product(weight, input)


def matmul(input: Tensor, other: Tensor, **_: Any) -> Iterator[Use]:
    """`x @ weight` and `x @ weight.T`"""
    if other.dim() == 2:
        base = other._base
        flipped = base is not None and base.shape == other.shape[::-1] and base.stride() == other.stride()[::-1]
        yield product(base, input) if base is not None and flipped else product(other, input, transposed=True)


def mm(input: Tensor, mat2: Tensor, **_: Any) -> Iterator[Use]:
    return matmul(input, mat2)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **_: Any) -> Iterator[Use]:
    return matmul(mat1, mat2)


def embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Iterator[Use]:
    yield Use(weight, Layout(embeds=True), inputs=input.flatten)
