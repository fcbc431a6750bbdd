"""Pruning one layer of a source: choosing its method, and falling back where that cannot work."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from evoprune.pruning.compression.base import FINISHED, Refit, Source, to_stored
from evoprune.pruning.compression.sparsity.admm import Admm
from evoprune.pruning.compression.sparsity.methods import (
    Factors,
    IllConditionedError,
    Layer,
    Magnitude,
    Method,
    Pattern,
    SparseGpt,
    Wanda,
    WeightedMagnitude,
)
from evoprune.pruning.compression.sparsity.statistics import read_statistics
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.plan import Plan

METHODS: dict[str, type[Method]] = {"magnitude": Magnitude, "wanda": Wanda, "sparsegpt": SparseGpt, "admm": Admm}


def method_for(weight: Weight, plan: Plan, in_search: bool) -> type[Method]:
    by_size = Admm if weight.refit_macs <= plan.final_admm_macs else SparseGpt
    method = METHODS.get(plan.method, by_size)
    too_slow = in_search and method.refits and weight.refit_macs >= plan.search_refit_macs
    return WeightedMagnitude if too_slow else method


@dataclass(frozen=True)
class LayerPruner:
    source: Source
    weight: Weight
    index: int  # of the weight, which names its files
    pattern: Pattern | None

    def prune(self, keep: int, quality: str) -> Tensor:
        """The weight with exactly `keep` non-zero values, in its stored shape and dtype, on the host."""
        dense = self.source.tensor(self.weight.name)
        method = self._method(method_for(self.weight, self.source.plan, in_search=quality == "search"))
        pruned = self.weight.layout.stored(method.prune(keep, thorough=quality == "full"), dense.shape)
        if method.refits:
            stored = to_stored(pruned, dense.dtype)
            if stored.isfinite().all():
                return stored
            self._warn(f"its refit overflowed {dense.dtype}, so it was pruned by weighted magnitude")
            pruned = self.weight.layout.stored(self._method(WeightedMagnitude).prune(keep, False), dense.shape)
        return dense.to(pruned.device).where(pruned != 0, 0).cpu()

    def finished(self, keep: int, refit: Refit) -> Tensor:
        """The same, from the device that has made it for all if there is one."""
        shared = self.source.read(self._finished_name(keep, refit))
        return shared["weight"] if shared else self.prune(keep, refit.quality)

    def share_finished(self, keep: int, refit: Refit) -> int:
        """Write it for the other devices. Returns its size in bytes."""
        weight = self.prune(keep, refit.quality)
        self.source.write(self._finished_name(keep, refit), {"weight": weight})
        return weight.nbytes

    @property
    def is_worth_keeping(self) -> bool:
        """Whether the search had better keep what it has pruned than prune again."""
        return self.source.plan.caches_masks or method_for(self.weight, self.source.plan, in_search=True).refits

    def for_search(self, keep: int) -> Tensor:
        """The same with a quick refit, from the cache or from another device if it is there."""
        if not self.is_worth_keeping:
            return self.prune(keep, "search")
        sparse, dense = self._sparse(keep), self.source.tensor(self.weight.name)
        weight = sparse["values"].new_zeros(dense.shape)
        weight.view(-1)[sparse["indices"]] = sparse["values"]
        return weight

    def share(self, keep: int) -> int:
        """Write it for the other devices. Returns its size in bytes."""
        sparse = self._sparse(keep)
        self.source.write(f"pruned-{self.index}-{keep}", sparse)
        return sum(each.nbytes for each in sparse.values())

    def _finished_name(self, keep: int, refit: Refit) -> str:
        return f"{FINISHED}{refit.wanted}-{self.index}-{keep}"

    def _sparse(self, keep: int) -> State:
        def compute() -> State:
            flat = self.prune(keep, "search").flatten()
            indices = flat.nonzero().flatten()
            return {"indices": indices.int() if len(flat) < 2**31 else indices, "values": flat[indices]}

        name = f"pruned-{self.index}-{keep}"
        return self.source.cached_tensors(name, lambda: self.source.read(name) or compute())

    def _method(self, kind: type[Method]) -> Method:
        return self.source.cached_statistics((self.index, kind), lambda: self._prepare(kind))

    def _prepare(self, kind: type[Method]) -> Method:
        layer = self._layer(with_matrices=kind.refits)
        if kind is not Magnitude and layer.energy is None and layer.usage is None:
            self._warn("its inputs could not be recorded, so it was pruned by magnitude")
            return Magnitude(layer)
        if kind.refits and layer.gram is None:
            if layer.energy is not None:  # An embedding has no inputs to refit on, which needs no warning.
                self._warn("it is too wide to refit, so it was pruned by weighted magnitude")
            return WeightedMagnitude(layer)
        if kind.refits and layer.scarcity > 1:
            self._warn(
                "it has more inputs than there are calibration examples, so its refit was damped more. "
                "Give more data as train"
            )
        try:
            return kind(layer)
        except IllConditionedError:
            self._warn("its inputs determine no refit, so it was pruned by weighted magnitude")
            return WeightedMagnitude(layer)

    def _layer(self, with_matrices: bool) -> Layer:
        plan, source = self.source.plan, self.source
        dense = self.source.tensor(self.weight.name).to(self.source.device).float()
        statistics = read_statistics(source, self.index, with_matrices)

        def shared(name: str, compute: Callable[[], Factors]) -> Factors:
            """A factorisation depends only on the statistics, so one device's serves all."""
            name = f"{name}-{self.index}"
            if not (found := source.read(name)):
                source.write(name, dict(zip(("values", "vectors"), compute(), strict=True)))
                found = source.read(name)
            # A copy on the CPU too, since products with a mapped file's unaligned values are slower.
            return found["values"].to(source.device, copy=True), found["vectors"].to(source.device, copy=True)

        return Layer(
            self.weight.layout.matrices(dense).contiguous(),
            **statistics,
            pattern=self.pattern,
            admm_schedule=(plan.admm_steps, plan.admm_first_penalty),
            bfloat16_macs=plan.admm_bfloat16_macs,
            shared=shared,
        )

    def _warn(self, text: str) -> None:
        self.source.warnings.append(f"{self.weight.name}: {text}.")
