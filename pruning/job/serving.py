"""`runtime: onnx`: writing each tested checkpoint as the file that would be served, and delivering that very file."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from evoprune.pruning.compression.base import Recipe, Refit
from evoprune.pruning.compression.member import Member
from evoprune.pruning.export.artifacts import ONNX
from evoprune.pruning.export.base import CompressedModel, NotExportableError, compressed_model
from evoprune.pruning.export.onnx import TUNED_WAYS, Onnx
from evoprune.pruning.export.onnx_int8 import OnnxInt8
from evoprune.pruning.export.onnx_timing import time_in_onnx
from evoprune.pruning.export.served import ServedOnnx
from evoprune.pruning.job.onnx_export import calibration_batches, write_dense_onnx, write_int8
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.report.outcome import PLAIN_INT8, Delivery, Selection
from evoprune.pruning.runtime.memory import write_tensors
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.timing import latency_batch
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.limits import SECONDS_EACH
from evoprune.pruning.spec.errors import JobError, SpecError, describe, is_out_of_memory
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.budgets import ESTIMATE
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.training.checkpoints import Checkpoint, open_checkpoint
from evoprune.pruning.verification.comparison import Compared, comparison, folder_bytes
from evoprune.pruning.verification.files import OnnxFile, latency_figures, score_graph, time_graphs
from evoprune.pruning.verification.held_out import HeldOutTest, Trial

_TIMED_PASSES = 4  # of the checkpoints that passed, the fastest by the table
_SLOWER = 1.05  # by which int8 must lose to float, or a result to the dense model, to be given up
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Written:
    file: OnnxFile
    int8_layers: list[str]
    in_float: OnnxFile | None = None  # the same weights, where they may yet prove faster so


class OnnxServing:
    def __init__(self, spec: JobSpec, pool: Pool[Member]) -> None:
        """Writes the dense model, so that one which cannot be served costs no search."""
        self._spec, self._pool = spec, pool
        self._dense = write_dense_onnx(pool, "runtime")["dense"]
        calls: list[Callable[[Member], Any]] = [_write_tuned, partial(_fault_in_scoring, self._dense)]
        found, fault = pool.run(calls)
        if fault:
            raise SpecError(
                f"the model cannot be scored in onnxruntime ({fault}). Give runtime: torch.", field="runtime"
            )
        if isinstance(found, str):
            raise SpecError(
                f"onnxruntime cannot serve this model ({found}). Try bits: 32, or runtime: torch.", field="runtime"
            )
        self._format, self._tuned = found
        self._unchanged = _Written(self._tuned.in_float or self._tuned.file, [])  # the dense model's tuned float graph
        self._written: dict[Path, _Written] = {}  # by checkpoint
        self._scores: dict[tuple[Path, Split], Scores] = {}  # by folder
        self._plain: OnnxFile | str | None = None

    def latency_table(self) -> dict[str, Any]:
        return self._pool.run([partial(time_in_onnx, self._unchanged.file.folder, self._tuned.file.folder)])[0]

    @property
    def measure_ms(self) -> "partial[float]":
        return partial(_candidate_ms, self._format)

    def dense_scores(self) -> Scores:
        return self._scored([(self._dense, "holdout")])[0]

    def scores(self, checkpoints: list[Checkpoint]) -> list[Scores]:
        """One that cannot be written has no numbers for scores, and so misses any budget."""
        new = [each for each in checkpoints if each.path not in self._written]
        calls = [partial(_write_checkpoint, self._format, each.path) for each in new]
        for checkpoint, written in zip(new, self._pool.run(calls), strict=True):
            if not isinstance(written, str):
                self._written[checkpoint.path] = self._faster_precision(written)
            elif self._spec.budget and not self._spec.rates:
                self._pool.warnings.append(
                    f"A checkpoint could not be written as ONNX ({written}), and was passed over."
                )
            else:
                raise _unwritable(written)
        files = {each.path: self._written[each.path].file for each in checkpoints if each.path in self._written}
        dense, *scores = self._scored([(file, "holdout") for file in (self._dense, *files.values())])
        found = dict(zip(files, scores, strict=True))
        missing = Scores({name: np.full_like(each, np.nan, float) for name, each in dense.sums.items()}, dense.counts)
        return [found.get(each.path, missing) for each in checkpoints]

    def fastest(self, context: SearchContext, selection: Selection, held_out: HeldOutTest) -> Selection:
        """The table only orders the tests. Of the files that passed, and plain int8 if it does, the clock chooses."""
        spec = self._spec
        if spec.minimized != "latency" or not spec.budget or spec.rates:
            return selection
        passed = sorted((each for each in held_out.trials if each.spent <= 1), key=lambda each: each.cost)
        trials = [*passed[:_TIMED_PASSES], *self._plain_if_it_holds(context, held_out)]
        if not trials:
            return selection
        files = {str(place): self._written[each.checkpoint.path].file for place, each in enumerate(trials)}
        *taken_ms, dense_ms = np.median(list(self._timed(files | {"dense": self._unchanged.file}).values()), axis=1)
        chosen = trials[int(np.argmin(taken_ms))]
        if min(taken_ms) > _SLOWER * dense_ms and len(spec.bit_options) != 1:  # Fixed bits are the user's to want.
            return replace(selection, chosen=None)
        if any(chosen is each for each in passed):
            return replace(selection, chosen=chosen)
        frontier, tested = [chosen.checkpoint, *selection.frontier], [*selection.trials, chosen]
        return replace(selection, origin=PLAIN_INT8, chosen=chosen, frontier=frontier, trials=tested)

    def deliver(self, chosen: Trial | None, delivery: Delivery, held_out: HeldOutTest, folder: Path) -> Delivery:
        """The delivery with model.onnx, and with that file's figures in place of the packed one's."""
        written = self._written[chosen.checkpoint.path] if chosen else self._unchanged
        shutil.copytree(written.file.folder, folder, dirs_exist_ok=True)
        files = {"dense": self._dense, "pruned": written.file}
        if plain := self._plain_int8():
            files["plain_int8"] = plain
        scores = {}
        for name, file in files.items():
            splits = list(delivery.dense) if name == "plain_int8" else [*delivery.pruned]
            scores[name] = dict(zip(splits, self._scored([(file, split) for split in splits]), strict=True))
        (latency,) = self._pool.run([partial(_latency, files, chosen is not None)])
        rows = {name: Compared(folder_bytes(file.folder), scores[name]) for name, file in files.items()}
        compared = comparison(rows, latency, held_out.check)
        compared["pruned"]["int8_layers"] = written.int8_layers
        return replace(delivery, dense=scores["dense"], pruned=scores["pruned"], latency=latency, comparison=compared)

    def _faster_precision(self, written: _Written) -> _Written:
        """The table knows single layers, and in a whole graph int8 may lose what it gained there."""
        if written.in_float is None:
            return written
        if len(self._spec.bit_options) > 1 and self._spec.minimized == "latency":
            timings = self._timed({"int8": written.file, "float": written.in_float})
            if np.median(np.divide(timings["int8"], timings["float"])) > _SLOWER:
                return _Written(written.in_float, [])
        shutil.rmtree(written.in_float.folder)
        return replace(written, in_float=None)

    def _plain_int8(self) -> OnnxFile | None:
        if self._plain is None:
            folder = self._pool.scratch / PLAIN_INT8
            (written,) = self._pool.run([partial(write_int8, self._dense.folder, folder, ONNX)])
            self._plain = written if isinstance(written, str) else OnnxFile(written, folder)
            if isinstance(written, str):
                self._pool.warnings.append(f"The comparison lacks plain int8: it could not be written ({written}).")
        return None if isinstance(self._plain, str) else self._plain

    def _plain_if_it_holds(self, context: SearchContext, held_out: HeldOutTest) -> list[Trial]:
        """It is a second chance beside the ordered tests, so the search data must agree."""
        spec, space, quantization = self._spec, context.space, context.space.compression.quantization
        is_allowed = 8 in spec.bit_options and not (spec.include or spec.exclude)
        plain = self._plain_int8() if is_allowed else None
        if plain is None or quantization is None:
            return []
        wanted: list[tuple[OnnxFile, Split]] = [(plain, "holdout"), (plain, "search"), (self._dense, "search")]
        holdout, search, dense_search = self._scored(wanted)
        on_search = replace(held_out.check, dense=dense_search, confidence=ESTIMATE)
        spent = max(held_out.check.spent(holdout), on_search.spent(search))
        if spent > 1:
            return []
        recipe, path = space.recipe(space.with_bits(space.high, 8)), self._pool.scratch / f"{PLAIN_INT8}.safetensors"
        write_tensors(quantization.stated(space.compression.bits(recipe.options)), path)
        (checkpoint,) = self._pool.run([partial(open_checkpoint, recipe, path)])
        is_static = isinstance(plain.format, OnnxInt8) and plain.format.static  # Otherwise convolutions stay float.
        self._written[path] = _Written(plain, [e.name for e in quantization.weights if is_static or len(e.shape) == 2])
        return [Trial(replace(checkpoint, search=search), holdout, spent, recipe.cost)]

    def _scored(self, wanted: list[tuple[OnnxFile, Split]]) -> list[Scores]:
        new = {(file.folder, split): partial(score_graph, self._dense, file, split) for file, split in wanted}
        new = {key: call for key, call in new.items() if key not in self._scores}
        self._scores |= zip(new, self._pool.run(list(new.values())), strict=True)
        return [self._scores[file.folder, split] for file, split in wanted]

    def _timed(self, files: dict[str, OnnxFile]) -> dict[str, list[float]]:
        return self._pool.run([partial(time_graphs, files, 0.4 * len(files))])[0]


def _fault_in_scoring(dense: OnnxFile, member: Member) -> str | None:
    """Such as decoding that needs more of the model than its `forward`."""
    try:
        score_graph(dense, dense, "probe", member)
    except Exception as error:  # onnxruntime and the model's own code raise many kinds.
        if is_out_of_memory(error):
            raise
        return describe(error)
    return None


def _write_tuned(member: Member) -> tuple[ServedOnnx, _Written] | str:
    """The dense model as a checkpoint would be served. Later ones try the exporter that worked here first."""
    workload, quantization = member.workload, member.compression.quantization
    exporter = Onnx(latency_batch(member.data).to(_CPU), workload.divergence.axes, TUNED_WAYS)
    folder = member.worker.scratch / "tuned"
    folder.mkdir(exist_ok=True)
    try:
        served = ServedOnnx(
            exporter.first_that_works(CompressedModel(workload.dense), folder), member.compression.layers
        )
        member.worker.warnings.extend(served.exporter.warnings)
        names = [weight.name for weight in quantization.weights] if quantization else []
        return served, _quantized(served, CompressedModel(workload.dense), names, folder, member)
    except NotExportableError as error:
        return str(error)


def _write_checkpoint(served: ServedOnnx, path: Path, member: Member) -> _Written | str:
    try:
        return _write(served, load_file(path), path.with_name(f"{path.stem}-onnx"), member)
    except NotExportableError as error:
        return str(error)


def _write(served: ServedOnnx, tensors: State, folder: Path, member: Member) -> _Written:
    model = compressed_model(member.workload.dense, member.compression, tensors)
    quantization = member.compression.quantization
    folder.mkdir(exist_ok=True)
    served.exporter.write(model, folder)
    names = list(quantization.bits_by_weight(quantization.measure(tensors))) if quantization else []
    return _quantized(served, model, names, folder, member)


def _quantized(served: ServedOnnx, model: CompressedModel, names: list[str], folder: Path, member: Member) -> _Written:
    """`folder` holds the float graph."""
    if not names:
        return _Written(OnnxFile(served, folder), [])
    int8_folder = folder.with_name(f"{folder.name}-int8")
    int8_folder.mkdir(exist_ok=True)
    found = replace(served, quantized=names, calibration=calibration_batches(member)).quantize(
        model, folder, int8_folder
    )
    return _Written(OnnxFile(served, int8_folder), found, in_float=OnnxFile(served, folder))


def _candidate_ms(served: ServedOnnx, path: Path | None, recipe: Recipe, member: Member) -> float:
    tensors = {name: each.cpu() for name, each in member.apply(member.sources.of(path), recipe, Refit()).items()}
    with tempfile.TemporaryDirectory(dir=member.worker.scratch) as scratch:
        try:
            written = _write(served, tensors, Path(scratch, "candidate"), member)
        except NotExportableError as error:
            raise _unwritable(str(error)) from error
        return float(np.median(time_graphs({"": written.file}, SECONDS_EACH, member)[""]))


def _unwritable(cause: str) -> JobError:
    return JobError(
        f"a pruned model could not be written as ONNX ({cause}). Try one structure alone, or bits: 32.", field="runtime"
    )


def _latency(files: dict[str, OnnxFile], changed: bool, member: Member) -> dict[str, Any]:
    return latency_figures(time_graphs(files, 3.0, member), changed, "onnx", member)
