"""What a device can say about its memory. Torch's module for a kind of device need not offer any of it."""

import gc
from typing import Any

import torch


def memory_bytes(device: torch.device) -> int:
    """All that it has, or 0 for the CPU. Asking does not start CUDA on it, as asking for the free memory would."""
    return getattr(_ask(device, "get_device_properties"), "total_memory", 0)


def held_bytes(device: torch.device) -> int:
    return _ask(device, "memory_allocated") or 0


def peak_bytes(device: torch.device) -> int | None:
    """The most that this process's tensors have taken there."""
    return _ask(device, "max_memory_allocated")


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        gc.collect()
        getattr(torch.get_device_module(device), "empty_cache", lambda: None)()


def _ask(device: torch.device, question: str) -> Any:
    function = None if device.type == "cpu" else getattr(torch.get_device_module(device), question, None)
    return function and function(device)
