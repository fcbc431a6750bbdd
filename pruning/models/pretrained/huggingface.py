"""Hugging Face models. Code that comes with a model is never run."""

import copy
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import ImageOps
from torch import Tensor, nn

from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.matching import shared_prefixes
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.pretrained.hub import link_preprocessing
from evoprune.pruning.models.pretrained.pooling import Pooling
from evoprune.pruning.models.pretrained.sentence_embedders import SentenceEmbedder, copy_cross_encoder_settings
from evoprune.pruning.models.tensors import stacks_of
from evoprune.pruning.spec.errors import SpecError, describe, listing, require

_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.spm", "*.tokenizer", "tokenizer_config.json")
_PROBLEM_TYPES = {"regression": "regression", "multi_label_classification": "multi-label"}
_HEADS = {
    "ForSequenceClassification": "classification",
    "ForImageClassification": "classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForSemanticSegmentation": "segmentation",
}
LOCAL_ONLY = {"trust_remote_code": False, "local_files_only": True}


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The package, without its progress bars and advice."""
    transformers = require("transformers", "hf", "A Hugging Face model")
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def is_hugging_face(model: nn.Module) -> bool:
    """Without importing anything, which would take seconds."""
    models = sys.modules.get("transformers.modeling_utils")
    return models is not None and isinstance(model, models.PreTrainedModel)


@dataclass(frozen=True)
class HuggingFaceModel:
    """Builds the architecture alone, with weights that are yet to be loaded."""

    kind: type
    config: Any
    generation_config: Any

    def build(self) -> nn.Module:
        with quiet_transformers(), require("transformers.initialization", "hf", "It").no_init_weights():
            model = self.kind._from_config(copy.deepcopy(self.config))  # type: ignore[attr-defined]
        model.tie_weights()
        _allow_batches(model)
        if self.generation_config is not None:
            model.generation_config = copy.deepcopy(self.generation_config)
        return model


def _allow_batches(model: Any) -> None:
    """A classifier such as GPT-2's refuses batches unless it has a padding id. Ours hold no padding."""
    if getattr(model.config, "pad_token_id", 0) is None and not model.can_generate():
        model.config.pad_token_id = -1


