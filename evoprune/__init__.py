"""Prune a PyTorch model as far as a loss that you accept allows, verified on data that the search never saw."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evoprune.pruning.spec.errors import EvopruneError, JobError, SpecError
    from evoprune.pruning.spec.job import JobSpec
    from evoprune.service.client.client import Client
    from evoprune.service.library import Result, prune
    from evoprune.service.records import Job

__all__ = ["Client", "EvopruneError", "Job", "JobError", "JobSpec", "Result", "SpecError", "prune"]

# Imported when first used, so that the client and the server never pay for torch.
_HOMES = {
    "EvopruneError": "evoprune.pruning.spec.errors",
    "JobError": "evoprune.pruning.spec.errors",
    "SpecError": "evoprune.pruning.spec.errors",
    "JobSpec": "evoprune.pruning.spec.job",
    "Client": "evoprune.service.client.client",
    "Job": "evoprune.service.records",
    "Result": "evoprune.service.library",
    "prune": "evoprune.service.library",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evoprune' has no attribute '{name}'")
    if _HOMES[name] == "evoprune.service.library":
        import_module("evoprune.workers.systems").check_system(f"evoprune.{name}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
