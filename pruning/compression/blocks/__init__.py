"""`structure: blocks`: whole residual branches go, such as attention, a feed-forward layer or a ResNet block."""

from evoprune.pruning.compression.blocks.compressor import plan_compressor

__all__ = ["plan_compressor"]
