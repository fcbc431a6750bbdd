from hypothesis import given
from hypothesis import strategies as st

from evoprune.workers.dispatch import RemotePool
from evoprune.workers.messages import Reply


class Simulated(RemotePool):
    """A request is a name and a duration. The answer says where it ran, and from when to when."""

    def __init__(self, workers):
        super().__init__(None, lambda: None)
        self.devices, self.now, self._running = ["cpu"] * workers, 0, {}
        self.busy_seconds = [0.0] * workers

    def _send(self, worker, request):
        name, duration = request
        assert worker not in self._running
        self._running[worker] = name, worker, self.now, self.now + duration

    def _replies(self, busy):
        worker = min(busy, key=lambda each: self._running[each][3])
        self.now = self._running[worker][3]
        yield worker, Reply(self._running.pop(worker))


calls = st.tuples(st.integers(1, 9), st.none() | st.integers(0, 5), st.sets(st.integers(0, 11), max_size=3))


@given(st.integers(1, 4), st.lists(calls, max_size=12))
def test_each_call_runs_on_its_device_and_after_those_that_it_needs(workers, calls):
    members = [member for _, member, _ in calls]
    needs = [{each for each in wanted if each < place} for place, (_, _, wanted) in enumerate(calls)]
    ran = Simulated(workers).run([(place, call[0]) for place, call in enumerate(calls)], members, needs=needs)
    assert [name for name, *_ in ran] == list(range(len(calls)))
    for (_, worker, start, _), member, needed in zip(ran, members, needs, strict=True):
        assert member is None or worker == member % workers
        assert all(ran[each][3] <= start for each in needed)


def test_a_call_that_must_wait_does_not_hold_up_those_behind_it():
    pool = Simulated(2)
    pool.run([("slow", 9), ("quick", 1), ("after slow", 1), ("after quick", 8)], needs=[(), (), [0], [1]])
    assert pool.now == 10


def test_each_member_has_a_gpu_of_its_own_until_they_run_out():
    assert [worker for _, worker, *_ in Simulated(4).run([("call", 1)] * 6, range(6))] == [0, 1, 2, 3, 0, 1]


def test_a_call_on_all_starts_on_every_device_at_once():
    assert Simulated(3).run_on_all(("call", 5)) == [("call", worker, 0, 5) for worker in range(3)]
