"""The workloads' data as array files. Needs Debian's package dataset-fashion-mnist, and the workloads' data."""

import gzip
from collections import Counter
from pathlib import Path

import numpy as np

FASHION = Path("/usr/share/datasets/fashion-mnist")
_SPLITS = {"train": slice(50_000), "valid": slice(50_000, 60_000), "test": slice(60_000, None)}
_VOCABULARY, _WINDOW = 4000, 35


def array_files(workloads: Path, cache: Path, data: str) -> dict[str, Path]:
    """The train, valid and test file of `fashion`, `mnist` or `captions`, written if they are not in `cache` yet."""
    files = {split: cache / f"{data}-{split}.npz" for split in _SPLITS}
    if not all(path.exists() for path in files.values()):
        cache.mkdir(parents=True, exist_ok=True)
        for split, (x, y) in {"fashion": _fashion, "mnist": _mnist, "captions": _captions}[data](workloads).items():
            np.savez(files[split], x=x, y=y)
    return files


def _fashion(_: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    if not FASHION.is_dir():
        raise SystemExit(f"{FASHION} is missing. Run: apt-get install dataset-fashion-mnist")

    def read(kind: str, header_bytes: int) -> np.ndarray:
        packed = [next(FASHION.glob(f"{part}-{kind}-*.gz")).read_bytes() for part in ("train", "t10k")]
        return np.concatenate([np.frombuffer(gzip.decompress(each), np.uint8, offset=header_bytes) for each in packed])

    return _split_images(read("images", 16), read("labels", 8))


def _mnist(workloads: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    with np.load(workloads / "data" / "mnist" / "mnist.npz") as arrays:
        return _split_images(arrays["images"], arrays["labels"])


def _split_images(images: np.ndarray, labels: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    x, y = images.reshape(-1, 1, 28, 28).astype(np.float32) / 255, labels.astype(np.int64)
    return {split: (x[rows], y[rows]) for split, rows in _SPLITS.items()}


def _captions(workloads: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    words = {}
    for split in _SPLITS:
        lines = (workloads / "data" / "multi30k" / f"{split}.en").read_text(encoding="utf-8").splitlines()
        words[split] = [word for line in lines for word in (*line.split(), "<eos>")]
    common = Counter(words["train"]).most_common(_VOCABULARY - 1)
    index = {word: place for place, (word, _) in enumerate(common, 1)}  # 0 is every other word
    arrays = {}
    for split, text in words.items():
        ids = np.array([index.get(word, 0) for word in text], np.int64)
        used = (len(ids) - 1) // _WINDOW * _WINDOW
        arrays[split] = ids[:used].reshape(-1, _WINDOW), ids[1 : used + 1].reshape(-1, _WINDOW)
    return arrays
