"""Finding residual blocks, removing them, and opening the result."""

import copy
import functools
import runpy

import pytest
import torch
import transformers
from safetensors.torch import load_file

from evoprune import SpecError
from evoprune.pruning.compression.base import Refit
from evoprune.pruning.export.base import compressed_model
from evoprune.pruning.export.onnx import Onnx
from evoprune.pruning.export.weight_files import ModelFolder, Packed, has_the_narrow_shapes
from evoprune.pruning.runtime.memory import write_tensors
from evoprune.pruning.search.evaluator import LOG_DIVERGENCE
from tests import hub, residual, shapes, texts
from tests.parts import prepare
from tests.support import blobs, quick, trained

SEQUENCES, IMAGES = (6, 16), (1, 8, 8)
LAYERS = "layers.0", "layers.1"


@functools.cache
def network(build):
    shape = IMAGES if build.__module__ == shapes.__name__ else SEQUENCES
    return trained(build, *blobs(600, 0, shape), steps=15), blobs(200, 1, shape)


def without(started, *names, halved=False):
    """The model without those blocks, as it is exported."""
    options = [
        int(each.name not in names) if each.is_switch else each.options[len(each.options) // 2 if halved else -1]
        for each in started.compression.decisions
    ]
    path = started.pool.scratch / "without.safetensors"
    write_tensors(started.member.apply(started.source, started.recipe(tuple(options)), Refit("full")), path)
    return compressed_model(started.workload.dense, started.compression, load_file(path))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (shapes.resnet, ["1"]),
        (shapes.mobilenet, ["1"]),
        (residual.pre_norm, [f"{layer}.{name}" for layer in LAYERS for name in ("attention", "up")]),
        (residual.written_out, [f"{layer}{name}" for layer in LAYERS for name in (".mlp", "")]),
        (residual.parallel, [f"{layer}.{name}" for layer in LAYERS for name in ("left", "right")]),
        (residual.Flat, ["first", "second"]),
        (residual.Repeated, ["second"]),
        (residual.Encoder, [f"encoder.{layer}.{name}" for layer in LAYERS for name in ("self_attn", "linear1")]),
    ],
)
def test_each_block_is_found_and_the_file_without_it_gives_what_was_scored(start, tmp_path, build, expected):
    model, (x, y) = network(build)
    started = start(model, (x, y), structure="blocks,channels", target="1.1x")
    assert [each.name for each in started.compression.decisions if each.is_switch] == expected
    for number, names in enumerate([expected[:1], expected[-1:], expected]):
        smaller, folder = without(started, *names, halved=True), tmp_path / str(number)
        folder.mkdir()
        Packed().write(smaller, folder)
        opened = runpy.run_path(str(folder / "load.py"))["load_pruned"](build(), folder / "packed.safetensors").eval()
        started.member.student.load(smaller.changed)
        torch.testing.assert_close(opened(x), started.member.student.model(x))
        torch.testing.assert_close(copy.deepcopy(opened)(x[:1]), opened(x)[:1])
        for decision in started.compression.decisions:
            if decision.name in names:
                assert not any(opened.get_parameter(name).numel() for name in decision.weights)


def test_a_branch_is_replaced_by_its_mean_and_a_layer_without_branches_passes_its_input_on(start):
    model, (x, y) = network(residual.parallel)
    started = start(model, (x, y), structure="blocks", target="1.1x")
    first, second = model.layers
    mean = first.left(model.stem(started.workload.splits["calibration"].x)).mean((0, 1))
    stream = model.stem(x)
    expected = model.head(second(first.norm(mean + first.right(stream) + stream)).mean(1))
    torch.testing.assert_close(without(started, "layers.0.left").build()(x), expected, atol=2e-2, rtol=0)
    skipping = without(started, "layers.0.left", "layers.0.right").build()
    torch.testing.assert_close(skipping(x), model.head(second(stream).mean(1)))


def test_a_score_does_not_depend_on_the_blocks_that_were_gone_before(start):
    model, data = network(residual.Encoder)
    recipes = [(0, 0, 1, 1), (1, 1, 1, 1), (1, 0, 0, 1), (0, 0, 1, 1)]
    started = start(model, data, structure="blocks", target="1.1x")
    in_turn = [started.evaluator.scores([started.recipe(each)])[0].divergence for each in recipes]
    assert in_turn[0] == in_turn[3] != in_turn[2] and in_turn[1] < 1e-6


def test_a_narrowed_model_can_lose_blocks_in_a_second_job(start):
    model, (x, y) = network(residual.pre_norm)
    once = without(start(model, (x, y), structure="channels", target="1.1x"), halved=True).build()
    started = start(once, (x, y), structure="blocks,channels", target="1.1x")
    torch.testing.assert_close(without(started).build()(x), once(x))
    assert not without(started, "layers.1.attention").build().layers[1].attention.in_proj_weight.numel()


