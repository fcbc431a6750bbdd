"""The forms that the spec's `model` takes."""

import re
from dataclasses import dataclass
from typing import Literal

from evoprune.pruning.spec.errors import SpecError, about

_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_HUB_ID = re.compile(rf"{_NAME.pattern}(/{_NAME.pattern})?", re.ASCII)
_REVISION = re.compile(rf"{_NAME.pattern}(/{_NAME.pattern})*", re.ASCII)  # main, v1.0, refs/pr/1 or a commit
# project.zip:build or project.zip:nets/small.py:build. An upload is named by its file id.
_IN_ARCHIVE = re.compile(
    r"(?P<archive>.+\.zip|.+\.py(?=:.+\.py:)|file_[0-9a-f]+):(?:(?P<inner>.+\.py):)?(?P<name>[^:/]+)", re.IGNORECASE
)
_CALL = re.compile(rf":\s*({_DOTTED.pattern})\s*(?P<arguments>\(.*\))\s*$")
BUILTINS = ("mlp", "lenet5", "word-rnn", "luong", "rnnsearch")


@dataclass(frozen=True)
class ModelReference:
    kind: Literal["file", "module", "builtin", "hf", "folder", "timm", "torchvision"]
    location: str  # of a `file`: the Python file, or a zip of a project
    name: str = ""
    inner: str = ""  # the Python file within such a zip, if it is named
    revision: str | None = None  # of an `hf` model: a branch, a tag or a commit

    @property
    def is_code(self) -> bool:
        return self.kind in ("file", "module")

    @property
    def is_path(self) -> bool:
        return self.kind in ("file", "folder")

    def at(self, location: str) -> str:
        """The reference to the same model in another file."""
        return ":".join(filter(None, [location, self.inner, self.name]))


def is_file_id(text: str) -> bool:
    """Whether it names a file on a server, or a model in such a file."""
    return bool(re.match(r"file_[0-9a-f]{20}(:|$)", text))


@about("model")
def parse_model(text: str) -> ModelReference:
    prefix, _, rest = text.partition(":")
    prefix = prefix.lower()
    if prefix == "builtin":
        if rest not in BUILTINS:
            raise SpecError(f"'{text}' is not a built-in architecture. Known: {', '.join(BUILTINS)}.")
        return ModelReference("builtin", prefix, rest)
    if prefix == "hf":
        name, at, revision = rest.partition("@")
        if not _HUB_ID.fullmatch(name) or (at and not _REVISION.fullmatch(revision)) or ".." in rest:
            raise SpecError(
                f"'{text}' names no model on the hub. Write hf:OWNER/NAME or hf:OWNER/NAME@REVISION, "
                "or give a folder without hf:."
            )
        return ModelReference("hf", prefix, name, revision=revision or None)
    if prefix in ("timm", "torchvision"):
        if not _NAME.fullmatch(rest):
            raise SpecError(f"'{text}' needs a plain name, as in {prefix}:resnet18.")
        return ModelReference("timm" if prefix == "timm" else "torchvision", prefix, rest)
    if call := _CALL.search(text):
        raise SpecError(
            f"'{call[1]}{call['arguments']}' is a call. Give only the function's name, {call[1]}, and any "
            "arguments as model_args."
        )
    match = _IN_ARCHIVE.fullmatch(text)
    if match and _DOTTED.fullmatch(match["name"]):
        return ModelReference("file", match["archive"], match["name"], match["inner"] or "")
    location, _, name = text.rpartition(":")
    if location and _DOTTED.fullmatch(name):
        if location.lower().endswith(".py"):
            return ModelReference("file", location, name)
        if _DOTTED.fullmatch(location):
            return ModelReference("module", location, name)
    if text.lower().endswith((".py", ".pt", ".pth", ".ckpt", ".bin", ".safetensors")) or ".py:" in text.lower():
        raise unclear_model(text)
    return ModelReference("folder", text)


def unclear_model(text: str) -> SpecError:
    return SpecError(
        f"'{text}' does not say what builds the model. Give a Hugging Face folder or hf:ID, or write FILE.py:callable, "
        "module:callable, timm:NAME, torchvision:NAME or builtin:NAME and give a checkpoint as `weights`.",
        field="model",
    )
