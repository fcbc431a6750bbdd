"""Quantised results: their speed in onnxruntime, and their bytes on disk."""
