"""Hugging Face folders: fetching one from the hub, and keeping its settings from naming code or other files."""

import json
import re
from collections.abc import Iterator
from http.client import IncompleteRead
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError

from evoprune.pruning.models.pretrained.sentence_embedders import module_folders
from evoprune.pruning.spec.errors import SpecError, TransientError, describe, require
from evoprune.pruning.spec.files import shard_names

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*.tokenizer", "tokenizer.model.*"]
_PASSING_STATUSES = (408, 429)  # besides 5xx
# By name, since the hub's client has changed its HTTP library between releases.
_NETWORK_ERRORS = {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError", "XetDownloadError"}
_XET_NETWORK_ERROR = re.compile(r"CAS (service|client) error", re.IGNORECASE)  # Its Rust client raises RuntimeError.

# Kernels on the hub are code, and the others make transformers or timm open further files or models.
_IMPLEMENTATION = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_REFUSED = {"quantization_config", "configuration_files", "transformers_weights", "backbone", "checkpoint_path", "file"}
_PREPROCESSING = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
)
_TEXT = re.compile(r".*_tokens?|added_tokens_decoder|chat_template")  # settings whose values are never opened
_PATHS = re.compile(r".*_files?|vocab|merges|init_inputs")


def download(name: str, revision: str | None = None) -> Path:
    """The hub's folder for this id, with one copy of the weights. The folder's name is the commit."""
    shown = f"hf:{name}@{revision}" if revision else f"hf:{name}"
    hub = require("huggingface_hub", "hf", shown)
    try:
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            patterns = [*SMALL_FILES, weights]
            folder = Path(
                hub.snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
            )
            revision = folder.name  # A branch could move between the two requests.
            if any(folder.glob(weights)):
                break
        if modules := module_folders(folder):
            patterns = [f"{each}/{file}" for each in modules for file in (*SMALL_FILES, "*.safetensors", "*.bin")]
            hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
    except Exception as error:
        if is_transient(error):
            raise TransientError(
                f"{shown} could not be fetched just now ({describe(error)}). Check the network, and try again.",
                field="model",
            ) from None
        raise SpecError(
            f"{shown} could not be fetched ({describe(error)}). Check the id, the revision and HF_TOKEN. "
            "A folder is given by its path, without hf:.",
            field="model",
        ) from None
    return folder


def is_transient(error: BaseException | None) -> bool:
    """Whether a download failed for a reason that may pass: a timeout, a lost connection, 429 or 5xx."""
    while error is not None:  # The hub's client wraps the true cause in "not found in the cache".
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "OfflineModeIsEnabled" in kinds:  # It is a ConnectionError, but the user asked for it.
            return False
        response = getattr(error, "response", None)
        status = error.code if isinstance(error, HTTPError) else getattr(response, "status_code", None)
        if status is not None:
            return status in _PASSING_STATUSES or status >= 500
        if isinstance(error, ConnectionError | TimeoutError | URLError | IncompleteRead) or kinds & _NETWORK_ERRORS:
            return True
        if _XET_NETWORK_ERROR.search(str(error)):
            return True
        error = error.__cause__
    return False


def checked_config(folder: Path, shown: str) -> dict[str, Any]:
    """config.json, if opening the folder would run no code and read no file outside it. A server relies on that."""
    try:
        settings = dict(json.loads((folder / "config.json").read_text(encoding="utf-8")))
        shards = [shard for index in folder.glob("*.index.json") for shard in shard_names(index)]
    except (OSError, ValueError, TypeError) as error:
        raise SpecError(
            f"'{shown}' is no whole Hugging Face folder ({describe(error)}). Give one with config.json, as "
            "save_pretrained writes it. For your own code, write FILE.py:callable or PROJECT.zip:FILE.py:callable.",
            field="model",
        ) from None
    if any(Path(shard).name != shard for shard in shards) or (folder / "adapter_config.json").exists():
        raise SpecError(
            f"'{shown}' needs weights from outside its folder. Merge them, and use save_pretrained.", field="model"
        )
    # The keys of label2id are the user's class names, and one may well be "file".
    for key, value in _entries({key: value for key, value in settings.items() if key != "label2id"}):
        if (key in _REFUSED and value) or (_IMPLEMENTATION.fullmatch(key) and value not in (None, "eager", "sdpa")):
            raise SpecError(
                f"'{shown}' sets {key} in config.json. Give the plain model, without that setting.", field="model"
            )
    return settings


def link_preprocessing(folder: Path, into: Path) -> None:
    """The folder's files again, but with no setting that could name a file. Old models carry stale ones harmlessly."""
    for file in (each for each in folder.iterdir() if each.is_file()):
        if file.name in _PREPROCESSING:
            (into / file.name).write_text(json.dumps(_without_paths(json.loads(file.read_bytes()))), encoding="utf-8")
        else:
            (into / file.name).symlink_to(file.absolute())


def _entries(value: Any) -> Iterator[tuple[str, Any]]:
    """Every key with its value, at any depth."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _entries(each)


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in settings.items():
        if _TEXT.fullmatch(key):
            kept[key] = value
        elif not _PATHS.fullmatch(key):
            value = _without_paths(value) if isinstance(value, dict) else value
            if isinstance(value, dict) or "/" not in json.dumps(value):
                kept[key] = value
    return kept
