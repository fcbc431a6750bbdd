"""Where actors that train together find each other. It opens no port of its own: one actor keeps the notes."""

import os
import time
from datetime import timedelta
from typing import Any

import psutil
from torch import distributed

_POLL_SECONDS = 0.02


class ActorStore(distributed.Store):  # type: ignore[name-defined, misc]
    """The part of torch's key-value store that a process group needs in order to form."""

    def __init__(self, host: Any, name: str) -> None:
        """`host` is the actor that keeps the notes."""
        super().__init__()
        self._host, self._name = host, name

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(self._host.note, key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        while (value := self._ask(self._host.noted, key)) is None:
            time.sleep(_POLL_SECONDS)  # If the other never comes, the pool ends this actor.
        return value

    def check(self, keys: list[str]) -> bool:
        return all(self._ask(self._host.noted, key) is not None for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def _ask(self, method: Any, key: str, *arguments: bytes) -> Any:
        import ray

        return ray.get(method.remote(f"{self._name}/{key}", *arguments))


def listen_where_ray_does() -> None:
    """Or gloo would use the address of this machine's name, which other nodes may not reach."""
    import ray

    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
