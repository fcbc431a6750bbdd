"""Time and memory at ten times the data, and at ten times the weights by depth."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from benchmarks.jobs import run_job

_WIDTH, _CLASSES = 192, 10
SIZES = {"base": (3, 10_000), "ten times the data": (3, 100_000), "ten times the weights": (30, 10_000)}


class Deep(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(depth))
        self.head = nn.Linear(_WIDTH, _CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x).tanh() / len(self.layers) ** 0.5
        return self.head(x)


@torch.no_grad()
def scaled_job(depth: int, rows: int) -> dict[str, float]:
    """A random residual network, on random inputs that it labels itself."""
    torch.manual_seed(0)
    model, x = Deep(depth), torch.randn(rows, _WIDTH)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file(model.state_dict(), folder / "weights")
        np.savez(folder / "data.npz", x=x.numpy(), y=model(x).argmax(1).numpy())
        flags = [f"--model={__file__}:Deep", f'--model-args={{"depth": {depth}}}', "--budget=accuracy:10pt"]
        job = run_job([*flags, f"--weights={folder / 'weights'}", f"--data={folder / 'data.npz'}"], folder / "out")
    return {"seconds": job.seconds, "search_seconds": job.report["search"]["seconds"], "peak_bytes": job.peak_bytes}
