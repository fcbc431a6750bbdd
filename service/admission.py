"""Which specs a server takes. A file's id stands wherever a path would, so one can never name a path or a URL."""

import re
from collections.abc import Callable

from evoprune.pruning.spec.errors import EvopruneError, SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.quantities import parse_duration
from evoprune.pruning.spec.references import BUILTINS, parse_model, unclear_model
from evoprune.service.hub import find_commit
from evoprune.service.records import FileRecord
from evoprune.service.settings import Settings
from evoprune.service.storage.files import Files
from evoprune.service.storage.rows import NotFoundError

# Others can name files or addresses, as timm's checkpoint_path does.
SAFE_ARGUMENTS = ("num_classes", "in_chans", "img_size", "image_size", "global_pool", "width_mult", "aux_logits")


class CodeRefusedError(EvopruneError):
    pass


def submitted_files(spec: JobSpec, files: Files, allow_code: bool) -> dict[str, FileRecord]:
    """The uploaded file behind each field that names one. Raises where the server may not run the spec."""
    reference = parse_model(spec.model)
    if reference.is_code and not allow_code:
        raise CodeRefusedError(
            f"'{spec.model}' is code, which this server does not run. "
            f"Start it with --allow-code, or give a Hugging Face model or builtin:NAME, one of {', '.join(BUILTINS)}.",
            field="model",
        )
    if reference.kind in ("timm", "torchvision"):
        _check_arguments(spec)
    if reference.kind == "folder" and not re.search(r"^file_|[/.]", spec.model):
        raise unclear_model(spec.model)
    named = spec.files()
    found = {}
    for field, file_id in named.items():
        try:
            found[field] = files.get(file_id)
        except NotFoundError:
            raise SpecError(
                f"'{file_id}' is not the id of an uploaded file. Upload it with POST /v1/files, and give the "
                "id from the answer. Paths and URLs are never read.",
                field=field,
            ) from None
    return found


def check_limits(spec: JobSpec, files: dict[str, FileRecord], settings: Settings) -> None:
    asked = {
        "max_population": ("population", spec.population or 0),
        "max_generations": ("generations", spec.generations or 0),
        "max_job_seconds": ("time_limit", parse_duration(spec.time_limit) if spec.time_limit else 0),
        "max_model_bytes": ("model", max((files[k].size_bytes for k in ("model", "weights") if k in files), default=0)),
    }
    for name, (field, amount) in asked.items():
        if amount > getattr(settings, name):
            raise SpecError(f"{amount:,.0f} is too much: {settings.limit(name)}. Ask for less.", field=field)


def with_hub_commit(spec: JobSpec, token: Callable[[], str | None]) -> JobSpec:
    """An hf: model as hf:ID@COMMIT. If the hub does not name the commit now, the job fixes it at its first start."""
    reference = parse_model(spec.model)
    if reference.kind != "hf":
        return spec
    commit = find_commit(reference.name, reference.revision or "main", token())
    return spec.model_copy(update={"model": f"hf:{reference.name}@{commit}"}) if commit else spec


def _check_arguments(spec: JobSpec) -> None:
    for name, value in spec.model_args.items():
        if name not in SAFE_ARGUMENTS or not re.fullmatch(r"[\w.]{0,16}|\[\d+, \d+\]", str(value)):
            raise SpecError(
                f"'{name}' is not taken over HTTP with that value. Give only plain values for "
                f"{', '.join(SAFE_ARGUMENTS)}.",
                field="model_args",
            )


def local_path(file: FileRecord, code: bool) -> str:
    """Where the job's process finds the file, relative to its folder: near enough its name for error messages."""
    name = re.sub(r"[^\w.-]+", "_", file.name, flags=re.ASCII)[-100:].lstrip(".") or "file"
    if code:  # A zip is told by its content, whatever its name.
        name = name if name.lower().endswith((".py", ".zip")) else f"{name}.py"
    return f"{file.id}/{name}"
