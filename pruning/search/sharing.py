"""How a group's count of kept weights is shared among its tensors. Each keeps at least one."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from evoprune.pruning.models.groups import Group
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.workload import Workload

Sharing = Callable[[int], list[int]]


def sharing_in(group: Group, workload: Workload) -> Sharing:
    weights = [workload.weights[index] for index in group.members]
    if len(weights) > 1 and not workload.effort.calibrates:
        return by_one_threshold([workload.dense.state[weight.name] for weight in weights])
    return at_one_rate(weights)


def at_one_rate(weights: list[Weight]) -> Sharing:
    """The same density for all, as far as the zeros that they already have allow."""
    sizes, most = np.array([weight.size for weight in weights]), np.array([weight.nonzero for weight in weights])

    def share(keep: int) -> list[int]:
        low, high = 0.0, 1.0
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (low, middle) if np.clip(sizes * middle, 1, most).sum() > keep else (middle, high)
        exact = np.clip(sizes * high, 1, most)
        keeps = np.floor(exact).astype(np.int64)
        keeps[np.argsort(keeps - exact, kind="stable")[: keep - keeps.sum()]] += 1
        return keeps.tolist()

    return share if len(weights) > 1 else lambda keep: [keep]


def by_one_threshold(tensors: list[Tensor]) -> Sharing:
    """The largest of the pooled weights."""
    magnitudes = [tensor.flatten().float().abs().numpy() for tensor in tensors]
    for each in magnitudes:
        each[each.argmax()] = np.inf
    owners = np.repeat(np.arange(len(tensors), dtype=np.int32), [len(each) for each in magnitudes])
    owners = owners[np.argsort(-np.concatenate(magnitudes), kind="stable")]
    return lambda keep: np.bincount(owners[:keep], minlength=len(tensors)).tolist()