def test_what_stays_is_listed_with_its_reason():
    model, data = network(residual.Repeated)
    skipped = prepare(model, data, structure="blocks", target="1.1x").compression.skipped
    assert "more than once" in skipped["first.0.weight"] and "no residual branch" in skipped["stem.weight"]
    model, data = network(residual.Flat)
    kept = prepare(model, data, structure="blocks", target="1.1x", exclude="first.2.bias").compression
    assert [each.name for each in kept.decisions] == ["second"]


def test_a_model_without_blocks_is_narrowed_or_told_so(mlp, data):
    assert [each.unit for each in prepare(mlp, data, minimize="latency").compression.decisions] == ["channels"] * 2
    with pytest.raises(SpecError, match="nothing to prune under structure: blocks.*Try structure: channels"):
        prepare(mlp, data, structure="blocks")


def test_a_model_without_blocks_exports_to_onnx(start, tmp_path):
    model, (x, y) = network(residual.Encoder)
    started = start(model, (x, y), structure="blocks", target="1.1x")
    smaller = without(started, "encoder.layers.0.self_attn", "encoder.layers.1.self_attn", "encoder.layers.1.linear1")
    kind = Onnx(x[:4], {})
    kind.write(smaller, tmp_path)
    torch.testing.assert_close(kind.load(smaller.dense, tmp_path)(x), smaller.build()(x), atol=1e-4, rtol=0)


@pytest.fixture
def reviews(tmp_path):
    return hub.write_table(tmp_path / "reviews.csv", hub.reviews(120, 0))


@pytest.mark.parametrize("whole_layer", [True, False])
def test_from_pretrained_opens_an_encoder_with_the_layers_that_are_left(start, tmp_path, reviews, whole_layer):
    started = start(hub.saved(hub.classifier(), tmp_path / "dense"), reviews, structure="blocks", target="1.1x")
    names = [each.name for each in started.compression.decisions]
    assert [name.partition("layer.")[2] for name in names] == ["0.attention", "0.ffn", "1.attention", "1.ffn"]
    smaller = without(started, *names[: 2 if whole_layer else 3])
    (folder := tmp_path / "result").mkdir()
    ModelFolder(started.job.pretrained).write(smaller, folder)
    opened, found = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder / "model", output_loading_info=True
    )
    assert opened.config.n_layers == 1 and not any(found.values())
    assert has_the_narrow_shapes(folder) == whole_layer
    ids = torch.randint(3, 20, (5, 9))
    torch.testing.assert_close(opened(ids).logits, smaller.build()(ids).logits)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_language_model_without_blocks_still_generates_with_its_cache(start, tmp_path, family):
    (text := tmp_path / "text.txt").write_text("\n".join(map(" ".join, texts.sentences(200, 0))))
    folder = hub.saved(hub.language_model(family), tmp_path / "dense")
    started = start(folder, str(text), structure="blocks", target="1.1x", window=16)
    names = [each.name for each in started.compression.decisions]
    assert len(names) == 3 and any(
        "length of its key-value cache" in each for each in started.compression.skipped.values()
    )
    smaller, ids = without(started, names[1]).build(), torch.randint(3, 20, (2, 5))
    plain, cached = (smaller.generate(ids, max_new_tokens=6, do_sample=False, use_cache=each) for each in (False, True))
    assert plain.equal(cached)
    # Candidates reuse the activations ahead of what they change, which must not outlive a block.
    recipes = [started.recipe(each) for each in [(0, 1, 1), (1, 1, 1), (1, 0, 0), (1, 1, 0)]]
    reused = started.evaluator.fitness(recipes, LOG_DIVERGENCE)
    fresh = start(started.job)
    assert reused[::-1] == fresh.evaluator.fitness(recipes[::-1], LOG_DIVERGENCE) and reused[1] < -10


def test_uniform_widths_removes_whole_layers_and_the_folder_is_itself_smaller(tmp_path, reviews):
    folder = hub.saved(hub.classifier(), tmp_path / "dense")
    result = quick(folder, reviews, structure="blocks", uniform_widths=True, target="2x")
    assert sorted(each["kept"] for each in result.report["groups"]) == [0, 1] and result.report["opens_narrow"]
    saved = result.save(tmp_path / "result")
    opened = transformers.AutoModelForSequenceClassification.from_pretrained(saved / "model")
    assert sum(each.numel() for each in opened.parameters()) == result.report["size"]["pruned"]["parameters"]
    with pytest.raises(ValueError, match="numbered anew"):
        runpy.run_path(str(saved / "load.py"))["load_pruned"](hub.classifier()[0], saved / "model/model.safetensors")
