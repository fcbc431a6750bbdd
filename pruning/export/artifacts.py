"""The names of a job's files. Nothing here imports torch."""

MODEL = "model/model.safetensors"
PACKED = "packed.safetensors"
LOADER = "load.py"
REPORT, PAGE = "report.json", "report.html"
ONNX, ONNX_INT8 = "model.onnx", "model.int8.onnx"
EXTRAS = (ONNX, f"{ONNX}.data", ONNX_INT8, f"{ONNX_INT8}.data")
ARTIFACTS = (MODEL, PACKED, LOADER, PAGE, REPORT)  # The report comes last: where it is, the others are whole.
RESUME = ".resume"  # the folder of an unfinished job's snapshot
