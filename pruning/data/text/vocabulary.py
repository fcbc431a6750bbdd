"""Text files as lines of words, and words as ids."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import existing_file, text_lines

_END = ("<eos>", "</s>", "<EOS>", "[EOS]")
_START = ("<bos>", "<sos>", "<s>", "<BOS>", "<SOS>", "[BOS]")
_UNKNOWN = ("<unk>", "<UNK>", "[UNK]")


@dataclass(frozen=True)
class Lines:
    words: list[list[str]]
    source: str  # how messages name it, as in "data 'valid.txt'"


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
            f"{field}: the parallel files differ in length: '{texts[0]}' has {len(source.words):,} lines and "
            f"'{texts[1]}' has {len(target.words):,}. Line i of one must translate line i of the other."
        )
    pairs = [pair for pair in zip(source.words, target.words, strict=False) if any(pair)]
    return Lines([pair[0] for pair in pairs], source.source), Lines([pair[1] for pair in pairs], target.source)


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...]  # by id
    source: str

    @classmethod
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
