"""A projection, not a measurement, of a 7B language model at `target: 50%` on 8 GPUs: python -m benchmarks.projection

The work is what the job's own planner gives for Llama 2's shapes. What runs on the host is timed here on one block of
that size, and scaled by the number of weights. What runs on a GPU or crosses the bus is counted, and divided by the
assumed speeds below. It needs two cores, to tell the work of threads from that of the one which starts them.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from safetensors.torch import load_file

from benchmarks.devices.generated import Transformer
from benchmarks.records import markdown_table
from evoprune.pruning.compression.calibration import gram_bytes
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.compression.member import MemberSetup, Sources
from evoprune.pruning.compression.sparsity.compressor import UnstructuredSparsity
from evoprune.pruning.data.tokenized import DEFAULT_WINDOW
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.weight_files import ModelFolder, Packed
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.planning import ModelCost, make_plan
from evoprune.pruning.job.preparation import prepare_job
from evoprune.pruning.models.inspection import Activations
from evoprune.pruning.models.loading import load_model
from evoprune.pruning.models.parallel import in_threads
from evoprune.pruning.models.recording import Layout
from evoprune.pruning.models.weights import Group, Weight
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.memory import write_tensors
from evoprune.pruning.runtime.plan import TRAINING_BYTES_PER_WEIGHT, Plan
from evoprune.pruning.runtime.snapshots import Hardware
from evoprune.pruning.spec.job import JobSpec
from evoprune.workers.processes import ProcessPool

_WIDTH, _INNER, _BLOCKS, _VOCABULARY, _GPUS = 4096, 11008, 32, 32000, 8
_SHAPES = _BLOCKS * (4 * [(_WIDTH, _WIDTH)] + 2 * [(_INNER, _WIDTH)] + [(_WIDTH, _INNER)])
_WEIGHTS = [
    Weight(str(index), (str(index),), shape, size, size, Layout(multiplies=True), size * DEFAULT_WINDOW)
    for index, shape in enumerate(_SHAPES)
    for size in [math.prod(shape)]
]
_PARAMETERS = sum(each.size for each in _WEIGHTS) + 2 * _VOCABULARY * _WIDTH
_LARGEST_SHARD = 10 / 13.5  # of Llama 2's files, which one thread must hash
_HARDWARE = Hardware(gpu=True, bfloat16=True, population=_GPUS, latency_threads=1, device_bytes=80 * 10**9)
_SAVED_BYTES = _BLOCKS * DEFAULT_WINDOW * 2 * (12 * _WIDTH + 4 * _INNER)  # for one row's backward pass
_COST = ModelCost(
    macs=_PARAMETERS * DEFAULT_WINDOW,
    positions=DEFAULT_WINDOW,
    outputs=DEFAULT_WINDOW * _VOCABULARY,
    model_bytes=2 * _PARAMETERS,
    hardware=_HARDWARE,
    activations=Activations(widest_bytes=2 * DEFAULT_WINDOW * _VOCABULARY, total_bytes=2 * _SAVED_BYTES),
)

# Assumed: an H100 at 30 to 60% of its rated speeds, copies from memory that is not pinned, and a host whose threads
# together do the work of 32 cores.
_BF16_MACS, _FP32_MACS, _EIGH_SECONDS, _ELEMENTWISE_SECONDS = 1.5e14, 2e13, 0.5, 1e-10  # the last: a weight and step
_BUS_BYTES, _NVLINK_BYTES, _THREADS = 1e10, 2e11, 32
_ADMM_STEPS = 37  # with those that settle the kept weights
_WHOLE_CANDIDATES = 8  # the guesses, the rules and the slope's two, which have hardly a pruned layer in common


@dataclass(frozen=True)
class Seconds:
    """That the job waits. More GPUs or cores would shorten neither of the first two."""

    core: float = 0.0  # for one core of the host
    bus: float = 0.0  # for a whole model to reach one GPU or to leave it
    spread: float = 0.0  # for the host's cores or the members' processes, which share the work
    gpus: float = 0.0

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __rmul__(self, times: float) -> "Seconds":
        return Seconds(*(times * each for each in vars(self).values()))


def host_seconds(folder: Path) -> dict[str, Seconds]:
    """For the whole model, with files in the page cache. Each is the least of three tries."""
    spec = JobSpec(**Transformer(1, _WIDTH, 256, 8, torch.bfloat16).write(folder, rows=16), target="50%")
    job = prepare_job(Inputs(spec), _HARDWARE)
    dense, scale = job.workload.dense, _PARAMETERS / job.facts.dense_size["parameters"]
    pruned = {each.name: dense.state[each.name] * (torch.rand(each.shape) < 0.5) for each in job.compression.weights}
    model, checkpoint = CompressedModel(dense, pruned), folder / "checkpoint.safetensors"
    setup: Any = MemberSetup(job.workload, job.compression)
    steps: dict[str, Callable[[Path], Any]] = {
        "hash": lambda _: Inputs(spec).hashes,
        "open": lambda _: load_model(spec),
        "count": lambda _: in_threads(torch.count_nonzero, pruned.values()),
        "hand over": lambda out: ProcessPool(["cpu"], out)._write_setup(setup, cloudpickle),
        "sort": lambda out: job.compression.rules(Sources(job.workload, out, torch.device("cpu"), []).dense),
        "write": lambda _: write_tensors(pruned, checkpoint),
        "copy": lambda _: [each.clone() for each in load_file(checkpoint).values()],
        "pack": lambda _: Packed().write(model, folder),
        "folder": lambda out: ModelFolder(job.pretrained).write(model, out),
        "unpack": lambda _: Packed().load(dense, folder),
    }

    def timed(step: Callable[[Path], Any]) -> Seconds:
        with tempfile.TemporaryDirectory(dir=folder) as out:
            own, everyone = time.thread_time(), time.process_time()
            step(Path(out))
            own, everyone = time.thread_time() - own, time.process_time() - everyone
        return scale * Seconds(core=own, spread=max(everyone - own, 0) / _THREADS)

    return {name: min((timed(step) for _ in range(3)), key=lambda each: each.core) for name, step in steps.items()}


def planned() -> Plan:
    groups = [Group(weight.name, (index,)) for index, weight in enumerate(_WEIGHTS)]
    compression = Compression((UnstructuredSparsity(_WEIGHTS, groups, {}, "weights"),), "weights", changes_shapes=False)
    return make_plan(JobSpec(model="model", data="data", target="50%"), compression, _COST, train_rows=0)


def stages(host: dict[str, Seconds], plan: Plan) -> dict[str, Seconds]:
    row, half = _COST.macs / _BF16_MACS, plan.max_examples // 2
    transfer = Seconds(bus=_COST.model_bytes / _BUS_BYTES)
    refitted = [each for each in _WEIGHTS if gram_bytes(each)]

    def on_members(times: float, seconds: Seconds) -> Seconds:
        return Seconds(spread=times * sum(vars(seconds).values()) / _GPUS)

    # Half of the devices record inputs, in passes, and the others take gradients. The slower half counts.
    grams = sum(map(gram_bytes, refitted))
    passes = math.ceil(grams / (_GPUS / 2) / plan.statistics_bytes)
    inputs = plan.statistics_rows * (passes * row + DEFAULT_WINDOW * grams / 4 / _FP32_MACS / (_GPUS / 2))
    offloaded = 2 * max(_SAVED_BYTES - plan.calibration_activation_bytes, 0) / _BUS_BYTES
    gradients = plan.statistics_rows // 3 * (3 * row + offloaded)

    admm_step = sum(each.size * (2 * each.inputs / _BF16_MACS + _ELEMENTWISE_SECONDS) for each in refitted)
    refits = (len(refitted) * _EIGH_SECONDS + 2 * _ADMM_STEPS * admm_step) / _GPUS
    # A backward pass goes half way on average, and the gradients of one block are summed.
    trainers = min(plan.most_trainers, _GPUS // 2)
    block_bytes = 4 * plan.training_bytes / TRAINING_BYTES_PER_WEIGHT
    step = 3 * row * plan.gradient_batch_size / trainers + 2 * block_bytes / _NVLINK_BYTES
    return {
        "hash, open, check and hand over": replace(host["hash"], core=_LARGEST_SHARD * host["hash"].core)
        + host["open"]
        + 2 * host["count"]
        + host["hand over"]
        + 5 * transfer,
        "score the dense model, and calibrate": 2 * transfer
        + on_members(grams / _COST.model_bytes, host["write"])
        + Seconds(gpus=half * row + max(inputs, gradients)),
        "sort the weights for the rules and the guesses": 2 * host["sort"],
        "search": on_members(_WHOLE_CANDIDATES + _GPUS, 3 * transfer + host["copy"])
        + Seconds(gpus=(plan.generations + 5) * plan.probe_rows * row),
        "refit two checkpoints": on_members(2, 2 * transfer + host["write"]) + Seconds(gpus=refits),
        "distil and test them": 5 * transfer
        + host["copy"]
        + host["write"]
        + Seconds(gpus=plan.distill_steps * step + 4 * half * row),
        "pack, write model/, and read both back": host["pack"] + host["folder"],
        "reload, score and time": 3 * host["unpack"] + 4 * transfer + Seconds(gpus=2 * half * row),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    plan = planned()
    with isolated(), tempfile.TemporaryDirectory() as folder:
        rows = stages(host_seconds(Path(folder)), plan)
    total = rows["all"] = sum(rows.values(), Seconds())
    cells = [[name, *(f"{each:.0f}" for each in vars(seconds).values())] for name, seconds in rows.items()]
    print(markdown_table(["seconds", "one core", "one GPU's bus", "spread over the host", "on the GPUs"], cells))
    seconds = sum(vars(total).values())
    print(f"\nOf {seconds / 60:.1f} minutes, {total.core / seconds:.0%} are on one core, ", end="")
    print(f"and {(total.core + total.bus) / seconds:.0%} on one core or one bus.")
    blocks = math.ceil(TRAINING_BYTES_PER_WEIGHT * sum(each.size for each in _WEIGHTS) / plan.training_bytes)
    print(f"{plan.generations} generations, and {plan.distill_steps} steps of distillation in {blocks} blocks.")
    print(f"Expected peak on a GPU: {(plan.expected_peak_bytes or 0) / 1e9:.0f} GB.")
    print(f"Too wide to refit: {sum(each.size for each in _WEIGHTS if not gram_bytes(each)) / _PARAMETERS:.0%}.")


if __name__ == "__main__":
    main()
