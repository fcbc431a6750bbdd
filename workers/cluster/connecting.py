"""Joining the Ray cluster that the user names. None is ever started. Importing this imports neither Ray nor torch."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable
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


def stated_gpus() -> int | None:
    """How many the cluster can scale up to, if the user says so. Ray counts only those of nodes that are running."""
    text = os.environ.get("EVOPRUNE_RAY_GPUS", "").strip()
    if text and not text.isdecimal():
        raise SpecError(f"EVOPRUNE_RAY_GPUS: '{text}' is no number of GPUs. Give one, or 0 for cores, or unset it.")
    return int(text) if text else None


def capacity(ray: Any) -> tuple[str, int]:
    """GPU or, in a cluster with none, CPU; and how many."""
    resources, stated = ray.cluster_resources(), stated_gpus()
    gpus = int(resources.get("GPU", 0)) if stated is None else stated
    return ("GPU", gpus) if gpus else ("CPU", max(1, int(resources.get("CPU", 0))))


def cluster_capacity(address: str, warn: Callable[[str], None]) -> tuple[str, int]:
    """As `capacity` gives it. `warn` is told if jobs will run on cores, unless the user chose that."""
    stated, (kind, size) = stated_gpus(), _ask_capacity(address)
    if kind == "CPU" and stated is None:
        warn(
            f"The Ray cluster at {address} has no GPU just now, so jobs run on its cores. If it scales up from zero, "
            "set EVOPRUNE_RAY_GPUS to the most GPUs that it may add. Set it to 0 to choose cores without a warning."
        )
    return kind, size


def _ask_capacity(address: str) -> tuple[str, int]:
    """In another process, since Ray keeps threads and may end the process that joined it."""
    try:
        asked = subprocess.run(child_command(__name__, [address]), capture_output=True, timeout=_CONNECT_SECONDS)
    except subprocess.TimeoutExpired:
        raise SpecError(f"EVOPRUNE_RAY_ADDRESS: Ray does not answer at {address}. Start it, or unset this.") from None
    if asked.returncode:
        raise SpecError("".join(asked.stderr.decode(errors="replace").strip().splitlines()[-1:]))
    kind, size = asked.stdout.decode().split()[-2:]
    return kind, int(size)


def main() -> None:
    try:
        print(*capacity(connect(sys.argv[1])))
    except (JobError, SpecError) as error:
        sys.exit(str(error))
