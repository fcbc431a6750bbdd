"""`structure: weights` and `structure: N:M`: single weights become zeros, and the others are refitted."""

from evoprune.pruning.compression.sparsity.compressor import plan_compressor

__all__ = ["plan_compressor"]
