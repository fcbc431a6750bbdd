"""A job's inputs, and the hashes that identify them."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from pruning.data.reading import read_examples
from pruning.export.packing import as_bytes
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
        """The SHA-256 of each input, by field: of its file, or of a live object's tensors."""
        hashes = {} if self.model is None else {"model": _hash_tensors(self.model.state_dict().values())}
        for name, value in self.data.items():
            examples = read_examples(value, name)
            hashes[name] = _hash_tensors([examples.x, examples.y])
        for name, text in self.spec.files(model=self.model is None).items():
            if name not in hashes:
                with existing_file(text, name).open("rb") as file:
                    hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return hashes

    @property
    def fingerprint(self) -> str:
        """Equal for two jobs with the same inputs and settings, wherever the files lie and however many workers run."""
        files = {name.partition(".")[0] for name in self.hashes}
        settings = self.spec.model_dump(exclude={"name", "workers", *files}, exclude_defaults=True)
        identity = [settings, self.hashes, self.spec.model.rpartition(":")[2], self.own_score]
        return hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()


def _hash_tensors(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(as_bytes(value.detach().cpu()).numpy().data)
    return digest.hexdigest()
