"""The calls that record the consumers and rank each set's units."""

from pathlib import Path

import torch

from evoprune.pruning.compression.channels.levels import SHARDS, ChannelLevels, ranking_path, sums_path
from evoprune.pruning.compression.channels.ranking import Surgeon, rank_units
from evoprune.pruning.compression.channels.statistics import consumer_sums
from evoprune.pruning.evaluation.calibrating import first_rows, until
from evoprune.pruning.evaluation.levels import write_tensors
from evoprune.pruning.models.precision import has_bfloat16
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica


def collect_sums(base: Path | None, deadline: Deadline, shard: int, replica: Replica) -> None:
    workload, levels = replica.workload, _levels(base, replica)
    batches = first_rows(replica, workload.effort.statistics_rows).batches(workload.effort.gradient_batch_size)
    parts = until(deadline, (batches[index] for index in range(shard, len(batches), SHARDS)), replica)
    generator = torch.Generator(replica.device).manual_seed(workload.seed ^ shard)
    replica.put(replica.base)
    torch.manual_seed(workload.seed ^ shard)
    frugal = workload.effort.large and has_bfloat16(replica.device)
    sums = consumer_sums(replica.model, levels.plan.consumers, workload.task, parts, generator, frugal)
    for index, consumer in enumerate(levels.plan.consumers):
        if consumer.name in sums:
            write_tensors(sums.pop(consumer.name), sums_path(levels.folder, shard, index))


def rank_set(base: Path | None, index: int, replica: Replica) -> None:
    levels = _levels(base, replica)
    channels = levels.plan.sets[index]
    surgeons = [
        Surgeon(levels.matrix(each), each.columns(channels.places[each.axis]), levels.statistics(place))
        for place, each in enumerate(levels.plan.consumers)
        if each.axis in channels.consumers
    ]
    ranks, losses = rank_units(surgeons, channels.units)
    write_tensors({"ranks": ranks, "losses": losses}, ranking_path(levels.folder, index))


def _levels(base: Path | None, replica: Replica) -> ChannelLevels:
    replica.start_from(base)
    assert isinstance(replica.levels, ChannelLevels)
    return replica.levels
