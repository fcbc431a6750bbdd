"""A member process: one device, one replica, for the whole job."""

import pickle
import shutil
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from evoprune.workers.lifeline import collect_garbage_less_often, end_with_parent
from evoprune.workers.messages import SETUP_FILE, Partway, Reply, reply_to


def main() -> None:
    device, scratch, channel, memory = sys.argv[1:]
    end_with_parent(lambda: shutil.rmtree(scratch, ignore_errors=True))
    collect_garbage_less_often()
    connection = Connection(int(channel))
    try:
        _serve(connection, device, Path(scratch), int(memory))
    except (EOFError, ConnectionError):  # The parent is gone.
        shutil.rmtree(scratch, ignore_errors=True)


def _serve(connection: Connection, device: str, scratch: Path, memory: int) -> None:
    # Imported only now that the lifeline is watched, because it takes seconds.
    import torch
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    import evoprune.pruning.job.pipeline  # noqa: F401 (Calls will need it, and the parent is still reading its inputs.)
    from evoprune.pruning.runtime.isolation import isolated
    from evoprune.pruning.runtime.pool import Worker
    from evoprune.workers.shared import map_results

    if not connection.poll():  # The parent is still busy, and the first optimizer would import this.
        import torch._dynamo

    warnings: list[str] = []

    def start(import_path: list[str], members: int, decisions: int) -> tuple[Worker, Any]:
        sys.path += [entry for entry in import_path if entry not in sys.path]
        if device != "cpu":
            torch.get_device_module(device).set_device(device)
        worker = Worker(
            torch.device(device),
            scratch,
            map_results(memory, members, decisions),
            report_progress=lambda done: connection.send(Reply(Partway(done))),
            heartbeat=lambda: connection.send(Reply(Partway(None))),
            warnings=warnings,
            open_store=lambda name: FileStore(str(scratch / name), -1),
        )
        # Written by the parent a moment ago, in a folder that only its user can open. Tensors are mapped, not copied.
        setup = torch.load(scratch / SETUP_FILE, mmap=True, weights_only=False)
        return worker, worker.perform(partial(setup.start, worker))

    started: list[tuple[Worker, Any]] = []

    def answer(request: bytes) -> tuple[Any, list[str]]:
        """The first request starts the state, and the others are calls on it."""
        if started:
            worker, state = started[0]
            return worker.perform(partial(pickle.loads(request), state)), warnings
        started.append(start(*pickle.loads(request)))
        return None, warnings

    with isolated():
        while True:
            reply = reply_to(partial(answer, connection.recv_bytes()), device)
            # `send` would share tensors in a way that the parent cannot open.
            connection.send_bytes(pickle.dumps(reply))
