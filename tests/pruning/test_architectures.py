from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from evoprune import SpecError
from evoprune.pruning.models.architectures import Luong, RnnSearch
from tests import models
from tests.exporting import dense_model


@pytest.fixture
def opened(tmp_path):
    def open_(name, state, save=torch.save, **model_args):
        save(state, tmp_path / "weights")
        return dense_model(f"builtin:{name}", weights=tmp_path / "weights", model_args=model_args).build()

    return open_


def deep():
    return nn.Sequential(
        nn.Flatten(), *(m for _ in range(7) for m in (nn.Linear(6, 6), nn.ReLU())), nn.Linear(6, 2, False)
    )


def named():
    return nn.Sequential(OrderedDict(stem=nn.Linear(6, 9), act=nn.ReLU(), drop=nn.Dropout(), head=nn.Linear(9, 2)))


def nested():
    return nn.Sequential(
        nn.Sequential(nn.Linear(6, 5), nn.ReLU()), nn.Sequential(nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 3))
    )


def square():
    return nn.Sequential(OrderedDict(stem=nn.Linear(6, 6), act=nn.ReLU(), head=nn.Linear(6, 6)))


def factorised():
    return nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 3))


def test_an_order_that_the_checkpoint_does_not_tell_is_asked_for(opened):
    model, x = square(), torch.randn(5, 6)
    with pytest.raises(SpecError, match="does not tell the order of head, stem"):
        opened("mlp", model.state_dict(), save_file)
    again = opened("mlp", model.state_dict(), save_file, order=["stem", "head"], final_activation="relu")
    assert torch.equal(again(x), model(x).relu())


@pytest.mark.parametrize("build", [deep, named, nested, square, factorised])
def test_mlp_opens_any_sequential_under_its_own_keys(opened, build):
    model, x = build().eval(), torch.randn(5, 6)
    again = opened("mlp", {f"module.{key}": value for key, value in model.state_dict().items()})
    assert torch.equal(again(x), model(x))
    assert list(again.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("build", [deep, named])
def test_mlp_finds_the_order_that_safetensors_does_not_keep(opened, build):
    model, x = build().eval(), torch.randn(5, 6)
    assert torch.equal(opened("mlp", model.state_dict(), save_file)(x), model(x))


def test_lenet5_opens_both_common_forms(opened):
    model, x = models.lenet(), torch.randn(5, 1, 8, 8)
    assert torch.equal(opened("lenet5", model.state_dict(), save_file)(x), model(x))
    published = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)),
    )
    again = opened("lenet5", published.state_dict(), activation="tanh", pooling="avg", padding="first")
    torch.testing.assert_close(again(x := torch.randn(2, 1, 28, 28)), published(x))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("tied", [False, True])
def test_word_rnn_tells_the_kind_and_the_tie(opened, kind, tied):
    model, x = models.TimeFirstLm(11, kind, tied), torch.randint(11, (3, 5))
    for again in (
        opened("word-rnn", model.state_dict()),
        opened("word-rnn", model, lambda m, p: save_model(m, str(p))),
    ):
        torch.testing.assert_close(again(x).log_softmax(2).transpose(0, 1).flatten(0, 1), model(x.T, None)[0])
        assert (again.decoder.weight is again.encoder.weight) == tied


@pytest.mark.parametrize(
    ("name", "model"), [("luong", Luong(9, 8, 7, 6, 5, 3)), ("rnnsearch", RnnSearch(9, 8, 7, 6, 5, 4, 3, 2))]
)
def test_translators_read_every_size_from_the_checkpoint_and_never_look_ahead(opened, name, model):
    source, target = torch.randint(9, (3, 5)), torch.randint(8, (3, 4))
    again = opened(name, model.state_dict(), save_file)
    torch.testing.assert_close(again(source, target), model(source, target))
    torch.testing.assert_close(again(source[:1], target[:1, :2]), model(source, target)[:1, :2])


@pytest.mark.parametrize(
    ("name", "model", "arguments", "problem"),
    [
        ("mlp", models.cnn(), {}, "opens linear layers alone"),
        ("mlp", nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)), {}, "Surplus: 1.weight"),
        ("mlp", nn.Sequential(nn.Linear(3, 4), nn.Linear(5, 2)), {}, "takes what the one before it gives"),
        ("mlp", models.mlp(), {"hidden": 3}, "takes only activation, .* Remove hidden"),
        ("lenet5", models.mlp(), {}, "opens convolutions"),
        ("lenet5", models.lenet(), {"pooling": "min"}, "must be one of max, avg"),
        ("word-rnn", models.mlp(), {}, "needs a matrix encoder.weight"),
        ("luong", RnnSearch(9, 8, 7, 6, 5, 4, 3, 2), {}, "does not fit the model"),
        ("rnnsearch", Luong(9, 8, 7, 6, 5, 1), {}, "needs a matrix bridge.weight"),
    ],
)
def test_another_architectures_checkpoint_is_named(opened, name, model, arguments, problem):
    with pytest.raises(SpecError, match=problem):
        opened(name, model.state_dict(), **arguments)
