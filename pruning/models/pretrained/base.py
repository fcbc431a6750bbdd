"""What a library knows about its model beyond the weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from evoprune.pruning.models.pretrained.sentence_embedders import SentenceEmbedder


class Pretrained:
    """A plain module has none of it."""

    keywords = False  # whether `forward` takes its inputs by name, as Hugging Face's models do
    revision: str | None = None  # the hub's commit that it was loaded from

    @property
    def task(self) -> str | None:
        """Where the model says so itself."""
        return None

    @property
    def embedder(self) -> SentenceEmbedder | None:
        return None

    def label_names(self) -> list[str] | None:
        return None

    def tokenizer(self) -> Any:
        return None

    def image_transform(self) -> Callable[[Any], Tensor] | None:
        """From a Pillow image to one row of input."""
        return None

    def mask_transform(self) -> Callable[[Any, Any], Tensor] | None:
        """From an image and its mask to the mask's classes, [height, width], cut and resized as the image is."""
        return None

    def spared(self, model: nn.Module) -> set[str]:
        """The parameters that are pruned only if `include` names them."""
        return set()
