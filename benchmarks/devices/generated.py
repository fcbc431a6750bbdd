"""A transformer of any size with random weights, and token ids for it. Nothing is downloaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evoprune.pruning.models.pretrained.huggingface import quiet_transformers


@dataclass(frozen=True)
class Transformer:
    """With Llama's proportions."""

    blocks: int
    width: int
    vocabulary: int
    window: int
    dtype: torch.dtype = torch.float32

    def write(self, folder: Path, rows: int) -> dict[str, Any]:
        """The `model` and `data` of a job's spec."""
        torch.manual_seed(0)
        with quiet_transformers() as transformers:
            config = transformers.LlamaConfig(
                num_hidden_layers=self.blocks,
                hidden_size=self.width,
                intermediate_size=self.width * 11 // 4,
                num_attention_heads=max(self.width // 128, 4),
                vocab_size=self.vocabulary,
                max_position_embeddings=self.window,
            )
            transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype).save_pretrained(folder / "model")
        np.savez(folder / "data.npz", input_ids=torch.randint(self.vocabulary, (rows, self.window)).numpy())
        return {"model": str(folder / "model"), "data": str(folder / "data.npz")}


def model_bytes(spec: dict[str, Any]) -> int:
    return sum(each.stat().st_size for each in Path(spec["model"]).glob("*.safetensors"))
