"""Made-up languages, and small models trained on them."""

import functools
import random

import torch
from safetensors.torch import save_file
from torch import nn

from evoprune.pruning.models.architectures import Luong, RnnSearch
from tests import models

WORDS = ["<unk>", "<eos>", *(f"w{index}" for index in range(12))]
FOREIGN = ["<eos>", "<bos>", "<unk>", *(f"ü{index}" for index in range(12))]


def sentences(count, seed):
    """Each word follows from the two before it, mostly, so a model's state matters."""
    chance, lines = random.Random(seed), []
    for _ in range(count):
        line = [chance.randrange(12), chance.randrange(12)]
        for _ in range(chance.randint(3, 6)):
            line.append((line[-2] + 1) % 12 if chance.random() < 0.85 else chance.randrange(12))
        lines.append([f"w{index}" for index in line])
    return lines


def translated(line):
    return [f"ü{(int(word[1:]) + 5) % 12}" for word in line]


def write(path, lines):
    path.write_text("".join(" ".join(line) + "\n" for line in lines), encoding="utf-8")
    return str(path)


def ids(lines, words=WORDS):
    return torch.tensor(
        [words.index(word if word in words else "<unk>") for line in lines for word in (*line, "<eos>")]
    )


@torch.enable_grad()
def _fit(model, outputs_and_targets, steps):
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(steps):
        outputs, y = outputs_and_targets()
        optimizer.zero_grad()
        nn.functional.cross_entropy(outputs.flatten(0, -2), y.flatten()).backward()
        optimizer.step()
    return model.eval()


@functools.cache
def language_model():
    torch.manual_seed(0)
    model, stream = models.TimeFirstLm(len(WORDS), width=24), ids(sentences(1500, seed=0))

    def outputs_and_targets():
        window = stream[torch.arange(21)[:, None] + torch.randint(len(stream) - 21, (32,))]
        return model(window[:-1], None)[0], window[1:]

    return _fit(model, outputs_and_targets, 250)


@functools.cache
def translator(name, trained):
    torch.manual_seed(0)
    sizes = len(WORDS), len(FOREIGN), 12, 14
    model = Luong(*sizes, 32, 2) if name == "luong" else RnnSearch(*sizes, 20, 24, 16, 18)
    lines = sentences(2000, seed=0)

    def outputs_and_targets():
        length = int(torch.randint(5, 9, ()))
        batch = [lines[row] for row in torch.randperm(2000)[:160] if len(lines[row]) == length]
        y = ids(map(translated, batch), FOREIGN).view(len(batch), -1)
        return model(ids(batch).view(len(batch), -1), nn.functional.pad(y, (1, -1), value=1)), y

    return _fit(model, outputs_and_targets, 200 if trained else 0)


def plain_job(folder):
    save_file(language_model().state_dict(), folder / "lm.safetensors")
    return {
        "model": "builtin:word-rnn",
        "weights": str(folder / "lm.safetensors"),
        "data": write(folder / "valid.txt", sentences(400, seed=1)),
        "vocabulary": write(folder / "words.txt", [[word] for word in WORDS]),
        "budget": "perplexity:10%",
    }


def parallel_files(folder, name, count, seed):
    lines = sentences(count, seed)
    return [write(folder / f"{name}.en", lines), write(folder / f"{name}.xx", map(translated, lines))]


def parallel_job(folder, name="rnnsearch", trained=True):
    save_file(translator(name, trained).state_dict(), folder / "translator.safetensors")
    vocabularies = {"words.en": WORDS, "words.xx": FOREIGN}
    return {
        "model": f"builtin:{name}",
        "weights": str(folder / "translator.safetensors"),
        "data": parallel_files(folder, "valid", 80, seed=1),
        "vocabulary": [write(folder / file, [[word] for word in words]) for file, words in vocabularies.items()],
        "budget": "bleu:5pt",
    }


@torch.no_grad()
def greedy(model, line):
    """One sentence's translation, by `forward` alone."""
    words = [FOREIGN.index("<bos>")]
    while words[-1] != FOREIGN.index("<eos>") and len(words) <= 2 * (len(line) + 1) + 10:
        words.append(int(model(ids([line])[None], torch.tensor([words]))[0, -1].argmax()))
    return " ".join(FOREIGN[word] for word in words[1:]).removesuffix("<eos>").strip()
