"""Running an ONNX file in onnxruntime, as a module that is called like the dense model."""

import copy
import os
from collections.abc import Callable
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.outputs import (
    ModelInput,
    arguments_for,
    main_output,
)
from evoprune.pruning.models.tensors import tensors_in
from evoprune.pruning.spec.errors import require

ONNX_MODULES = "onnx", "onnxscript", "onnxruntime"
MAIN_OUTPUT = "output"  # The others are `output.NAME`, with the names that `named_outputs` gives.


def onnx_module(name: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at the import.
    return require(name, "onnx", "ONNX")


def open_session(graph: str | bytes, threads: int, profile_prefix: Path | None = None) -> Any:
    """With all of onnxruntime's graph optimisations, which are its default."""
    runtime = onnx_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4  # fatal errors only
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next one timed.
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
    return runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class OnnxModel(nn.Module):
    """An ONNX file that is called like the dense model. It computes on the CPU, wherever its inputs are."""

    def __init__(self, path: Path, dense: DenseModel, threads: int) -> None:
        super().__init__()
        self._session = open_session(str(path), threads)
        self._source = dense.source
        self.eval()

    def feeds(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Without the inputs that the exporter dropped as unused."""
        given = dict(zip(input_names(args, kwargs), tensors_in((args, kwargs)), strict=True))
        tensors = {each.name: given[each.name].detach().cpu() for each in self._session.get_inputs()}
        return {name: (each.float() if each.is_floating_point() else each).numpy() for name, each in tensors.items()}

    def bare_call(self, x: ModelInput) -> Callable[[], Any]:
        """onnxruntime's own call for that batch, as a server would make it."""
        return partial(self._session.run, None, self.feeds(*arguments_for(self, x)))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The main output, or a structure in which `main_output` and `named_outputs` find what they did before."""
        device = tensors_in((args, kwargs))[0].device
        main, *rest = (torch.from_numpy(each).to(device) for each in self._session.run(None, self.feeds(args, kwargs)))
        names = [each.name.removeprefix(f"{MAIN_OUTPUT}.") for each in self._session.get_outputs()[1:]]
        others = dict(zip(names, rest, strict=True))
        if not others:
            return main
        # A pair stays one, since the second of a recurrent model's pair is passed back in as its state.
        if names == ["1"]:
            return main, others["1"]
        if all(name.startswith("1.") for name in names):
            return main, {name.removeprefix("1."): each for name, each in others.items()}
        return {"logits": main} | others

    @cached_property
    def _architecture(self) -> Any:
        """For what the graph does not hold: a first state, a config, the rules of decoding. It is never run."""
        return self._source.build()

    @property
    def config(self) -> Any:
        return self._architecture.config

    def init_hidden(self, rows: int) -> Any:
        """The dense model's, cut to the widths that the graph takes."""
        state = getattr(self._architecture, "init_hidden", lambda _: None)(rows)
        widths = [each.shape[-1] if each.shape else None for each in self._session.get_inputs()]
        last = iter(widths[len(widths) - len(tensors_in(state)) :])

        def cut(tensor: Tensor) -> Tensor:
            width = next(last, None)
            return tensor[..., :width].contiguous() if isinstance(width, int) else tensor

        return tree_map_only(Tensor, cut, state)

    def generate(self, source: Tensor, **options: Any) -> Tensor:
        """A Hugging Face seq2seq model's own decoding, with the graph for its forward pass. The graph has no cache."""
        outputs = require("transformers.modeling_outputs", "hf", "A Hugging Face model")
        model, device, source = copy.copy(self._architecture), source.device, source.cpu()

        @wraps(model.forward)  # transformers reads its signature.
        def forward(decoder_input_ids: Tensor, **_: Any) -> Any:
            logits = main_output(self(input_ids=source, decoder_input_ids=decoder_input_ids))
            return outputs.Seq2SeqLMOutput(logits=logits)

        model.forward = forward
        unread = outputs.BaseModelOutput(torch.zeros(*source.shape, 1))  # so that the torch encoder is not run
        options = tree_map_only(Tensor, Tensor.cpu, options) | {"use_cache": False, "encoder_outputs": unread}
        return model.generate(source, **options).to(device)


def input_names(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """One for each tensor: the keyword or key that the model takes it by, or else `input`, `input_1` and so on."""
    if not args or (len(args) == 1 and isinstance(args[0], dict)):
        return [name for name, value in (args[0] if args else kwargs).items() if isinstance(value, Tensor)]
    return [f"input_{index}" if index else "input" for index in range(len(tensors_in((args, kwargs))))]
