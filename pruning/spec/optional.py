"""Packages that only some jobs need."""

import importlib
from typing import Any

from evoprune.pruning.spec.errors import SpecError, describe


def require(module: str, extra: str, purpose: str) -> Any:
    """Import it, or say how to install it."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise SpecError(
            f"{purpose} needs {module.partition('.')[0]}, which does not import ({describe(error)}). "
            f"Install it from evoprune's folder with: pip install '.[{extra}]'"
        ) from error
