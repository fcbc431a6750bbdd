import ctypes
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch

from evoprune import JobError
from evoprune.workers.processes import ProcessPool
from tests.forking import fork_children, forked_command
from tests.parts import load, prepare, with_plan
from tests.service.support import invoke
from tests.support import alive, eventually, flags, quick, troubled


def offer(member, fitness, replica):
    replica.worker.results.offer(member, fitness, [fitness / 10] * 3)
    return os.getpid(), torch.get_num_threads()


def test_members_keep_their_process_and_write_their_own_rows(job, tmp_path):
    with ProcessPool(["cpu", "cpu"], tmp_path) as pool:
        load(pool, prepare(**job), members=4)
        first = pool.run([partial(offer, member, 5 + member) for member in range(4)], range(4))
        second = pool.run([partial(offer, member, 9 - 2 * member) for member in range(4)], range(4))
        assert first == second == [(process.pid, 1) for process in pool.processes] * 2
        assert pool.results.fitness == [5, 6, 5, 3]
        assert pool.results.best() == (3, [0.3] * 3)
        assert pool.run_on_all(may_use_huge_pages) == [may_use_huge_pages(None)] * 2
    assert all(process.poll() is not None for process in pool.processes)


def may_use_huge_pages(_):
    return ctypes.CDLL(None).prctl(42, *[ctypes.c_ulong(0)] * 4) == 0  # PR_GET_THP_DISABLE


@pytest.mark.skipif("GLIBC_TUNABLES" in os.environ or not may_use_huge_pages(None), reason="the caller's choice stands")
def test_a_large_models_members_go_without_huge_pages(job, tmp_path):
    with ProcessPool(["cpu"], tmp_path) as pool:
        load(pool, with_plan(prepare(**job), trim_heap_every=4))
        assert pool.run([may_use_huge_pages]) == [False]
    assert may_use_huge_pages(None)


@pytest.mark.skipif(not may_use_huge_pages(None), reason="they are off already")
def test_a_user_who_asked_for_huge_pages_keeps_them():
    code = "import evoprune.pruning.runtime.memory as m; m.forgo_huge_pages(); print(m._LIBC.prctl(42, 0, 0, 0, 0))"
    own = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=own) == b"0\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="on GPUs, workers cannot outnumber the devices")
@pytest.mark.parametrize("search", ["ncs", "classic"])
def test_one_seed_gives_the_same_weights_however_many_processes_run(mlp, data, search, monkeypatch):
    fork_children(monkeypatch)
    one, two = (quick(mlp, data, workers=n, search=search, generations=8) for n in (1, 2))
    assert two.report["devices"] == ["cpu", "cpu"]
    torch.testing.assert_close(one.model.state_dict(), two.model.state_dict(), rtol=0, atol=0)
    assert one.report["search"]["evaluations"] == two.report["search"]["evaluations"]


@pytest.mark.parametrize("workers", [1, None])
def test_a_members_exception_reaches_the_caller_with_its_cause(job, workers, monkeypatch):
    fork_children(monkeypatch)
    before = psutil.Process().children(recursive=True)
    with pytest.raises(JobError, match=r"KeyError: 'the flux capacitor' \(models.py, line \d+\)") as raised:
        quick(**job | troubled("raise"), workers=workers)
    assert "flux capacitor" in str(raised.value.__cause__)
    assert set(filter(alive, psutil.Process().children(recursive=True))) <= set(before)


def test_a_member_that_dies_ends_a_run_with_the_way_on(job, tmp_path, monkeypatch):
    fork_children(monkeypatch)
    done = invoke("run", *flags(**job | troubled("die"), workers=1, out=tmp_path))
    assert done.exit_code == 1
    assert "killed by SIGKILL; it may have run out of memory. Run the same command again" in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_member_outlives_its_parent(job, tmp_path, ending):
    (scratch := tmp_path / "scratch").mkdir()
    arguments = flags(**job | troubled("hang", marker=str(tmp_path / "busy")), workers=1, out=tmp_path / "out")
    environment = os.environ | {"TMPDIR": str(scratch)}
    # A shell's background jobs ignore them.
    hear_interrupts = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with forked_command("run", *arguments, first=hear_interrupts, stderr=subprocess.PIPE, env=environment) as parent:
        eventually((tmp_path / "busy").exists)
        members = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(ending)
        eventually(lambda: not any(map(alive, members)), seconds=10)
        parent.wait(30)
        assert b"Traceback" not in parent.stderr.read()
    assert members
    assert parent.returncode == (-ending if ending == signal.SIGKILL else 130)
    assert not list(scratch.rglob("setup.pt"))
    assert [each.name for each in (tmp_path / "out").iterdir()] == [".resume"]
