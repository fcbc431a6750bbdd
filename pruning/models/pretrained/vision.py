"""timm's and torchvision's models, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.pretrained.hub import is_transient
from evoprune.pruning.spec.errors import SpecError, TransientError, describe, require, suggest

_EMBEDDINGS_AND_HEADS = ("pos_embed", "cls_token", "class_token", "patch_embed", "conv_proj", "head", "heads")


@dataclass(frozen=True)
class VisionModel:
    library: str
    name: str
    arguments: dict[str, Any]

    def build(self, pretrained: bool = False) -> nn.Module:
        library = require(self.library, "vision", f"{self.library}:{self.name}")
        known = library.list_models() if self.library == "timm" else library.models.list_models()
        if self.name.partition(".")[0].lower() not in known:
            raise SpecError(
                f"{self.library} has no '{self.name}'.{suggest(self.name, known)} Check the name.", field="model"
            )
        try:
            if self.library == "timm":
                return library.create_model(self.name, pretrained=pretrained, **self.arguments)
            return library.models.get_model(self.name, weights="DEFAULT" if pretrained else None, **self.arguments)
        except Exception as error:
            advice = "Check model_args and the network, or give your own weights" if pretrained else "Check model_args"
            kind = TransientError if is_transient(error) else SpecError
            raise kind(f"model: {self.library}:{self.name} failed with {describe(error)}. {advice}.") from error

    def preprocessing_and_labels(self, model: nn.Module, pretrained: bool) -> "Vision":
        """Label names hold only for the library's own weights. Its preprocessing is the best guess for any."""
        library = require(self.library, "vision", f"{self.library}:{self.name}")
        if self.library == "torchvision":
            weights = library.models.get_model_weights(self.name).DEFAULT
            transform, categories = weights.transforms(), weights.meta.get("categories") if pretrained else None
            if ".segmentation." not in type(model).__module__:
                return Vision(transform, categories)
            transform.resize_size = transform.resize_size * 2  # A square, so that any images share a batch.
            return Vision(transform, categories, kind="segmentation")
        data = require("timm.data", "vision", "timm")
        settings = data.resolve_data_config(self.arguments, model=model)
        names = None
        subset = data.infer_imagenet_subset(model) if pretrained else None
        if subset:
            info = data.ImageNetInfo(subset)
            names = [
                f"{info.index_to_description(i)}, {info.index_to_label_name(i)}" for i in range(info.num_classes())
            ]
        mode = "L" if settings["input_size"][0] == 1 else "RGB"
        kind = "classification" if getattr(model, "num_classes", 0) else "embedding"
        return Vision(data.create_transform(**settings), names, mode, kind)


@dataclass(frozen=True)
class Vision(Pretrained):
    transform: Callable[[Any], Tensor]
    names: list[str] | None = None
    mode: str = "RGB"
    kind: str = "classification"

    @property
    def task(self) -> str:
        return self.kind

    def label_names(self) -> list[str] | None:
        return self.names

    def image_transform(self) -> Callable[[Any], Tensor] | None:
        return self._transformed

    def _transformed(self, image: Any) -> Tensor:
        return self.transform(image.convert(self.mode))

    def spared(self, model: nn.Module) -> set[str]:
        """A transformer's embeddings and head, as for Hugging Face's. Nothing of a convolutional network."""
        names = [name for name, _ in model.named_parameters()]
        if not any("attn" in name or "attention" in name for name in names):
            return set()
        return {name for name in names if name.split(".")[0] in _EMBEDDINGS_AND_HEADS or "pos_embed" in name}
