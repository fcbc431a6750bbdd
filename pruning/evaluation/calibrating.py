"""The calls that look at the dense model."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pruning.calibration.inputs import input_statistics
from pruning.calibration.sensitivity import output_statistics
from pruning.data.examples import batches
from pruning.errors import describe
from pruning.evaluation.clock import Deadline
from pruning.evaluation.levels import statistics_path, write_tensors
from pruning.evaluation.replica import Replica
from pruning.evaluation.workload import Split
from pruning.metrics.catalog import Scores
from pruning.models.outputs import forward

_SENSITIVITY_SHARE = 3  # A backward pass costs about this many forward ones, so it gets that much less data.
_LEAST_GRADIENTS = 64  # Each batch is one random draw, and a few draws would give a noisy Fisher matrix.


def score_dense(split: Split, replica: Replica) -> Scores:
    return replica.score(replica.dense, split)


def near_chance(split: Split, replica: Replica) -> str | None:
    task = replica.workload.task
    replica.reset(replica.dense)
    predictions = torch.cat([task.predict(forward(replica.dense, x)) for x in replica.inputs(split)])
    return task.near_chance(predictions, replica.examples(split).targets)


def calibrate_inputs(deadline: Deadline, replica: Replica) -> None:
    parts = batches(replica.examples("calibration").x, replica.workload.effort.batch_size)
    replica.reset(replica.dense)
    _store("inputs", input_statistics(replica.dense, replica.workload.weights, _until(deadline, parts)), replica)


def calibrate_outputs(deadline: Deadline, replica: Replica) -> None:
    workload = replica.workload
    x = replica.examples("calibration").x[: workload.effort.calibration_rows // _SENSITIVITY_SHARE]
    batch_size = max(2, min(workload.effort.gradient_batch_size // 2, len(x) // _LEAST_GRADIENTS))
    parts = _until(deadline, batches(x, batch_size))
    generator = torch.Generator(replica.device).manual_seed(workload.seed)
    replica.reset(replica.dense)
    try:
        _store("outputs", output_statistics(replica.dense, workload.weights, workload.task, parts, generator), replica)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        replica.notes.append(
            f"The model's gradients could not be computed ({describe(error)}), so refits weigh all outputs alike."
        )


def _until(deadline: Deadline, parts: Sequence[Tensor]) -> Iterator[Tensor]:
    for part in parts:
        yield part
        if deadline.passed():
            return


def _store(kind: str, statistics: dict[str, dict[str, Tensor]], replica: Replica) -> None:
    for index, weight in enumerate(replica.workload.weights):
        if weight.name in statistics:
            write_tensors(statistics[weight.name], statistics_path(replica.scratch, kind, index))
