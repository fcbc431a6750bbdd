"""A member process: one device, one replica, for the whole job."""

import pickle
import shutil
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from evoprune.workers.lifeline import end_with_parent
from evoprune.workers.messages import WORKLOAD_FILE, Partway, Reply, reply_to


def main() -> None:
    device, scratch, channel, memory = sys.argv[1:]
    end_with_parent(lambda: shutil.rmtree(scratch, ignore_errors=True))
    connection = Connection(int(channel))
    try:
        _serve(connection, device, Path(scratch), int(memory))
    except (EOFError, ConnectionError):  # The parent is gone.
        shutil.rmtree(scratch, ignore_errors=True)


def _serve(connection: Connection, device: str, scratch: Path, memory: int) -> None:
    # Imported only now that the lifeline is watched, because it takes seconds.
    import torch

    from evoprune.pruning.runtime.replica import Replica, isolated
    from evoprune.workers.shared import map_results

    def load(import_path: list[str], population: int) -> Replica:
        sys.path += [entry for entry in import_path if entry not in sys.path]
        if device != "cpu":
            torch.cuda.set_device(device)
        # Written by the parent a moment ago, in a folder that only its user can open. Tensors are mapped, not copied.
        workload = torch.load(scratch / WORKLOAD_FILE, mmap=True, weights_only=False)
        return Replica(workload, torch.device(device), scratch, map_results(memory, population, len(workload.groups)))

    replicas: list[Replica] = []

    def answer(request: bytes) -> tuple[Any, list[str]]:
        if replicas:
            return pickle.loads(request)(replicas[0]), replicas[0].notes
        replicas.append(load(*pickle.loads(request)))
        replicas[0].report = lambda done: connection.send(Reply(Partway(done)))
        replicas[0].pulse = lambda: connection.send(Reply(Partway(None)))
        return None, []

    with isolated():
        while True:
            connection.send(reply_to(partial(answer, connection.recv_bytes()), device))
