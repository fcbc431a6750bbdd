"""What int8 kernels do to a layer's inputs, imitated in torch so that the search and training see it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.quantization.decisions import Quantization
from evoprune.pruning.models.checkpoints import State


class InputRounding:
    """Hooks the layers of one model. A layer that is not called as a module, or is recurrent, keeps exact inputs."""

    def __init__(self, model: nn.Module, quantization: Quantization) -> None:
        self._quantization, self._quantized = quantization, set[str]()
        modules = dict(model.named_modules(remove_duplicate=False))
        for weight in quantization.weights:
            for path, _, leaf in (name.rpartition(".") for name in weight.names):
                if weight.layout.multiplies and leaf == "weight" and not isinstance(modules[path], nn.Embedding):
                    modules[path].register_forward_pre_hook(partial(self._before_layer, weight.name))

    def follow(self, tensors: State) -> None:
        """From now on, round the inputs of the layers that this checkpoint has quantised."""
        self._quantized = set(self._quantization.bits_by_weight(self._quantization.measure(tensors)))

    def _before_layer(self, name: str, layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if name not in self._quantized or not layer.weight.numel() or not args or not isinstance(args[0], Tensor):
            return args
        return _ToUint8.apply(args[0]) if args[0].is_floating_point() and args[0].numel() else args[0], *args[1:]


class _ToUint8(torch.autograd.Function):
    """As ONNX's DynamicQuantizeLinear: 256 values over the batch's whole range. Gradients pass straight through."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        lowest, highest = x.amin().float().clamp(max=0), x.amax().float().clamp(min=0)
        step = ((highest - lowest) / 255).clamp(min=1e-30)
        return (x / step).round_().mul_(step)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]
