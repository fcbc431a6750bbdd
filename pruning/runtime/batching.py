"""A device's batches of each split."""

import time

import torch

from evoprune.pruning.data.examples import Batches
from evoprune.pruning.data.text import in_stretches
from evoprune.pruning.runtime.memory import trim_heap
from evoprune.pruning.runtime.pool import Worker
from evoprune.pruning.runtime.workload import Split, Workload

_HEARTBEAT_SECONDS = 5.0
_SHRINKING = 4  # Each try repeats a call, so halving would take too many.


class DeviceData:
    """Batches are made when first needed, and go to the device one at a time."""

    def __init__(self, workload: Workload, worker: Worker) -> None:
        self.workload, self.worker = workload, worker
        self._batches: dict[Split, Batches] = {}
        self._batches_done, self._heartbeat_at = 0, time.monotonic()
        self.most_rows = workload.plan.most_rows  # in one pass

    def batches(self, split: Split) -> Batches:
        """Their rows have the same order on every device, however far memory has made it shrink them."""
        if split not in self._batches:
            plan, examples = self.workload.plan, self.workload.splits[split]
            batch_size = plan.gradient_batch_size if split == "calibration" else plan.batch_size
            if split in ("holdout", *self.workload.reported_splits):
                batch_size = plan.held_out_batch_size
            if self.has_stretches(split):
                batches = Batches(examples, in_stretches(len(examples), batch_size, plan.stretch_rows), self.device)
            else:
                batches = examples.batches(batch_size, self.device)
                if split != "calibration":  # Those are the steps of training, which divides them by itself.
                    batches = batches.divided(self.most_rows)
            self._batches[split] = batches
        return self._batches[split]

    @property
    def device(self) -> torch.device:
        return self.worker.device

    @property
    def has_shrunk(self) -> bool:
        return self.most_rows < self.workload.plan.most_rows

    def has_stretches(self, split: Split) -> bool:
        """Whether each row of a batch goes on from that row of the batch before."""
        return bool(self.workload.plan.stretch_rows) and self.workload.splits[split].running

    def shrink(self) -> bool:
        """False if a pass takes single rows already."""
        plan = self.workload.plan
        largest = min(self.most_rows, max(plan.batch_size, plan.gradient_batch_size, plan.held_out_batch_size))
        self.most_rows = max(1, largest // _SHRINKING)
        self._batches.clear()
        return largest > 1

    def restore(self) -> None:
        self.most_rows = self.workload.plan.most_rows
        self._batches.clear()

    def between_batches(self) -> None:
        """Housekeeping during a long pass."""
        if time.monotonic() - self._heartbeat_at > _HEARTBEAT_SECONDS:
            self._heartbeat_at = time.monotonic()
            self.worker.heartbeat()
        self._batches_done += 1
        period = self.workload.plan.trim_heap_every
        if period and self._batches_done % period == 0:
            trim_heap()
