"""Clearing the biases of units that pruning has left with no way to the output."""

from torch import Tensor

from evoprune.pruning.runtime.replica import Replica

_HALVINGS = 4


def clear_idle(replica: Replica, vector: Tensor, idle: Tensor) -> None:
    """Zero those entries at the flat places `idle` that change no output on the probe by as much as a bit.

    They are the entries that no gradient reached. That includes a ReLU which its bias keeps shut, hence the test.
    """
    if not len(idle):
        return
    before = [outputs.double().sum() for outputs in replica.outputs(replica.model, "probe")]

    def clear(places: Tensor, halvings: int) -> None:
        values = vector.take(places)
        vector.put_(places, values.new_zeros(len(places)))
        after = replica.outputs(replica.model, "probe")
        if not all(outputs.double().sum() == total for outputs, total in zip(after, before, strict=True)):
            vector.put_(places, values)
            for half in places.chunk(2) if halvings and len(places) > 1 else ():
                clear(half, halvings - 1)

    clear(idle[vector.take(idle).argsort(stable=True)], _HALVINGS)  # Sorted, the shut ones lie together.
