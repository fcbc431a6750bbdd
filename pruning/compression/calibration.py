"""What the kinds of compression share when they record a model on the calibration rows, and refit it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.data.mixing import mixed
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.modes import differentiable
from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.models.precision import has_bfloat16, is_half
from evoprune.pruning.models.recording import Recorder, Use
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.memory import runs_within
from evoprune.pruning.runtime.replica import Replica

TALLEST_FISHER = 1024  # With more outputs, their coupling costs more in each refit than it earns.
WIDEST_GRAM = 8192  # Wider inputs get only the diagonal: the whole matrix would take gigabytes.
# A convolution has many vectors in each example. Past these counts, more cost time and change nothing.
_LEAST_ROWS, _ENOUGH_PER_INPUT = 1536, 64
_SHRUNK = 4


def dealt(indices: Sequence[int], calls: int) -> list[list[int]]:
    """Neighbouring layers for each of that many calls, which run side by side."""
    return [part.tolist() for part in np.array_split(indices, max(1, min(calls, len(indices))))]


def passes(sizes: Mapping[int, int], replica: Replica, deadline: Deadline) -> Iterator[tuple[list[int], Deadline]]:
    """The layers whose statistics each pass over the data gathers, with its share of the time.

    `sizes` has their bytes, by index. The room is a share of the model's bytes, so a deeper model takes no more passes.
    """
    plan = replica.workload.plan
    # Where memory has run out and batches have shrunk, the room shrinks too.
    room_bytes = plan.statistics_bytes / (_SHRUNK if replica.data.has_shrunk else 1)
    parts = runs_within(sizes, room_bytes)
    for done, part in enumerate(parts):
        yield part, deadline.share(1 / (len(parts) - done))


def gram_bytes(weight: Weight) -> int:
    """About what `input_statistics` gathers for it."""
    has_gram = weight.layout.multiplies and weight.inputs <= WIDEST_GRAM
    return 4 * weight.layout.blocks * weight.inputs**2 if has_gram else 0


def calibration_inputs(
    replica: Replica, rows: int, batch_size: int, deadline: Deadline, shard: int = 0, shards: int = 1
) -> Iterator[ModelInput]:
    """The first rows in batches, of which one shard is taken. There is always one batch, however late it is."""
    examples = replica.workload.splits["calibration"]
    batches = examples.take(range(min(len(examples), rows))).batches(min(batch_size, replica.data.most_rows))
    for index in range(shard, len(batches), shards):
        replica.data.between_batches()
        x, share = batches[index].x.to(replica.worker.device), replica.workload.plan.mixed_share
        yield mixed(x, share, torch.Generator().manual_seed(index)) if share else x
        if deadline.passed():
            return


def input_statistics(model: nn.Module, weights: list[Weight], batches: Iterable[ModelInput]) -> dict[str, State]:
    """For each weight, in fp32, those of these that apply:

    `gram` [blocks, inputs, inputs] is the sum of x x^T over its inputs, `energy` [blocks, inputs] is that sum's
    diagonal, `vectors` counts its terms, and `usage` [rows] counts the look-ups of each row of an embedding.
    """
    layouts = {weight.name: weight.layout for weight in weights}
    statistics: dict[str, State] = defaultdict(dict)
    vectors = Counter[tuple[str, int | None]]()  # by weight and block; on the host, so that no GPU is waited for
    finished = set[str]()

    def add(name: str, key: str, value: Tensor, block: int | None = None) -> None:
        if key not in statistics[name]:
            statistics[name][key] = value.new_zeros((layouts[name].blocks, *value.shape[1:]))
        (statistics[name][key] if block is None else statistics[name][key][block : block + 1]).add_(value)

    def record(name: str, use: Use) -> None:
        if name not in layouts or use.inputs is None or name in finished:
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

    rows = 0
    with Recorder(model, record):
        for x in batches:
            forward(model, x)
            rows += len(x)
            if rows >= _LEAST_ROWS:
                wanted = {name: _ENOUGH_PER_INPUT * statistics[name]["energy"].shape[1] for name, _ in vectors}
                finished |= wanted.keys() - {name for (name, _), count in vectors.items() if count < wanted[name]}
    for (name, block), count in vectors.items():
        blocks = layouts[name].blocks if block is None else 1
        add(name, "vectors", statistics[name]["energy"].new_full((blocks,), count), block)
    return statistics


@contextmanager
def calibrating_gradients(replica: Replica, parameters: list[Tensor]) -> Iterator[None]:
    """For backward passes through the student. Widened, a model in half precision would take three times the memory."""
    model, plan, device = replica.student.model, replica.workload.plan, replica.worker.device
    tensors = [*model.parameters(), *model.buffers()] if plan.keeps_half_precision else []
    if device.type == "cpu":  # It has no fast products in float16, nor always in bfloat16.
        tensors = [each for each in tensors if each.dtype == torch.bfloat16 and has_bfloat16(device)]
    with (
        replica.student.placement.differentiating(parameters, plan.calibration_activation_bytes),
        differentiable(model, parameters, spared=list(filter(is_half, tensors))),
    ):
        yield


def conjugate_gradients(
    multiply: Callable[[Tensor], Tensor], start: Tensor, residual: Tensor, steps: int, axis: int | None = None
) -> Tensor:
    """Improve `start` as a solution of the linear system `multiply`. With `axis`, each vector along it is its own."""
    solution, direction, size = start, residual, residual.square().sum(axis, keepdim=True)
    for _ in range(steps):
        bent = multiply(direction)
        length = size / (direction * bent).sum(axis, keepdim=True).clamp(min=1e-30)
        solution, residual = solution + length * direction, residual - length * bent
        before, size = size, residual.square().sum(axis, keepdim=True)
        direction = residual + size / before.clamp(min=1e-30) * direction
    return solution
