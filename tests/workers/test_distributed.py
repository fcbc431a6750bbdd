"""Several devices at work on one checkpoint: on the GPUs if there are two, and otherwise on CPU processes."""

import copy
import time
from collections import OrderedDict
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from evoprune.pruning.compression.member import Sources, calibrate, sharing_refits
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.teams import run_in_teams, team_of
from evoprune.pruning.search.space import Space
from evoprune.pruning.training.checkpoints import build
from evoprune.pruning.training.loop import Schedule, Step, TrainingRun, train
from evoprune.workers.processes import ProcessPool
from tests.forking import fork_children
from tests.parts import load, prepare
from tests.support import blobs

STEPS = 12
DEVICES = ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else ["cpu", "cpu"]


@pytest.fixture(scope="module")
def started(_mlp, tmp_path_factory):
    """A pool with a calibrated job, that job, and its dense source."""
    # A file has its keys in alphabetical order, and this model does not.
    model = nn.Sequential(OrderedDict(zip("edcba", _mlp, strict=True)))
    job = prepare(model, blobs(1200, seed=1), device=DEVICES[0], distill_steps=STEPS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if DEVICES[0] == "cpu":
            fork_children(monkeypatch)
        with ProcessPool(DEVICES, tmp_path_factory.mktemp("pool")) as pool:
            load(pool, job)
            source = Sources(job.workload, pool.scratch, torch.device("cpu"), []).dense
            calibrate(pool, job.compression, source, Deadline())
            yield pool, job, source


def trained(model, trouble, member):
    """On batches of an odd size, which do not divide evenly. `trouble` befalls the helper."""
    model, device = copy.deepcopy(model).to(member.worker.device), member.worker.device

    def loss(seed, rows):
        if team.rank and trouble == "error" and seed == 5:
            raise KeyError
        if team.rank and trouble == "memory" and rows.stop - rows.start > 2:
            raise torch.OutOfMemoryError
        x, y = blobs(15, seed)
        return nn.functional.cross_entropy(model(x[rows].to(device)), y[rows].to(device))

    with team_of(member.worker) as team, torch.enable_grad():
        team.require_same(team.rank if trouble == "mismatch" else 0)
        steps = [Step(15, partial(loss, seed)) for seed in range(STEPS)]
        deadline = Deadline(time.time()) if team.rank and trouble == "late" else Deadline()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        run = train(optimizer, steps, Schedule(STEPS, 0.1, 0.5), clip_norm=1.0, team=team, deadline=deadline)
    return team.size, run, model.cpu().state_dict()


@pytest.mark.parametrize(("trouble", "size"), [(None, 2), ("memory", 2), ("error", 1), ("mismatch", 1)])
def test_a_team_trains_as_one_device_does_and_its_leader_goes_on_alone_after_an_error(started, mlp, trouble, size):
    pool, call = started[0], partial(trained, mlp, trouble)
    (together,), (alone,) = run_in_teams(pool, [call], most_trainers=2), run_in_teams(pool, [call], most_trainers=1)
    assert (together[0], alone[0]) == (size, 1)
    assert together[1] == alone[1] == TrainingRun(STEPS, cut_short=False)
    torch.testing.assert_close(together[2], alone[2], rtol=0, atol=1e-5)
    assert not torch.equal(alone[2]["0.weight"], mlp[0].weight)


def test_a_team_stops_when_any_member_is_late(started, mlp):
    ((size, run, _),) = run_in_teams(started[0], [partial(trained, mlp, "late")], most_trainers=2)
    assert (size, run) == (2, TrainingRun(1, cut_short=True))


def test_a_checkpoint_that_all_devices_refit_and_distil_is_that_of_one(started):
    pool, job, source = started
    earlier_warnings = list(pool.warnings)
    space = Space(job.compression, job.spec.rate_bounds)
    recipe = space.recipe_at(space.high, space.most_cost / 8)
    calls = [partial(build, None, True, recipe, pool.scratch / f"{name}.safetensors", Deadline()) for name in "ab"]
    with sharing_refits(pool, job.compression, source, [recipe], Deadline()):
        assert len(list(pool.scratch.glob("finished-*"))) == len(job.compression.weights)
        (together,) = run_in_teams(pool, calls[:1], most_trainers=2)
    (alone,) = pool.run(calls[1:])
    assert pool.warnings == earlier_warnings
    assert together.distilled and together.nonzero == alone.nonzero
    torch.testing.assert_close(load_file(together.path), load_file(alone.path), rtol=0, atol=3e-3)
    assert not list(pool.scratch.glob("finished-*"))
