"""Keeping a Hugging Face folder's settings from naming code, or files outside the folder."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.files import shard_names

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


def checked_config(folder: Path, shown: str) -> dict[str, Any]:
    try:
        settings = dict(json.loads((folder / "config.json").read_text(encoding="utf-8")))
        shards = [shard for index in folder.glob("*.index.json") for shard in shard_names(index)]
    except (OSError, ValueError, TypeError) as error:
        raise SpecError(
            f"model: '{shown}' is no whole Hugging Face folder ({describe(error)}). Give one with config.json, as "
            "save_pretrained writes it. For your own code, write FILE.py:callable or PROJECT.zip:FILE.py:callable."
        ) from None
    if any(Path(shard).name != shard for shard in shards) or (folder / "adapter_config.json").exists():
        raise SpecError(f"model: '{shown}' needs weights from outside its folder. Merge them, and use save_pretrained.")
    for key, value in _entries({key: value for key, value in settings.items() if key != "label2id"}):
        if (key in _REFUSED and value) or (_IMPLEMENTATION.fullmatch(key) and value not in (None, "eager", "sdpa")):
            raise SpecError(f"model: '{shown}' sets {key} in config.json. Give the plain model, without that setting.")
    return settings


def link_preprocessing(folder: Path, into: Path) -> None:
    """The folder's files again, but with no setting that could name a file. Old models carry stale ones harmlessly."""
    for file in (each for each in folder.iterdir() if each.is_file()):
        if file.name in _PREPROCESSING:
            (into / file.name).write_text(json.dumps(_without_paths(json.loads(file.read_bytes()))), encoding="utf-8")
        else:
            (into / file.name).symlink_to(file.absolute())


def _entries(value: Any) -> Iterator[tuple[str, Any]]:
    for key, each in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield str(key), each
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
