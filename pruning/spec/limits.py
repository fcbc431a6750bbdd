"""The limits that only loading a job's inputs can check."""

from dataclasses import dataclass

from evoprune.pruning.spec.errors import SpecError


@dataclass(frozen=True)
class InputLimits:
    unpacked_bytes: int = 256 << 30  # of one zip
    model_bytes: int | None = None

    def check_model(self, size_bytes: int) -> None:
        if self.model_bytes is not None and size_bytes > self.model_bytes:
            raise SpecError(
                f"model: it has {size_bytes:,} bytes, and this server takes {self.model_bytes:,}. "
                "Give a smaller one, or have EVOPRUNE_MAX_MODEL_BYTES raised."
            )
