"""Joining the Ray cluster that the user names. None is ever started. Importing this imports neither Ray nor torch."""

import logging
import os
import subprocess
import sys
from typing import Any

from evoprune.pruning.spec.errors import JobError, MemberLostError, SpecError, describe, require
from evoprune.workers.lifeline import child_command

_CONNECT_SECONDS = 60


def ray_address() -> str | None:
    return os.environ.get("EVOPRUNE_RAY_ADDRESS") or None


def connect(address: str) -> Any:
    """The `ray` module, connected."""
    if address == "local":
        raise SpecError("EVOPRUNE_RAY_ADDRESS: 'local' would start a cluster. Start one, and give its HOST:PORT.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = require("ray", "ray", "EVOPRUNE_RAY_ADDRESS")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, ignore_reinit_error=True)
    except Exception as error:
        raise MemberLostError(
            f"Ray does not answer at {address} ({describe(error)}). Check EVOPRUNE_RAY_ADDRESS."
        ) from error
    return ray


def capacity(ray: Any) -> tuple[str, int]:
    """GPU or, in a cluster with none, CPU; and how many."""
    resources = ray.cluster_resources()
    kind = "GPU" if resources.get("GPU", 0) >= 1 else "CPU"
    return kind, int(resources.get(kind, 0))


def cluster_size(address: str) -> int:
    """Asked in another process, since Ray keeps threads and may end the process that joined it."""
    try:
        asked = subprocess.run(child_command(__name__, [address]), capture_output=True, timeout=_CONNECT_SECONDS)
    except subprocess.TimeoutExpired:
        raise SpecError(f"EVOPRUNE_RAY_ADDRESS: Ray does not answer at {address}. Start it, or unset this.") from None
    if asked.returncode:
        raise SpecError("".join(asked.stderr.decode(errors="replace").strip().splitlines()[-1:]))
    return int(asked.stdout.split()[-1])


def main() -> None:
    try:
        print(max(1, capacity(connect(sys.argv[1]))[1]))
    except (JobError, SpecError) as error:
        sys.exit(str(error))
