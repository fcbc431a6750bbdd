"""The API and, unless it is left out, a scheduler in one process."""

import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import uvicorn

from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.service.addresses import is_loopback
from evoprune.service.api.app import create_app
from evoprune.service.api.context import Context
from evoprune.service.scheduler.loop import Scheduler
from evoprune.service.settings import Settings
from evoprune.service.storage.backends import backends_at
from evoprune.service.storage.keys import Keys


class Server:
    """Serves from entering until leaving, when running jobs go back into the queue."""

    def __init__(
        self,
        home: Path,
        host: str,
        port: int,
        allow_code: bool,
        settings: Settings,
        schedules: bool = True,
        devices: list[str] | None = None,
    ) -> None:
        self._home, self._host, self._port, self._settings = home, host, port, settings
        self._allow_code, self._schedules, self._devices = allow_code, schedules, devices

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.backends = backends = stack.enter_context(backends_at(self._home, self._settings))
            if not is_loopback(self._host) and not Keys(backends.engine).required():
                raise SpecError(
                    f"host: '{self._host}' is not a loopback address, and without API keys anyone who reached it could "
                    "use it. Make one first, with the same home or database: evoprune keys create OWNER."
                )
            listener = stack.enter_context(self._listen())
            port = listener.getsockname()[1]
            self._serve(stack, listener, Context(backends, self._allow_code, threading.Event()))
            if self._schedules:
                stack.enter_context(Scheduler(backends, self._allow_code, self._devices, port))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait(self) -> None:
        """Until Ctrl-C or SIGTERM."""
        with suppress(KeyboardInterrupt):
            while not self._ended.wait(0.2):  # Another thread may get the signal, and only this one handles it.
                pass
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
