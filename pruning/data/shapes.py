"""Finding the one reading of the inputs that the model accepts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from evoprune.pruning.data.arrays import MAPPED_FROM_BYTES, MASK, MemmapCollator, NamedInputCollator
from evoprune.pruning.data.examples import Collator, Examples
from evoprune.pruning.data.images import ImageCollator
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.spec.errors import SpecError, describe

AS_GIVEN = "as given"


class _OutputShapeError(ValueError):
    pass


def _arrangements(x: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    ways: dict[str, Callable[[Tensor], Tensor]] = {"with a channel axis added": lambda x: x.unsqueeze(1)}
    if x.dim() > 2:
        ways["with its last axis as channels"] = lambda x: x.movedim(-1, 1)
    # With two axes beside a channel axis, flattening would have to guess their order.
    if x.dim() == 3 or (x.dim() == 4 and 1 in (x.shape[1], x.shape[3])):
        ways["flattened"] = lambda x: x.flatten(1)
    return ways


@dataclass(frozen=True)
class AdaptedInputs:
    examples: Examples
    sample: Tensor  # the model's output for a few rows
    notes: list[str]


def adapt_inputs(model: nn.Module, examples: Examples, keywords: bool) -> AdaptedInputs:
    """Convert the inputs so that they run through the model. No output is scored here.

    `keywords` says that it is a Hugging Face model.
    """
    if keywords and type(examples.collator) is Collator and not examples.x.is_floating_point():
        examples = _with_mask(model, examples)
    if type(examples.collator) is Collator:
        return _fit_array(model, examples)
    readings, collator = [examples], examples.collator
    if isinstance(collator, ImageCollator):
        readings.append(replace(examples, collator=replace(collator, flat=True)))
    elif isinstance(collator, NamedInputCollator) and not keywords:
        readings = [replace(examples, collator=collator.calling(as_keywords)) for as_keywords in (True, False)]
    errors = []
    for reading in readings:
        try:
            sample = _first_outputs(model, reading)
        except SpecError:
            raise
        except Exception as error:
            errors.append(describe(error))
        else:
            return _unpadded(model, AdaptedInputs(reading, sample, []), keywords)
    advice = (
        "Check image_size"
        if isinstance(collator, ImageCollator)
        else "Check that it is of the kind that the model takes"
    )
    raise SpecError(
        f"{examples.source}: on its first row the model raised {' or '.join(dict.fromkeys(errors))}. {advice}."
    )


def _first_outputs(model: nn.Module, examples: Examples) -> Tensor:
    """For the first row, twice over, since a single one would trip models that squeeze."""
    return forward(model, examples.collator.batch(examples, torch.zeros(2, dtype=torch.long)).x)


def _with_mask(model: nn.Module, examples: Examples) -> Examples:
    """Token ids alone: the padding is told by its id."""
    x, pad = examples.x.long(), getattr(model.config, "pad_token_id", None)
    if x.dim() != 2 or pad is None or model.can_generate():  # type: ignore[operator]
        return examples
    return replace(
        examples, x=torch.arange(len(x)), collator=NamedInputCollator({"input_ids": x, MASK: (x != pad).long()})
    )


def _unpadded(model: nn.Module, fitted: AdaptedInputs, surely: bool) -> AdaptedInputs:
    """Without padding, if there is a mask to tell it by and the model gives the same outputs without."""
    collator = fitted.examples.collator
    if not isinstance(collator, NamedInputCollator) or MASK not in collator.arrays or collator.lengths is not None:
        return fitted
    examples = collator.unpadded(fitted.examples)
    if not surely:
        row = [int((collator.arrays[MASK] != 0).sum(1).argmin())]
        try:
            torch.testing.assert_close(
                *(_first_outputs(model, each.take(row)) for each in (examples, fitted.examples)), atol=1e-3, rtol=1e-2
            )
        except (AssertionError, RuntimeError, ValueError, IndexError):
            return fitted
    return AdaptedInputs(examples, _first_outputs(model, examples), [])


def _fit_array(model: nn.Module, examples: Examples) -> AdaptedInputs:
    """Exactly one reading of the axes and the dtype must fit."""
    x, source = examples.x, examples.source
    # Two batch sizes: with one, an unbatched reading or a hard-coded view can fit by accident.
    trials = [x[torch.arange(rows) % len(x)] for rows in (2, 5)]
    dtypes = _dtypes(model, x)
    failure: Exception | None = None
    for ways in ({AS_GIVEN: lambda x: x}, _arrangements(x)):
        fitting = {}
        for way, arrange in ways.items():
            for dtype in dtypes:
                try:
                    fitting[way] = dtype, [_run(model, arrange(trial).to(dtype)) for trial in trials][-1]
                    break
                except Exception as error:
                    failure = failure or error
        if len({ways[way](trials[0]).shape for way in fitting}) > 1:
            shapes = " and ".join(f"{way} ({_shape(ways[way](trials[0]))})" for way in fitting)
            raise SpecError(f"{source}: x is {list(x.shape)}, which fits the model both {shapes}. Reshape it to one.")
        for way, (dtype, sample) in fitting.items():
            convert = partial(_converted, way, dtype)
            if x.numel() * dtype.itemsize < MAPPED_FROM_BYTES:
                _check_ids(model, fitted := replace(examples, x=convert(x)))
            else:
                fitted = replace(examples, x=torch.arange(len(x)), collator=MemmapCollator(x, convert))
            notes = (
                [] if way == AS_GIVEN else [f"{source}: x {list(x.shape)} was read {way}: {_shape(convert(x[:1]))}."]
            )
            if x.dtype == torch.uint8 and dtype.is_floating_point:
                notes.append(f"{source}: x is uint8 and was not rescaled. If the model expects 0 to 1, divide by 255.")
            return AdaptedInputs(fitted, sample, notes)
    assert failure is not None
    _check_ids(model, examples)
    if isinstance(failure, _OutputShapeError):
        raise SpecError(
            f"{source}: the model's output must have one row per example, but {failure}. Check the shape of x, "
            f"{list(x.shape)}, and return next-token scores as [n, time, vocabulary]."
        )
    raise SpecError(
        f"{source}: x has the shape {list(x.shape)}, which the model does not accept{_expectation(model)}. "
        f"It raised {describe(failure)}. Give x as the model's forward takes it, one example per row."
    ) from failure


def _converted(way: str, dtype: torch.dtype, x: Tensor) -> Tensor:
    return (x if way == AS_GIVEN else _arrangements(x)[way](x)).to(dtype).contiguous()


def _shape(x: Tensor) -> str:
    return f"[{', '.join(['n', *map(str, x.shape[1:])])}]"


def _dtypes(model: nn.Module, x: Tensor) -> list[torch.dtype]:
    real = torch.float64 if any(p.dtype == torch.float64 for p in model.parameters()) else torch.float32
    if not x.is_floating_point():
        return list(dict.fromkeys([torch.long, real, x.dtype]))
    embeds = any(isinstance(module, nn.Embedding) for module in model.modules())
    return [real, torch.long] if embeds and torch.equal(x, x.round()) else [real]


def _run(model: nn.Module, x: Tensor) -> Tensor:
    output = forward(model, x.contiguous())
    if output.dim() == 0 or len(output) != len(x):
        raise _OutputShapeError(f"for an input of {list(x.shape)} it returns {list(output.shape)}")
    return output


def _check_ids(model: nn.Module, examples: Examples) -> None:
    """Try the rows with the lowest and highest id now: on a GPU a bad one would only trip an assertion."""
    if examples.x.is_floating_point():
        return
    x = examples.x.long()
    rows = x.reshape(len(x), -1)
    try:
        forward(model, x[torch.stack([rows.amin(1).argmin(), rows.amax(1).argmax()])])
    except IndexError:
        sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
        if sizes:
            raise SpecError(
                f"{examples.source}: x holds ids from {int(x.min())} to {int(x.max())}, out of range for the model's "
                f"embedding of {sizes[0]} rows. Encode it with the model's vocabulary."
            ) from None
    except Exception:  # Any other fault is named by the caller, or means that the model takes another integer type.
        return


def _expectation(model: nn.Module) -> str:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            return f" (its first layer '{name}' takes [n, {module.in_features}])"
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            axes = ", ".join(("depth", "height", "width")[-len(module.kernel_size) :])
            return f" (its first layer '{name}' takes [n, {module.in_channels}, {axes}])"
        if isinstance(module, nn.Embedding | nn.RNNBase):
            break
    return ""
