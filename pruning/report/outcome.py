"""What a finished job knows, from which its report is written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.data.labels import ClassMap
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.runtime.clock import Clock
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.search.context import SearchResult
from evoprune.pruning.search.rounds import Round
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.training.checkpoints import Checkpoint
from evoprune.pruning.verification.held_out import Trial

PLAIN_INT8 = "plain-int8"  # the origin of a result that is onnxruntime's own quantisation of the dense model


@dataclass(frozen=True)
class ModelFacts:
    parameters: list[str]  # every parameter's name, tied ones once
    dense_size: dict[str, float]  # its `parameters`, `nonzero` ones, and `macs` per example
    classes: ClassMap | None
    transformers_class: str | None


@dataclass(frozen=True)
class Searched:
    found: SearchResult  # on the dense model
    generations: int  # this and the following: over all rounds
    evaluations: int
    seconds: float
    rounds: list[Round] = field(default_factory=list)
    epochs: float = 0.0


@dataclass(frozen=True)
class Recovered:
    before: Scores  # on the search data, of the result's recipe cut from the dense model and only refitted
    rounds: int  # this and the next: on the way to the result
    steps: int


@dataclass(frozen=True)
class Selection:
    origin: str  # whose rates the ladder scales: the search's, or the best rule's if those proved better
    chosen: Trial | None  # None if nothing could be pruned within budget
    rule: Trial | None  # the best fixed rule at the chosen cost
    frontier: list[Checkpoint]
    trials: list[Trial]
    built: int  # checkpoints
    epochs: float  # for which those were retrained
    recovered: Recovered | None = None


@dataclass(frozen=True)
class Delivery:
    model: CompressedModel
    dense: dict[Split, Scores]
    pruned: dict[Split, Scores]  # of the file that is served: the packed one, or model.onnx
    latency: dict[str, Any]
    time_shares: dict[str, dict[str, float]]  # by weight, for "dense" and "pruned"; empty where shapes stay
    opens_with_transformers: bool
    opens_narrow: bool  # as against with zeros in place of what was removed
    onnx: dict[str, Any] | None = None
    comparison: dict[str, Any] | None = None
    file_bytes: dict[Path, int] = field(default_factory=dict)  # under minimize: bytes, of each checkpoint when packed


@dataclass(frozen=True)
class Outcome:
    spec: JobSpec
    settled: dict[str, Any]  # the spec's fields whose defaults follow from the model and the data
    hashes: dict[str, str]
    fingerprint: str
    workload: Workload
    compression: Compression
    facts: ModelFacts
    searched: Searched
    selection: Selection
    delivery: Delivery
    devices: list[str]
    usage: dict[str, Any]
    clock: Clock
    warnings: list[str]
    history: list[dict[str, Any]]
