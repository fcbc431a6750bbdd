"""Large arrays in .npz files, mapped and not read."""

import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

MAPPED_FROM_BYTES = 256 << 20


def mapped_array(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    """A compressed one is unpacked into a nameless temporary file first."""
    if entry.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(entry.header_offset + 26)  # the lengths of the name and the extra field, which the data follows
            file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
            return _map(file)
    with tempfile.TemporaryFile() as unpacked, archive.open(entry) as packed:
        if entry.file_size > shutil.disk_usage(tempfile.gettempdir()).free:
            raise OSError(f"its {entry.file_size:,} bytes do not fit in the temporary folder")
        shutil.copyfileobj(packed, unpacked)
        unpacked.seek(0)
        return _map(unpacked)


def _map(file: IO[bytes]) -> np.ndarray:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("allow_pickle")
    return np.memmap(file, dtype, "c", file.tell(), shape, "F" if by_column else "C")
