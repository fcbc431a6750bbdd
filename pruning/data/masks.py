"""A folder of images and a folder of their masks, for segmentation."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from evoprune.pruning.data.images import ImageCollator, decoded, image_names
from evoprune.pruning.spec.errors import SpecError

_MASK_FOLDERS = re.compile(r"(.*[_ -])?(masks?|labels?|annotations?|ann|segmentation(class|s)?|gt|gtfine|trimaps?)")
_ENDINGS = re.compile(r"[_.-](mask|label|labels|seg|gt|segmentation|gtfine_labelids|leftimg8bit|img|image)$")


def list_masked_images(folder: Path, source: str) -> tuple[list[str], list[str] | None]:
    """The images and, if the folder has masks, each one's. They are paired by their names."""
    names = image_names(folder, source)
    masks = [name for name in names if _is_mask(name)]
    if not masks:
        return names, None
    images = [name for name in names if not _is_mask(name)]
    by_key = {_key(name): name for name in masks}
    lacking = [name for name in images if _key(name) not in by_key]
    if not images or lacking or len(by_key) < len(masks):
        problem = f"no mask for '{lacking[0]}'" if lacking else "two masks of one name" if images else "only masks"
        raise SpecError(f"{source} has {problem}. Give images/NAME.jpg and masks/NAME.png for each image.")
    return images, [by_key[_key(name)] for name in images]


def has_masks(folder: Path) -> bool:
    """Whether files end in `_mask`, or its sub-folders are `images` and one such as `masks`, which are no classes."""
    stems = {each.stem.lower() for each in folder.iterdir()}
    if any(f"{stem}_mask" in stems for stem in stems):
        return True
    names = sorted(each.name.lower() for each in folder.iterdir() if each.is_dir() and each.name[0] not in "._")
    return len(names) == 2 and any("im" in each for each in names) and any(map(_MASK_FOLDERS.fullmatch, names))


def _is_mask(name: str) -> bool:
    path = PurePosixPath(name.lower())
    return path.stem.endswith(("_mask", "-mask")) or any(map(_MASK_FOLDERS.fullmatch, path.parts[:-1]))


def _key(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name.lower())
    return *path.parts[1:-1], _ENDINGS.sub("", path.stem)


def read_masks(images: ImageCollator, masks: list[str], own_transform: Any, source: str) -> Tensor:
    """[rows, height, width], at the size of the model's input. `own_transform` is that of a model's own processor."""
    size = decoded(images.folder, images.names[0], images.transform, source).shape[-2:]
    rows = []
    for image, name in zip(images.names, masks, strict=True):
        mask = decoded(images.folder, name, _classes, source)
        if own_transform:
            classes = decoded(images.folder, image, lambda each, mask=mask: own_transform(each, mask), source)  # type: ignore[misc]
        else:
            classes = torch.from_numpy(np.array(mask.resize((size[1], size[0]), Image.Resampling.NEAREST)))
        rows.append(classes.to(torch.uint8))
    return torch.stack(rows)


def _classes(mask: Image.Image) -> Image.Image:
    """A palette's indices, or grey levels."""
    pixels = np.atleast_3d(np.array(mask.convert("L") if mask.mode == "1" else mask))
    pixels = pixels[..., :1] if mask.mode == "LA" else pixels[..., :3]
    if (pixels != pixels[..., :1]).any() or pixels.max() > 255 or mask.format == "JPEG":
        raise ValueError("a mask must be a grey or palette PNG with the class's number, up to 255, in each pixel")
    return Image.fromarray(pixels[..., 0].astype(np.uint8))
