"""Finding, by trial on a few rows, the layout and dtype in which the model accepts its inputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from evoprune.pruning.data.arrays import MAPPED_FROM_BYTES, TARGET_NAMES, Parameters
from evoprune.pruning.data.examples import MASK, Collator, Examples, MemmapCollator, NamedInputCollator
from evoprune.pruning.data.images import ImageCollator
from evoprune.pruning.models.outputs import ModelInput, call, forward, named_outputs
from evoprune.pruning.spec.errors import SpecError, describe

_AS_GIVEN, _CHANNEL_ADDED = "as given", "with a channel axis added"
_CHANNELS_LAST, _FLATTENED = "with its last axis as channels", "flattened"
_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    _AS_GIVEN: lambda x: x,
    _CHANNEL_ADDED: lambda x: x.unsqueeze(1),
    _CHANNELS_LAST: lambda x: x.movedim(-1, 1),
    _FLATTENED: lambda x: x.flatten(1),
}


class _OutputShapeError(ValueError):
    pass


def adapt_inputs(
    model: nn.Module, examples: Examples, hugging_face: bool, notes: list[str], keeps_padding: bool = False
) -> tuple[Examples, Tensor]:
    """The examples in a form that runs through the model, and its output for a few rows.

    The output is only for its shape, so held-out data may pass through here.
    """
    if hugging_face and type(examples.collator) is Collator and not examples.x.is_floating_point():
        examples = _with_attention_mask(model, examples)
    collator = examples.collator
    if type(collator) is Collator:
        return _adapt_array(model, examples, notes)
    candidates, advice = [examples], "Check that it is of the kind that the model takes"
    if isinstance(collator, ImageCollator):
        candidates.append(replace(examples, collator=replace(collator, flat=True)))
        advice = "Check image_size"
    elif isinstance(collator, NamedInputCollator) and not hugging_face:
        candidates.append(replace(examples, collator=replace(collator, as_keywords=False)))
    errors = []
    for candidate in candidates:
        try:
            _first_outputs(model, candidate)
            break
        except SpecError:
            raise
        except Exception as error:
            errors.append(describe(error))
    else:
        raised = " or ".join(dict.fromkeys(errors))
        raise SpecError(f"{examples.source}: on its first row the model raised {raised}. {advice}.")
    candidate = candidate if keeps_padding else _without_padding(model, candidate, hugging_face)
    return candidate, _first_outputs(model, candidate)


def _first_outputs(model: nn.Module, examples: Examples) -> Tensor:
    return forward(model, _first_rows(examples))


def _first_rows(examples: Examples) -> ModelInput:
    """The first row twice over, since a single one would trip models that squeeze."""
    return examples.collator.batch(examples, torch.zeros(2, dtype=torch.long)).x


def _with_attention_mask(model: nn.Module, examples: Examples) -> Examples:
    """For bare token ids. Not for a generating model, whose padding id is often also its end of text."""
    x, pad = examples.x.long(), getattr(model.config, "pad_token_id", None)
    if x.dim() != 2 or pad is None or model.can_generate():  # type: ignore[operator]
        return examples
    return NamedInputCollator({"input_ids": x, MASK: (x != pad).long()}).examples(examples.y, examples.source)


def _without_padding(model: nn.Module, examples: Examples, honours_mask: bool) -> Examples:
    """Cut the padding off, if a mask marks it and the model gives the shortest row the same outputs without it."""
    collator = examples.collator
    if not isinstance(collator, NamedInputCollator) or MASK not in collator.arrays or collator.lengths is not None:
        return examples
    unpadded = collator.unpadded(examples)
    if honours_mask:
        return unpadded
    shortest = [int((collator.arrays[MASK] != 0).sum(1).argmin())]
    try:
        short, long = (named_outputs(call(model, _first_rows(each.take(shortest)))) for each in (unpadded, examples))
        for name, output in short.items():
            whole = long[name]
            if examples.y is None and output.dim() > 1:  # No labels rely on the length of an output.
                whole = whole[:, : output.shape[1]]
            torch.testing.assert_close(output, whole, atol=1e-3, rtol=1e-2)
    except (AssertionError, RuntimeError, ValueError, IndexError):
        return examples
    return unpadded


def _adapt_array(model: nn.Module, examples: Examples, notes: list[str]) -> tuple[Examples, Tensor]:
    x, source = examples.x, examples.source
    layout, dtype, sample = _find_layout(model, examples)
    convert = partial(_convert, layout, dtype)
    if layout != _AS_GIVEN:
        notes.append(f"{source}: x {list(x.shape)} was read {layout}: {_shape(x, layout)}.")
    if x.dtype == torch.uint8 and dtype.is_floating_point:
        notes.append(f"{source}: x is uint8 and was not rescaled. If the model expects 0 to 1, divide by 255.")
    if x.numel() * dtype.itemsize >= MAPPED_FROM_BYTES:
        return replace(examples, x=torch.arange(len(x)), collator=MemmapCollator(x, convert)), sample
    examples = replace(examples, x=convert(x))
    _check_ids(model, examples)
    return examples, sample


def _find_layout(model: nn.Module, examples: Examples) -> tuple[str, torch.dtype, Tensor]:
    """The array as it is, or else the only other layout that fits; with its dtype and a sample of the output."""
    x, source = examples.x, examples.source
    others = [_CHANNEL_ADDED, _CHANNELS_LAST] if x.dim() > 2 else [_CHANNEL_ADDED]
    # With two axes beside a channel axis, flattening would have to guess their order.
    if x.dim() == 3 or (x.dim() == 4 and 1 in (x.shape[1], x.shape[3])):
        others.append(_FLATTENED)
    dtypes = _dtypes(model, x)
    fitting: dict[str, tuple[str, torch.dtype, Tensor]] = {}  # by shape, since two layouts may come to the same
    errors = []
    for layout in (_AS_GIVEN, *others):
        for dtype in dtypes:
            try:
                fitting.setdefault(_shape(x, layout), (layout, dtype, _try(model, x, layout, dtype)))
                break
            except Exception as error:
                errors.append(error)
        if fitting and layout == _AS_GIVEN:
            break
    if len(fitting) == 1:
        return next(iter(fitting.values()))
    if fitting:
        both = " and ".join(f"{layout} ({shape})" for shape, (layout, _, _) in fitting.items())
        raise SpecError(f"{source}: x is {list(x.shape)}, which fits the model both {both}. Reshape it to one.")
    _check_ids(model, examples)
    if isinstance(errors[0], _OutputShapeError):
        raise SpecError(
            f"{source}: the model's output must have one row per example, but {errors[0]}. Check the shape of x, "
            f"{list(x.shape)}, and return next-token scores as [n, time, vocabulary]."
        )
    raise SpecError(
        f"{source}: x has the shape {list(x.shape)}, which the model does not accept{_first_layer_hint(model)}. "
        f"It raised {describe(errors[0])}. Give x as the model's forward takes it, one example per row."
    ) from errors[0]


def _try(model: nn.Module, x: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    for rows in (2, 5):  # With one batch size, an unbatched reading or a hard-coded view can fit by accident.
        batch = _convert(layout, dtype, x[torch.arange(rows) % len(x)])
        output = forward(model, batch)
        if output.dim() == 0 or len(output) != rows:
            raise _OutputShapeError(f"for an input of {list(batch.shape)} it returns {list(output.shape)}")
    return output


def _convert(layout: str, dtype: torch.dtype, x: Tensor) -> Tensor:
    return _LAYOUTS[layout](x).to(dtype).contiguous()


def _shape(x: Tensor, layout: str) -> str:
    return f"[{', '.join(['n', *map(str, _LAYOUTS[layout](x[:1]).shape[1:])])}]"


def _dtypes(model: nn.Module, x: Tensor) -> list[torch.dtype]:
    """In the order to try them: integers may be ids or pixels, and ids are sometimes saved as floats."""
    real = torch.float64 if any(p.dtype == torch.float64 for p in model.parameters()) else torch.float32
    if not x.is_floating_point():
        return list(dict.fromkeys([torch.long, real, x.dtype]))
    return [real, torch.long] if embedding_sizes(model) and torch.equal(x, x.round()) else [real]


def with_y_as_input(model: nn.Module, examples: Examples, parameters: Parameters) -> Examples:
    """Of a pair, the second may be for an optional parameter of `forward`, such as a mask. It is if it fits there."""
    y, names = examples.y, parameters.names[:2]
    if y is None or type(examples.collator) is not Collator or len(names) < 2 or names[1] in TARGET_NAMES:
        return examples
    is_mask = bool(((y == 0) | (y == 1)).all()) and y.dim() > 1
    if not (is_mask if "mask" in names[1] else y.dim() > 1 or "len" in names[1]):
        return examples
    both = NamedInputCollator(dict(zip(names, (examples.x, y), strict=True))).examples(None, examples.source)
    try:
        _first_outputs(model, both)
    except Exception:  # The model's own code may refuse it in any way.
        return examples
    return both


def takes_columns(model: nn.Module, count: int) -> bool:
    """Whether it runs on a table of so many numbers in each row."""
    try:
        _find_layout(model, Examples(torch.zeros(5, count), None, ""))
    except SpecError:
        return False
    return True


def embedding_sizes(model: nn.Module) -> list[int]:
    return [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]


def _check_ids(model: nn.Module, examples: Examples) -> None:
    """Try the rows with the lowest and highest id now: on a GPU a bad one would only trip an assertion."""
    sizes = embedding_sizes(model)
    if examples.x.is_floating_point() or not sizes:
        return
    x = examples.x.long()
    rows = x.reshape(len(x), -1)
    try:
        forward(model, x[torch.stack([rows.amin(1).argmin(), rows.amax(1).argmax()])])
    except IndexError:
        raise SpecError(
            f"{examples.source}: x holds ids from {int(x.min())} to {int(x.max())}, out of range for the model's "
            f"embedding of {sizes[0]} rows. Encode it with the model's vocabulary."
        ) from None
    except Exception:  # Any other fault is named by the caller, or means that the model takes another integer type.
        return


def _first_layer_hint(model: nn.Module) -> str:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            return f" (its first layer '{name}' takes [n, {module.in_features}])"
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            axes = ", ".join(("depth", "height", "width")[-len(module.kernel_size) :])
            return f" (its first layer '{name}' takes [n, {module.in_channels}, {axes}])"
        if isinstance(module, nn.Embedding | nn.RNNBase):
            break
    return ""
