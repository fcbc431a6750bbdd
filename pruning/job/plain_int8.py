"""Plain int8 beside a result for torch: its size always, and its score where that takes only seconds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from evoprune.pruning.compression.member import Member
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.weight_files import PlainInt8Weights, dense_bytes
from evoprune.pruning.job.preparation import PreparedJob
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import describe, is_out_of_memory
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.comparison import Compared, folder_bytes

# About two seconds to write and open the file, and four for the held-out data at 50 billion MACs a second on a CPU.
_MOST_MODEL_BYTES, _MOST_MACS, _MOST_MACS_ON_A_GPU = 256 << 20, 2e11, 2e13
_TOO_LARGE = "with this model and data that would hold the job up. A job with bits: 8 or runtime: onnx scores it"
_STEP_BYTES = 4


def is_rival(job: PreparedJob) -> bool:
    """A job that is after fewer bits or bytes competes with plain int8, so there it is scored and timed in full."""
    return bool(job.compression.quantization or job.compression.coded_size)


def is_scored(job: PreparedJob) -> bool:
    most_macs = _MOST_MACS_ON_A_GPU if job.cost.hardware.gpu else _MOST_MACS
    is_quick = job.cost.macs * len(job.workload.splits["holdout"]) <= most_macs
    return is_rival(job) or (is_quick and job.cost.model_bytes <= _MOST_MODEL_BYTES)


class PlainInt8:
    def __init__(self, job: PreparedJob, pool: Pool[Member]) -> None:
        """Writes its file, if it is to be scored."""
        self._dense, self.folder = job.workload.dense, pool.scratch / "plain-int8"
        self._splits: list[Split] = []
        if is_scored(job) and job.spec.runtime == "torch":
            self._splits = ["holdout", *(job.workload.reported_splits if is_rival(job) else ())]
            self.folder.mkdir()
            PlainInt8Weights().write(CompressedModel(self._dense), self.folder)
        self._decodes = is_rival(job) or job.workload.decodes

    @property
    def calls(self) -> list[Callable[[Member], Scores | str]]:
        """To run side by side with those that score the result."""
        return [partial(_score, self.folder, split, self._decodes) for split in self._splits]

    def compared(self, answers: list[Scores | str], delivered: Path) -> Compared:
        """From the answers to its calls."""
        if not self._splits:
            return Compared(dense_bytes(self._dense, delivered) - self._saved_bytes(), {}, _TOO_LARGE)
        scores = {split: each for split, each in zip(self._splits, answers, strict=True) if isinstance(each, Scores)}
        if fault := next((each for each in answers if isinstance(each, str)), None):
            return Compared(folder_bytes(self.folder), {}, f"the model failed with such weights ({fault})")
        return Compared(folder_bytes(self.folder), scores)

    def _saved_bytes(self) -> int:
        tensors = (self._dense.state[names[0]] for names in self._dense.tied)
        matrices = [each for each in tensors if each.dim() >= 2 and each.is_floating_point() and each.numel()]
        return sum(each.nbytes - each.numel() - _STEP_BYTES * len(each) for each in matrices)


def _score(folder: Path, split: Split, decode: bool, member: Member) -> Scores | str:
    """Or why it has none. A comparison must not cost the user the result."""
    try:
        with member.visited_by(PlainInt8Weights().load(member.workload.dense, folder)) as runner:
            return score(runner, member.teacher, split, decode=decode)
    except Exception as error:  # The model's own code raises many kinds.
        if is_out_of_memory(error):
            raise
        return describe(error)
