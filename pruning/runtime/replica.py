"""One device's copy of a job: its batches, the dense model (the teacher) and the model that is changed (the student).

A replica lives for the whole job, and nothing that it returns depends on what it did before. The device holds only
the two models and what is being computed. Every cache is on the host.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from evoprune.pruning.runtime.batching import DeviceData
from evoprune.pruning.runtime.placement import HOST
from evoprune.pruning.runtime.plan import TRAINING_BYTES_PER_WEIGHT
from evoprune.pruning.runtime.pool import Worker
from evoprune.pruning.runtime.runners import Runner, Student, Teacher
from evoprune.pruning.runtime.workload import Workload

_SMALLER_BATCHES = "Memory ran out, so batches were made smaller. The same seed may give another answer."
_SMALLER_BLOCKS = "Memory ran out, so fewer layers were trained at a time. The same seed may give another answer."
_TIMED_OFFLOADED = "The model does not fit the device, so the times in the report are mostly those of the bus."
_OFFLOADED = "Memory ran out, so the {} was kept on the host and brought over a layer at a time, which is slower."


@dataclass(frozen=True)
class Replica:
    worker: Worker
    workload: Workload
    data: DeviceData
    teacher: Teacher
    student: Student

    def make_room(self) -> bool:
        """After memory has run out: shrink the batches, or else offload a model. False if nothing is left to try."""
        was_training, self.student.is_training = self.student.is_training, False
        self.teacher.forget()
        self.student.vacate()
        if self._train_less_at_once() if was_training else self.data.shrink():
            self.worker.warnings.append(_SMALLER_BLOCKS if was_training else _SMALLER_BATCHES)
            return True
        for runner, name in ((self.teacher, "dense model"), (self.student, "pruned model")):
            if runner.is_resident and self.worker.device != HOST:
                runner.is_resident = False
                runner.vacate()
                self.data.restore()  # Large batches make up for the slow passes, if they fit now.
                self.worker.warnings.append(_OFFLOADED.format(name))
                return True
        return False

    def close(self) -> None:
        for runner in (self.teacher, self.student):
            runner.placement.discard()

    def note_smaller_batches(self) -> None:
        self.worker.warnings.append(_SMALLER_BATCHES)

    def _train_less_at_once(self) -> bool:
        """Training has tried single rows by itself."""
        student = self.student
        sizes = [TRAINING_BYTES_PER_WEIGHT * each.numel() for each in student.model.parameters()]
        before = min(student.training_bytes, sum(sizes))
        student.training_bytes, student.activation_bytes = before // 3, student.activation_bytes // 8
        return before > max(sizes)

    @contextmanager
    def visited_by(self, model: nn.Module) -> Iterator[Runner]:
        """A model of the host, such as one that was loaded from a file, takes the student's place on the device."""
        self.student.vacate()
        visitor = Runner(model, self.data, is_resident=self.student.is_resident)
        try:
            yield visitor
        finally:
            visitor.placement.discard()

    @contextmanager
    def timing(self, runner: Runner, must_be_whole: bool = False) -> Iterator[nn.Module]:
        """Its model, as the only one on the device. It is whole there, unless not even one model has fitted."""
        for other in (self.teacher, self.student):
            if other is not runner:
                other.vacate()
        if must_be_whole or self.student.is_resident:
            runner.placement.move_in()
        else:
            self.worker.warnings.append(_TIMED_OFFLOADED)
        try:
            yield runner.model
        finally:
            if not runner.is_resident:
                runner.vacate()
