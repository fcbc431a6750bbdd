"""Small translation models, trained on Multi30k English to German, and their BLEU. Nothing here uses a job's code."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import sacrebleu
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from evoprune.pruning.models.architectures import Luong, RnnSearch, Translator

LANGUAGES = ("en", "de")
_LEAST_COUNT = 3
_UNKNOWN, _END = 0, 1


@dataclass(frozen=True)
class Corpus:
    folder: Path
    vocabularies: list[list[str]]

    @classmethod
    def read(cls, workloads: Path) -> "Corpus":
        folder = workloads / "data" / "multi30k"
        counts = [Counter((folder / f"train.{each}").read_text(encoding="utf-8").split()) for each in LANGUAGES]
        common = [[word for word, count in each.most_common() if count >= _LEAST_COUNT] for each in counts]
        return cls(folder, [["<unk>", "<eos>", *words] for words in common])

    def files(self, split: str) -> list[Path]:
        return [self.folder / f"{split}.{language}" for language in LANGUAGES]

    def write_vocabularies(self, cache: Path) -> list[Path]:
        paths = [cache / f"multi30k-vocabulary.{language}" for language in LANGUAGES]
        for path, words in zip(paths, self.vocabularies, strict=True):
            path.write_text("\n".join(words) + "\n", encoding="utf-8")
        return paths

    def pairs(self, split: str) -> list[tuple[Tensor, Tensor]]:
        sides = []
        for path, words in zip(self.files(split), self.vocabularies, strict=True):
            index = {word: place for place, word in enumerate(words)}
            lines = path.read_text(encoding="utf-8").splitlines()
            sides.append(
                [torch.tensor([*(index.get(word, _UNKNOWN) for word in line.split()), _END]) for line in lines]
            )
        return list(zip(*sides, strict=True))

    def model(self, architecture: str) -> Translator:
        source, target = map(len, self.vocabularies)
        if architecture == "luong":
            return Luong(source, target, 128, 128, hidden=160, layers=2, dropout=0.15)
        return RnnSearch(source, target, 128, 128, 128, hidden=192, attention=96, readout=128, dropout=0.15)

    def bleu(self, model: Translator, split: str, rows: slice = slice(None)) -> float:
        pairs, references = self.pairs(split)[rows], self.files(split)[1].read_text(encoding="utf-8").splitlines()[rows]
        hypotheses = [""] * len(pairs)
        for same in _by_source_length(pairs).values():
            for row, ids in zip(same, _greedy(model.eval(), torch.stack([pairs[row][0] for row in same])), strict=True):
                hypotheses[row] = " ".join(self.vocabularies[1][each] for each in ids[: [*ids, _END].index(_END)])
        return sacrebleu.corpus_bleu(hypotheses, [references], tokenize="none", force=True).score


def initialised(model: nn.Module) -> nn.Module:
    """Embeddings start small: at torch's default size they would stay mostly noise."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.2)
    return model


def epoch(pairs: list[tuple[Tensor, Tensor]], batch_size: int) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
    """Shuffled batches of (source, target so far) and the next words. A batch's sources have one length."""
    shuffle = random.Random(int(torch.randint(2**31, ()))).shuffle
    batches = []
    for rows in _by_source_length(pairs).values():
        shuffle(rows)
        rows.sort(key=lambda row: len(pairs[row][1]))
        batches += [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    shuffle(batches)
    for rows in batches:
        y = pad_sequence([pairs[row][1] for row in rows], batch_first=True, padding_value=-100)
        target = nn.functional.pad(y[:, :-1].clamp(min=0), (1, 0), value=_END)
        yield (torch.stack([pairs[row][0] for row in rows]), target), y


def _by_source_length(pairs: list[tuple[Tensor, Tensor]]) -> dict[int, list[int]]:
    rows = defaultdict(list)
    for row, (source, _) in enumerate(pairs):
        rows[len(source)].append(row)
    return rows


@torch.no_grad()
def _greedy(model: Translator, source: Tensor) -> list[list[int]]:
    memory, state = model.encode(source)
    words = [torch.full((len(source),), _END)]
    for _ in range(2 * source.shape[1] + 10):
        features, state = model.advance(model.target_embedding(words[-1]), memory, state)
        words.append(model.read_out(features).argmax(1))
    return torch.stack(words[1:], 1).tolist()
