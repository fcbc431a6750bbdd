"""`structure: channels`: channels, neurons and heads are cut out, and the layers that read them are refitted."""

from evoprune.pruning.compression.channels.compressor import plan_compressor

__all__ = ["plan_compressor"]
