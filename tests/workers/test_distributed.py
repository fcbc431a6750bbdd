"""Training on two pool processes at once, through a process group on loopback."""

import copy
import os
import time
from dataclasses import dataclass
from functools import partial

import torch
from torch import distributed, nn

from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.training.loop import Schedule, TrainingRun, train
from evoprune.workers.processes import ProcessPool
from tests.support import blobs

STEPS = 12


@dataclass
class Setup:
    model: nn.Module

    def start(self, worker):
        return self.model, worker.scratch


def join(rank, state):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # Or gloo would look up this machine's name.
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(state[1] / "store"), 2), rank=rank, world_size=2
    )


@torch.enable_grad()
def trained(model, rows, **options):
    """On those rows of each batch."""
    model, batches = copy.deepcopy(model), (blobs(16, seed) for seed in range(STEPS))
    losses = (nn.functional.cross_entropy(model(x[rows]), y[rows]) for x, y in batches)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    run = train(optimizer, losses, Schedule(STEPS, 0.1, 0.5), clip_norm=1.0, **options)
    return run, {name: each.tolist() for name, each in model.state_dict().items()}


def trained_together(late_rank, state):
    rank = distributed.get_rank()
    deadline = Deadline(time.time()) if rank == late_rank else Deadline()
    return trained(state[0], slice(rank, None, 2), group=distributed.group.WORLD, deadline=deadline)


def test_two_processes_train_as_one_does_on_both_halves_and_stop_together(mlp, tmp_path):
    with ProcessPool(["cpu", "cpu"], tmp_path) as pool:
        pool.load(Setup(mlp), 2, 1)
        pool.run([partial(join, rank) for rank in range(2)], range(2))
        first, second = pool.run_on_all(partial(trained_together, None))
        hurried = pool.run_on_all(partial(trained_together, 1))
    run, expected = trained(mlp, slice(None))
    assert first == second and first[0] == run == TrainingRun(STEPS, cut_short=False)
    torch.testing.assert_close(first[1], expected, rtol=0, atol=1e-5)
    assert hurried[0] == hurried[1] and hurried[0][0] == TrainingRun(1, cut_short=True)
