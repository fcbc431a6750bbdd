"""Widths that need more than cutting rows and columns: those of recurrent layers, torch's attention and norms."""

import copy
import runpy
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from evoprune import JobSpec
from evoprune.pruning.compression.base import Refit
from evoprune.pruning.compression.member import calibrate, time_layers
from evoprune.pruning.export.base import CompressedModel, compressed_model
from evoprune.pruning.export.onnx import Onnx
from evoprune.pruning.models.architectures import Luong
from evoprune.pruning.models.loading import load_model
from evoprune.pruning.models.outputs import Convention, Tokens, forward
from evoprune.pruning.models.recording import attention_arguments, is_attention
from evoprune.pruning.models.recurrence import RECURRENT, Recurrence
from evoprune.pruning.models.standalone import narrow_attention
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.memory import write_tensors
from tests import widths
from tests.narrowing import parameters, trace
from tests.support import quick

IDS = torch.randint(30, (96, 6), generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(96, 1, 8, 8, generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.2}
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
STACK = {"embed.weight": 12, "rnn.weight_ih_l0": 16}


def assert_cuts_exactly(traced, x):
    sliced, masked = traced.sliced_and_masked()
    assert parameters(sliced) < parameters(masked)
    torch.testing.assert_close(forward(sliced, x), forward(masked, x), rtol=1e-4, atol=1e-5)
    return sliced


def cut(model, x, **options):
    """The model's own answers are the labels."""
    with torch.no_grad():
        y = forward(model.eval(), x)
    y = y if x.is_floating_point() else y.argmax(-1)
    return quick(model, (x, y), structure="channels", generations=0, **{"target": "2x", "search": "rules"} | options)


def assert_reloads(result, build, x, folder):
    load = runpy.run_path(str(result.save(folder) / "load.py"))["load_pruned"]
    model = load(build(), folder / "packed.safetensors").eval()
    assert parameters(model) < parameters(build())
    torch.testing.assert_close(forward(model, x), forward(result.model, x))
    return model


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("build", "units"),
    [
        (partial(widths.Tagger, num_layers=2), STACK),
        (partial(widths.Tagger, nn.GRU, bidirectional=True, num_layers=2), STACK),
        (partial(widths.Tagger, nn.RNN, nonlinearity="relu", bias=False), STACK),
        (partial(widths.Tagger, proj_size=8, num_layers=2), STACK | {"rnn.weight_hr_l0": 8}),
        (widths.Packed, STACK),
        (widths.WrittenState, STACK),
        (partial(widths.Packed, nn.GRU), STACK),
        (widths.Cells, {"embed.weight": 12, "first.weight_ih": 16, "second.weight_ih": 16}),
    ],
)
def test_recurrent_layers_lose_units_and_inputs(build, units):
    class Replaying(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in RECURRENT:
                return Recurrence.of(func, args).replay(nn.functional.linear)
            return func(*args, **kwargs or {})

    traced = trace(build(), IDS)
    assert traced.units == units
    sliced = assert_cuts_exactly(traced, IDS)
    with Replaying():
        replayed = sliced(IDS)
    torch.testing.assert_close(replayed, sliced(IDS))


@pytest.mark.parametrize("tied", [False, True])
def test_a_state_that_forward_takes_and_returns_narrows_with_its_layer(tied):
    x = Tokens((IDS,), Convention(time_first=True, takes_state=True))
    sliced = assert_cuts_exactly(trace(widths.WordModel(tied), x), x)
    assert (sliced.nhid, sliced.rnn.hidden_size, sliced.rnn.input_size, sliced.ntoken) == (8, 8, 8, 30)


def test_copies_among_recurrent_units_go_for_nothing_wherever_each_layer_has_them(start):
    model = widths.Tagger(num_layers=2).eval().requires_grad_(False)
    for name, tensor in model.rnn.named_parameters():
        gates = tensor.unflatten(0, (4, 16))
        if name.endswith("l0"):
            gates[:, 8:] = gates[:, :8]
        else:
            gates[:, 1::2] = gates[:, ::2]
    ids = torch.randint(30, (600, 6))
    y = model(ids)
    narrow = start(model, (ids, y.argmax(-1)), structure="channels", include="rnn.*").refitted(0.5)
    assert narrow.rnn.hidden_size == 8
    assert (narrow(ids) - y).std() < 0.03 * y.std((0, 1)).mean()


def test_recurrent_layers_and_attention_are_timed_at_their_widths(start):
    def timed(model):
        member = start(model.eval(), (IDS, model(IDS).argmax(-1)), structure="channels").member
        return {each["name"]: list(each["sizes"]) for each in time_layers(member)["layers"]}

    assert timed(widths.Packed())["rnn.weight_ih_l0"] == [list(range(8, 65, 8)), list(range(2, 13))]
    sizes = timed(widths.Translator())["core.decoder.layers.0.multihead_attn.in_proj_weight"]
    assert sizes == [[12, 24, 36, 48], list(range(2, 17, 2))]


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("options", [{}, {"kdim": 6, "bias": False}, {"add_bias_kv": True, "add_zero_attn": True}])
def test_our_attention_equals_torchs_at_full_width(batch, need_weights, options):
    class Ours(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if is_attention(func):
                return narrow_attention(**attention_arguments(args, kwargs))
            return func(*args, **kwargs or {})

    layer = nn.MultiheadAttention(8, 2, **options).eval()
    inputs = torch.randn(5, *batch, 8), torch.randn(5, *batch, layer.kdim), torch.randn(5, *batch, 8)
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    for masks in (
        {"attn_mask": future, "key_padding_mask": torch.arange(5).expand(*batch, 5) > 3},
        {"attn_mask": torch.randn(2 * sum(batch) or 2, 5, 5), "average_attn_weights": False},
        {"attn_mask": future, "is_causal": True},
    ):
        with Ours():
            ours = layer(*inputs, need_weights=need_weights, **masks)
        torch.testing.assert_close(ours, layer(*inputs, need_weights=need_weights, **masks))


@pytest.mark.parametrize(
    ("build", "attentions"),
    [
        (widths.Encoder, 2),
        (partial(widths.Encoder, batch_first=False, norm_first=True), 2),
        (widths.Translator, 3),
        (widths.CrossAttention, 1),
        (partial(widths.CrossAttention, returns_weights=True, add_bias_kv=True), 1),
    ],
)
def test_torchs_attention_loses_heads(build, attentions):
    sliced = assert_cuts_exactly(trace(build(), IDS), IDS)
    modules = (each for path, each in sliced.named_modules() if not path.startswith("template"))
    layers = [each for each in modules if isinstance(each, nn.MultiheadAttention)]
    assert [(each.num_heads, each.out_proj.in_features) for each in layers] == [(2, 8)] * attentions


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, widths.OwnNorm])
def test_dead_residual_channels_go_for_nothing_since_the_gains_make_up_for_them(start, norm):
    """Half of the stream is zero, so each norm's divisor grows by the root of two when that half goes."""
    model = widths.Vit(norm).eval().requires_grad_(False)
    writers = [model.patches, *(each for block in model.blocks[:2] for each in (block.mix, block.mlp[2]))]
    streams = [tensor.movedim(0, -1) for each in writers for tensor in each.parameters()]
    for tensor in (*streams, model.token, model.positions):
        tensor[..., ::2] = 0
        tensor[..., 1::2] -= tensor[..., 1::2].mean(-1, keepdim=True)
    x = torch.randn(600, 1, 8, 8)
    y = model(x)
    narrow = start(model, (x, y.argmax(-1)), structure="channels").refitted({"patches.weight": 0.5})
    assert narrow.positions.shape == (1, 5, 8)
    assert (narrow(x) - y).std() < 0.02 * y.std(0).mean()


