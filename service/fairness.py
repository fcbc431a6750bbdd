"""The scheduling policy: who gets a free device, and which job must give way. It knows no database.

Owners take turns. First comes the one who holds the fewest devices, and among equals the one who was served longest
ago. Each brings only the next of their own jobs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

_NOTICE_SECONDS = 1.0  # in which another machine's scheduler would have started a job, had it a free device


@dataclass(frozen=True)
class Waiting:
    """An owner's next job."""

    owner: str
    job_id: str
    number: int  # in the order of submission
    workers: int | None  # if it needs exactly so many devices
    held: int  # by its owner
    max_devices: int | None
    served_at: float
    waited_seconds: float
    is_fixed: bool = False  # Its answer depends on getting as many devices as it had.

    def needs(self, total: int) -> int:
        """On a scheduler with so many devices."""
        return min(self.workers or 1, total, self.max_devices or total)

    def takes(self, total: int) -> int:
        """The most. It is less than it needs while its owner is at their limit."""
        room = self.max_devices - self.held if self.max_devices else total
        return min(self.needs(total) if self.workers else total, room)


def in_turn(waiting: Iterable[Waiting]) -> list[Waiting]:
    return sorted(waiting, key=lambda each: (each.held, each.served_at, each.number))


def for_scheduler(waiting: Iterable[Waiting], total: int, largest: int) -> list[Waiting]:
    """Without the jobs whose answer would change on so few devices, while the `largest` scheduler has more."""
    return [each for each in waiting if not each.is_fixed or each.needs(total) >= each.needs(largest)]


def next_grant(waiting: Sequence[Waiting], free: int, total: int, turn_seconds: float) -> tuple[Waiting, int] | None:
    """The job that starts now, and the most devices that it may take. `waiting` is in turn.

    A job that does not fit lets others pass. But once its owner has had nothing for a turn, devices are kept for it,
    or a stream of narrow jobs would hold up a wide one for ever.
    """
    fitting = []
    for each in waiting:
        if each.needs(total) <= min(free, each.takes(total)):
            fitting.append(each)
        elif not each.held and each.waited_seconds >= turn_seconds:
            break
    return (fitting[0], _share(fitting[:free], free, total)) if fitting else None


def _share(fitting: Sequence[Waiting], free: int, total: int) -> int:
    """The first one's, when the free devices are dealt out one by one, each to the owner who has the fewest."""
    dealt = dict.fromkeys(fitting, 0)
    for _ in range(free):
        if wanting := [each for each in fitting if dealt[each] < each.takes(total)]:
            dealt[min(wanting, key=lambda each: each.held + dealt[each])] += 1
    first, *others = fitting
    share = max(dealt[first], first.needs(total))
    is_rest_wanted = any(each.needs(total) <= free - share for each in others)
    return share if is_rest_wanted else min(free, first.takes(total))


def must_give_way(
    owner: str,
    devices: int,
    held: Mapping[str, int],
    waiting: Sequence[Waiting],
    free: int,
    total: int,
    turn_seconds: float,
) -> bool:
    """For a long job of that owner, on so many devices. `free` includes those that others are giving up.

    The owner who holds the most gives way first. Any other does once the wait has lasted a turn, since the first
    one's next snapshot may be hours away.
    """
    for each in waiting:
        if each.held or each.owner == owner:
            continue
        if each.needs(total) <= free:
            free -= each.needs(total)
        elif each.waited_seconds >= turn_seconds:
            return True
        else:
            is_enough = each.needs(total) <= free + devices
            holds_most = held.get(owner) == max(held.values(), default=0)
            return is_enough and holds_most and each.waited_seconds >= _NOTICE_SECONDS
    return False


def place_of(owner: str, ahead: int, waiting: Sequence[Waiting], queued: Mapping[str, int]) -> int:
    """From 1, of the job that has so many of its owner's before it, if owners go on taking one turn each."""
    place, is_earlier = ahead + 1, True
    for each in waiting:
        if each.owner == owner:
            is_earlier = False
        else:
            place += min(queued.get(each.owner, 0), ahead + is_earlier)
    return place
