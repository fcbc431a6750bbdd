"""onnxruntime's quantiser, and the plain int8 that it makes of a whole graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from evoprune.pruning.export.artifacts import ONNX, ONNX_INT8
from evoprune.pruning.export.base import CompressedModel, Format, NotExportableError
from evoprune.pruning.export.onnx import is_large, quietly, remove_graph
from evoprune.pruning.export.onnx_session import OnnxModel, onnx_module
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.outputs import ModelInput, OtherOutputs, arguments_for, forward_all
from evoprune.pruning.models.precision import has_int8_dot_products
from evoprune.pruning.runtime.cgroups import free_memory_bytes
from evoprune.pruning.spec.errors import describe

_QUANTIZER_COPIES = 8  # of the model in memory. onnxruntime 1.32 peaked at 7.2 for an MLP of 256 MB.


@dataclass(frozen=True)
class OnnxInt8(Format):
    """onnxruntime's own quantisation of the model.onnx in `source_folder`, which `Onnx` wrote for the same model.

    Its guide advises `static` for convolutional models. Only that reads `calibration`.
    """

    source_folder: Path
    calibration: list[ModelInput]
    static: bool
    others: OtherOutputs
    file_name: str = ONNX_INT8

    def write(self, model: CompressedModel, folder: Path) -> None:
        source, path = self.source_folder / ONNX, folder / self.file_name
        with quantizing(self.source_folder, path):
            proto = onnx_module("onnx").load(source)
            if self.static:
                quantize_static(proto, path, OnnxModel(source, model.dense, threads=1), self.calibration)
            else:
                quantize_dynamic(proto, path, ["MatMul", "Gather", "LSTM"])
            # The quantiser can write operators that onnxruntime has no kernel for.
            quantized = self.load(model.dense, folder)
            for x in self.calibration[:1]:
                forward_all(quantized, x, self.others)

    def load(self, dense: DenseModel, folder: Path, threads: int = 1) -> OnnxModel:
        return OnnxModel(folder / self.file_name, dense, threads)


@contextmanager
def quantizing(source_folder: Path, path: Path) -> Iterator[None]:
    """Any failure becomes a NotExportableError, and leaves nothing at `path`."""
    # Running out of memory would get the whole job killed, for a file that it can do without.
    needed_bytes = _QUANTIZER_COPIES * sum(each.stat().st_size for each in source_folder.glob(f"{ONNX}*"))
    if needed_bytes > free_memory_bytes():
        raise NotExportableError(f"quantising it needs about {needed_bytes / 1e9:.1f} GB of free memory")
    try:
        with quietly():
            yield
    except Exception as error:  # onnxruntime raises kinds of its own.
        remove_graph(path)
        raise NotExportableError(describe(error)) from error


def quantize_static(
    proto: Any, path: Path, float_model: Any, calibration: Iterable[ModelInput], **options: Any
) -> None:
    tools = onnx_module("onnxruntime.quantization")
    batches = (float_model.feeds(*arguments_for(float_model, x)) for x in calibration)
    reader = SimpleNamespace(get_next=partial(next, batches, None))
    tools.quantize_static(proto, path, reader, activation_type=tools.QuantType.QUInt8, **_options(proto), **options)


def quantize_dynamic(proto: Any, path: Path, kinds: list[str], **options: Any) -> None:
    tools = onnx_module("onnxruntime.quantization")
    tools.quantize_dynamic(proto, path, op_types_to_quantize=kinds, **_options(proto), **options)


def _options(proto: Any) -> dict[str, Any]:
    del proto.graph.value_info[:]  # The quantiser transposes weights, and then trips over their recorded shapes.
    return {
        "per_channel": True,
        "reduce_range": not has_int8_dot_products(),
        "use_external_data_format": is_large(proto),
    }
