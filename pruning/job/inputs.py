"""A job's inputs, and the hashes that identify them."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from pruning.metrics.own import OwnScore
from pruning.spec.files import existing_file
from pruning.spec.job import JobSpec


@dataclass(frozen=True)
class Inputs:
    """The spec, and the live objects that stand in for some of its fields when evoprune is used as a library."""

    spec: JobSpec
    model: nn.Module | None = None
    data: dict[str, Any] = field(default_factory=dict)  # by field
    own_score: OwnScore | None = None

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each input file, by field."""
        hashes = {}
        for name, text in self.spec.files(model=self.model is None).items():
            if name not in self.data:
                with existing_file(text, name).open("rb") as file:
                    hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return hashes

    @property
    def fingerprint(self) -> str:
        """Equal for two jobs with the same files and settings, wherever the files lie and however many workers run."""
        settings = self.spec.model_dump(exclude={"name", "workers", *self.hashes}, exclude_defaults=True)
        identity = [settings, self.hashes, self.spec.model.rpartition(":")[2]]
        return hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()
