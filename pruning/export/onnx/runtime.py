"""An ONNX file in onnxruntime, dressed as a module so that it can be scored like one."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from evoprune.pruning.spec.optional import require

ONNX_MODULES = "onnx", "onnxscript", "onnxruntime"


def onnx_module(name: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at the import.
    return require(name, "onnx", "export: onnx")


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters and the quantiser print, log and warn about their own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def tensors_in(arguments: Any) -> list[Tensor]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]


def input_names(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """One for each tensor: the keyword or key that the model takes it by, or else `input`, `input_1` and so on."""
    named = args[0] if len(args) == 1 and isinstance(args[0], dict) else {} if args else kwargs
    names = [name for name, value in named.items() if isinstance(value, Tensor)]
    return names or [f"input_{index}" if index else "input" for index in range(len(tensors_in((args, kwargs))))]


def feeds(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    values = (each.float() if each.is_floating_point() else each for each in tensors_in((args, kwargs)))
    return {name: each.cpu().numpy() for name, each in zip(input_names(args, kwargs), values, strict=True)}


class OnnxModel(nn.Module):
    """It runs on the CPU, and takes what `like` takes."""

    def __init__(self, path: Path, like: nn.Module, threads: int = 1) -> None:
        super().__init__()
        runtime = onnx_module("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next one timed.
        self._session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self.init_hidden = getattr(like, "init_hidden", lambda _: None)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        given = feeds(args, kwargs)
        (output,) = self._session.run(["output"], {each.name: given[each.name] for each in self._session.get_inputs()})
        return torch.from_numpy(output).to(tensors_in((args, kwargs))[0].device)
