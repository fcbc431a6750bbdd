"""The ONNX formats. What they write is opened here with onnxruntime itself, as a user would open it."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from torch import nn

from evoprune import SpecError
from evoprune.pruning.export import onnx
from evoprune.pruning.export.base import CompressedModel, NotExportableError
from evoprune.pruning.export.onnx import Onnx
from evoprune.pruning.export.onnx_int8 import OnnxInt8
from evoprune.pruning.export.onnx_session import onnx_module
from evoprune.pruning.models.outputs import Convention, Named, Tokens, forward, forward_all
from tests import models, shapes
from tests.exporting import dense_model, served, session
from tests.support import quick, trained


def written(kind, module, folder):
    """The file, loaded as a module."""
    folder.mkdir(exist_ok=True)
    model = CompressedModel(dense_model(module))
    kind.write(model, folder)
    return kind.load(model.dense, folder)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def assert_roughly(found, expected):
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def test_a_cnn_takes_any_batch_and_is_quantised_statically(tmp_path):
    model, x = shapes.resnet().eval(), torch.randn(16, 1, 8, 8)
    written(Onnx(x, {}), model, tmp_path / "fp32")
    for rows in (1, 7):
        assert_close(served(tmp_path / "fp32/model.onnx", input=x[:rows]), {"output": model(x[:rows])})
    assert shapes.__file__.encode() not in (tmp_path / "fp32/model.onnx").read_bytes()
    assert_roughly(written(OnnxInt8(tmp_path / "fp32", [x], True, {}), model, tmp_path / "int8")(x), model(x))
    assert (names_in(tmp_path / "fp32"), names_in(tmp_path / "int8")) == (["model.onnx"], ["model.int8.onnx"])


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, num_key_value_heads=1, **sizes))


@pytest.mark.parametrize(("build", "names"), [(models.TiedLm, ()), (llama, ("input_ids",))])
def test_a_language_model_takes_any_length_and_is_quantised_dynamically(tmp_path, build, names):
    model = build().eval()
    sample, longer = (Tokens((torch.randint(40, (3, length)),), Convention(names=names)) for length in (8, 23))
    written(Onnx(sample, {}), model, tmp_path / "fp32")
    found = served(tmp_path / "fp32/model.onnx", **{names[0] if names else "input": longer.ids[0]})
    assert_close(found, {"output": forward(model, longer)})
    quantized = written(OnnxInt8(tmp_path / "fp32", [sample], False, {}), model, tmp_path / "int8")
    assert_roughly(forward(quantized, longer), forward(model, longer))


class Stateful(models.TimeFirstLm):
    def init_hidden(self, rows):
        return torch.zeros(2, rows, 16), torch.zeros(2, rows, 16)


def test_a_recurrent_state_goes_out_and_in_again(tmp_path, older_exporter):
    model, ids = Stateful(11).eval(), torch.randint(11, (3, 6))
    exported = written(Onnx(Tokens((ids,), Convention(time_first=True, takes_state=True)), {}), model, tmp_path)
    found, expected = (each(ids.T, each(ids.T, each.init_hidden(3))[1])[0] for each in (exported, model))
    assert_close(found, expected)


def test_a_translator_decodes_with_the_graph(tmp_path, older_exporter):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
    config = transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
    model, source = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(2, 30, (3, 7))
    sample = Tokens((source, source[:, :4]), Convention(names=("input_ids", "decoder_input_ids")))
    exported = written(Onnx(sample, {}), model, tmp_path)
    assert exported.generate(source, max_new_tokens=6).equal(model.generate(source, max_new_tokens=6))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.label, self.box = nn.Linear(12, 64), nn.Linear(64, 4), nn.Linear(64, 2)

    def forward(self, x, shift):
        hidden = self.body(x + shift).relu()
        box = self.box(hidden)
        return {"label": self.label(hidden), "more": [box, box, box.T]}


@pytest.mark.parametrize("older", [False, True])
def test_every_input_and_output_is_in_the_graph_under_its_name(tmp_path, request, older):
    if older:
        request.getfixturevalue("older_exporter")
    model, others = TwoHeads(), {"more.0": 0, "more.1": 0, "more.2": 1}
    x = Named({"x": torch.randn(9, 12), "shift": torch.randn(9, 12)}, as_keywords=True)
    exported = written(Onnx(x, others), model, tmp_path / "fp32")
    expected = model(**x.arrays)
    named = {"output": expected["label"]} | {f"output.more.{index}": expected["more"][index] for index in range(3)}
    assert_close(served(tmp_path / "fp32/model.onnx", **x.arrays), named)
    assert_close(forward_all(exported, x, others), forward_all(model, x, others))
    written(OnnxInt8(tmp_path / "fp32", [x], False, others), model, tmp_path / "int8")
    assert served(tmp_path / "int8/model.int8.onnx", **x.arrays).keys() == named.keys()


class Branching(nn.Sequential):
    """Only the older exporter takes an `if` on data, by writing down the branch that it saw."""

    def forward(self, x):
        return super().forward(x if x.isfinite().all() else x.nan_to_num())


@pytest.mark.parametrize("kind", [nn.Sequential, Branching])
@pytest.mark.parametrize("static", [False, True])
def test_a_large_model_is_a_graph_and_one_data_file_that_can_be_moved(mlp, data, tmp_path, monkeypatch, kind, static):
    monkeypatch.setattr(onnx, "_ONE_FILE_BYTES", 0)
    # An earlier run's file in the working directory must not get in the way.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx.data").touch()
    model, x = kind(*mlp), data[0]
    written(Onnx(x, {}), model, tmp_path / "fp32")
    written(OnnxInt8(tmp_path / "fp32", [x], static, {}), model, tmp_path / "int8")
    for folder, name, check in (("fp32", "model.onnx", assert_close), ("int8", "model.int8.onnx", assert_roughly)):
        moved = (tmp_path / folder).rename(tmp_path / f"moved {folder}")
        assert names_in(moved) == [name, f"{name}.data"]
        check(served(moved / name, input=x)["output"], model(x))


def test_a_job_says_why_it_fell_to_the_older_exporter(mlp, data, monkeypatch):
    def too_old(*_, **__):
        raise ImportError("onnxscript is too old")

    monkeypatch.setattr(onnx, "_by_export", too_old)
    report = quick(mlp, data, target="2x", search="rules", export="onnx").report
    assert (
        sum("older, tracing exporter" in each and "onnxscript is too old" in each for each in report["warnings"]) == 1
    )


@pytest.fixture
def a_file_for_each_tensor(monkeypatch, older_exporter):
    def export_as_beyond_2_gb(module, inputs, path, export=torch.onnx.export, **options):
        export(module, inputs, path, **options)
        library = onnx_module("onnx")
        library.save(library.load(path), path, save_as_external_data=True, all_tensors_to_one_file=False)

    monkeypatch.setattr(torch.onnx, "export", export_as_beyond_2_gb)


def test_a_file_for_each_tensor_is_gathered_into_one(mlp, data, tmp_path, a_file_for_each_tensor):
    written(Onnx(data[0], {}), mlp, tmp_path)
    assert names_in(tmp_path) == ["model.onnx", "model.onnx.data"]
    assert_close(served(tmp_path / "model.onnx", input=data[0])["output"], mlp(data[0]))


@pytest.mark.parametrize(
    ("options", "graphs"),
    [
        ({"export": "onnx"}, ["model.int8.onnx", "model.onnx"]),
        ({"runtime": "onnx", "bits": 32, "minimize": "macs"}, ["model.onnx"]),
        ({"runtime": "onnx", "bits": 8, "minimize": "macs"}, ["model.onnx"]),
    ],
    ids=["export", "served in float", "served in int8"],
)
def test_a_job_delivers_large_graphs_with_their_data(
    data, tmp_path, monkeypatch, a_file_for_each_tensor, options, graphs
):
    monkeypatch.setattr(onnx, "_ONE_FILE_BYTES", 0)
    model = trained(lambda: models.mlp(hidden=256), *data, steps=30)  # Tensors under 1 kB stay in the graph.
    result = quick(model, data, target="1.2x", structure="channels", search="rules", **options)
    folder = result.save(tmp_path)
    assert [name for name in names_in(folder) if "onnx" in name] == [g + end for g in graphs for end in ("", ".data")]
    expected = result.model(data[0])
    for name in graphs:
        assert (served(folder / name, input=data[0])["output"] - expected).norm() < 0.1 * expected.norm()
    figures = result.report["onnx" if "export" in options else "comparison"]["pruned"]
    assert figures["bytes"] == sum(each.stat().st_size for each in folder.glob("model.onnx*"))


def scripted(model, x):
    return torch.jit.script(model)


def partly_scripted(model, x):
    return nn.Sequential(torch.jit.script(model[:2]), *model[2:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (scripted, {"export": "onnx"}),
        (torch.jit.trace, {"runtime": "onnx", "structure": "weights"}),
        (partly_scripted, {"runtime": "onnx", "structure": "channels", "minimize": "macs", "bits": 32}),
    ],
    ids=["scripted", "traced", "partly scripted"],
)
def test_a_job_exports_torchscript(mlp, data, tmp_path, convert, options):
    result = quick(convert(mlp, data[0]), data, target="1.5x", search="rules", **options)
    assert result.report["size"]["compression"] > 1.1
    assert_close(served(result.save(tmp_path) / "model.onnx", input=data[0])["output"], result.model(data[0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_a_scripted_recurrent_model_takes_any_length(tmp_path):
    model, longer = models.TiedLm().eval(), torch.randint(40, (5, 23))
    written(Onnx(torch.randint(40, (3, 8)), {}), torch.jit.script(model), tmp_path)
    assert_close(served(tmp_path / "model.onnx", input=longer)["output"], model(longer))


class WithoutAnOperator(nn.Module):
    def forward(self, x):
        return x.lgamma()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("field", ["export", "runtime"])
def test_torchscript_that_cannot_be_exported_is_refused_quietly_with_the_way_out(mlp, data, capfd, field):
    model = torch.jit.script(nn.Sequential(*mlp, WithoutAnOperator()))
    with pytest.raises(SpecError, match=f"aten::lgamma.*try the model unscripted.*Drop {field}"):
        quick(model, data[0], target="2x", structure="weights", **{field: "onnx"})
    assert capfd.readouterr().out == ""


def test_int8_is_not_tried_where_memory_would_run_out(mlp, data, tmp_path, monkeypatch, older_exporter):
    written(Onnx(data[0], {}), mlp, tmp_path / "fp32")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=20_000, total=1 << 40))
    with pytest.raises(NotExportableError, match="free memory"):
        written(OnnxInt8(tmp_path / "fp32", [data[0]], False, {}), mlp, tmp_path / "int8")


def test_a_length_at_which_the_graph_would_be_wrong_is_fixed(tmp_path):
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.AdaptiveAvgPool1d(4), nn.Conv1d(4, 2, 1), nn.AdaptiveMaxPool1d(1))
    written(Onnx(torch.randn(4, 3, 16), {}), model, tmp_path)
    fixed = session(tmp_path / "model.onnx").get_inputs()[0].shape[2] == 16
    x = torch.randn(3, 3, 16 if fixed else 32)
    assert_close(served(tmp_path / "model.onnx", input=x)["output"], model(x))


@pytest.mark.parametrize("change", [nn.Module.bfloat16, nn.Module.double])
def test_any_precision_is_written_in_fp32(mlp, data, tmp_path, older_exporter, change):
    written(Onnx(data[0], {}), change(mlp), tmp_path)
    assert_close(served(tmp_path / "model.onnx", input=data[0])["output"], mlp.float()(data[0]))


class ThroughText(nn.Sequential):
    def forward(self, x):
        return super().forward(torch.tensor(json.loads(json.dumps(x.tolist()))))


def test_a_graph_that_gives_other_outputs_leaves_no_file(mlp, data, tmp_path):
    with pytest.raises(NotExportableError):
        written(Onnx(data[0], {}), ThroughText(*mlp), tmp_path)
    assert names_in(tmp_path) == []


def test_a_job_refuses_a_model_that_cannot_be_exported(mlp, data, older_exporter):
    with pytest.raises(SpecError, match="cannot be written as ONNX"):
        quick(ThroughText(*mlp), data, export="onnx")


def test_a_job_delivers_the_graph_that_its_report_describes(mlp, data, tmp_path, older_exporter):
    result = quick(mlp, data, target="2x", structure="channels", search="rules", export="onnx")
    report, path = result.report["onnx"], result.save(tmp_path) / "model.onnx"
    assert_close(served(path, input=data[0])["output"], result.model(data[0]))
    for side in ("dense", "pruned"):
        assert report[side]["metrics"]["holdout"] == pytest.approx(result.report["metrics"]["holdout"][side], abs=1e-4)
    assert report["pruned"]["bytes"] == path.stat().st_size < report["dense"]["bytes"]
    latency = report["pruned"]["latency_ms"]
    assert latency["low"] <= latency["median"] <= latency["high"]
