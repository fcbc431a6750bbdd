"""What the kinds of compression share when they record a model on the calibration rows."""

from collections.abc import Iterator

from evoprune.pruning.models.outputs import ModelInput
from evoprune.pruning.models.precision import has_bfloat16
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica

TALLEST_FISHER = 1024  # With more outputs, their coupling costs more in each refit than it earns.


def calibration_inputs(
    replica: Replica, rows: int, batch_size: int, deadline: Deadline, shard: int = 0, shards: int = 1
) -> Iterator[ModelInput]:
    """The first rows in batches, of which one shard is taken. There is always one batch, however late it is."""
    examples = replica.workload.splits["calibration"]
    batches = examples.take(range(min(len(examples), rows))).batches(batch_size)
    for index in range(shard, len(batches), shards):
        replica.data.between_batches()
        yield batches[index].x.to(replica.worker.device)
        if deadline.passed():
            return


def keeps_bfloat16(replica: Replica) -> bool:
    """Whether a bfloat16 model is differentiated as it is. Widened, it would take twice the memory."""
    return replica.workload.plan.fisher_in_bfloat16 and has_bfloat16(replica.worker.device)
