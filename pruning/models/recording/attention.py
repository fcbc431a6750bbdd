"""The projections inside torch's fused multi-head attention."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import multi_head_attention_forward

from evoprune.pruning.models.recording.layout import Layout, Use, product

_SIGNATURE = inspect.signature(multi_head_attention_forward)


def attention(*args: Any, **kwargs: Any) -> Iterator[Use]:
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    for block, name in enumerate(("query", "key", "value")):
        if given.get("use_separate_proj_weight"):
            yield product(given[f"{name[0]}_proj_weight"], given[name])
        else:
            use = product(given["in_proj_weight"], given[name])
            yield replace(use, layout=Layout(multiplies=True, blocks=3), macs=use.macs // 3, block=block)
    # out_proj is never called as a module. With the identity in its place, the output is its input.
    weight = given["out_proj_weight"]
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    given.update(out_proj_weight=identity, out_proj_bias=None)
    heads, _ = multi_head_attention_forward(**given)
    yield product(weight, heads)