def test_a_residual_stream_stays_if_its_order_matters():
    model = widths.Encoder()
    model.register_buffer("positions", model.positions, persistent=False)
    assert "their order matters" in trace(model, IDS).skipped["embed.weight"]


def test_sizes_that_are_written_into_views_are_rewritten():
    traced = trace(widths.LeNet(), IMAGES)
    assert traced.units == {"conv.weight": 16, "fc.weight": 8}
    assert_cuts_exactly(traced, IMAGES[:7])


def test_a_decoder_with_dot_product_attention_and_input_feeding_loses_hidden_units():
    traced = trace(Luong(30, 30, 12, 12, 16, 2), Tokens((IDS, IDS), Convention()))
    assert list(traced.spanned.values()) == [16]


@pytest.mark.parametrize(
    ("build", "x"),
    [(widths.Packed, IDS), (widths.Translator, IDS), (widths.Vit, IMAGES), (widths.LeNet, IMAGES)],
)
def test_a_narrowed_model_reloads_and_can_be_narrowed_again(build, x, tmp_path):
    first = assert_reloads(cut(build(), x, bounds=[0.25, 0.5], target="1.5x"), build, x, tmp_path / "first")
    second = cut(first, x, bounds=[0.25, 0.7], target="1.5x")
    assert not any("could not be recorded" in each for each in second.report["warnings"])
    assert_reloads(second, partial(copy.deepcopy, first), x, tmp_path / "second")


