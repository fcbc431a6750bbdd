"""Choosing the best-scoring weights: exactly as many as asked, and the same ones each time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Pattern:
    """`keep` of every `block` inputs. Those of a convolution are its channels, which lie `kernel` columns apart."""

    keep: int
    block: int
    kernel: int = 1

    def mask(self, scores: Tensor) -> Tensor:
        """Scores and mask are [..., inputs]. Of equal scores, the earlier are kept."""
        blocks = scores.unflatten(-1, (-1, self.block, self.kernel)).mT
        return (ranks_in_rows(blocks) < self.keep).mT.flatten(-3)


def threshold(scores: Tensor, keep: int) -> Tensor:
    """The `keep`-th highest score."""
    flat = scores.flatten()
    if flat.device.type != "cpu":
        return flat.topk(keep, sorted=False).values.min()
    # Several times faster than kthvalue, and without quantile's limit on size.
    return flat.new_tensor(np.partition(flat.numpy(), len(flat) - keep)[len(flat) - keep])


def keep_best(scores: Tensor, keep: int) -> Tensor:
    """A mask of the `keep` highest scores. Of equal scores, the earlier are kept."""
    if keep == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    cut = threshold(scores, keep)
    above, tied = scores > cut, scores == cut
    return above | (tied & (tied.flatten().cumsum(0).reshape(scores.shape) <= keep - above.sum()))


def ranks_in_rows(scores: Tensor) -> Tensor:
    """Each score's place along the last axis; 0 is the best."""
    order = scores.argsort(dim=-1, descending=True, stable=True)
    places = torch.arange(scores.shape[-1], device=scores.device).expand_as(order)
    return torch.empty_like(order).scatter_(-1, order, places)
