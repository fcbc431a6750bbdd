"""The forms that the spec's `model` takes."""

import re
from dataclasses import dataclass
from typing import Literal

from pruning.errors import SpecError

_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
BUILTINS = ("mlp", "lenet5", "word-rnn", "luong", "rnnsearch")


@dataclass(frozen=True)
class ModelReference:
    kind: Literal["file", "module", "builtin"]
    location: str
    name: str


def parse_model(text: str) -> ModelReference:
    location, _, name = text.rpartition(":")
    if location == "builtin":
        if name not in BUILTINS:
            raise SpecError(f"'{text}' is not a built-in architecture. Known: {', '.join(BUILTINS)}.")
        return ModelReference("builtin", location, name)
    if location and _DOTTED.fullmatch(name):
        if location.lower().endswith(".py"):
            return ModelReference("file", location, name)
        if _DOTTED.fullmatch(location):
            return ModelReference("module", location, name)
    raise SpecError(
        f"'{text}' does not say what builds the model. Write FILE.py:callable, module:callable or builtin:NAME, "
        "and give a checkpoint as `weights`."
    )
