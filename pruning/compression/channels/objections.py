"""Why a set stays whole before it is even tried, and which widths the others may have."""

import math

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from evoprune.pruning.compression.base import InspectedModel
from evoprune.pruning.compression.channels.sets import ChannelSet, common_module
from evoprune.pruning.compression.channels.tracer import Tracer
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.pretrained.huggingface import is_hugging_face
from evoprune.pruning.models.weights import matches
from evoprune.pruning.spec.job import JobSpec

_WIDEST_STEP = 8  # channels: one AVX register of fp32, and what tensor cores ask for
_LEAST_STEPS = 8
# onnxruntime's convolutions work on 16 channels at a time: 12 take longer than 16, and 24 about as long as 32.
_ONNX_STEP, _ONNX_NARROW_WIDTHS = 16, (2, 4, 8)
_SPACING = 0.96
_SCRIPTED = "belongs to a scripted module; give the model unscripted"


def allowed_widths(channels: ChannelSet, spec: JobSpec) -> list[int]:
    """In units, and at least 4% apart. By default the multiple is 8 channels, or less where that leaves few steps."""
    width = channels.units * channels.channels_each
    in_onnx = spec.runtime == "onnx" and not spec.round_to
    multiple = spec.round_to or min(_WIDEST_STEP, 2 ** int(math.log2(max(width / _LEAST_STEPS, 1))))
    step = multiple // math.gcd(multiple, channels.channels_each)
    widths = [channels.units]
    possible = list(range(step, channels.units, step))
    if in_onnx and not channels.heads:
        counts = {units: units * channels.channels_each for units in range(1, channels.units)}
        possible = [units for units, count in counts.items() if count % _ONNX_STEP == 0 or count in _ONNX_NARROW_WIDTHS]
    for units in reversed(possible):
        if channels.fewest <= units <= widths[-1] * _SPACING:
            widths.append(units)
    return widths[::-1]


def fixed_tensors(
    spec: JobSpec, dense: DenseModel, model: nn.Module, tracer: Tracer, skipped: dict[str, str]
) -> dict[str, str]:
    """The tensors that must not change. Each reason goes on from the tensor's name."""
    fixed = {}
    for name, reason in skipped.items():
        # A bias or a scale of shape [1, channels, 1, 1] is skipped as a weight, but is cut with its channels.
        if sum(size > 1 for size in dense.state[name].shape) > 1 or name.endswith("weight"):
            fixed[name] = f"is skipped: {reason}"
    fixed |= {names[0]: "matches exclude" for names in dense.tied if matches(names, spec.exclude)}
    fixed |= dict.fromkeys(dense.overlapping, "shares memory with another tensor")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            fixed |= {name: _SCRIPTED for name, _ in module.named_parameters(path)}
    for name, axis in tracer.consumers:
        if (name, 1 - axis) in tracer.consumers:
            fixed[name] = "is used in both directions"
    return fixed


def objection(spec: JobSpec, channels: ChannelSet, fixed: dict[str, str], dense: DenseModel) -> str | None:
    for name, _ in channels.places:
        if name in fixed:
            return f"they lie in {name}, which {fixed[name]}"
    producers = {name for name, _ in channels.producers}
    aliases = [name for names in dense.tied if names[0] in producers for name in names]
    if spec.include and not matches(aliases, spec.include):
        return "the layer does not match include"
    if len(allowed_widths(channels, spec)) < 2:
        return "they are too few to leave a smaller multiple of round_to" if spec.round_to else "they are too few"
    return None


def within_reach_of_unused(
    sets: list[ChannelSet], dense: DenseModel, model: nn.Module, used: set[str]
) -> dict[ChannelSet, str]:
    """The sets that a tensor which ran in neither mode may depend on, such as a head that runs only with labels.

    No trace shows what such a layer reads or adds to, so this goes by widths.
    """
    modules = dict(model.named_modules())
    unused = {}  # a layer's outputs and inputs, or the shape of anything else
    for name in (names[0] for names in dense.tied if names[0] not in used):
        module, tensor = modules.get(name.removesuffix(".weight")), dense.state[name]
        if tensor.is_floating_point():
            unused[name] = (module.out_channels, module.in_channels) if isinstance(module, _ConvNd) else tensor.shape

    widths = {each: {dense.state[name].shape[axis] for name, axis in each.places} for each in sets}
    reasons: dict[ChannelSet, str] = {}
    for channels in sets if unused else ():
        own = widths[channels] | {channels.units * channels.channels_each}
        others = {width for each in sets if each is not channels for width in widths[each]}
        block = _enclosing_block(channels, modules)
        for name, sizes in unused.items():
            # A block's inner channels are not handed out to be joined or flattened, and heads are not read at all.
            inside = name.startswith(block)
            fits = not own.isdisjoint(sizes) and (inside or not channels.heads)
            if inside and len(sizes) == 2:
                may_flatten = dense.state[channels.name].dim() > 2 and dense.state[name].dim() == 2
                flattened = may_flatten and any(sizes[1] % width == 0 for width in own)
                concatenated = any(sizes[1] - width in others for width in own)
                fits = fits or flattened or concatenated
            if fits:
                reasons[channels] = (
                    f"their width fits {name}, which ran in neither eval nor training mode and so cannot be cut with "
                    "them; remove it from the model if it is not needed"
                )
                break
    return reasons


def template_tensors(model: nn.Module, used: set[str]) -> set[str]:
    """Those of a layer that only served as the pattern which nn.TransformerEncoder or its decoder copied."""
    stacks = [each for each in model.modules() if isinstance(each, nn.TransformerEncoder | nn.TransformerDecoder)]
    kinds, names = {type(layer) for each in stacks for layer in each.layers}, set()
    for path, module in model.named_modules():
        own = {name for name, _ in module.named_parameters(path)} if type(module) in kinds else set()
        if used.isdisjoint(own):
            names |= own
    return names


def _enclosing_block(channels: ChannelSet, modules: dict[str, nn.Module]) -> str:
    """The prefix of the innermost module that holds all of the set's tensors and is more than a list of layers."""
    path = common_module(name for name, _ in channels.places)
    while path and isinstance(modules.get(".".join(path)), nn.Sequential | nn.ModuleList | nn.ModuleDict):
        path.pop()
    return "".join(f"{part}." for part in path)


def spares_norms(inspected: InspectedModel) -> bool:
    """Whether the channels that norms span must stay, since zeros could not replace them for `from_pretrained`."""
    spec, spared = inspected.spec, inspected.spared
    if spec.uniform_widths:
        return True
    inside = getattr(inspected.module, "base_model", inspected.module)
    own = {id(each) for each in inside.parameters()}
    parameters = inspected.module.named_parameters(remove_duplicate=False)
    embeddings = [name for name, each in parameters if name in spared and id(each) in own and each.dim() > 1]
    if embeddings:
        return not matches(embeddings, spec.include)
    return is_hugging_face(inspected.module) and not spec.include
