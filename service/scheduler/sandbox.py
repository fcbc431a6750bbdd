"""What a job's code may reach. The scheduler describes it, and the job's process confines itself to that."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evoprune.pruning.spec.errors import JobError
from evoprune.service.scheduler import landlock
from evoprune.service.scheduler.installed import installed_paths, link_import_folders
from evoprune.service.scheduler.landlock import Access

Rule = tuple[Path, Access]

# Neither /etc nor /usr as a whole, where a deployment may keep its secrets.
_SYSTEM = {
    "/": "bin sbin lib* proc sys nix/store",
    "/usr": "bin sbin lib* include share",
    "/usr/local": "bin lib* include share cuda* nvidia",
    "/opt": "cuda* nvidia",
    "/etc": "ld.so.* localtime timezone locale.alias os-release mime.types passwd group nsswitch.conf fonts python3* "
    "hosts host.conf resolv.conf gai.conf services protocols nvidia nccl.conf "
    "ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates crypto-policies "
    "pki/ca-trust pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf",
}
_PATH_VARIABLES = (
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_HOME"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)
_DEVICES, _GPU_DEVICES = "null zero full random urandom", "nvidia* dxg"  # The last is WSL's.
_USE = Access.READ | Access.WRITE_FILE | Access.TRUNCATE

# How a refusal reads. safetensors reports any file that it cannot open as missing, and CUDA calls it an OS error.
_REFUSAL = re.compile(r"Permission denied|Operation not permitted|No such file or directory|OS call failed")
_WAY_OUT = (
    " Users' code runs in a sandbox here: it reads only its inputs and the installed packages, writes only its working "
    "folder, and connects only to HTTPS. Put what it needs into a zip with the code, or ask the operator to open it "
    "with EVOPRUNE_SANDBOX_READ, EVOPRUNE_SANDBOX_WRITE or EVOPRUNE_SANDBOX_PORTS."
)


@dataclass(frozen=True)
class Sandbox:
    """It travels as JSON. The working folder, the installed packages and the system's files need no mention."""

    readable: list[str]
    writable: list[str]
    private: list[str]  # closed, even within a folder that is open. A path within one of them can still be opened.
    ports: list[int]
    closed_ports: list[int]  # even to members, whose ports the system chooses
    devices: list[str]

    def enter(self) -> None:
        """For good, and for every process that this one starts. No thread may have been started."""
        private = {Path(each).resolve() for each in self.private}
        try:
            rules = [
                rule for path, access in self._wanted(private) for rule in _around(path.resolve(), access, private)
            ]
            link_import_folders(private, Path.cwd() / "import-path")
            landlock.restrict(rules, self._ports())
        except OSError as error:
            raise JobError(
                f"The job's sandbox could not be set up ({error}). The operator can remove the cause, or run code "
                "without one by EVOPRUNE_SANDBOX=false."
            ) from error

    def _wanted(self, private: set[Path]) -> Iterator[Rule]:
        yield from ((Path(each), Access.WRITE) for each in (".", *self.writable))
        yield from ((Path(each), Access.READ) for each in self.readable)
        yield from installed_paths(private)
        for folder, patterns in _SYSTEM.items():
            yield from ((each, Access.READ) for each in _matching(folder, patterns))
        for name in _PATH_VARIABLES:
            yield from ((Path(each), Access.READ) for each in os.environ.get(name, "").split(os.pathsep) if each)
        yield from ((each, _USE) for each in _matching("/dev", _DEVICES))
        if self.devices[0].startswith("cuda"):
            yield from ((each, _USE) for each in _matching("/dev", _GPU_DEVICES))
            # The driver fails unless it can name its threads in /proc/PID/task, and members have no PID yet.
            yield Path("/proc"), _USE
            if len(self.devices) > 1:  # NCCL's buffers have random names, so other jobs' are hidden by not listing.
                yield Path("/dev/shm"), Access.WRITE & ~Access.LIST

    def _ports(self) -> set[int]:
        ports = set(self.ports)
        if len(self.devices) > 1:  # Members that train together connect to each other.
            first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
            ports.update(range(first, last + 1))
        return ports - set(self.closed_ports)


def explained(error: str) -> str:
    """A sandboxed job's error, with the way out if the sandbox may be its cause."""
    return error + _WAY_OUT if _REFUSAL.search(error) else error


def _matching(folder: str, patterns: str) -> list[Path]:
    return [path for pattern in patterns.split() for path in Path(folder).glob(pattern)]


def _around(path: Path, access: Access, private: set[Path]) -> Iterator[Rule]:
    """Landlock cannot make an exception beneath a folder, so one that holds something private is opened in pieces."""
    if path in private:
        return
    if not any(each.is_relative_to(path) for each in private):
        yield path, access
    elif path.is_dir() and os.access(path, os.R_OK):
        for child in path.iterdir():
            yield from _around(child, access, private)
