"""Timing models on one batch."""

import math
import platform
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.models.tensors import tensors_in
from evoprune.pruning.runtime.batching import DeviceData

_FEWEST_TURNS, _MOST_TURNS = 5, 100
Timings = dict[str, list[float]]  # milliseconds by model, turn after turn


def latency_batch(data: DeviceData) -> ModelInput:
    """Of text, the length that is commonest in the first few batches."""
    x = max((each.x for each in islice(data.batches("search"), 8)), key=len)
    return x[torch.arange(data.workload.plan.latency_batch_size) % len(x)]


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def now_ms(device: torch.device) -> float:
    """Once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() * 1000


def milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    started = now_ms(device)
    call()
    return now_ms(device) - started


def in_turns(calls: Mapping[str, Callable[[], Any]], device: torch.device, seconds: float) -> Timings:
    """The calls take turns, so that they meet the same noise. A first turn only warms up."""
    timings: Timings = {name: [] for name in calls}
    started = time.perf_counter()
    for turn in range(1 + _MOST_TURNS):
        for name, call in calls.items():
            timings[name].append(milliseconds(call, device))
        allowed_seconds = seconds if turn >= _FEWEST_TURNS else 12 * seconds  # A slow model needs a few turns too.
        if turn and time.perf_counter() - started > allowed_seconds:
            break
    return {name: each[1:] for name, each in timings.items()}


def time_shares(model: nn.Module, x: ModelInput, device: torch.device) -> dict[str, float]:
    """For each weight, the share of a pass that goes into the calls which use it."""
    passes = []
    for _ in range(3):
        with _WeightTimer(model, device) as timer:
            forward(model, x)
        passes.append(timer.spent_ms)
    quickest = min(passes, key=lambda each: sum(each.values()))
    return {name: ms / sum(quickest.values()) for name, ms in quickest.items() if name}


class _WeightTimer(TorchFunctionMode):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._names = {id(each): name for name, each in model.named_parameters() if each.dim() > 1 and each.numel()}
        self._device = device
        self.spent_ms = defaultdict[str, float](float)  # under "" for the calls without a weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = now_ms(self._device)
        result = func(*args, **kwargs or {})
        spent_ms = now_ms(self._device) - started
        sizes = {self._names[id(each)]: each.numel() for each in tensors_in([args, kwargs]) if id(each) in self._names}
        for name, size in (sizes or {"": 1}).items():
            self.spent_ms[name] += spent_ms * size / max(sum(sizes.values()), 1)
        return result


def sizes_to_time(sizes: list[int], count: int) -> list[int]:
    """At most `count` of these rising sizes, for a latency table. The small ones lie closer together."""
    wanted = np.linspace(math.sqrt(sizes[0]), math.sqrt(sizes[-1]), count) ** 2
    return sizes if len(sizes) <= count else sorted({min(sizes, key=lambda size: abs(size - aim)) for aim in wanted})


def spread(values: Any) -> dict[str, float]:
    """The median and the quartiles."""
    return dict(zip(("low", "median", "high"), np.quantile(values, [0.25, 0.5, 0.75]).tolist(), strict=True))


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*:\s*(.+)", facts.read_text()) if facts.exists() else None
    name = named[1] if named else platform.processor() or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"
