"""Finding how a model takes token ids, and that its vocabularies are the ones given."""

import inspect

import torch
from torch import nn

from evoprune.pruning.data.text.vocabulary import Vocabulary
from evoprune.pruning.models.behaviour import mixes_rows
from evoprune.pruning.models.outputs import Convention, Tokens, forward
from evoprune.pruning.spec.errors import SpecError, describe

_ROWS, _LENGTHS = 3, (5, 4)  # All differ, so that no axis can pass for another.


def fit_convention(model: nn.Module, vocabularies: list[Vocabulary], source: str) -> Convention:
    """There is one vocabulary for plain text, and there are two for parallel text."""
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    if not sizes:
        raise SpecError(f"{source} is text, but the model has no nn.Embedding to look words up in. Check both.")
    for vocabulary in vocabularies:
        if len(vocabulary) not in sizes:
            raise _mismatch(vocabulary, f"embedding has {' or '.join(f'{size:,}' for size in sorted(set(sizes)))} rows")
    generator = torch.Generator().manual_seed(0)
    least = min(map(len, vocabularies))
    ids = tuple(torch.randint(least, (_ROWS, length), generator=generator) for length in _LENGTHS[: len(vocabularies)])
    takes_state, problems = len(ids) == 1 and _required_arguments(model) == 2, []
    for time_first in (False, True):
        x = Tokens(ids, Convention(time_first, takes_state))
        try:
            width, mixes = forward(model, x).shape[2], mixes_rows(model, x)
        except Exception as error:
            problems.append(f"it raised {describe(error)}")
            continue
        if mixes:
            problems.append("its output for one row depends on the others")
        elif width != len(vocabularies[-1]):
            raise _mismatch(vocabularies[-1], f"output has {width:,} scores")
        else:
            _check_source_ids(model, x, vocabularies[0])
            return x.convention
    call = "forward(tokens) or forward(tokens, hidden)" if len(ids) == 1 else "forward(source, target)"
    raise SpecError(
        f"{source} is {'plain' if len(ids) == 1 else 'parallel'} text, which the model does not take: {problems[0]}. "
        f"It needs {call} to give a score for each word at each position. Parallel text is two files."
    )


def _required_arguments(model: nn.Module) -> int:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:  # scripted
        return 1
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)


def _check_source_ids(model: nn.Module, x: Tokens, vocabulary: Vocabulary) -> None:
    try:
        forward(model, Tokens((torch.full_like(x.ids[0], len(vocabulary) - 1), *x.ids[1:]), x.convention))
    except IndexError:
        raise _mismatch(vocabulary, "embedding for them has fewer rows") from None


def _mismatch(vocabulary: Vocabulary, fact: str) -> SpecError:
    return SpecError(
        f"{vocabulary.source} has {len(vocabulary):,} tokens, but the model's {fact}. Give the vocabulary that it was "
        "trained with, one token a line; for parallel text, the source's and then the target's."
    )
