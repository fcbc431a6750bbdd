"""Running a model so that its channels are followed: operations.py has the single steps, and calls.py whole calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from evoprune.pruning.compression.channels.calls import Calls
from evoprune.pruning.compression.channels.labels import (
    Sought,
)
from evoprune.pruning.compression.channels.operations import Operations
from evoprune.pruning.models.modes import in_training, training_batch
from evoprune.pruning.models.outputs import ModelInput, call, find_other_outputs, main_output, named_outputs


class Tracer(Operations):
    def trace(self, parts: Iterable[ModelInput]) -> None:
        for x in parts:
            with self._following_modules(), Calls(self), self:
                returned = call(self._model, x)
            if (self.equally_wide or self.labels.sought is Sought.SPANNED) and not self._model.training:
                self.workings |= workings(self._model, x, returned)
            for name, output in named_outputs(returned).items():
                if name not in self.workings:
                    self.freeze(output, "they are outputs of the model")

    def trace_training(self, parts: Iterable[ModelInput]) -> None:
        """Add the couplings that exist only in training mode, such as those of an auxiliary head.

        Such layers are cut along with the others. They do not count as producers or consumers, since calibration
        never runs them and the predictions do not depend on them.
        """
        in_eval = self.producers, self.consumers, self.readers
        self.producers, self.consumers, self.readers = {}, {}, defaultdict(set)
        known = len(self.labels.frozen)
        for x in parts:
            # Some models train only when given labels. The layers that they do not reach then count as unused.
            with suppress(Exception), in_training(self._model):
                self.trace([training_batch(x)])
        self.producers, self.consumers, self.readers = in_eval
        self.labels.frozen[known:] = [(each, f"in training mode {why}") for each, why in self.labels.frozen[known:]]

    @contextmanager
    def _following_modules(self) -> Iterator[None]:
        """Keep the paths of the modules that are running, the innermost last."""

        def leave(*_: Any) -> None:
            self._running.pop()

        with ExitStack() as hooks:
            for path, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = partial(lambda path, *_: self._running.append(path), path)
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield


def workings(model: nn.Module, x: ModelInput, returned: Any) -> set[str]:
    """The names of the outputs that only go back into the model, as a recurrent state does, and so may be narrower."""
    outputs, main = named_outputs(returned), main_output(returned)
    further = {name for name, output in outputs.items() if output is not main}
    return further - find_other_outputs(model, x).keys() if further else further
