"""Running a user's model."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from operator import attrgetter

import torch
from torch import Tensor, nn


def tensor_at(model: nn.Module, name: str) -> Tensor:
    """Like `get_parameter`, which scripted modules lack."""
    return attrgetter(name)(model)


def forward(model: nn.Module, x: Tensor) -> Tensor:
    """The model's main output for a batch: the tensor itself, `logits`, or the first of several."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    # Compiled code could not be watched. Only a process that has imported the compiler can hold any.
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        output = model(x.to(dtype if x.is_floating_point() else x.dtype, copy=True))  # The model may change it.
    while not isinstance(output, Tensor):
        if isinstance(output, Mapping) and output:
            output = output.get("logits", next(iter(output.values())))
        elif isinstance(output, tuple | list) and output:
            output = output[0]
        elif hasattr(output, "logits"):
            output = output.logits
        else:
            raise TypeError(f"forward returned a {type(output).__name__}, not a tensor or a tuple or dict of tensors")
    return output.float() if output.dtype != torch.float64 else output


@contextmanager
def differentiable(model: nn.Module, parameters: list[Tensor]) -> Iterator[None]:
    """Let gradients reach `parameters`, in fp32 or better, while the model stays in eval mode."""
    halves = [(t, t.data) for t in (*model.parameters(), *model.buffers()) if t.dtype in (torch.half, torch.bfloat16)]
    cudnn = torch.backends.cudnn.enabled
    try:
        # cuDNN differentiates a recurrent layer only in training mode.
        torch.backends.cudnn.enabled = cudnn and not any(isinstance(each, nn.RNNBase) for each in model.modules())
        for tensor, half in halves:
            tensor.data = half.float()
        for parameter in parameters:
            parameter.requires_grad_(True)
        with torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.enabled = cudnn
        for parameter in parameters:
            parameter.requires_grad_(False)
        for tensor, half in halves:
            tensor.data = half.copy_(tensor.data)
