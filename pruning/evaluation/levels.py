"""Levels: what a structure makes of a candidate's counts, and where their statistics lie."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.runtime.workload import Keeps, Workload

_CACHE_BYTES, _LARGE_CACHE_BYTES = 1 << 30, 256 << 20


class Levels(ABC):
    """Computes levels on one device. A level depends only on the weights, the counts and the statistics in `folder`,
    so it does not matter which member computed it.
    """

    def __init__(self, workload: Workload, device: torch.device, folder: Path, notes: list[str]) -> None:
        self.workload, self.folder, self._device, self._notes = workload, folder, device, notes
        self.capacity_bytes = _LARGE_CACHE_BYTES if workload.effort.large else _CACHE_BYTES

    @abstractmethod
    def marks(self, keeps: Keeps | None) -> list[Hashable]:
        """For each weight, a value that is equal where its levels are. None stands for the weights as they are."""

    @abstractmethod
    def quick(self, keeps: Keeps, stale: list[int]) -> Iterable[tuple[str, Tensor]]:
        """The candidate's tensors for the search: at least those of the weights at the places `stale`."""

    @abstractmethod
    def final(self, keeps: Keeps, hurried: Callable[[], bool] = lambda: False, near: bool = False) -> State:
        """The tensors that the candidate changes, made as well as the time allows.

        If the weights are `near` to it already, a quick refit is as good as a thorough one.
        """

    @abstractmethod
    def clear(self) -> None:
        """Empty the caches."""


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Whole or not at all, since other members may be looking."""
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, unfinished)
    unfinished.replace(path)


def levels_folder(scratch: Path, base: Path | None) -> Path:
    """Where the statistics and shared levels of a rung lie, or with None those of the dense model."""
    folder = base.with_suffix("") if base else scratch
    folder.mkdir(exist_ok=True)
    return folder


def statistics_path(folder: Path, kind: str, index: int) -> Path:
    return folder / f"{kind}-{index}.safetensors"


def to_stored(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the stored dtype. Zeros lose their sign, which would otherwise take room in the packed file."""
    rounded = weight.detach().to(dtype)
    return rounded.where(rounded != 0, 0)
