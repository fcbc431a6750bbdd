"""Text for a model with no tokenizer: words are looked up in a vocabulary, and `forward` is found by trial."""

import inspect
from itertools import chain

import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.shapes import embedding_sizes
from evoprune.pruning.data.text.running import TextCollator
from evoprune.pruning.data.text.translation import Seq2SeqCollator, padded
from evoprune.pruning.data.text.vocabulary import Lines, Vocabulary, read_lines, read_parallel
from evoprune.pruning.models.behaviour import mixes_rows
from evoprune.pruning.models.outputs import Convention, Tokens, forward
from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.job import DATA_FIELDS, JobSpec

DEFAULT_WINDOW = 35  # as in PyTorch's word language model example
_LONGEST_SENTENCE = 1000  # words; every row is padded to the longest
_TRIAL_ROWS, _TRIAL_LENGTHS = 3, (5, 4)  # All differ, so that no axis can pass for another.
Sides = tuple[Lines, ...]  # one for plain text; the source and the target for parallel text


def read_text(spec: JobSpec, model: nn.Module, notes: list[str]) -> dict[str, Examples]:
    """The examples of each data field that the spec gives."""
    texts: dict[str, Sides] = {}
    for field in DATA_FIELDS:
        paths = spec.paths(field)
        if len(paths) == 2:
            texts[field] = read_parallel(paths, field, spec.encoding)
        elif paths:
            texts[field] = (read_lines(paths[0], field, spec.encoding),)
    vocabularies = _vocabularies(spec, texts)
    convention = _find_convention(model, vocabularies, texts["data"][0].source)
    if len(vocabularies) == 1:
        collator = TextCollator(vocabularies[0].end, convention)
        streams = {field: chain(*vocabularies[0].encode(lines, notes)) for field, (lines,) in texts.items()}
        window = spec.window or DEFAULT_WINDOW
        return {field: collator.cut(list(ids), window, texts[field][0].source) for field, ids in streams.items()}
    source_words, target_words = vocabularies
    pairs = Seq2SeqCollator(target_words.start, target_words.end, target_words.words, convention)
    return {
        field: Examples(
            _sentences(source, source_words, notes),
            _sentences(target, target_words, notes),
            source.source,
            collator=pairs,
            references=tuple(" ".join(line) for line in target.words),
        )
        for field, (source, target) in texts.items()
    }


def _vocabularies(spec: JobSpec, texts: dict[str, Sides]) -> list[Vocabulary]:
    given = [Vocabulary.read(path, spec.encoding) for path in spec.paths("vocabulary")]
    if len(given) == 1 and len(texts["data"]) == 2:
        return [given[0], given[0]]  # Both languages share it.
    if given:
        return given
    if "train" not in texts:
        raise SpecError(
            f"{texts['data'][0].source} is text, which needs the model's vocabulary. Give that as vocabulary, one "
            "token a line, or give the training text as train to rebuild it from."
        )
    return [Vocabulary.rebuilt(side) for side in texts["train"]]


def _sentences(lines: Lines, vocabulary: Vocabulary, notes: list[str]) -> Tensor:
    longest = max(lines.words, key=len)
    if len(longest) > _LONGEST_SENTENCE:
        raise SpecError(
            f"{lines.source}: the line that starts '{' '.join(longest[:5])}' has {len(longest):,} words, and parallel "
            f"text may have {_LONGEST_SENTENCE:,}. Give one sentence a line."
        )
    return padded(vocabulary.encode(lines, notes))


def _find_convention(model: nn.Module, vocabularies: list[Vocabulary], source: str) -> Convention:
    """How the model takes token ids. Checks its sizes against the vocabulary, or the two of parallel text."""
    sizes = embedding_sizes(model)
    if not sizes:
        raise SpecError(f"{source} is text, but the model has no nn.Embedding to look words up in. Check both.")
    for vocabulary in vocabularies:
        if len(vocabulary) not in sizes:
            raise _mismatch(vocabulary, f"embedding has {' or '.join(f'{size:,}' for size in sorted(set(sizes)))} rows")
    generator = torch.Generator().manual_seed(0)
    least = min(map(len, vocabularies))
    lengths = _TRIAL_LENGTHS[: len(vocabularies)]
    ids = tuple(torch.randint(least, (_TRIAL_ROWS, length), generator=generator) for length in lengths)
    takes_state = len(ids) == 1 and _required_arguments(model) == 2
    problems = []
    for time_first in (False, True):
        x = Tokens(ids, Convention(time_first, takes_state))
        try:
            width, mixes = forward(model, x).shape[2], mixes_rows(model, x)
        except Exception as error:
            problems.append(f"it raised {describe(error)}")
            continue
        if mixes:  # A recurrent model runs with its axes swapped too, and then reads across the batch.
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
    """The embedding that has this vocabulary's size may be the target's."""
    try:
        forward(model, Tokens((torch.full_like(x.ids[0], len(vocabulary) - 1), *x.ids[1:]), x.convention))
    except IndexError:
        raise _mismatch(vocabulary, "embedding for them has fewer rows") from None


def _mismatch(vocabulary: Vocabulary, fact: str) -> SpecError:
    return SpecError(
        f"{vocabulary.source} has {len(vocabulary):,} tokens, but the model's {fact}. Give the vocabulary that it was "
        "trained with, one token a line; for parallel text, the source's and then the target's."
    )
