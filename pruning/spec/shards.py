"""The index of a checkpoint that is split into shards."""

import json
from pathlib import Path


def shard_names(index: Path) -> list[str]:
    """As the index writes them. Raises ValueError if it is none."""
    try:
        return sorted({str(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{index.name} has no weight_map") from None
