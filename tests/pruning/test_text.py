import math
from pathlib import Path

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoprune import SpecError
from evoprune.pruning.data.examples import PADDING, hold_out
from evoprune.pruning.data.text import StatefulRunner, TextCollator
from evoprune.pruning.models.architectures import Luong, RnnSearch
from evoprune.pruning.models.outputs import Convention, forward
from evoprune.pruning.tasks.scores import observe_bleu
from tests import models, texts
from tests.reading import load
from tests.texts import FOREIGN, WORDS, ids, sentences, write

SIZES = len(WORDS), len(FOREIGN), 12, 14


def lively(model):
    """At their initial scale, the weights let a model's outputs hardly depend on earlier words."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model


@pytest.fixture
def plain(tmp_path):
    return {
        "model": lively(models.TimeFirstLm(len(WORDS))),
        "data": write(tmp_path / "valid.txt", sentences(40, seed=1)),
        "vocabulary": write(tmp_path / "words.txt", [[word] for word in WORDS]),
    }


@pytest.fixture
def parallel(tmp_path):
    vocabularies = {"words.en": WORDS, "words.xx": FOREIGN}
    return {
        "model": Luong(*SIZES, 32, 2),
        "data": texts.parallel_files(tmp_path, "valid", 20, seed=1),
        "vocabulary": [write(tmp_path / name, [[word] for word in words]) for name, words in vocabularies.items()],
    }


class PassesStateItself(models.TimeFirstLm):
    def forward(self, tokens, hidden):
        states, hidden = self.rnn.forward(self.encoder(tokens), hidden)  # No hook sees this call.
        return self.decoder(states).log_softmax(2), hidden


class HidesState(models.TimeFirstLm):
    def forward(self, tokens):
        return super().forward(tokens.T, None)[0].view(*tokens.T.shape, -1).transpose(0, 1)


@pytest.mark.parametrize("kind", [models.TimeFirstLm, PassesStateItself, HidesState])
@pytest.mark.parametrize("window", [1, 3, 35])
@torch.no_grad()
def test_text_runs_as_one_unbroken_stream_whatever_the_window(plain, kind, window):
    lines = [*sentences(12, seed=2), ["w1", "stranger", "w2"], [], ["w3"]]
    write(Path(plain["data"]), lines)
    model, stream = lively(kind(len(WORDS))), ids(lines)
    examples = load(**plain | {"model": model}, window=window).examples["data"]
    runner = StatefulRunner(model, examples)
    outputs = torch.cat([runner.step(batch.x, forward) for batch in examples.batches(1)])
    assert torch.equal(examples.y[examples.y != PADDING], stream[1:])
    expected, _ = models.TimeFirstLm.forward(model, stream[:-1, None], None)
    torch.testing.assert_close(outputs[examples.y != PADDING], expected)


@pytest.mark.parametrize("window", [1, 4])
def test_the_halves_of_text_stay_unbroken_though_windows_recur(plain, window):
    examples = load(**plain, window=window).examples["data"]
    search, holdout = hold_out(examples, None, 0.5, seed=0)
    assert search.running and holdout.running and torch.equal(torch.cat([search.x, holdout.x]), examples.x)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=90), st.integers(1, 12), st.integers(1, 5))
def test_windows_hold_every_token_once_and_training_reads_on_in_each_lane(stream, window, batch_size):
    form = TextCollator(0, Convention())
    examples = form.cut(stream, window, "text")
    assert examples.y[examples.y != PADDING].tolist() == stream[1:]
    steps = torch.stack(form.epoch(examples, batch_size, torch.Generator().manual_seed(0)))
    assert len(steps.unique()) == steps.numel() > len(examples) - batch_size
    assert (steps.diff(dim=0) % len(examples) == 1).all()


def test_the_standard_error_of_bleu_is_the_bootstraps():
    meant = [" ".join(line) for line in sentences(150, seed=0)]
    said = [" ".join(line.split()[: 3 + index % 6]) if index % 3 else "w1 w2" for index, line in enumerate(meant)]
    draws = [torch.randint(150, (150,)).tolist() for _ in range(200)]
    scores = [sacrebleu.corpus_bleu([said[i] for i in rows], [[meant[i] for i in rows]]).score for rows in draws]
    assert observe_bleu(said, meant).std() / math.sqrt(150) == pytest.approx(float(torch.tensor(scores).std()), rel=0.2)


def test_the_vocabulary_is_rebuilt_from_train_in_order_of_first_appearance(plain, tmp_path):
    train = write(tmp_path / "train.txt", [["<unk>"], WORDS[2:], *sentences(50, seed=3)])
    rebuilt = load(**plain | {"vocabulary": None}, train=train)
    assert torch.equal(rebuilt.examples["data"].x, load(**plain).examples["data"].x)


@pytest.mark.parametrize(
    ("encoding", "save"),
    [
        ("utf-8", lambda text: "\ufeff" + text.replace("\n", "\r\n")),
        ("utf-16", lambda text: text.replace("\n", "\r")),
        ("cp1252", lambda text: text.replace(" ", " \t").replace("\n", " \n").rstrip()),
        ("gbk", lambda text: text + "\n\n"),
    ],
)
def test_files_read_the_same_however_they_were_saved(parallel, encoding, save):
    clean = load(**parallel).examples["data"]
    for path in map(Path, (*parallel["data"], *parallel["vocabulary"])):
        path.write_bytes(save(path.read_text(encoding="utf-8")).encode(encoding))
    again = load(**parallel, encoding=encoding).examples["data"]
    assert torch.equal(again.x, clean.x) and torch.equal(again.y, clean.y) and again.references == clean.references


@pytest.mark.parametrize(("field", "line"), [("data", 1), ("vocabulary", 4)])
def test_text_in_another_encoding_is_refused_with_its_file_and_line(parallel, field, line):
    path = Path(parallel[field][1])
    path.write_bytes(path.read_text(encoding="utf-8").encode("cp1252"))
    with pytest.raises(SpecError, match=f"^{field} '.*{path.name}': line {line} is not text .* Set encoding"):
        load(**parallel)


@pytest.mark.parametrize("name", ["luong", "rnnsearch", "own"])
@torch.no_grad()
def test_batches_are_translated_as_their_sentences_would_be_one_by_one(parallel, name):
    model = RnnSearch(*SIZES, 20, 24, 16, 18) if name == "rnnsearch" else parallel["model"]
    model = lively(models.OwnTranslator(model) if name == "own" else model)
    examples = load(**parallel | {"model": model}).examples["data"]
    batches, lines = examples.batches(4), sentences(20, seed=1)
    translations = [each for batch in batches for each in examples.collator.translate(model, batch.x)]
    assert translations == [texts.greedy(model, lines[row]) for row in batches.order()]
    assert len(set(map(len, translations))) > 3


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (WORDS[:-1], "has 13 tokens, but the model's embedding has 14 rows"),
        ([*WORDS[:-1], "w1"], "has 'w1' on lines 4 and 14"),
        (["x", "y", *WORDS[2:]], "has no <eos>"),
        (["x", *WORDS[1:-1], "y"], "such as 'w11'.* no <unk>"),
        ([*WORDS[:-1], "w 11"], "line 14 holds 2 words"),
    ],
)
def test_a_wrong_vocabulary_is_named(plain, words, problem):
    write(Path(plain["vocabulary"]), [[word] for word in words])
    with pytest.raises(SpecError, match=problem):
        load(**plain)


def test_bad_text_is_named(plain, parallel, job, mlp, tmp_path):
    short = write(tmp_path / "short.xx", sentences(19, seed=1))
    cases = [
        (parallel | {"data": [parallel["data"][0], short]}, "valid.en' has 20 lines and .*short.xx' has 19"),
        (parallel | {"vocabulary": parallel["vocabulary"][::-1]}, "has 14 tokens, but the model's output has 15"),
        (parallel | {"train": short}, "train: has 1 and data has 2 files"),
        (parallel | {"data": short, "vocabulary": plain["vocabulary"]}, "Parallel text is two files"),
        (plain | {"vocabulary": None}, "needs the model's vocabulary"),
        (plain | {"budget": "bleu:1pt"}, "bleu does not apply to language-model"),
        (plain | {"test": job["data"]}, "valid.npz': line 1 is not text"),
        (plain | {"model": mlp, "data": job["data"]}, "applies to text"),
        (plain | {"model": mlp, "data": parallel["data"]}, "no nn.Embedding"),
    ]
    for settings, problem in cases:
        with pytest.raises(SpecError, match=problem):
            load(**settings)
