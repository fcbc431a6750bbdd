"""What the kinds of compression share when they record a model on the calibration rows, and refit it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from evoprune.pruning.data.mixing import mixed
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.models.precision import has_bfloat16
from evoprune.pruning.models.recording import Recorder, Use
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica

TALLEST_FISHER = 1024  # With more outputs, their coupling costs more in each refit than it earns.
WIDEST_GRAM = 8192  # Wider inputs get only the diagonal: the whole matrix would take gigabytes.
# A convolution has many vectors in each example. Past these counts, more cost time and change nothing.
_LEAST_ROWS, _ENOUGH_PER_INPUT = 1536, 64


def calibration_inputs(
    replica: Replica, rows: int, batch_size: int, deadline: Deadline, shard: int = 0, shards: int = 1
) -> Iterator[ModelInput]:
    """The first rows in batches, of which one shard is taken. There is always one batch, however late it is."""
    examples = replica.workload.splits["calibration"]
    batches = examples.take(range(min(len(examples), rows))).batches(batch_size)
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


def keeps_bfloat16(replica: Replica) -> bool:
    """Whether a bfloat16 model is differentiated as it is. Widened, it would take twice the memory."""
    return replica.workload.plan.fisher_in_bfloat16 and has_bfloat16(replica.worker.device)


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
