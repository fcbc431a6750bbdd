"""The names of a job's artifacts. Nothing here imports torch."""

from pathlib import Path

MODEL = "model/model.safetensors"
PACKED = "packed.safetensors"
LOADER = "load.py"
REPORT, PAGE = "report.json", "report.html"
ONNX, ONNX_INT8 = "model.onnx", "model.int8.onnx"
EXTRAS = tuple(name + suffix for name in (ONNX, ONNX_INT8) for suffix in ("", ".data"))
ARTIFACTS = (MODEL, PACKED, LOADER, PAGE, REPORT)  # The report comes last: where it is, the others are whole.


def artifacts_in(folder: Path) -> list[str]:
    """Those that every job has, after what a Hugging Face model keeps beside its weights, and further formats."""
    beside = sorted(
        path.relative_to(folder).as_posix() for path in (folder / MODEL).parent.rglob("*") if path.is_file()
    )
    return [
        *(name for name in beside if name != MODEL),
        *(name for name in EXTRAS if (folder / name).exists()),
        *ARTIFACTS,
    ]