@pytest.mark.parametrize(("build", "x"), [(widths.Tagger, IDS), (widths.Encoder, IDS), (widths.LeNet, IMAGES)])
def test_a_narrowed_model_exports_to_onnx(build, x, start, tmp_path, older_exporter):
    job = start(build().eval(), (x, build()(x).argmax(-1)), structure="channels")
    model = compressed_model(job.workload.dense, job.compression, load_file(job.checkpoint(0.5).path))
    Onnx(x, {}).write(model, tmp_path)
    torch.testing.assert_close(Onnx(x, {}).load(model.dense, tmp_path)(x), model.build()(x), rtol=1e-3, atol=1e-4)


def test_a_narrow_graph_gives_a_first_state_of_its_own_width(tmp_path, older_exporter):
    x = Tokens((IDS,), Convention(time_first=True, takes_state=True))
    dense, _ = load_model(JobSpec(model="live", data="live", target="2x"), widths.WordModel())
    sliced, _ = trace(dense.build(), x).sliced_and_masked()
    attributes = {"nhid": 8, "rnn.hidden_size": 8, "rnn.input_size": 8}
    Onnx(x, {}).write(CompressedModel(dense, sliced.state_dict(), attributes), tmp_path)
    torch.testing.assert_close(forward(Onnx(x, {}).load(dense, tmp_path), x), forward(sliced, x))


def test_t5_loses_heads_with_their_position_bias():
    config = transformers.T5Config(vocab_size=30, d_model=16, d_kv=4, d_ff=8, num_layers=2, num_heads=4)
    x = Tokens((IDS, IDS), Convention(names=("input_ids", "decoder_input_ids")))
    sliced = assert_cuts_exactly(trace(transformers.T5ForConditionalGeneration(config), x), x)
    assert [each.n_heads for each in sliced.modules() if hasattr(each, "n_heads")] == [2] * 6
    options = {"max_new_tokens": 4, "do_sample": False, "decoder_start_token_id": 0}
    assert sliced.generate(IDS[:2], **options).equal(sliced.generate(IDS[:2], use_cache=False, **options))


def language_model(family, groups, **options):
    config = getattr(transformers, f"{family}Config")(**SIZES | options, num_key_value_heads=groups)
    return getattr(transformers, f"{family}ForCausalLM")(config)


@pytest.mark.parametrize(
    ("family", "groups", "attention"), [("Llama", 2, "sdpa"), ("Qwen2", 2, "eager"), ("Gemma", 1, "sdpa")]
)
def test_query_heads_go_within_their_groups(family, groups, attention):
    sliced = assert_cuts_exactly(trace(language_model(family, groups, attn_implementation=attention), IDS), IDS)
    layer = sliced.model.layers[1].self_attn
    assert (layer.k_proj.out_features, layer.q_proj.out_features) == (8, 16 // groups)
    said = [sliced.generate(IDS[:1], max_new_tokens=4, do_sample=False, use_cache=each) for each in (True, False)]
    assert said[0].equal(said[1])


def test_a_checkpoint_of_the_first_release_is_cut_further_in_both_ways(start, tmp_path):
    model = language_model("Llama", 3, num_attention_heads=12, hidden_size=24, num_hidden_layers=1).eval()
    job = start(model, (IDS, forward(model, IDS).argmax(-1)), structure="channels")
    assert [each.size for each in job.compression.decisions] == [3, 16, 4]
    state = job.member.apply(job.source, job.recipe((3, 8, 4)), Refit())
    state["#kept"] = state["#kept"][: 3 + 16]
    for step, options in enumerate([(3, 8, 3), (2, 8, 3), (2, 8, 2), (1, 8, 1)]):
        write_tensors(state, path := tmp_path / f"{step}.safetensors")
        calibrate(job.pool, job.compression, source := job.member.sources.of(path), Deadline())
        state = job.member.apply(source, job.recipe(options), Refit())
        job.member.student.load(state)
        assert forward(job.member.student.model, IDS).isfinite().all()
        sizes = [state[each.name].numel() * each.macs / each.size for each in job.compression.weights]
        assert job.compression.measure(state).cost == pytest.approx(sum(sizes))
        assert job.compression.measure(state).options == options


def test_a_pretrained_model_keeps_its_residual_width_unless_include_names_its_embeddings(tmp_path):
    build = partial(language_model, "Gemma", 1)
    for include in ([], ["*_proj.weight"]):
        traced = trace(build(), IDS, include=include)
        assert not traced.spanned
        assert "include names its embeddings" in traced.skipped["model.layers.0.mlp.down_proj.weight (outputs)"]
    result = cut(build(), IDS, include="*", bounds=[0.25, 0.5])
    assert assert_reloads(result, build, IDS, tmp_path).lm_head.in_features < 32
    assert not (tmp_path / "model/config.json").exists()