@dataclass(frozen=True)
class HuggingFace(Pretrained):
    stock_class: Any  # None for a class that is not transformers' own, which no Auto class or pipeline would build
    config: Any
    generation_config: Any
    folder: Path | None  # with the tokenizer or the image processor
    revision: str | None = None
    pooling: Pooling | None = None  # of an embedder
    sentences: SentenceEmbedder | None = None  # of one that takes text
    keywords = True

    @classmethod
    def of(cls, model: nn.Module, folder: Path | None, revision: str | None = None) -> "HuggingFace":
        config: Any = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        stock_class = type(model) if type(model).__module__.startswith("transformers.") else None
        return cls(stock_class, config, getattr(model, "generation_config", None), folder, revision)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached tokenizer, which may point into this process's temporary folder."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def label_names(self) -> list[str] | None:
        names = [str(name) for _, name in sorted((self.config.id2label or {}).items())]
        return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names

    @cached_property
    def _safe_folder(self) -> "tempfile.TemporaryDirectory[str]":
        """It lasts as long as this object, since a tokenizer reads its files again when it is saved."""
        assert self.folder is not None
        folder = tempfile.TemporaryDirectory(prefix="evoprune-")
        link_preprocessing(self.folder, Path(folder.name))
        return folder

    def _load_if_present(self, auto_class: str, patterns: tuple[str, ...]) -> Any:
        if self.folder is None or not any(any(self.folder.glob(pattern)) for pattern in patterns):
            return None
        with quiet_transformers() as transformers:
            try:
                return getattr(transformers, auto_class).from_pretrained(self._safe_folder.name, **LOCAL_ONLY)
            except Exception as error:
                raise SpecError(
                    f"{auto_class} cannot open it ({describe(error)}). Save it again with save_pretrained.",
                    field="model",
                ) from error

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load_if_present("AutoTokenizer", _TOKENIZER_FILES)

    @cached_property
    def _processor(self) -> Any:
        return self._load_if_present("AutoImageProcessor", ("preprocessor_config.json", "processor_config.json"))

    def tokenizer(self) -> Any:
        return copy.deepcopy(self._tokenizer)  # Using one changes its settings, and the original is saved.

    def image_transform(self) -> Callable[[Any], Tensor] | None:
        mode = "L" if getattr(self.config, "num_channels", 3) == 1 else "RGB"
        return None if self._processor is None else partial(_pixel_values, self._processor, mode)

    def mask_transform(self) -> Callable[[Any, Any], Tensor] | None:
        return None if self._processor is None else partial(_mask_classes, self._processor)

    @property
    def embedder(self) -> SentenceEmbedder | None:
        return self.sentences

    @property
    def task(self) -> str | None:
        if self.pooling:
            return "embedding"
        stated = _PROBLEM_TYPES.get(str(getattr(self.config, "problem_type", None)))
        return stated or next((task for head, task in _HEADS.items() if head in self.config.architectures[0]), None)

    def spared(self, model: nn.Module) -> set[str]:
        """Embeddings, and the head: whatever lies outside the base model or gives the scores of words."""
        base: Any = model.base_model
        inside = {id(parameter) for parameter in base.parameters()}
        spared = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        head = model.get_output_embeddings()  # type: ignore[operator]
        if head is not None:
            spared.append(head)
        if self.pooling and not self.pooling.reads_pooler and getattr(base, "pooler", None) is not None:
            spared.append(base.pooler)  # It runs, but nothing reads it.
        inside -= {id(parameter) for module in spared for parameter in module.parameters()}
        return {name for name, each in model.named_parameters() if id(each) not in inside or "embeddings." in name}

    def _config_with(self, settings: dict[str, Any]) -> Any:
        config = copy.deepcopy(self.config)
        config.update(settings)
        return config

    def _without_weights(self, settings: dict[str, Any]) -> Any:
        with torch.device("meta"):
            return HuggingFaceModel(self.stock_class, self._config_with(settings), None).build()

    def states_shapes(self, settings: dict[str, Any], state: State) -> bool:
        """Whether the config, with these changes, describes tensors of these shapes."""
        stated = self._without_weights(settings).state_dict()
        return all(name in stated and stated[name].shape == tensor.shape for name, tensor in state.items())

    def stack_lengths(self, settings: dict[str, Any] | None = None) -> dict[str, int]:
        """How many layers each list of them has, by its path."""
        return {path: len(stack) for path, stack in stacks_of(self._without_weights(settings or {})).items()}

    def stating_layers(self, stack: str, left: list[int]) -> dict[str, Any]:
        """The settings that give that list only those of its layers, and change no other list. Empty if none do."""
        lengths, values = self.stack_lengths(), self.config.to_dict()
        named = {key: value for key, value in values.items() if "layer" in key}
        # Such as `layer_types`, which has an entry for each layer.
        lists = {k: [v[i] for i in left] for k, v in named.items() if isinstance(v, list) and len(v) == lengths[stack]}
        for key in (key for key, value in named.items() if type(value) is int and value == lengths[stack]):
            with suppress(Exception):  # Each model refuses a setting in its own way.
                found = self.stack_lengths({key: len(left)} | lists)
                if found.pop(stack, 0) == len(left) and found.items() <= lengths.items():
                    return {key: len(left)} | lists
        return {}

    def save(self, state: State, settings: dict[str, Any], folder: Path) -> None:
        """By save_pretrained, which gives the tensors the names that every version of transformers reads."""
        model = self._without_weights(settings)
        model._keys_to_ignore_on_save = None  # Computed again at loading, they could differ from the input's.
        with quiet_transformers() as transformers:
            if model.can_generate():  # save_pretrained refuses settings that loading lets pass.
                model.generation_config = transformers.GenerationConfig()
            model.save_pretrained(folder, state_dict=dict(state), max_shard_size=sys.maxsize)
            self._config_with(settings).save_pretrained(folder)  # without our padding id
            if self.generation_config is not None:
                self.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)

    def save_preprocessing(self, folder: Path) -> None:
        with quiet_transformers():
            for part in (self._tokenizer, self._processor):
                if part is not None:
                    part.save_pretrained(folder)
        if self.sentences:
            self.sentences.save(folder)
        elif self.folder:
            copy_cross_encoder_settings(self.folder, folder)

    def open(self, folder: Path) -> nn.Module:
        """What `save` wrote. Raises ValueError for a key that does not fit, where transformers would only log it."""
        with quiet_transformers():
            model, found = self.stock_class.from_pretrained(
                folder, ignore_mismatched_sizes=True, output_loading_info=True, **LOCAL_ONLY
            )
        faulty = [*left_random(found), *found["unexpected_keys"]]
        if faulty:
            raise ValueError(f"from_pretrained finds {listing(faulty)} missing, unexpected or of another shape")
        _allow_batches(model)
        return self.pooling.attach(model) if self.pooling else model


def left_random(loading_info: dict[str, Any]) -> list[str]:
    return sorted({*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])})


def with_keys_in_memory(model: Any, saved: State) -> State:
    """Undo the renaming and splitting of save_pretrained, if that makes the tensors fit."""
    if saved.keys() <= model.state_dict().keys():
        return saved
    for prefix in shared_prefixes(saved):  # of wrappers, such as the one that Trainer was given
        state = {key.removeprefix(prefix): tensor for key, tensor in saved.items()}
        with quiet_transformers(), suppress(Exception):  # Matching the keys will say what does not fit.
            opened, found = type(model).from_pretrained(
                None, config=copy.deepcopy(model.config), state_dict=state, output_loading_info=True
            )
            if not any(found.values()):
                return dict(opened.state_dict())
    return saved


def _pixel_values(processor: Any, mode: str, image: Any) -> Tensor:
    return processor(ImageOps.exif_transpose(image).convert(mode), return_tensors="pt")["pixel_values"][0]


def _mask_classes(processor: Any, image: Any, mask: Any) -> Tensor:
    image, mask = ImageOps.exif_transpose(image).convert("RGB"), ImageOps.exif_transpose(mask)
    return processor(image, segmentation_maps=mask, return_tensors="pt")["labels"][0]
