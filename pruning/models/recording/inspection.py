"""A first look at a model: which weights it uses, in what way, and at what cost."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.models.recording.layout import Layout, Use
from evoprune.pruning.models.recording.recorder import Recorder

_OUTPUT_BYTES = 32 << 20


@dataclass(frozen=True)
class Inspection:
    used: set[str]
    layouts: dict[str, Layout]  # in the order of their last use
    macs: dict[str, float]  # per example
    outputs: Tensor


def inspect_model(model: nn.Module, batches: Sequence[ModelInput]) -> Inspection:
    layouts: dict[str, Layout] = {}
    macs: dict[str, float] = defaultdict(float)
    rows = sum(len(x) for x in batches)

    def note(name: str, use: Use) -> None:
        macs[name] += use.macs / rows
        known = layouts.pop(name, use.layout)
        layouts[name] = replace(known if known.multiplies else use.layout, embeds=known.embeds or use.layout.embeds)

    with Recorder(model, note) as recorder:
        parts: list[Tensor] = []
        for x in batches:
            part = forward(model, x)
            # Sentences differ in length.
            if not parts or (part.shape[1:] == parts[0].shape[1:] and len(parts) * part.nbytes < _OUTPUT_BYTES):
                parts.append(part)
    outputs = torch.cat(parts)
    scripted = {  # Compiled code runs out of the recorder's sight.
        name
        for prefix, module in model.named_modules()
        if isinstance(module, torch.jit.ScriptModule)
        for name, _ in module.named_parameters(prefix)
    }
    return Inspection(recorder.touched | scripted, layouts, dict(macs), outputs)
