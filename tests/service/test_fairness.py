"""Whose job gets a device, and when one gives way."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import insert, select, update

from benchmarks.service.requests import Api
from evoprune.service.fairness import Waiting, in_turn, must_give_way, next_grant
from evoprune.service.storage import tables
from evoprune.service.storage.keys import Keys
from evoprune.service.storage.snapshots import Snapshot
from tests.service.support import SPEC, bearer, invoke, on_both_backends, remote, script, spec_with
from tests.support import assert_problem, eventually, quick, rates, troubled

ONE = spec_with(workers=1)
FOUR_GPUS = {f"gpu-{n}": f"cuda:{n}" for n in range(4)}


def waiting(owner, workers=None, held=0, limit=None, waited=2.0):
    return Waiting(owner, owner, ord(owner), workers, held, limit, 0.0, waited)


def granted(free, *jobs, total=8):
    found = next_grant(in_turn(jobs), free, total, turn_seconds=30)
    return found and (found[0].owner, found[1])


def let_time_pass(backends, seconds):
    with backends.engine.begin() as connection:
        connection.execute(update(tables.jobs).values(changed_at=tables.jobs.c.changed_at - seconds))
        connection.execute(update(tables.owners).values(served_at=tables.owners.c.served_at - seconds))


@pytest.mark.parametrize(
    ("free", "jobs", "expected"),
    [
        (8, [waiting("a")], ("a", 8)),
        (8, [waiting("a"), waiting("b")], ("a", 4)),
        (8, [waiting("a"), waiting("b", workers=1)], ("a", 7)),
        (8, [waiting("a"), waiting("b", workers=8)], ("a", 8)),
        (4, [waiting("a", held=4), waiting("b")], ("b", 4)),
        (8, [waiting("a", limit=3)], ("a", 3)),
        (8, [waiting("a", workers=99, limit=3)], ("a", 3)),
        (5, [waiting("a", held=3, limit=3)], None),
        (1, [waiting("a", workers=2), waiting("b", held=7)], ("b", 1)),
        (1, [waiting("a", workers=2, waited=31), waiting("b", held=7)], None),
        (1, [waiting("a", workers=2, held=1, waited=31), waiting("b", held=6)], ("b", 1)),
    ],
)
def test_free_devices_are_shared_among_those_who_wait(free, jobs, expected):
    assert granted(free, *jobs) == expected


some = st.integers(1, 9)


@given(st.integers(1, 8), st.lists(st.tuples(st.none() | some, st.integers(0, 4), st.none() | some), max_size=6))
def test_a_grant_keeps_to_every_limit_and_passes_no_one_who_holds_fewer_and_fits(free, owners):
    jobs = {chr(97 + place): waiting(chr(97 + place), *each) for place, each in enumerate(owners)}
    fitting = [each for each in jobs.values() if each.needs(8) <= min(free, (each.max_devices or 99) - each.held)]
    found = granted(free, *jobs.values())
    assert bool(found) == bool(fitting)
    if found:
        job, count = jobs[found[0]], found[1]
        assert 1 <= count <= free and job.held + count <= (job.max_devices or 99)
        assert job.held == min(each.held for each in fitting)
        assert job.workers is None or count == min(job.workers, 8, job.max_devices or 8)


@pytest.mark.parametrize(
    ("held", "other", "free", "expected"),
    [
        ({"a": 2}, waiting("b"), 0, True),
        ({"a": 2}, waiting("a", held=2), 0, False),
        ({"a": 2, "b": 1}, waiting("b", held=1), 0, False),
        ({"a": 2}, waiting("b"), 1, False),
        ({"a": 2, "c": 6}, waiting("b"), 0, False),
        ({"a": 2, "c": 6}, waiting("b", waited=31), 0, True),
        ({"a": 8}, waiting("b", workers=4), 0, False),
        ({"a": 8}, waiting("b", workers=4, waited=31), 2, True),
    ],
)
def test_a_job_gives_way_only_to_an_owner_who_has_nothing(held, other, free, expected):
    assert must_give_way("a", 2, held, [other], free, 8, turn_seconds=30) == expected


@on_both_backends
def test_a_second_owners_job_behind_a_thousand_takes_the_next_free_device(backends, queue, scheduler):
    many, few, leases = backends.jobs("many"), backends.jobs("few"), scheduler(devices={"gpu": "cuda:0"})
    many.submit(ONE, [])
    with backends.engine.begin() as connection:
        row = {k: v for k, v in connection.execute(select(tables.jobs)).one()._asdict().items() if k != "number"}
        connection.execute(insert(tables.jobs), [row | {"id": f"job_{n}"} for n in range(1000)])
    leases.renew([])
    claim, late = leases.claim_job().claim, [few.submit(ONE, []) for _ in range(2)]
    assert [each.place for each in (*late, many.get("job_0"), many.get("job_999"))] == [1, 3, 2, 1002]
    order = []
    for _ in range(5):
        leases.release(claim)
        queue.finish(claim, "done", {}, {"verdict": "verified"}, {})
        claim = leases.claim_job().claim
        order.append(claim.job_id)
    assert order == [late[0].id, "job_0", late[1].id, "job_1", "job_2"]


@on_both_backends
def test_priority_orders_an_owners_own_jobs_and_passes_no_other_owner(backends, scheduler):
    ann, bob, leases = backends.jobs("ann"), backends.jobs("bob"), scheduler(devices=FOUR_GPUS)
    bobs = bob.submit(spec_with(workers=1, priority=-5), []).id
    low, usual, high = (ann.submit(spec_with(workers=1, priority=each), []).id for each in (-1, 0, 9))
    assert ann.change(low, priority=5).place == 3
    assert [leases.claim_job().claim.job_id for _ in range(4)] == [bobs, high, low, usual]


@on_both_backends
def test_an_owner_is_held_to_the_servers_limit_or_to_their_own(backends, scheduler, tmp_path):
    leases = scheduler(devices=FOUR_GPUS, max_devices=1)
    last = [backends.jobs(owner).submit(ONE, []).id for owner in ("ann", "bob") * 3][-1]
    assert invoke("owners", "set", "bob", "--max-devices=2", "--home", tmp_path / "home").exit_code == 0
    leases.renew([])
    assert Counter(each.claim.owner for each in iter(leases.claim_job, None)) == {"ann": 1, "bob": 2}
    assert "hold 2 of the 2 devices" in backends.jobs("bob").get(last).waiting_for
    assert "bob stores 0" in invoke("owners", "list", "--home", tmp_path / "home").stdout
    for wrong, words in [(["bbo", "--max-devices=1"], "Did you mean 'bob'"), (["bob", "--max-devices=0"], "from 1")]:
        assert words in invoke("owners", "set", *wrong, "--home", tmp_path / "home").stderr


@on_both_backends
@pytest.mark.parametrize(("most_trainers", "later"), [(1, [1, 1]), (4, [2])])
def test_a_job_that_trains_in_teams_goes_on_with_as_many_devices(backends, queue, scheduler, most_trainers, later):
    """Its answer depends on their number."""
    leases, snapshot = scheduler(), Snapshot(1, json.dumps({"plan": {"most_trainers": most_trainers}}), {})
    backends.jobs("ann").submit(SPEC, [])
    claim = leases.claim_job().claim
    assert not leases.give_way(claim, 2, snapshot.depends_on_devices)
    bobs = backends.jobs("bob").submit(SPEC, []).id
    let_time_pass(backends, 5)
    backends.jobs("bob").change(bobs, pinned=True)  # His wait goes on.
    assert leases.give_way(claim, 2, snapshot.depends_on_devices)
    assert leases.claim_job() is None  # Its processes have not ended yet.
    leases.release(claim)
    grants = list(iter(leases.claim_job, None))
    assert (grants[0].claim.owner, [len(each.devices) for each in grants]) == ("bob", later)


def test_a_smaller_scheduler_takes_such_a_job_only_once_the_larger_is_gone(backends, scheduler):
    large, small = scheduler("large"), scheduler("small", {"other": "cuda:0"})
    backends.jobs("ann").submit(SPEC, [])
    large.renew([])
    claim = large.claim_job().claim
    backends.jobs("bob").submit(SPEC, [])
    let_time_pass(backends, 5)
    assert large.give_way(claim, 2, needs_as_many=True)
    large.release(claim)
    assert large.claim_job().claim.owner == "bob"
    assert small.claim_job() is None
    large.expire("large")
    assert small.claim_job().claim.owner == "ann"


def test_a_long_job_gives_way_and_later_goes_on_to_the_same_answer(serving, backends, uploaded, job, tmp_path):
    ann, bob = (bearer(Keys(backends.engine).create(name)[1]) for name in ("ann", "bob"))
    spec = job | troubled("slow", marker=str(tmp_path / "slow")) | {"generations": 60, "workers": 1, "distill_steps": 0}
    with serving(real=True, turn_seconds=0) as http:
        http.headers.update(ann)
        long_id = Api(http).submit(**uploaded(http, **spec))
        eventually(lambda: http.get(f"/v1/jobs/{long_id}").json()["progress"]["generation"])
        http.headers.update(bob)
        short_id = Api(http).submit(**uploaded(http, exclude="nothing"))
        assert Api(http).wait(short_id)["error_field"] == "exclude"
        http.headers.update(ann)
        (tmp_path / "slow.go").touch()
        done, attempts = Api(http).wait(long_id), http.get(f"/v1/jobs/{long_id}/attempts").json()["data"]
    assert ["gave way" in each["message"] for each in attempts] == [True, False]
    assert rates(done["report"]) == rates(quick(**spec, confidence=0.9).report)


def test_giving_way_is_no_failure_and_waits_for_a_whole_turn(serving, backends, uploaded, notes):
    keys = [bearer(Keys(backends.engine).create(name)[1]) for name in ("ann", "bob")]
    with serving(turn_seconds=0.3, max_attempts=1) as http:
        ids = []
        for seed, key in enumerate(keys):
            http.headers.update(key)
            ids.append(Api(http).submit(**uploaded(http, **script("work"), seed=seed)))
        eventually(lambda: http.get(f"/v1/jobs/{ids[1]}").json()["attempt"] >= 2)
        (notes / "go").touch()
        for job_id, key in zip(ids, keys, strict=True):
            http.headers.update(key)
            assert Api(http).wait(job_id)["status"] == "succeeded"


def test_priority_comes_by_flag_job_file_or_later_change(serving, job, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(job | {"priority": 3}))
    assert invoke("check", tmp_path / "job.json").exit_code == 0
    with serving(devices=()) as http:
        submit = ["submit", tmp_path / "job.json"]
        first, second = (remote(http, *submit, *flags).stdout.strip() for flags in ([], ["--priority=7"]))
        assert [(each["priority"], each["place"]) for each in http.get("/v1/jobs").json()["data"]] == [(7, 1), (3, 2)]
        assert json.loads(remote(http, "priority", second, "--to", "-1", "--json").stdout)["place"] == 2
        assert "priority" not in http.get(f"/v1/jobs/{first}").json()["spec"]
        assert_problem(http.patch(f"/v1/jobs/{first}", json={"priority": 10**6}), 422, "priority")
        assert_problem(http.patch(f"/v1/jobs/{first}", json={"priorty": 1}), 422, "priorty")


@on_both_backends
def test_a_nul_in_a_spec_does_not_stop_the_queue(jobs, scheduler):
    job = jobs.submit(spec_with(model_args={"padding": "\0"}, workers=1), [])
    assert (job.place, scheduler().claim_job().devices) == (1, ["cuda:0"])
