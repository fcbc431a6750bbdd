"""`export: onnx`: writing the graph, quantising it, and measuring both in onnxruntime."""
