"""Training batches, each with the model's outputs and the dense model's."""

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import Batch
from evoprune.pruning.data.text.running import StatefulRunner
from evoprune.pruning.evaluation.rounding import bfloat16_will_do
from evoprune.pruning.models.memory_format import channels_last
from evoprune.pruning.models.outputs import ModelInput, forward
from evoprune.pruning.models.precision import in_bfloat16
from evoprune.pruning.runtime.replica import Replica

_TAUGHT_BYTES = 1 << 28


class Lessons:
    """Shuffled epochs without end. Their order follows from the seed and the round alone."""

    def __init__(self, replica: Replica, batch_size: int, round_number: int, damage: float) -> None:
        self._replica, self._train, self._batch_size = replica, replica.workload.splits["train"], batch_size
        self._seed = [replica.workload.seed, round_number]
        self._coarse = bfloat16_will_do(replica, damage)
        self.steps_per_epoch = len(self._train.collator.epoch(self._train, batch_size, torch.Generator()))

    def __iter__(self) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        replica, train, taught = self._replica, self._train, self._taught_once()
        for epoch in count():
            generator = torch.Generator().manual_seed(int(np.random.default_rng([*self._seed, epoch]).integers(2**62)))
            pupil, teacher = self._runner(replica.model), self._runner(replica.dense)
            for rows in train.collator.epoch(train, self._batch_size, generator):
                batch = train.collator.batch(train, rows).to(replica.device)
                with in_bfloat16(replica.device, self._coarse):
                    with torch.no_grad():
                        dense = teacher(batch.x) if taught is None else taught[rows]
                    outputs = pupil(batch.x)
                yield batch, outputs, dense

    def _runner(self, model: nn.Module) -> Callable[[ModelInput], Tensor]:
        if self._train.running:
            return StatefulRunner(model, self._train).step

        def run(x: ModelInput) -> Tensor:
            with channels_last(self._replica.workload.effort.channels_last):
                return forward(model, x)

        return run

    @torch.no_grad()
    def _taught_once(self) -> Tensor | None:
        """The dense outputs for all rows, where they are small enough to keep."""
        replica, train = self._replica, self._train
        one = next(replica.dense_outputs("probe"))[0]
        if train.running or one.dim() > 1 or one.nbytes * len(train) > _TAUGHT_BYTES:
            return None
        batches = train.batches(replica.workload.effort.batch_size)
        return torch.cat([forward(replica.dense, batch.x.to(replica.device)) for batch in batches])
