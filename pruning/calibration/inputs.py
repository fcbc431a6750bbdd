"""Statistics of each weight's inputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.models.recording.layout import Use
from evoprune.pruning.models.recording.recorder import Recorder
from evoprune.pruning.models.weights import Weight

WIDEST_GRAM = 8192  # Wider inputs get only the diagonal: the whole matrix would take gigabytes.
# A convolution has many vectors in each example. Past these counts, more cost time and change nothing.
_LEAST_ROWS, _ENOUGH_PER_INPUT = 1536, 64


def input_statistics(
    model: nn.Module, weights: list[Weight], parts: Iterable[ModelInput]
) -> dict[str, dict[str, Tensor]]:
    """For each weight, in fp32, those of these that apply:

    `gram` [blocks, inputs, inputs] is the sum of x x^T over its inputs, `energy` [blocks, inputs] is that sum's
    diagonal, `vectors` counts its terms, and `usage` [rows] counts the look-ups of each row of an embedding.
    """
    layouts = {weight.name: weight.layout for weight in weights}
    statistics: dict[str, dict[str, Tensor]] = defaultdict(dict)

    rows, settled, vectors = 0, set[str](), Counter[tuple[str, int | None]]()  # Counted here, no device is waited for.

    def add(name: str, key: str, value: Tensor, block: int | None = None) -> None:
        if key not in statistics[name]:
            statistics[name][key] = value.new_zeros((layouts[name].blocks, *value.shape[1:]))
        (statistics[name][key] if block is None else statistics[name][key][block : block + 1]).add_(value)

    def record(name: str, use: Use) -> None:
        if name not in layouts or use.inputs is None or name in settled:
            return
        layout = layouts[name]
        if use.layout.embeds:
            ids = use.inputs()
            usage = statistics[name].setdefault("usage", torch.zeros(len(use.weight), device=ids.device))
            usage.index_add_(0, ids, torch.ones(len(ids), device=ids.device))
        elif (use.layout.blocks, use.layout.transposed) == (layout.blocks, layout.transposed):
            x = use.inputs().float()
            vectors[name, use.block] += x.shape[1]
            add(name, "energy", x.square().sum(1), use.block)
            if x.shape[2] <= WIDEST_GRAM:
                add(name, "gram", x.mT @ x, use.block)

    with Recorder(model, record):
        for part in parts:
            forward(model, part)
            if (rows := rows + len(part)) >= _LEAST_ROWS:
                wanted = {name: _ENOUGH_PER_INPUT * statistics[name]["energy"].shape[1] for name, _ in vectors}
                settled |= wanted.keys() - {name for (name, _), count in vectors.items() if count < wanted[name]}
    for (name, block), count in vectors.items():
        blocks = layouts[name].blocks if block is None else 1
        add(name, "vectors", statistics[name]["energy"].new_full((blocks,), count), block)
    return statistics
