"""Text for a model with no tokenizer: words are looked up in a vocabulary, and `forward` is found by trial."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.shapes import embedding_sizes
from evoprune.pruning.data.text import Seq2SeqCollator, TextCollator, padded
from evoprune.pruning.models.inspection import mixes_rows
from evoprune.pruning.models.outputs import Convention, Tokens, forward
from evoprune.pruning.spec.errors import SpecError, about, describe
from evoprune.pruning.spec.files import existing_file, text_lines
from evoprune.pruning.spec.job import DATA_FIELDS, JobSpec

_END = ("<eos>", "</s>", "<EOS>", "[EOS]")
_START = ("<bos>", "<sos>", "<s>", "<BOS>", "<SOS>", "[BOS]")
_UNKNOWN = ("<unk>", "<UNK>", "[UNK]")

DEFAULT_WINDOW = 35  # as in PyTorch's word language model example
_LONGEST_SENTENCE = 1000  # words; every row is padded to the longest
_TRIAL_ROWS, _TRIAL_LENGTHS = 3, (5, 4)  # All differ, so that no axis can pass for another.


@dataclass(frozen=True)
class Lines:
    words: list[list[str]]
    source: str  # how messages name it, as in "data 'valid.txt'"


Sides = tuple[Lines, ...]  # one for plain text; the source and the target for parallel text


def read_lines(text: str, field: str, encoding: str) -> Lines:
    """Blank lines count, since each ends in the end mark."""
    source = f"{field} '{text}'"
    lines = text_lines(existing_file(text, field), source, encoding)
    words = [line.split() for line in lines if line.endswith("\n") or line.strip()]
    if not any(words):
        raise SpecError(f"{source} holds no words. Check the file.")
    return Lines(words, source)


def read_parallel(texts: list[str], field: str, encoding: str) -> tuple[Lines, Lines]:
    """Line i of one file translates line i of the other. Pairs of blank lines are left out."""
    source, target = (read_lines(text, field, encoding) for text in texts)
    # Blank lines at the end of one file are no mismatch.
    lengths = [max(number for number, words in enumerate(side.words, 1) if words) for side in (source, target)]
    if len(source.words) != len(target.words) and lengths[0] != lengths[1]:
        raise SpecError(
            f"the parallel files differ in length: '{texts[0]}' has {len(source.words):,} lines and "
            f"'{texts[1]}' has {len(target.words):,}. Line i of one must translate line i of the other.",
            field=field,
        )
    pairs = [pair for pair in zip(source.words, target.words, strict=False) if any(pair)]
    return Lines([pair[0] for pair in pairs], source.source), Lines([pair[1] for pair in pairs], target.source)


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...]  # by id
    source: str

    @classmethod
    @about("vocabulary")
    def read(cls, text: str, encoding: str) -> Self:
        """One token a line. A count after each, as some tools write, is ignored."""
        file = read_lines(text, "vocabulary", encoding)
        lines = list(file.words)
        while not lines[-1]:
            lines.pop()
        has_counts = all(len(line) == 2 and line[1].isdecimal() for line in lines)
        first: dict[str, int] = {}
        for number, line in enumerate(lines, 1):
            if len(line) > (2 if has_counts else 1):
                raise SpecError(f"{file.source}: line {number} holds {len(line)} words. Give one token a line.")
            if line and first.setdefault(line[0], number) != number:
                raise SpecError(
                    f"{file.source} has '{line[0]}' on lines {first[line[0]]} and {number}. Give each token once."
                )
        if not first.keys() & _END:
            raise SpecError(f"{file.source} has no <eos>, with which each line of text ends. Give the model's own.")
        return cls(tuple(line[0] if line else "" for line in lines), file.source)

    @classmethod
    def rebuilt(cls, train: Lines) -> Self:
        """In order of first appearance, as PyTorch's word language model example numbers them."""
        words = dict.fromkeys(word for line in train.words for word in (*line, _END[0]))
        return cls(tuple(words), f"the vocabulary rebuilt from {train.source}")

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    def _special(self, spellings: tuple[str, ...]) -> int | None:
        return next((self._ids[word] for word in spellings if word in self._ids), None)

    @property
    def end(self) -> int:
        end = self._special(_END)
        assert end is not None
        return end

    @property
    def start(self) -> int:
        """What a decoder reads first."""
        start = self._special(_START)
        return self.end if start is None else start

    def encode(self, lines: Lines, notes: list[str]) -> list[list[int]]:
        """Each line's ids, with the end mark."""
        ids, unknown, end = self._ids, self._special(_UNKNOWN), self.end
        missing = [word for line in lines.words for word in line if word not in ids]
        if missing and unknown is None:
            raise SpecError(
                f"{lines.source} has {len(missing):,} words, such as '{missing[0]}', that {self.source} lacks, "
                "and that has no <unk> for them. Give the model's own vocabulary."
            )
        share = len(missing) / sum(map(len, lines.words))
        if share > 0.2:  # A model's own vocabulary misses far fewer; this many points to other casing or tokenisation.
            notes.append(
                f"{share:.0%} of the words of {lines.source}, such as '{missing[0]}', are not in {self.source}. "
                "Check that the text is tokenised and cased as in training."
            )
        return [[*(ids.get(word, unknown or 0) for word in line), end] for line in lines.words]


def read_text(spec: JobSpec, model: nn.Module, notes: list[str]) -> dict[str, Examples]:
    """The examples of each data field that the spec gives."""
    texts: dict[str, Sides] = {}
    for field in DATA_FIELDS:
        paths = spec.paths(field)
        with about(field):
            if len(paths) == 2:
                texts[field] = read_parallel(paths, field, spec.encoding)
            elif paths:
                texts[field] = (read_lines(paths[0], field, spec.encoding),)
    vocabularies = _vocabularies(spec, texts)
    convention = _find_convention(model, vocabularies, texts["data"][0].source)
    examples = {}
    for field, sides in texts.items():
        with about(field):
            examples[field] = _encoded(sides, vocabularies, convention, spec.window or DEFAULT_WINDOW, notes)
    return examples


def _encoded(
    sides: Sides, vocabularies: list[Vocabulary], convention: Convention, window: int, notes: list[str]
) -> Examples:
    if len(vocabularies) == 1:
        ids = chain(*vocabularies[0].encode(sides[0], notes))
        return TextCollator(vocabularies[0].end, convention).cut(list(ids), window, sides[0].source)
    (source, target), (source_words, target_words) = sides, vocabularies
    return Examples(
        _sentences(source, source_words, notes),
        _sentences(target, target_words, notes),
        source.source,
        collator=Seq2SeqCollator(target_words.start, target_words.end, target_words.words, convention),
        references=tuple(" ".join(line) for line in target.words),
    )


def _vocabularies(spec: JobSpec, texts: dict[str, Sides]) -> list[Vocabulary]:
    given = [Vocabulary.read(path, spec.encoding) for path in spec.paths("vocabulary")]
    if len(given) == 1 and len(texts["data"]) == 2:
        return [given[0], given[0]]  # Both languages share it.
    if given:
        return given
    if "train" not in texts:
        raise SpecError(
            f"{texts['data'][0].source} is text, which needs the model's vocabulary. Give that as vocabulary, one "
            "token a line, or give the training text as train to rebuild it from.",
            field="vocabulary",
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
        "trained with, one token a line; for parallel text, the source's and then the target's.",
        field="vocabulary",
    )
