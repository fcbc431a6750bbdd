"""What each of a job's files is."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from evoprune.pruning.export.artifacts import LOADER, MODEL, ONNX, ONNX_INT8, PACKED, PAGE, REPORT
from evoprune.pruning.report.wording import Report, is_served_as_onnx

# What Hugging Face libraries keep beside the weights. The first that matches counts.
_IN_MODEL_FOLDER = {
    "config.json": "the architecture, for from_pretrained",
    "generation_config.json": "the settings for generating text",
    "*processor*.json": "how inputs are prepared for the model",
    "*chat_template*": "the tokenizer's template for chats",
    **dict.fromkeys(("modules.json", "*sentence*.json", "[0-9]*_*/*"), "a part of the sentence-transformers model"),
    **dict.fromkeys(
        ("*token*", "*vocab*", "merges.txt", "bpe.codes", "*.model", "*.spm"), "a part of the tokenizer, unchanged"
    ),
    "*": "a part of the Hugging Face folder",
}


def described_files(report: Report, names: Iterable[str]) -> dict[str, str]:
    """The one to serve comes first."""
    own, names = _own_files(report), set(names)
    described = {name: words for name, words in own.items() if name in names}
    for name in sorted(names - own.keys()):
        inside = name.removeprefix("model/")
        described[name] = next(words for pattern, words in _IN_MODEL_FOLDER.items() if fnmatchcase(inside, pattern))
    return described


def _own_files(report: Report) -> dict[str, str]:
    is_plain_int8 = report["search"]["rates_from"] == "plain-int8"
    is_unchanged = report["verdict"] == "unchanged"
    weights = "the input's weights" if is_unchanged or is_plain_int8 else "the result's weights"
    model = "plain int8" if is_plain_int8 else "the dense model" if is_unchanged else "the result"
    onnx = {
        ONNX: f"{model}, for onnxruntime" if is_served_as_onnx(report) else f"{model} in fp32, for onnxruntime",
        f"{ONNX}.data": f"the weights of {ONNX}, which must stay beside it",
        ONNX_INT8: f"{model} in int8, for onnxruntime",
        f"{ONNX_INT8}.data": f"the weights of {ONNX_INT8}, which must stay beside it",
    }
    in_torch = {
        PACKED: f"{weights} in the least room, which {LOADER} reads",
        LOADER: f"loads {PACKED} into your model, with only torch and safetensors",
        MODEL: f"{weights} with any zeros in place" + ", for from_pretrained" * bool(report.get("transformers_class")),
    }
    reports = {PAGE: "the result as one page that opens offline", REPORT: "every figure, for programs"}
    return (onnx | in_torch if is_served_as_onnx(report) else in_torch | onnx) | reports
