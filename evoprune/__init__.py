"""Prune a PyTorch model as far as a loss that you accept allows, verified on data that the search never saw."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pruning.errors import EvopruneError, JobError, SpecError
    from pruning.spec.job import JobSpec
    from service.client.client import Client
    from service.library import Result, prune
    from service.records import Job

__all__ = ["Client", "EvopruneError", "Job", "JobError", "JobSpec", "Result", "SpecError", "prune"]

_HOMES = {
    "EvopruneError": "pruning.errors",
    "JobError": "pruning.errors",
    "SpecError": "pruning.errors",
    "JobSpec": "pruning.spec.job",
    "Client": "service.client.client",
    "Job": "service.records",
    "Result": "service.library",
    "prune": "service.library",
}


def _import(module: str) -> Any:
    """Import one of evoprune's own modules, unless a module of the user's stands in its way."""
    for package in ("pruning", "workers", "service"):
        found = find_spec(package)
        ours = Path(__file__).parent.parent / package / "__init__.py"
        if found and found.origin and Path(found.origin).resolve() != ours.resolve():
            raise ImportError(
                f"Your module {found.origin} hides evoprune's own package '{package}'. "
                "Rename it, or use the evoprune command, which is not affected."
            )
    return import_module(module)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evoprune' has no attribute '{name}'")
    return getattr(_import(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
