"""Processes that are forked from one which has imported torch, since that import is most of what a small job costs.

They are real processes with their own group, descriptors, environment and working directory. Tests of how a process is
started, and one job of each kind from end to end, start fresh interpreters instead.
"""

import atexit
import fcntl
import functools
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from evoprune.workers.lifeline import child_command
from evoprune.workers.messages import ENVIRONMENT

_MOST_REQUEST_BYTES, _MOST_DESCRIPTORS = 1 << 20, 16
_STARTING = threading.Lock()


@functools.cache
def _server():
    """Its process, and the socket whose closing ends it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=os.environ | ENVIRONMENT)
    assert ours.recv(1), "the fork server did not start"
    atexit.register(lambda: (ours.close(), process.kill(), process.wait()))
    return process, ours


class Forked:
    """Runs `code`. It is as much of a `subprocess.Popen` as the product and the tests use."""

    def __init__(self, code, arguments=(), *, pass_fds=(), stdout=1, stderr=2, env=None, cwd=None):
        self.returncode = self.stdout = self.stderr = None
        lifeline, self.stdin = self._pipe("wb")
        theirs = [lifeline]
        if stdout == subprocess.PIPE:
            stdout, self.stdout = self._pipe("rb")
            theirs.append(stdout)
        if stderr == subprocess.PIPE:
            stderr, self.stderr = self._pipe("rb")
            theirs.append(stderr)
        status, self._status = self._pipe("rb", buffering=0)
        descriptors = {0: lifeline, 1: stdout, 2: stdout if stderr == subprocess.STDOUT else stderr}
        descriptors |= {each: each for each in pass_fds}
        request = {
            "code": code,
            "arguments": list(arguments),
            "environment": dict(env or os.environ),
            "folder": str(Path(cwd or ".").absolute()),
            "numbers": list(descriptors),
        }
        with _STARTING:
            socket.send_fds(_server()[1], [json.dumps(request).encode()], [status, *descriptors.values()])
        for each in (status, *theirs):
            os.close(each)
        self.pid = int(self._status.readline())

    @staticmethod
    def _pipe(mode, **options):
        """The child's end, and ours as a file."""
        reading, writing = os.pipe()
        if mode == "rb":
            return writing, os.fdopen(reading, mode, **options)
        return reading, os.fdopen(writing, mode, **options)

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._status], [], [], timeout)[0]:
            with self._status:
                self.returncode = int(self._status.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("a forked process", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send_signal(signal.SIGKILL)
        self.wait()
        for each in filter(None, (self.stdin, self.stdout, self.stderr)):
            each.close()


def fork_children(monkeypatch, starter="evoprune.workers.processes", first=""):
    """That module's children are forked from now on, and run the code `first` before their own."""

    def start_child(module, arguments, **options):
        return Forked(f"{first}\n{child_command(module, [])[-1]}", arguments, **options)

    _server()
    monkeypatch.setattr(f"{starter}.start_child", start_child)


def forked_command(*arguments, first="", **options):
    """An `evoprune` command. Its members are fresh interpreters."""
    return Forked(f"{first}\nfrom evoprune.__main__ import main; main()", arguments, **options)


def forked_processes():
    return psutil.Process(_server()[0].pid).children() if _server.cache_info().currsize else []


def _serve(requests):
    """Returns in each child, with its request and descriptors. It writes a child's id, and later its exit code."""
    statuses = {}
    requests.send(b".")
    while True:
        if select.select([requests], [], [], 0.01 if statuses else None)[0]:
            message, descriptors, *_ = socket.recv_fds(requests, _MOST_REQUEST_BYTES, _MOST_DESCRIPTORS)
            if not message:
                os._exit(0)
            status, *descriptors = descriptors
            if not (pid := os.fork()):
                for each in (status, *statuses.values()):
                    os.close(each)
                os.setpgid(0, 0)
                return json.loads(message), descriptors
            os.setpgid(pid, pid)  # Here too, since the test may signal the group before the child has run.
            statuses[pid] = status
            os.write(status, b"%d\n" % pid)
            for each in descriptors:
                os.close(each)
        for pid in list(statuses):
            # It stays a zombie: the product looks a child up by its id, which holds until that is waited for.
            if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                with suppress(BrokenPipeError), os.fdopen(statuses.pop(pid), "wb", buffering=0) as file:
                    file.write(b"%d\n" % code)


def _become(request, descriptors):
    # Out of the way first, since one may have the number that another must get.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(request["numbers"] + descriptors) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(moved, request["numbers"], strict=True):
        os.dup2(each, number)
        os.close(each)
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["folder"])
    tempfile.tempdir = None
    sys.argv[1:] = request["arguments"]
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    exec(request["code"], {})


if __name__ == "__main__":
    gc.disable()
    import torch._dynamo  # noqa: F401  Every optimiser imports it.

    import evoprune.workers.launch  # noqa: F401
    from evoprune.pruning.runtime import timing

    timing._MOST_TURNS = 8  # as in the tests' own process
    gc.freeze()
    gc.enable()
    server = socket.socket(fileno=0)
    job = _serve(server)
    server.detach()  # Its number becomes the child's standard input.
    _become(*job)
