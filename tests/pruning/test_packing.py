import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from evoprune.pruning.export.load import read_state
from evoprune.pruning.export.packing import as_bytes, write_packed

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]


@given(
    st.lists(st.integers(0, 40), max_size=3),
    st.sampled_from([0, 0.001, 0.05, 0.3, 0.6, 1]),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_any_tensor_comes_back_bit_for_bit(tmp_path_factory, shape, density, dtype, negative_zeros):
    values, mask = 9 * torch.randn(shape), torch.rand(shape) < density
    tensor = (values * mask if negative_zeros else values.where(mask, 0)).to(dtype)
    path = tmp_path_factory.getbasetemp() / "packed.safetensors"
    write_packed({"a": tensor, "b": tensor}, [["a", "b"]], path)
    state = read_state(path)
    assert (state["a"].dtype, state["a"].shape) == (dtype, tensor.shape)
    assert torch.equal(as_bytes(state["a"]), as_bytes(tensor))
    assert state["b"] is state["a"]


@pytest.mark.parametrize(
    ("dtype", "density"),
    [(torch.float32, 0.9), (torch.float32, 0.5), (torch.float32, 0.05), (torch.float32, 0.002), (torch.float16, 0.1)],
)
def test_the_file_is_little_more_than_its_non_zero_values(tmp_path, dtype, density):
    tensor = torch.randn(2000, 1000).where(torch.rand(2000, 1000) < density, 0).to(dtype)
    write_packed({"a": tensor}, [["a"]], tmp_path / "packed")
    assert (tmp_path / "packed").stat().st_size <= 1.35 * int(tensor.count_nonzero()) * dtype.itemsize


@pytest.mark.parametrize(("low_bits", "code"), [(-1, [0b00010010, 0b1000]), (1, [0b00101001, 0b10])])
def test_format_1_stays_readable(tmp_path, low_bits, code):
    """Written by hand from docs/outputs.md: the places 1, 4 and 11, whose gaps are 1, 2 and 6."""
    header = {"format": 1, "packed": {"w": [low_bits, 3, 4]}, "tied": {}}
    tensors = {"w": torch.tensor([7.0, 8, 9]), "w#": torch.tensor(code, dtype=torch.uint8)}
    save_file(tensors, tmp_path / "packed", {"evoprune": json.dumps(header)})
    assert read_state(tmp_path / "packed")["w"].tolist() == [[0, 7, 0, 0], [8, 0, 0, 0], [0, 0, 0, 9]]


def test_a_newer_format_is_refused(tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "packed", {"evoprune": '{"format": 99}'})
    with pytest.raises(ValueError, match="format 99"):
        read_state(tmp_path / "packed")
