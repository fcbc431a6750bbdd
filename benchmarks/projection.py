"""A projection, not a measurement, of a 7B language model at `target: 50%` on 8 GPUs: python -m benchmarks.projection

The work is what the job's own planner gives for Llama 2's shapes. What runs on a CPU is timed here on one such matrix,
and scaled by the number of weights. What runs on a GPU is counted, and divided by the assumed speeds below.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file
from torch import nn

from evoprune.pruning.compression.calibration import WIDEST_GRAM
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.compression.member import Sources
from evoprune.pruning.compression.sparsity.compressor import UnstructuredSparsity
from evoprune.pruning.data.tokenized import DEFAULT_WINDOW
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.weight_files import Packed
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.planning import ModelCost, make_plan
from evoprune.pruning.job.preparation import prepare_job
from evoprune.pruning.models.recording import Layout
from evoprune.pruning.models.weights import Group, Weight
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.memory import write_tensors
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.runtime.snapshots import Hardware
from evoprune.pruning.spec.job import JobSpec

T = TypeVar("T")
_WIDTH, _INNER, _BLOCKS, _VOCABULARY, _GPUS = 4096, 11008, 32, 32000, 8
_SHAPES = _BLOCKS * (4 * [(_WIDTH, _WIDTH)] + 2 * [(_INNER, _WIDTH)] + [(_WIDTH, _INNER)])
_WEIGHTS = sum(outputs * inputs for outputs, inputs in _SHAPES)
_PARAMETERS = _WEIGHTS + 2 * _VOCABULARY * _WIDTH
_REFITTED = [(outputs, inputs) for outputs, inputs in _SHAPES if inputs <= WIDEST_GRAM]
_SPEC = JobSpec(model="model", data="data", target="50%")
_HARDWARE = Hardware(gpu=True, bfloat16=True, population=_GPUS, latency_threads=1)
_COST = ModelCost(
    macs=_PARAMETERS * DEFAULT_WINDOW,
    positions=DEFAULT_WINDOW,
    outputs=DEFAULT_WINDOW * _VOCABULARY,
    model_bytes=2 * _PARAMETERS,
    hardware=_HARDWARE,
)

# Assumed, for an H100 at 30 to 60% of its rated speeds.
_BF16_MACS, _FP32_MACS, _EIGH_SECONDS, _ELEMENTWISE_SECONDS = 1.5e14, 2e13, 0.5, 1e-10  # the last: a weight and step
_ADMM_STEPS = 37  # with those that settle the kept weights
_WHOLE_CANDIDATES = 8  # the guesses, the rules and the slope's two, which have hardly a pruned layer in common


def host_seconds(folder: Path) -> dict[str, float]:
    """For the whole model, on one core, with files in the page cache."""
    seconds: dict[str, float] = {}

    def timed(name: str, call: Callable[[], T]) -> T:
        started, answer = time.perf_counter(), call()
        seconds[name] = (time.perf_counter() - started) * _WEIGHTS / _WIDTH**2
        return answer

    model, x = nn.Linear(_WIDTH, _WIDTH, bias=False, dtype=torch.bfloat16), torch.randn(64, _WIDTH)
    inputs = Inputs(_SPEC, model, {"data": (x, x @ model.weight.float().T)})
    timed("hash", lambda: inputs.hashes)
    job = prepare_job(inputs, _HARDWARE)
    workload, checkpoint = job.workload, folder / "checkpoint.safetensors"
    timed("sort", partial(job.compression.rules, Sources(workload, folder, torch.device("cpu"), []).dense))
    pruned = model.weight.where(torch.rand(_WIDTH, _WIDTH) < 0.5, 0)
    timed("write", partial(write_tensors, {"weight": pruned}, checkpoint))
    timed("read", lambda: load_file(checkpoint)["weight"].clone())
    indices = pruned.flatten().nonzero().flatten()  # A pruned layer goes to the other devices in this form.
    sparse = {"indices": indices.int(), "values": pruned.flatten()[indices]}
    timed("share", partial(write_tensors, sparse, folder / "shared.safetensors"))
    timed("pack", partial(Packed().write, CompressedModel(workload.dense, {"weight": pruned}), folder))
    timed("unpack", partial(Packed().load, workload.dense, folder))
    return seconds


def planned() -> Plan:
    layout = Layout(multiplies=True)
    sized = ((str(index), shape, shape[0] * shape[1]) for index, shape in enumerate(_SHAPES))
    weights = [Weight(name, (name,), shape, size, size, layout, size * DEFAULT_WINDOW) for name, shape, size in sized]
    groups = [Group(weight.name, (index,)) for index, weight in enumerate(weights)]
    compression = Compression((UnstructuredSparsity(weights, groups, {}, "weights"),), "weights", changes_shapes=False)
    return make_plan(_SPEC, compression, _COST, train_rows=0)


def stages(host: dict[str, float], plan: Plan) -> dict[str, tuple[int, float, float]]:
    """For each: the GPUs that are busy, and the seconds on a CPU and on a GPU that the job waits for."""
    row, half = _COST.macs / _BF16_MACS, plan.max_examples // 2
    grams = plan.statistics_rows * DEFAULT_WINDOW * sum(inputs**2 for _, inputs in _REFITTED) / _FP32_MACS
    step = sum(outputs * inputs * (2 * inputs / _BF16_MACS + _ELEMENTWISE_SECONDS) for outputs, inputs in _REFITTED)
    distillation = 4 * plan.distill_steps * plan.gradient_batch_size * row
    checkpoint = len(_REFITTED) * _EIGH_SECONDS / 2 + _ADMM_STEPS * step + distillation + 4 * half * row
    sharing = (_WHOLE_CANDIDATES + _GPUS) * (host["share"] + 4 * host["read"]) / _GPUS
    return {
        "load, hash and hand over": (0, host["hash"] + host["write"] + 2 * host["read"], 0),
        "calibrate": (2, host["write"], grams + (plan.statistics_rows + half) * row),
        "sort the weights for the rules and the guesses": (0, host["sort"] + 6 * host["read"], 0),
        "search": (_GPUS, sharing, (plan.generations + 5) * plan.probe_rows * row),
        "refit and test two checkpoints": (2, 2 * host["write"] + 3 * host["read"], checkpoint),
        "pack, and read back": (0, host["pack"], 0),
        "reload, score and time": (2, 2 * host["unpack"], 2 * half * row),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    plan = planned()
    with isolated(), tempfile.TemporaryDirectory() as folder:
        rows = stages(host_seconds(Path(folder)), plan)
    print("| stage | GPUs busy | minutes on a CPU, from measured costs | on a GPU, assumed |\n" + "|---" * 4 + "|")
    for name, (gpus, on_cpu, on_gpu) in rows.items():
        print(f"| {name} | {gpus} | {on_cpu / 60:.1f} | {on_gpu / 60:.1f} |")
    print(f"| all | | {' | '.join(f'{sum(row[column] for row in rows.values()) / 60:.0f}' for column in (1, 2))} |\n")
    print(f"Two copies of the model: {2 * _COST.model_bytes / 1e9:.0f} GB on each GPU.")
    print(f"Gram matrices: {4 * sum(inputs**2 for _, inputs in _REFITTED) / 1e9:.0f} GB more on one of them.")
    print(f"Too wide to refit: {1 - sum(a * b for a, b in _REFITTED) / _WEIGHTS:.0%} of the weights.")
    print(f"{plan.generations} generations, {plan.distill_steps} steps of distillation.")


if __name__ == "__main__":
    main()
