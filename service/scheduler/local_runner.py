"""Running jobs as processes of this machine, with users' code in a sandbox."""

import json
import logging
import os
import site
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

from evoprune.service import hub
from evoprune.service.admission import CodeRefusedError
from evoprune.service.scheduler import landlock
from evoprune.service.scheduler.environment import inherited_variables
from evoprune.service.scheduler.job_process import JOB_FILE
from evoprune.service.scheduler.runner import Task
from evoprune.service.scheduler.sandbox import Sandbox
from evoprune.service.scheduler.supervision import JobProcess
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.keys import Keys
from evoprune.workers.devices import is_on_ray
from evoprune.workers.messages import ENVIRONMENT

log = logging.getLogger(__name__)
_PORTS = [53, 443]  # Not 80, at which a cloud's metadata service hands out the machine's credentials.
_ADDRESS_VARIABLES = ("HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_LOGIN_FILES = ("~/.aws", "~/.ssh", "~/.netrc", "~/.pgpass", "~/.postgresql")
_LOGIN_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("PGPASSFILE", "PGSERVICEFILE", "PGSSLKEY", "NETRC", "HF_TOKEN_PATH"),
)
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCH_EXTENSIONS_DIR", "PYTHONPYCACHEPREFIX")
_LEFT_OPEN = {
    landlock.PORTS_ABI: "connect to any TCP port",
    landlock.SCOPES_ABI: "signal this user's processes",
    landlock.SOCKETS_ABI: "connect to Unix sockets as this user, such as PostgreSQL's, Docker's or systemd's",
}


class LocalRunner:
    def __init__(self, backends: Backends, allow_code: bool, devices: Collection[str], api_port: int | None) -> None:
        self._backends, self._settings, self._keys = backends, backends.settings, Keys(backends.engine)
        self._allow_code, self._api_port = allow_code, api_port
        self._obstacle = _obstacle(devices)
        self._has_sandbox = self._settings.sandbox and not self._obstacle
        if allow_code:
            self._log_sandbox()

    def check_code(self) -> None:
        if not self._allow_code:
            raise CodeRefusedError(
                "it is code, and the scheduler that took this job runs none. Start every `evoprune scheduler` with "
                "--allow-code, and then resume the job.",
                field="model",
            )
        if self._refuses_code():
            raise CodeRefusedError(f"it is code. {self._refusal()} Then resume the job.", field="model")

    def start(self, task: Task) -> JobProcess:
        variables = inherited_variables(self._settings, is_on_ray(task.devices[0]))
        hub_folder = self._backends.hub_folder(task.owner, has_token=task.hub_token is not None)
        if task.is_code and self._has_sandbox:
            variables, sandbox = self._confined(task, variables, shares_login=hub_folder is None)
        else:
            variables, sandbox = hub.job_environment(variables, task.hub_token, hub_folder), None
        description = task.description | {"devices": task.devices, "sandbox": sandbox and asdict(sandbox)}
        (task.folder / JOB_FILE).write_text(json.dumps(description))
        variables |= ENVIRONMENT | {"TMPDIR": str(task.folder)}
        return JobProcess(task.job_id, task.folder, variables, self._settings)

    def _confined(self, task: Task, inherited: dict[str, str], shares_login: bool) -> tuple[dict[str, str], Sandbox]:
        """Code writes to no cache that any job trusts, other than its owner's further jobs with code."""
        settings, cache = self._settings, self._backends.code_cache(task.owner)
        cache.mkdir(exist_ok=True)
        (home := task.folder / "home").mkdir()
        token = task.hub_token or (hub.own_token() if shares_login else None)
        variables = hub.job_environment(inherited, token, cache)
        for name in _CACHE_VARIABLES:
            variables.pop(name, None)
        variables |= {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), "TORCH_HOME": str(cache / "torch")}
        variables["JOBLIB_MULTIPROCESSING"] = "0"  # Its import would warn that /dev/shm is closed.
        readable = list(settings.sandbox_read)
        if shares_login and hub.is_offline():  # It could fetch nothing into its own cache.
            variables["HF_HUB_CACHE"] = str(hub.own_cache())
            readable.append(hub.own_cache())
        return variables, Sandbox(
            readable=[str(each) for each in readable],
            writable=[str(each) for each in (cache, *settings.sandbox_write)],
            private=[str(each.absolute()) for each in self._private_paths()],
            ports=[*_PORTS, *_named_ports(variables), *settings.sandbox_ports],
            closed_ports=[self._api_port] if self._api_port else [],
            devices=task.devices,
        )

    def _private_paths(self) -> list[Path]:
        logins = [*_LOGIN_FILES, *filter(None, map(os.environ.get, _LOGIN_VARIABLES))]
        # Unlike Path's, this expanduser does not raise for a user without a home, as a container's may be.
        return [*self._backends.paths(), hub.own_home(), *map(Path, map(os.path.expanduser, logins))]

    def _refuses_code(self) -> bool:
        """Asked for each job, since the first key may be made at any time."""
        return self._settings.sandbox and not self._has_sandbox and self._keys.required()

    def _refusal(self) -> str:
        return (
            f"A server with keys runs code only in a sandbox, and here there is none: {self._obstacle}. The operator "
            "can change that, or set EVOPRUNE_SANDBOX=false to give every owner a shell's power."
        )

    def _log_sandbox(self) -> None:
        if self._refuses_code():
            log.warning("Jobs with code will be refused. %s", self._refusal())
        elif not self._has_sandbox:
            reason = self._obstacle if self._settings.sandbox else "EVOPRUNE_SANDBOX is off"
            log.warning("Code runs without a sandbox, with all the rights of this user: %s.", reason)
        elif left_open := [what for abi, what in _LEFT_OPEN.items() if landlock.abi_version() < abi]:
            log.warning("Code runs in a sandbox, but this kernel's Landlock lets it %s.", "; ".join(left_open))
        else:
            log.info("Code runs in a sandbox.")


def _obstacle(devices: Collection[str]) -> str | None:
    """Why code cannot be confined here."""
    if any(map(is_on_ray, devices)):
        return "members would run on Ray, outside it (EVOPRUNE_RAY_ADDRESS)"
    if landlock.abi_version() < landlock.FILES_ABI:
        return "it needs Linux 6.2 or later, with Landlock enabled"
    return None


def _named_ports(variables: Mapping[str, str]) -> Iterator[int]:
    """Of the hub and the proxies."""
    for name, address in variables.items():
        if name.upper() in _ADDRESS_VARIABLES and address:
            with suppress(ValueError):
                url = urlsplit(address if "://" in address else f"http://{address}")
                yield url.port or (80 if url.scheme == "http" else 443)
