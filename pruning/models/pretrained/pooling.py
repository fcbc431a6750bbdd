"""From an encoder's states to one vector for each input. It is part of the model, and so of its ONNX graph."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

POOLING_MASK = "pooling_mask"  # an input beside the attention mask, for an embedder that does not pool its prompt
POOLER = "pooler"  # the mode that takes an image backbone's own `pooler_output`
# In the order in which sentence-transformers joins them.
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class Truncate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.width]


class Projection(nn.Module):
    """Its tensors are outside the state dict, so a checkpoint has just the keys of the Hugging Face model."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: nn.Module) -> None:
        super().__init__()
        self.register_buffer("weight", weight.float(), persistent=False)
        self.register_buffer("bias", torch.zeros(len(weight)) if bias is None else bias.float(), persistent=False)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(nn.functional.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype)))


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    then: tuple[nn.Module, ...] = ()

    @property
    def reads_pooler(self) -> bool:
        return POOLER in self.modes

    def attach(self, model: nn.Module) -> nn.Module:
        """Make that Hugging Face model return the vectors. A hook leaves its class and its keys as they are."""
        model.add_module("after_pooling", nn.Sequential(*copy.deepcopy(self.then)).train(model.training))
        model.register_forward_hook(self._vectors, with_kwargs=True)
        return model

    def _vectors(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Tensor:
        if self.reads_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states, mask = output[0], kwargs.get("attention_mask")
        if states.dim() == 4:  # the feature map of a convolutional network
            return states.mean((2, 3))
        mask = torch.ones_like(states[..., 0]) if mask is None else mask
        pooled = [_pooled(mode, states, mask, kwargs.get(POOLING_MASK, mask)) for mode in self.modes]
        return model.after_pooling(pooled[0] if len(pooled) == 1 else torch.cat(pooled, -1))


def _pooled(mode: str, states: Tensor, real: Tensor, counted: Tensor) -> Tensor:
    """`states` is [rows, time, width]. The masks are [rows, time], and padding comes last."""
    if mode in ("cls", POOLER) and counted is real:
        return states[:, 0]  # A fixed position lets ONNX skip the others in the last block.
    places = real.long().cumsum(1)  # counted from 1
    if mode == "max":
        return states.masked_fill((counted == 0).unsqueeze(2), -torch.inf).amax(1)
    if mode in ("cls", "lasttoken"):
        wanted = 1 if mode == "cls" else counted.long().sum(1, keepdim=True)
        weights = (counted * (counted.long().cumsum(1) == wanted)).float()
    else:
        weights = (counted * places if mode == "weightedmean" else counted).float()
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    weights = weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
    return (states * weights.unsqueeze(2).to(states.dtype)).sum(1)
