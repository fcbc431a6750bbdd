"""The contract between a kind of compression and the rest of a job. docs/contributing.md works through an example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from evoprune.pruning.compression.cost import CostModel
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.inspection import Inspection
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.tensors import Attributes
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.memory import Cache, write_tensors
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.scores import Array

BITS_UNIT = "bits"
FINISHED = "finished-"  # begins the names of shared work that serves one checkpoint, and is deleted after it
Options = tuple[int, ...]  # one for each decision
# A fixed way to share out a cost. From a strength between 0 and 1, it gives the log of the share that each decision
# keeps, which must not rise with the strength. The search scales all shares alike to meet the cost exactly.
Rule = Callable[[float], Array]


@dataclass(frozen=True)
class Decision:
    """A named choice of how much to keep: of a layer's weights, its channels or its bits."""

    name: str
    size: int  # what the dense model has
    options: Sequence[int]  # what may be kept, in rising order. A `range` stands for any amount.
    unit: str
    weights: tuple[str, ...]  # the names of those that it changes

    def rate(self, option: int) -> float:
        """The share that is removed."""
        return 1 - option / self.size

    @property
    def is_switch(self) -> bool:
        """Whether it keeps all or nothing, as for a block."""
        return self.size == 1 and self.options[0] == 0

    @property
    def is_precision(self) -> bool:
        return self.unit == BITS_UNIT

    @property
    def dense_option(self) -> int:
        """The dense model's. Where the user has fixed the bits, it is not among the options."""
        return self.size if self.is_precision else self.options[-1]


@dataclass(frozen=True)
class Recipe:
    """One option for each decision. Its rates are what a member writes into the result tensor."""

    options: Options
    rates: tuple[float, ...]
    cost: float


@dataclass(frozen=True)
class InspectedModel:
    """What a kind of compression is planned from."""

    spec: JobSpec
    dense: DenseModel
    module: nn.Module  # a copy on the CPU, which may be run
    inspection: Inspection
    spared: set[str]  # the parameters that are pruned only if `include` names them
    sample: Examples  # rows of the search data
    warnings: list[str]


@dataclass(frozen=True)
class Refit:
    """How much care the kept weights get: little for a candidate, and `short` where they are nearly right already."""

    wanted: Literal["search", "short", "full"] = "search"
    deadline: Deadline = field(default_factory=Deadline)

    @property
    def quality(self) -> str:
        return "search" if self.deadline.passed() else self.wanted


