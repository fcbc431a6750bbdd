"""What a Python caller hands to `prune` in place of files: texts, and the models of sentence-transformers."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from evoprune.pruning.spec.errors import SpecError, describe


def names_files(value: Any) -> bool:
    """One path or two. More strings than that are texts."""
    many = value if isinstance(value, list | tuple) and 0 < len(value) <= 2 else [value]
    return all(isinstance(each, str | os.PathLike) for each in many)


def as_table(value: Any, path: Path) -> Path | None:
    """Texts, pairs of texts, records with text, or (texts, labels), as JSON Lines. None for anything else."""
    labels = None
    if isinstance(value, tuple | list) and len(value) == 2 and _records(value[0]) and not isinstance(value[1], str):
        value, labels = value[0], _listed(value[1])
    records = _records(value)
    if records is None:
        return None
    if labels is not None:
        if len(labels) != len(records):
            raise SpecError(f"{path.stem}: there are {len(records)} texts but {len(labels)} labels. Pair them.")
        # Labels recur. Texts that do not are the second of a pair.
        if set(records[0]) == {"text"} and _records(labels) and len(set(map(str, labels))) > max(len(labels) / 3, 20):
            return as_table([(record["text"], second) for record, second in zip(records, labels, strict=True)], path)
        records = [record | {"label": label} for record, label in zip(records, labels, strict=True)]
    try:
        path.write_text("".join(f"{json.dumps(each, default=_listed)}\n" for each in records), encoding="utf-8")
    except (TypeError, ValueError) as error:
        raise SpecError(f"{path.stem}: its records must hold only text and numbers ({describe(error)}).") from None
    return path


def _listed(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _records(rows: Any) -> list[dict[str, Any]] | None:
    if isinstance(rows, np.ndarray | Tensor) and getattr(rows.dtype, "kind", "") not in ("U", "O"):
        return None
    rows = rows.tolist() if hasattr(rows, "tolist") else rows  # such as a column of pandas
    if not isinstance(rows, list | tuple) or not rows:
        return None
    if all(isinstance(row, str) for row in rows):
        return [{"text": row} for row in rows]
    if all(isinstance(row, tuple | list) and [type(each) for each in row] == [str, str] for row in rows):
        return [{"text1": first, "text2": second} for first, second in rows]
    if all(isinstance(row, Mapping) and any(map(_is_text, row.values())) for row in rows):
        is_batches = any(isinstance(each, Tensor) for each in rows[0].values())
        return None if is_batches else [dict(row) for row in rows]
    return None


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, str)


def is_sentence_transformer(model: Any) -> bool:
    """Or a cross-encoder."""
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(model, library.SentenceTransformer | library.CrossEncoder)
