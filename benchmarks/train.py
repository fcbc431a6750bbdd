"""Train the dense models that a workloads folder lacks: python -m benchmarks.train WORKLOADS"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks import nets
from benchmarks.arrays import array_files
from benchmarks.workloads import DEFAULT_CACHE, WORKLOADS, Workload, weights_file


def train(workload: Workload, data: Path) -> nn.Module:
    torch.manual_seed(0)
    with np.load(data) as arrays:
        x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
    model = getattr(nets, workload.callable)()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = workload.epochs * math.ceil(len(x) / workload.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, workload.peak_rate, total_steps=steps)
    for _ in range(workload.epochs):
        for rows in torch.randperm(len(x)).split(workload.batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]).flatten(0, -2), y[rows].flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="where the array files are kept")
    options = parser.parse_args()
    for name in options.only:
        if not (path := weights_file(options.workloads, name)).exists():
            model = train(WORKLOADS[name], array_files(options.workloads, options.cache, WORKLOADS[name].data)["train"])
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(model.state_dict(), path)
            print(path)


if __name__ == "__main__":
    main()
