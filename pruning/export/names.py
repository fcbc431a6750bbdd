"""The names of a job's artifacts. Nothing here imports torch."""

MODEL = "model/model.safetensors"
PACKED = "packed.safetensors"
LOADER = "load.py"
REPORT = "report.json"
ARTIFACTS = (MODEL, PACKED, LOADER, REPORT)  # The report comes last: where it is, the others are whole.
