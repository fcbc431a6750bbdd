"""Words and their ids."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from evoprune.pruning.data.text.lines import Lines, read_lines
from evoprune.pruning.spec.errors import SpecError

_END = ("<eos>", "</s>", "<EOS>", "[EOS]")
_START = ("<bos>", "<sos>", "<s>", "<BOS>", "<SOS>", "[BOS]")
_UNKNOWN = ("<unk>", "<UNK>", "[UNK]")


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...]  # by id
    source: str

    @classmethod
    def read(cls, text: str) -> Self:
        """One token a line. A count after each, as some tools write, is ignored."""
        file = read_lines(text, "vocabulary")
        lines = list(file.words)
        while not lines[-1]:
            lines.pop()
        counted = all(len(line) == 2 and line[1].isdecimal() for line in lines)
        first: dict[str, int] = {}
        for number, line in enumerate(lines, 1):
            if len(line) > 1 + counted:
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
        return self.end if (start := self._special(_START)) is None else start

    def encode(self, lines: Lines, notes: list[str]) -> list[list[int]]:
        """Each line's ids, with the end mark."""
        ids, unknown, end = self._ids, self._special(_UNKNOWN), self.end
        strangers = [word for line in lines.words for word in line if word not in ids]
        if strangers and unknown is None:
            raise SpecError(
                f"{lines.source} has {len(strangers):,} words, such as '{strangers[0]}', that {self.source} lacks, "
                "and that has no <unk> for them. Give the model's own vocabulary."
            )
        if (share := len(strangers) / sum(map(len, lines.words))) > 0.2:
            notes.append(
                f"{share:.0%} of the words of {lines.source}, such as '{strangers[0]}', are not in {self.source}. "
                "Check that the text is tokenised and cased as in training."
            )
        return [[*(ids.get(word, unknown or 0) for word in line), end] for line in lines.words]
