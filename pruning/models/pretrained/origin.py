"""Where a Hugging Face model that was loaded elsewhere has its tokenizer.

It remembers its folder or its id, but not the cache that it came from, and in newer releases not its commit.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from evoprune.pruning.models.pretrained.hub import SMALL_FILES
from evoprune.pruning.models.tensors import same_values
from evoprune.pruning.spec.errors import require


def origin_folder(model: Any, commit: str | None) -> Path | None:
    """Its own folder, or the hub's copy, which may lack the weights."""
    name = str(model.name_or_path)
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    hub = require("huggingface_hub", "hf", name)
    with suppress(Exception):  # It is no id, or the hub is out of reach. A job that needs a tokenizer will say so.
        if folder := _cached(hub, model, name, commit):
            return folder
        folder = Path(hub.snapshot_download(name, revision=commit, allow_patterns=SMALL_FILES))
        # The name may have been that of a folder which is gone.
        if json.loads((folder / "config.json").read_bytes()).get("model_type") == model.config.model_type:
            return folder
    return None


def _cached(hub: Any, model: Any, name: str, commit: str | None) -> Path | None:
    """Of several commits, one with the model's weights goes first, and then the default branch's."""
    repository = Path(hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    folders = sorted(each.parent for each in repository.glob(f"snapshots/{commit or '*'}/config.json"))
    if len(folders) < 2:
        return next(iter(folders), None)
    main = hub.try_to_load_from_cache(name, "config.json")
    return max(folders, key=lambda each: (_has_weights_of(model, each), str(each / "config.json") == main))


def _has_weights_of(model: Any, folder: Path) -> bool:
    """By the values of its first one, since files may have other names for them."""
    first = next(model.parameters()).detach().cpu()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            alike = (name for name in names if file.get_slice(name).get_shape() == list(first.shape))
            if any(same_values(first, file.get_tensor(name)) for name in alike):
                return True
    return False
