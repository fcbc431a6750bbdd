"""The calls that look at the dense model, or at the base that a round left."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from evoprune.pruning.calibration.inputs import input_statistics
from evoprune.pruning.calibration.sensitivity import output_statistics
from evoprune.pruning.data.examples import Batch, Examples
from evoprune.pruning.evaluation.levels import levels_folder, statistics_path, write_tensors
from evoprune.pruning.models.outputs import ModelInput
from evoprune.pruning.models.precision import has_bfloat16, native_products
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.spec.errors import describe
from evoprune.pruning.tasks.scores import Scores

_SENSITIVITY_SHARE = 3  # A backward pass costs about this many forward ones, so it gets that much less data.
_LEAST_GRADIENTS = 64  # Each batch is one random draw, and a few draws would give a noisy Fisher matrix.


def score_dense(split: Split, replica: Replica) -> Scores:
    return score(replica, replica.dense, split, decode=True)


def examine_dense(split: Split, replica: Replica, metrics: bool = True) -> tuple[Scores, str | None]:
    """The scores and, if they are about what guessing would give, words for that."""
    task, predictions = replica.workload.task, list[Tensor]()
    scores = score(replica, replica.dense, split, metrics, decode=metrics, predictions=predictions)
    y = torch.cat([batch.targets.flatten() for batch in replica.batches(split)])
    return scores, task.near_chance(torch.cat(predictions), y)


def near_chance(split: Split, replica: Replica) -> str | None:
    return examine_dense(split, replica, metrics=False)[1]


def calibrate(pool: Pool, workload: Workload, base: Path | None, deadline: Deadline) -> None:
    """Leave the statistics that the levels of this base need, unless they are there."""
    if (done := levels_folder(pool.scratch, base) / "calibrated").exists():
        return
    workload.structure.calibrate(pool, workload, base, deadline)
    done.touch()


def calibrate_inputs(base: Path | None, deadline: Deadline, replica: Replica) -> None:
    workload = replica.workload
    parts = until(
        deadline, first_rows(replica, workload.effort.statistics_rows).batches(workload.effort.batch_size), replica
    )
    replica.start_from(base)
    replica.put(replica.base)
    with native_products(replica.model):
        _store("inputs", input_statistics(replica.model, workload.weights, parts), replica)


def calibrate_outputs(base: Path | None, deadline: Deadline, replica: Replica) -> None:
    workload = replica.workload
    examples, most = (
        first_rows(replica, workload.effort.statistics_rows // _SENSITIVITY_SHARE),
        workload.effort.gradient_batch_size,
    )
    batch_size = min(most, max(4 if workload.effort.large else 2, min(most // 2, len(examples) // _LEAST_GRADIENTS)))
    parts = until(deadline, examples.batches(batch_size), replica)
    generator = torch.Generator(replica.device).manual_seed(workload.seed)
    replica.start_from(base)
    replica.put(replica.base)
    try:
        frugal = workload.effort.large and has_bfloat16(replica.device)
        statistics = output_statistics(replica.model, workload.weights, workload.task, parts, generator, frugal)
        _store("outputs", statistics, replica)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        replica.notes.append(
            f"The model's gradients could not be computed ({describe(error)}), so refits weigh all outputs alike."
        )


def first_rows(replica: Replica, count: int) -> Examples:
    examples = replica.workload.splits["calibration"]
    return examples.take(range(min(len(examples), count)))


def until(deadline: Deadline, batches: Iterable[Batch], replica: Replica) -> Iterator[ModelInput]:
    for batch in batches:
        replica.tidy()
        yield batch.x.to(replica.device)
        if deadline.passed():
            return


def _store(kind: str, statistics: dict[str, dict[str, Tensor]], replica: Replica) -> None:
    for index, weight in enumerate(replica.workload.weights):
        if weight.name in statistics:
            write_tensors(statistics[weight.name], statistics_path(replica.levels.folder, kind, index))
