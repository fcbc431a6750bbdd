from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evoprune import SpecError
from evoprune.pruning.data import arrays, shapes
from evoprune.pruning.data.arrays import read_examples
from evoprune.pruning.data.examples import PADDING, Examples
from evoprune.pruning.models.outputs import forward
from tests import models
from tests.reading import assert_same, load, whole
from tests.support import blobs, chains


def test_every_container_gives_the_same_examples(data, tmp_path):
    x, y = data
    np.savez_compressed(tmp_path / "a.npz", **{"X": np.asfortranarray(x), " Y ": y.numpy().astype(">i8")})
    save_file({"x": x, "y": y}, tmp_path / "b")
    dataset = TensorDataset(x, y)
    for value in (tmp_path / "a.npz", tmp_path / "b", (x.numpy(), y.tolist()), dataset, DataLoader(dataset, 7)):
        examples = read_examples(value, "data")
        assert torch.equal(examples.x, x)
        assert torch.equal(examples.y, y)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": np.ones((3, 2)), "labels": np.ones(3)}, "named x .* has images, labels"),
        ({"x": np.ones((3, 2)), "X": np.ones((3, 2)), "y": np.ones(3)}, "several arrays that read as x"),
        ({"x": np.ones((3, 2)), "y": np.ones(4)}, "x has 3 rows .* y has 4"),
        ({"x": np.array([[1, 2], [3, np.nan]]), "y": np.ones(2)}, "x holds NaN .* first in row 1"),
        ({"x": np.ones((2, 2)), "y": np.array([np.inf, 1])}, "y holds NaN or infinite"),
        ({"x": np.ones((2, 2)), "y": np.array(["cat", "dog"])}, "Give numbers"),
        ({"x": np.array([{}, {}]), "y": np.ones(2)}, "Python objects"),
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, "no examples"),
    ],
)
def test_a_bad_array_file_is_explained(tmp_path, content, message):
    np.savez(tmp_path / "valid.npz", **content)
    with pytest.raises(SpecError, match=f"valid.npz.*{message}"):
        read_examples(tmp_path / "valid.npz", "data")


@given(share=st.floats(0, 0.999))
def test_a_file_that_is_cut_off_anywhere_is_named(_job_files, share):
    whole = (_job_files / "valid.npz").read_bytes()
    Path(cut := _job_files / "cut.npz").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(SpecError, match="cut.npz.* (cut off|empty)"):
        read_examples(cut, "data")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x.double(), y.int()),
        lambda x, y: (x, y.to(torch.uint8)),
        lambda x, y: (x, y.numpy().astype(np.uint16)),
        lambda x, y: (x, y[:, None].float()),
        lambda x, y: (x, nn.functional.one_hot(y)),
        lambda x, y: (x[:, 0], y),
        lambda x, y: (x.permute(0, 2, 3, 1), y),
    ],
)
def test_other_dtypes_and_axes_are_converted(convert):
    model, data = models.cnn(), blobs(60, seed=0, shape=(1, 8, 8))
    assert_same(load(model, convert(*data)), load(model, data))


def test_channels_last_colour_images_are_converted_with_a_note():
    model, (x, y) = models.cnn(channels=3), blobs(60, seed=0, shape=(3, 8, 8))
    notes = []
    assert_same(load(model, (x.permute(0, 2, 3, 1), y), notes), load(model, (x, y)))
    assert "last axis as channels" in notes[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x[:, :9], y), r"\[1200, 9\].*takes \[n, 12\]"),
        (lambda x, y: (x, y + 1), "label 4 in row .* out of range.* 0 to 3"),
        (lambda x, y: (x, y - 1), "label -1 in row"),
        (lambda x, y: (x, y + 0.5), r"y is \[1200\].*output is \[n, 4\]"),
        (lambda x, y: (x, y[:, None].repeat(1, 3)), r"y is \[1200, 3\].*output is \[n, 4\]"),
        (lambda x, y: (x[:1], y[:1]), "only one example"),
    ],
)
def test_data_that_does_not_fit_the_model_is_explained(mlp, data, spoil, message):
    with pytest.raises(SpecError, match=message):
        load(mlp, spoil(*data))


@pytest.mark.parametrize("field", ["holdout", "test"])
def test_the_form_of_every_set_is_checked_before_the_search(mlp, data, field):
    x, y = blobs(50, seed=5)
    for wrong in (y + 1, y + 0.5, y[:, None].repeat(1, 3)):
        with pytest.raises(SpecError, match=f"^{field}: "):
            load(mlp, data, **{field: (x, wrong)})


def test_two_readings_of_x_are_refused():
    class Either(nn.Linear):
        def forward(self, x):
            assert x.shape[1] != 5
            return super().forward(x.flatten(1))

    with pytest.raises(SpecError, match="fits the model both"):
        load(Either(15, 4), blobs(20, seed=0, shape=(5, 3)))