@dataclass(frozen=True)
class Source:
    """The model that a compressor starts from: the dense one, a checkpoint, or what earlier compressors left.

    Statistics and cached tensors belong to one source, since cutting a layer changes the inputs of the later ones.
    """

    key: Hashable  # equal for sources with equal tensors
    dense: State
    changed: State  # the tensors that differ from the dense ones, and any that a compressor keeps for itself
    folder: Path  # of its statistics, which all devices see
    plan: Plan
    device: torch.device  # that computes. Whatever is returned or kept is on the host.
    warnings: list[str]
    tensor_cache: Cache
    statistics_cache: Cache
    facts: dict[Hashable, Any] = field(default_factory=dict)  # what `remembered` has kept

    @property
    def path(self) -> Path | None:
        """Of the checkpoint that this is. A call names a source by it, since sources do not travel."""
        return self.key if isinstance(self.key, Path) else None

    def tensor(self, name: str) -> Tensor:
        return self.changed[name] if name in self.changed else self.dense[name]

    def remembered(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """A small fact about these tensors, which is kept for as long as the source."""
        if key not in self.facts:
            self.facts[key] = compute()
        return self.facts[key]

    def cached_tensors(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """`key` must hold every option that the result depends on."""
        return self.tensor_cache.get((self.key, key), compute)

    def cached_statistics(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        return self.statistics_cache.get((self.key, key), compute)

    def write(self, name: str, tensors: State) -> None:
        self.folder.mkdir(exist_ok=True)
        write_tensors(tensors, self.folder / f"{name}.safetensors")

    def read(self, name: str) -> State:
        """On the host. Empty if no device has written it."""
        path = self.folder / f"{name}.safetensors"
        return load_file(path) if path.exists() else {}


CalibrationCall = Callable[[Source, Replica, Deadline], None]  # The replica's student holds the source's tensors.


class Constraint:
    """Holds parameters to a form while they are trained, such as a mask or a grid of values."""

    def before_step(self) -> None:
        """The gradients are there, and not yet clipped."""

    def after_step(self, progress: float) -> None:
        """`progress` is the share of the schedule that is done. A last call has 1, however early training ended."""


class Compressor(ABC):
    """One kind of compression of one model. It is planned once, and then pickled to every device.

    A kind must say what can be chosen, what a choice leaves, and how to apply it. The other methods have defaults.
    """

    weights: list[Weight]  # the dense layers that it may change
    decisions: list[Decision]
    skipped: dict[str, str]  # the tensors that it leaves alone, and why
    limit = "each group keeps something"  # why a target can be out of reach
    # Whether it leaves each layer either whole or empty, so that the next compressor needs no statistics of its own.
    keeps_statistics = False

    @abstractmethod
    def remaining(self, options: Options) -> Array:
        """[weights, 3]: the share that each layer keeps of its first axis, its second axis and its values."""

    @abstractmethod
    def apply(self, source: Source, options: Options, refit: Refit, wanted: Collection[str]) -> State:
        """The tensors that change, in their stored dtypes. Those that are not `wanted` may be left out."""

    @abstractmethod
    def measure(self, state: State) -> Options:
        """How much each decision has kept in a model with these tensors."""

    @property
    def tensors(self) -> list[str]:
        """All that `apply` may change."""
        return [weight.name for weight in self.weights]

    def dependencies(self, source: Source, options: Options) -> dict[str, Hashable]:
        """For each tensor, the part of the options that its value depends on. A candidate costs only what changes."""
        return dict.fromkeys(self.tensors, options)

    def calibration(self, plan: Plan) -> list[list[CalibrationCall]]:
        """Stages of calls that write what `apply` needs into the source. Those of one stage run side by side."""
        return []

    def shared_work(self, source: Source, options: Options, refit: Refit) -> dict[Hashable, Callable[[Source], int]]:
        """Costly parts of `apply`, which one device writes for all. Each call returns the bytes that it wrote."""
        return {}

    def rules(self, source: Source) -> dict[str, Rule]:
        """The baselines that the search starts from and must beat, the likeliest first."""
        return {"uniform": lambda _: np.zeros(len(self.decisions))}

    def saliency_rule(self, source: Source) -> Rule | None:
        """A first guess from the calibration's statistics."""
        return None

    def expected_losses(self, source: Source) -> list[Array] | None:
        """For each decision, about how much each option hurts, in any unit."""
        return None

    @property
    def prunes_gradually(self) -> bool:
        """Whether `gradual` can take the place of `apply` in retraining."""
        return False

    def gradual(self, source: Source, options: Options, parameters: Mapping[str, Tensor]) -> Constraint:
        """Reaches the options in the course of training. `parameters` are those that are being trained."""
        raise NotImplementedError

    def can_continue(self, dense: State, changed: State) -> bool:
        """Whether a checkpoint of an earlier release, which may have found other groups, is one of these groups."""
        return True

    def attributes(self, tensors: State) -> Attributes:
        """What the modules' widths and head counts must be in a model with these tensors."""
        return {}

    def config_settings(self, tensors: State) -> dict[str, int]:
        """The same for a Hugging Face model's config, as far as that can state them."""
        return {}

    def kept_indices(self, dense: State, changed: State) -> dict[tuple[str, int], Tensor]:
        """For each tensor and axis that can be cut, a mask of the dense indices that are left."""
        return {}

    def time_layers(self, replica: Replica) -> dict[str, Any]:
        """For `minimize: latency`: a table of measurements, as JSON."""
        raise SpecError("this structure cannot be timed. Give macs or weights.", field="minimize")

    def latency_model(self, table: dict[str, Any], weights: list[Weight], later: CostModel) -> CostModel:
        """Milliseconds by that table. `later` gives them for what the later compressors change."""
        raise NotImplementedError


class NoPruning(Compressor):
    """For a model that has nothing of the job's structures, and is only quantised."""

    limit = "nothing but bits can be taken from this model"

    def __init__(self, weights: list[Weight], skipped: dict[str, str]) -> None:
        self.weights, self.skipped, self.decisions = weights, skipped, []

    def remaining(self, options: Options) -> Array:
        return np.ones((len(self.weights), 3))

    def apply(self, source: Source, options: Options, refit: Refit, wanted: Collection[str]) -> State:
        return {}

    def measure(self, state: State) -> Options:
        return ()


def to_stored(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """In the stored dtype, on the host. Zeros lose their sign, which would otherwise take room in the packed file."""
    rounded = weight.detach().to(dtype)
    return rounded.where(rounded != 0, 0).cpu()
