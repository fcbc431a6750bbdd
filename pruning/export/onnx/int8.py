"""onnxruntime's own int8 quantisation, as its guide advises: static for convolutions, else dynamic."""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from evoprune.pruning.export.onnx.runtime import onnx_module, quietly


def write_int8(source: Path, path: Path, static: bool, calibration: Iterable[dict[str, Any]]) -> None:
    onnx, tools = onnx_module("onnx"), onnx_module("onnxruntime.quantization")
    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser transposes weights, and then trips over their recorded shapes.
    options = {
        "per_channel": True,
        "reduce_range": not getattr(torch.cpu, "_is_vnni_supported", lambda: False)(),  # Without VNNI, sums saturate.
        "use_external_data_format": source.with_name(f"{source.name}.data").exists(),
    }
    with quietly():
        if static:
            wanted, batches = [each.name for each in model.graph.input], iter(calibration)
            reader = SimpleNamespace(get_next=lambda: (each := next(batches, None)) and {k: each[k] for k in wanted})
            tools.quantize_static(model, path, reader, activation_type=tools.QuantType.QUInt8, **options)
        else:
            tools.quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gather", "LSTM"], **options)
