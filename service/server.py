"""The API and a scheduler in one process, on one home folder."""

import fcntl
import shutil
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import uvicorn

from pruning.errors import JobError, SpecError
from service.api.app import create_app
from service.api.context import Context
from service.api.guard import is_loopback
from service.scheduler.attempt import Runner
from service.scheduler.loop import Scheduler
from service.storage.database import open_database
from service.storage.files import Files
from service.storage.jobs import Jobs
from service.storage.queue import Queue
from service.storage.store import Store


class Server:
    """Serves from entering until leaving, when running jobs go back into the queue."""

    def __init__(self, home: Path, host: str, port: int, allow_code: bool, devices: list[str] | None = None) -> None:
        if not is_loopback(host):
            raise SpecError(
                f"host: '{host}' is not a loopback address, and without API keys anyone who reached it could use it. "
                "Use 127.0.0.1, and an SSH tunnel from other machines."
            )
        self._home, self._host, self._port = home.absolute(), host, port
        self._allow_code, self._devices = allow_code, devices

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            listener = stack.enter_context(self._listen())
            work = self._take_home(stack)
            engine, store = open_database(self._home / "evoprune.db"), Store(self._home / "store")
            stack.callback(engine.dispose)
            files, stopping = Files(engine, store), threading.Event()
            runner = Runner(Queue(engine), files, store, work, self._allow_code, stopping)
            stack.enter_context(Scheduler(runner, self._devices))
            self._serve(stack, listener, Context(files, Jobs(engine, store), store, work, self._allow_code, stopping))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait(self) -> None:
        """Until Ctrl-C or SIGTERM."""
        with suppress(KeyboardInterrupt):
            self._ended.wait()
            raise JobError("The HTTP server stopped by itself. Its log is above.")

    def _listen(self) -> socket.socket:
        ipv6 = ":" in self._host
        try:
            listener = socket.create_server(
                (self._host, self._port), family=socket.AF_INET6 if ipv6 else socket.AF_INET
            )
        except OSError as error:
            raise SpecError(f"port: cannot listen on {self._port}: {error.strerror}. Choose another --port.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{self._host}]' if ipv6 else self._host}:{listener.getsockname()[1]}"
        return listener

    def _take_home(self, stack: ExitStack) -> Path:
        """Lock the home folder, and return an empty folder in it for work in progress."""
        try:
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((self._home / "evoprune.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SpecError(f"home: another server is using '{self._home}'. Stop it, or choose another.") from None
        except OSError as error:
            raise SpecError(f"home: cannot write to '{self._home}' ({error.strerror}). Choose another.") from None
        work = self._home / "evoprune-work"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(exist_ok=True)
        return work

    def _serve(self, stack: ExitStack, listener: socket.socket, context: Context) -> None:
        config = uvicorn.Config(create_app(context), log_config=None, access_log=False, timeout_graceful_shutdown=3)
        server, self._ended = uvicorn.Server(config), threading.Event()

        def serve() -> None:
            try:
                server.run([listener])
            finally:
                self._ended.set()

        def stop() -> None:
            context.stopping.set()
            server.should_exit = True
            self._ended.wait()

        threading.Thread(target=serve, name="http", daemon=True).start()
        stack.callback(stop)