def test_a_token_beyond_the_embedding_is_named():
    x, y = chains(50, seed=0)
    x = x.clone()
    x[41, 3] = 77
    with pytest.raises(SpecError, match="ids from 0 to 77.* 40 rows"):
        load(models.TiedLm(), (x, y))


@pytest.mark.parametrize(
    ("outputs", "y", "budget", "task"),
    [
        (4, torch.arange(40.0) % 4, "loss:1%", "classification"),
        (1, torch.arange(40) % 2, "accuracy:1pt", "classification"),
        (1, torch.arange(40) % 2, "mse:1%", "regression"),
        (1, torch.arange(40), "loss:1%", "regression"),
        (4, torch.rand(40, 4), "loss:1%", "regression"),
    ],
)
def test_the_task_follows_from_outputs_and_targets(outputs, y, budget, task):
    assert load(models.mlp(outputs=outputs), (torch.randn(40, 12), y), budget=budget).task.name == task


def test_a_metric_of_another_task_is_refused(mlp, data):
    with pytest.raises(SpecError, match="perplexity does not apply to classification"):
        load(mlp, data, budget="perplexity:5%")


def test_a_setting_that_the_data_has_no_use_for_is_refused(mlp, data):
    with pytest.raises(SpecError, match="^label_column: applies to tables"):
        load(mlp, data, label_column="label")


def test_the_labels_of_train_are_read_only_for_retraining(mlp, data):
    assert load(mlp, data, train=(data[0], data[1] + 9)).examples["train"].y is None
    assert torch.equal(load(mlp, data, train=data, epochs=1).examples["train"].y, data[1])


@pytest.mark.parametrize("as_dict", [False, True])
def test_named_inputs_reach_forward_as_keywords_or_as_a_dict(mlp, data, as_dict):
    class Halves(nn.Sequential):
        def forward(self, batch):
            x = torch.cat([batch["left"], batch["right"]], 1)
            return {"hidden": x, "logits": super().forward(x)}

    class Keywords(Halves):
        def forward(self, left, right):
            return super().forward({"left": left, "right": right})

    (x, y), model = data, (Halves if as_dict else Keywords)(*mlp)
    named = {"left": x[:, :5], "right": x[:, 5:].double()}
    for value in (named | {"labels": y}, (named, y)):
        batch = whole(load(model, value).examples["data"])
        assert torch.equal(forward(model, batch.x), mlp(x)) and torch.equal(batch.y, y)


@pytest.mark.parametrize("honours_mask", [True, False])
def test_padding_is_cut_off_only_if_the_model_ignores_it(honours_mask):
    class Bag(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            vectors = super().forward(input_ids)
            return (vectors * attention_mask[..., None] if honours_mask else vectors).sum(1)

    ids = torch.tensor([[0, 0, 5], [0, 3, 4], [1, 2, 3], [6, 0, 0]])
    named, model = {"input_ids": ids, "attention_mask": (ids > 0).long()}, Bag(7, 2)
    batches = load(model, (named, torch.tensor([0, 1, 1, 0]))).examples["data"].batches(4)
    assert sorted(batch.x.arrays["input_ids"].shape[1] for batch in batches) == ([1, 2, 3] if honours_mask else [3])
    outputs = torch.cat([forward(model, batch.x) for batch in batches])
    torch.testing.assert_close(outputs, model(**named)[batches.order()])


def test_a_loaders_batches_may_each_have_their_own_length():
    loader = [dict.fromkeys(("input_ids", "attention_mask", "labels"), torch.ones(1, n).long()) for n in (1, 2)]
    examples = read_examples(loader, "data")
    assert whole(examples).x.arrays["attention_mask"].tolist() == [[1, 0], [1, 1]]
    assert examples.y.tolist() == [[1, PADDING], [1, 1]]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_array_is_mapped_and_gives_the_same_batches(mlp, data, tmp_path, monkeypatch, save):
    save(tmp_path / "valid.npz", x=data[0].double().numpy().reshape(-1, 3, 4), y=data[1])
    for module in (arrays, shapes):
        monkeypatch.setattr(module, "MAPPED_FROM_BYTES", 20_000)
    read_whole, read_array = [], np.lib.format.read_array
    monkeypatch.setattr(
        np.lib.format, "read_array", lambda *a, **k: read_whole.append(a[0].name) or read_array(*a, **k)
    )
    mapped = load(mlp, tmp_path / "valid.npz")
    assert read_whole == ["y.npy"] and mapped.examples["data"].x.shape == (1200,)
    batch = whole(mapped.examples["data"])
    assert torch.equal(batch.x, data[0]) and torch.equal(batch.y, data[1])


@given(st.integers(2, 50), st.integers(2, 20))
def test_batches_hold_each_row_once_and_none_alone(rows, batch_size):
    batches = Examples(torch.arange(rows), None, "data").inputs(batch_size)
    assert torch.cat(batches).tolist() == list(range(rows))
    assert 2 <= min(map(len, batches)) <= max(map(len, batches)) <= max(batch_size, 3)
