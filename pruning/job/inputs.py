"""A job's inputs, and the hashes that identify them."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from evoprune.pruning.data.arrays import Parameters, read_examples
from evoprune.pruning.data.examples import NamedInputCollator
from evoprune.pruning.models.parallel import in_threads
from evoprune.pruning.models.tensors import as_bytes
from evoprune.pruning.search.given import GivenRates
from evoprune.pruning.spec.coercion import read_rates
from evoprune.pruning.spec.errors import SpecError, about
from evoprune.pruning.spec.files import InputLimits, Unpacker, existing_path, files_under, sha256_of
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import F1, MACRO_F1
from evoprune.pruning.spec.references import parse_model
from evoprune.pruning.tasks.own_score import OwnScore

_LARGE_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Inputs:
    """The spec, and the live objects that stand in for some of its fields when evoprune is used as a library."""

    spec: JobSpec
    model: nn.Module | None = None
    data: dict[str, Any] = field(default_factory=dict)  # by field
    own_score: OwnScore | None = None
    limits: InputLimits = field(default_factory=InputLimits)
    temporary: Path | None = None  # where zips are unpacked, if not under TMPDIR

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each input, by field: of its file, or of a live object's tensors."""
        hashes = {} if self.model is None else {"model": _hash_tensors(self.model.state_dict().values())}
        for name, value in self.data.items():
            with about(name):
                examples = read_examples(value, name, Parameters() if self.model is None else Parameters.of(self.model))
            x = examples.collator.arrays.values() if isinstance(examples.collator, NamedInputCollator) else [examples.x]
            hashes[name] = _hash_tensors([*x, examples.y])
        for name, text in self.spec.files(model=self.model is None).items():
            if name not in hashes:
                hashes[name] = _hash_path(existing_path(text, name), name)
        return hashes

    @cached_property
    def _unpacker(self) -> Unpacker:
        return Unpacker(self.limits.unpacked_bytes, self.temporary)

    def open(self, text: str, field: str) -> Path:
        """The file or folder of that name. A zipped folder is unpacked, for as long as these inputs live."""
        return self._unpacker.open(existing_path(text, field), field)

    @cached_property
    def given(self) -> GivenRates | None:
        if not self.spec.rates:
            return None
        rates, trunk = read_rates(self.spec.rates) if isinstance(self.spec.rates, str) else (self.spec.rates, None)
        return GivenRates.of(rates, self.spec.trunk or trunk)

    @property
    def fingerprints(self) -> list[str]:
        """Equal for two jobs with the same inputs and settings, wherever the files lie and however many workers run.

        The first is the one that is stored. Snapshots and reports of format 1 may have the second.
        """
        files = {name.partition(".")[0] for name in self.hashes}
        settings = self.spec.model_dump(exclude={"name", "workers", *files}, exclude_defaults=True, exclude_unset=True)
        if self.spec.budget:  # Both spellings are one job.
            settings["budget"] = [re.sub(f"^{F1}:", f"{MACRO_F1}:", each) for each in self.spec.budget]
        reference = None if self.model else parse_model(self.spec.model)
        model = self.spec.model
        if reference and (reference.is_path or reference.kind in ("builtin", "hf")):
            model = reference.name
        rest = [self.hashes, model, self.own_score, *filter(None, [reference and reference.inner])]
        identities = [[each, *rest] for each in (settings, settings | {"confidence": self.spec.confidence})]
        return [
            hashlib.sha256(json.dumps(each, sort_keys=True, default=repr).encode()).hexdigest() for each in identities
        ]

    @property
    def defaults(self) -> dict[str, Any]:
        """The settings that are at their defaults, which the fingerprint leaves out."""
        given = self.spec.model_dump(exclude_defaults=True)
        return {name: value for name, value in self.spec if name not in {*given, "name", "workers"}}

    def with_defaults(self, earlier: dict[str, Any]) -> "Inputs":
        """For a job that resumes: with the defaults that it began with, should a release have changed them since."""
        changed = {name: earlier[name] for name, value in self.defaults.items() if earlier.get(name, value) != value}
        return replace(self, spec=self.spec.model_copy(update=changed)) if changed else self


def _hash_path(path: Path, field: str) -> str:
    if not path.is_dir():
        return _hash_file(path, field)
    files = files_under(path)
    # For small files, as in a folder of images, threads would mostly wait for the GIL.
    large = [each for each in files if each.is_file() and each.stat().st_size >= _LARGE_FILE_BYTES]
    hashes = dict(zip(large, in_threads(partial(_hash_file, field=field), large), strict=True))
    listing = [(each.relative_to(path).as_posix(), hashes.get(each) or _hash_file(each, field)) for each in files]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _hash_file(path: Path, field: str) -> str:
    try:
        return sha256_of(path)
    except OSError as error:
        raise SpecError(f"'{path}' cannot be read ({error.strerror}). Replace or remove it.", field=field) from None


def _hash_tensors(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(as_bytes(value.detach().cpu()).numpy().data)
    return digest.hexdigest()
