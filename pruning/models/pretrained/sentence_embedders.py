"""A sentence-transformers folder: what it holds beside the Hugging Face model.

Its files are read here, since that library would import any class that they name.
"""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from evoprune.pruning.models.checkpoints import read_checkpoint
from evoprune.pruning.models.pretrained.pooling import MODES, Normalize, Pooling, Projection, Truncate
from evoprune.pruning.spec.errors import SpecError, describe

_MODULES, _SETTINGS, _MODEL_SETTINGS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_FOLDER_NAME = re.compile(r"\w[\w.-]*")
_ACTIVATIONS = {each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}
_MODE_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


@dataclass(frozen=True)
class SentenceEmbedder:
    pooling: Pooling
    files: dict[str, bytes]  # by their paths: all that makes a Hugging Face folder one of sentence-transformers
    transformer: str = ""  # the folder within it that has the Hugging Face model
    most_tokens: int | None = None
    lower_case: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # names and texts
    default_prompt: str = ""
    pools_prompt: bool = True
    similarity: str = "cosine"

    @classmethod
    def read(cls, folder: Path, shown: str) -> Self | None:
        """None for any other folder, a cross-encoder's too."""
        if not (folder / _MODULES).is_file():
            return None
        try:
            modules = _modules(folder)
            if len(modules) == 1 and _kind(modules[0]) == "Transformer":
                return None
            kinds = [_kind(each) for each in modules]
            if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize", "Dropout"}:
                raise SpecError(
                    f"'{shown}' is made of {', '.join(kinds)}. Give one with a Transformer and a Pooling, and "
                    "then only Dense and Normalize; or build it in your own FILE.py:callable, with task: outputs.",
                    field="model",
                )
            return cls._of(folder, modules)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise SpecError(
                f"'{shown}' is no whole sentence-transformers folder ({describe(error)}). Save it again.", field="model"
            ) from None

    @classmethod
    def with_mean_pooling(cls, width: int) -> Self:
        """What sentence-transformers makes of a bare encoder."""
        names = {"": "Transformer", "1_Pooling": "Pooling"}
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(names.items())
        ]
        pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
        return cls(Pooling(("mean",)), {_MODULES: _dumped(modules), "1_Pooling/config.json": _dumped(pooling)})

    @classmethod
    def _of(cls, folder: Path, modules: list[dict[str, Any]]) -> Self:
        first, pooler, *later = modules
        settings, general = _json(folder / first["path"] / _SETTINGS), _json(folder / _MODEL_SETTINGS)
        pooling = json.loads((folder / pooler["path"] / "config.json").read_bytes())
        then = [_layer(_kind(each), folder / each["path"]) for each in later]
        if general.get("truncate_dim"):
            then.append(Truncate(int(general["truncate_dim"])))
        paths = [f"{each['path']}/{name}" for each in modules[1:] if each["path"] for name in _MODULE_FILES]
        files = {path: (folder / path).read_bytes() for path in paths if (folder / path).is_file()}
        files[_MODULES] = _dumped([first | {"path": ""}, *modules[1:]])
        files |= {name: _dumped(each) for name, each in ((_SETTINGS, settings), (_MODEL_SETTINGS, general)) if each}
        prompts = {str(name): str(text or "") for name, text in (general.get("prompts") or {}).items()}
        return cls(
            pooling=Pooling(_modes(pooling), tuple(then)),
            files=files,
            transformer=first["path"],
            most_tokens=int(settings["max_seq_length"]) if settings.get("max_seq_length") else None,
            lower_case=bool(settings.get("do_lower_case")),
            prompts=tuple(prompts.items()),
            default_prompt=prompts.get(str(general.get("default_prompt_name")), ""),
            pools_prompt=bool(pooling.get("include_prompt", True)),
            similarity=str(general.get("similarity_fn_name") or "cosine"),
        )

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def copy_cross_encoder_settings(source: Path, folder: Path) -> None:
    """They say which activation its scores get."""
    for name in (_MODULES, _SETTINGS, _MODEL_SETTINGS):
        if (source / name).is_file() and not module_folders(source):
            shutil.copyfile(source / name, folder / name)


def module_folders(folder: Path) -> list[str]:
    """The sub-folders that have to be fetched from the hub too."""
    with suppress(OSError, ValueError, TypeError, KeyError):  # `read` says what is wrong.
        return [each["path"] for each in _modules(folder) if each["path"]]
    return []


def _modules(folder: Path) -> list[dict[str, Any]]:
    modules = list(json.loads((folder / _MODULES).read_bytes()))
    for each in modules:
        if each["path"] and not _FOLDER_NAME.fullmatch(each["path"]):
            raise ValueError(f"{each['path']!r} is no folder within it")
    return modules


def _kind(module: dict[str, Any]) -> str:
    """Of the library's own class, the bare name. Its module has moved between releases."""
    name = module["type"]
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _modes(settings: dict[str, Any]) -> tuple[str, ...]:
    """Newer releases name the modes, and older ones have a flag for each."""
    flagged = [mode for mode, flag in zip(MODES, _MODE_FLAGS, strict=True) if settings.get(f"pooling_mode_{flag}")]
    named = settings.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if not set(modes) <= set(MODES):
        raise ValueError(f"its pooling {named!r} is unknown")
    return modes


def _layer(kind: str, folder: Path) -> nn.Module:
    if kind != "Dense":
        return Normalize() if kind == "Normalize" else nn.Identity()
    activation = _json(folder / "config.json").get("activation_function", "Tanh") or "Identity"
    path = folder / "model.safetensors"
    state, *_ = read_checkpoint(path if path.exists() else folder / "pytorch_model.bin").values()
    if set(state) - {"linear.weight", "linear.bias"} or _json(folder / "config.json").get("use_residual"):
        raise ValueError(f"{folder.name} is more than a linear layer")
    return Projection(state["linear.weight"], state.get("linear.bias"), _ACTIVATIONS[activation.rpartition(".")[2]]())


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _dumped(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()
