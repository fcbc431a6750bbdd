"""The files that release 71ab13a wrote, by way of `record.py`."""

import json
import tarfile
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("71ab13a")


def read(name):
    return json.loads((STORED / name).read_text())


def unpack(name, folder):
    with tarfile.open(STORED / name) as archive:
        archive.extractall(folder, filter="data")


def assert_same_rounds(rounds, finished):
    """Training again, with another optimiser or on another CPU, would not give the same loss to five digits."""
    assert len(rounds) >= len(finished) > 0
    for now, then in zip(rounds, finished, strict=False):
        for key in ("round", "nonzero", "status"):
            assert now[key] == then[key], (now, then)
        for metric, score in then["search"].items():
            assert now["search"][metric] == pytest.approx(score, rel=1e-5), (now, then)
