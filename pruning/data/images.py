"""Image folders: flat, or with one sub-folder per class. Images are decoded batch by batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor, nn

from evoprune.pruning.data.examples import Batch, Collator, Examples, Rows
from evoprune.pruning.spec.errors import SpecError, about, listing
from evoprune.pruning.spec.files import files_under, is_hidden
from evoprune.pruning.spec.job import JobSpec

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # Pillow runs other programs for some others.
T = TypeVar("T")
Transform = Callable[[Image.Image], Tensor]


@dataclass(frozen=True)
class DefaultTransform:
    """For a model that brings no preprocessing: resize with no crop, scale to between 0 and 1, normalise."""

    mode: str
    size: tuple[int, int]  # height, width
    resizes: bool
    mean: list[float]
    std: list[float]

    def __call__(self, image: Image.Image) -> Tensor:
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert(self.mode)
        if image.size != self.size[::-1]:
            if not self.resizes:
                raise ValueError(
                    f"it is {image.height}x{image.width}, the first {self.size[0]}x{self.size[1]}; set image_size"
                )
            image = image.resize(self.size[::-1], Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255
        mean, std = torch.tensor(self.mean or [0.0]), torch.tensor(self.std or [1.0])
        return (pixels - mean.view(-1, 1, 1)) / std.view(-1, 1, 1)


@dataclass(frozen=True)
class ImageCollator(Collator):
    """`x` numbers the files in `names`."""

    folder: Path
    names: tuple[str, ...]
    transform: Transform
    field: str  # of the spec. Files are decoded long after it was read.
    flat: bool = False  # for a model that takes an image as one vector

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        files = (self.names[index] for index in examples.x[rows].tolist())
        with about(self.field):
            x = torch.stack([decoded(self.folder, name, self.transform, examples.source) for name in files])
        return replace(super().batch(examples, rows), x=x.flatten(1) if self.flat else x)

    def check(self, examples: Examples) -> None:
        """Raises SpecError for a file that does not decode."""
        # Ours also checks the size. A model's own takes any size, and is slow.
        use = self.transform if isinstance(self.transform, DefaultTransform) else Image.Image.tobytes
        with about(self.field):
            for index in examples.x.tolist():
                decoded(self.folder, self.names[index], use, examples.source)

    def identity(self, examples: Examples, row: int) -> bytes:
        return (self.folder / self.names[int(examples.x[row])]).read_bytes()


def image_names(folder: Path, source: str) -> list[str]:
    names = [path.relative_to(folder).as_posix() for path in files_under(folder) if path.suffix.lower() in _SUFFIXES]
    if not names:
        raise SpecError(f"{source} is a folder with no images. Give one with images, or a sub-folder for each class.")
    return names


def list_images(folder: Path, source: str) -> tuple[list[str], list[str] | None, set[str]]:
    """The images, each one's class (None if none lies in a sub-folder), and all classes, empty ones too."""
    names = [Path(name) for name in image_names(folder, source)]
    classes = {each.name for each in folder.iterdir() if each.is_dir() and not is_hidden((each.name,))}
    if {each.lower() for each in classes} <= {"train", "val", "valid", "validation", "test"} and classes:
        raise SpecError(f"{source} holds the splits {listing(sorted(classes))}, not classes. Give one of them.")
    inside = [name for name in names if len(name.parts) > 1]
    return [name.as_posix() for name in inside or names], [name.parts[0] for name in inside] or None, classes


def choose_transform(spec: JobSpec, model: nn.Module, own: Transform | None, first: Path, source: str) -> Transform:
    if own is not None and not (spec.image_size or spec.mean or spec.std):
        return own
    if own is not None and not (spec.image_size and spec.mean and spec.std):
        raise SpecError(
            "image_size, mean and std replace the model's own preprocessing. Give all three, or none.",
            field=next(name for name in ("image_size", "mean", "std") if not getattr(spec, name)),
        )
    mode, (width, height) = decoded(first.parent, first.name, attrgetter("mode", "size"), source)
    channels = next((each.in_channels for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    channels = channels or (1 if mode in ("1", "L", "LA", "I", "I;16") else 3)
    if channels not in (1, 3, 4):
        raise SpecError(f"{source} holds images, but the model takes {channels} channels. Give the data as arrays.")
    for field in ("mean", "std"):
        count = len(getattr(spec, field))
        if count not in (0, 1, channels):
            raise SpecError(
                f"has {count} values, but the model takes {channels} channels. Give one for each.", field=field
            )
    size = (spec.image_size[0], spec.image_size[-1]) if spec.image_size else (height, width)
    return DefaultTransform({1: "L", 3: "RGB", 4: "RGBA"}[channels], size, bool(spec.image_size), spec.mean, spec.std)


def decoded(folder: Path, name: str, use: Callable[[Image.Image], T], source: str) -> T:
    formats = [each for each in _FORMATS if each in Image.registered_extensions().values()]
    try:
        with Image.open(folder / name, formats=formats) as image:
            return use(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        raise SpecError(f"{source}: the image '{name}' cannot be read: {reason}. Replace or remove it.") from None
