"""Requests that ride out a server's restart."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx

from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.service.addresses import is_loopback

T = TypeVar("T")
Log = Callable[[str], None]
_FIRST_CONTACT_SECONDS = 10.0  # A server that has never answered is more likely a wrong address.
_PASSING = (502, 503, 504)


class _UnavailableError(Exception):
    pass


class Connection:
    def __init__(self, server: str, api_key: str, retry_seconds: float, log: Log) -> None:
        url = _parse(server)
        if not (api_key.isascii() and api_key.isprintable()):
            raise SpecError("api_key: it holds characters that no key has. Copy it again.")
        self.server, self.log = str(url.copy_with(userinfo=b"")).rstrip("/"), log
        self._retry_seconds, self._answered = retry_seconds, False
        self._failing_since: float | None = None
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(60, connect=10),
            trust_env=not is_loopback(url.host),
            verify=url.scheme == "https",  # Loading the certificates takes time, and redirects are never followed.
        )

    def close(self) -> None:
        self._http.close()

    def json(self, method: str, path: str, **options: Any) -> Any:
        """For a request that is safe to repeat."""
        return self.retrying(lambda: self.json_once(method, path, **options))

    def json_once(self, method: str, path: str, **options: Any) -> Any:
        with self.stream(method, path, **options) as response:
            response.read()
            try:
                return None if response.status_code == 204 else response.json()
            except ValueError:
                raise self.foreign() from None

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Use it within `retrying`."""
        with self._http.stream(method, path, **options) as response:
            self._answered = True
            if not response.is_success:
                raise self._refusal(response)
            yield response

    def retrying(self, attempt: Callable[[], T]) -> T:
        self.moved()
        while True:
            try:
                return attempt()
            except (httpx.TransportError, _UnavailableError) as error:
                self._pause(str(error).rstrip(".") or type(error).__name__)

    def moved(self) -> None:
        """An attempt that has got somewhere starts the patience afresh."""
        self._failing_since = None

    def foreign(self) -> SpecError:
        return SpecError(f"server: {self.server} does not answer as evoprune does. Check the address.")

    def _pause(self, reason: str) -> None:
        patience = self._retry_seconds if self._answered else min(self._retry_seconds, _FIRST_CONTACT_SECONDS)
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            self.log(f"No answer from {self.server} ({reason}). Trying again for up to {patience:.0f} seconds.")
        if (failed_seconds := time.monotonic() - self._failing_since) >= patience:
            raise JobError(
                f"The server at {self.server} cannot be reached ({reason}). Start it with `evoprune serve`, or give "
                "its address as --server or EVOPRUNE_SERVER. Jobs that it has taken are kept."
            )
        time.sleep(min(0.2 + failed_seconds / 4, 3))

    def _refusal(self, response: httpx.Response) -> Exception:
        response.read()
        try:
            detail = str(response.json()["detail"])
        except (ValueError, KeyError, TypeError):
            detail = f"{self.server} answered {response.status_code} {response.reason_phrase}. Check the address."
        if response.status_code in _PASSING:
            return _UnavailableError(detail)
        return JobError(detail) if response.is_server_error or response.status_code == 429 else SpecError(detail)


def _parse(server: str) -> httpx.URL:
    try:
        url = httpx.URL(server if "://" in server else f"http://{server}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536:
            return url.copy_with(query=None, fragment=None)
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise SpecError(f"server: '{server}' is no address. Write it as http://HOST:PORT.")
