import math
from pathlib import Path

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from evoprune import JobSpec, SpecError
from evoprune.pruning.data.examples import PADDING
from evoprune.pruning.data.text.running import TextCollator
from evoprune.pruning.job.check import check_job
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.models.outputs import Convention
from evoprune.pruning.tasks.bleu import observe_bleu
from tests import models, texts
from tests.support import quick
from tests.texts import FOREIGN, WORDS, ids, sentences, write


@pytest.fixture
def plain(tmp_path):
    return texts.plain_job(tmp_path)


@pytest.fixture
def parallel(tmp_path):
    return texts.parallel_job(tmp_path)


def workload(job, **changes):
    return check_job(Inputs(JobSpec(**job | changes)), gpu=False).workload


@torch.no_grad()
def unbroken_perplexity(state, lines):
    model, stream = models.TimeFirstLm(len(WORDS), width=24), ids(lines)
    model.load_state_dict(state)
    return math.exp(nn.functional.nll_loss(model(stream[:-1, None], None)[0], stream[1:]))


@pytest.mark.parametrize(("window", "own_class"), [(3, False), (35, False), (7, True)])
def test_text_scores_as_one_unbroken_stream_whatever_the_window(plain, tmp_path, window, own_class):
    lines = [*sentences(60, seed=2), ["w1", "stranger", "w2"], [], ["w3"]]
    own = {"model": texts.language_model(), "weights": None} if own_class else {}
    result = quick(**plain | own, window=window, test=write(tmp_path / "test.txt", lines), search="rules")
    scores = result.report["metrics"]["test"]
    for side, model in (("dense", texts.language_model()), ("pruned", result.model)):
        assert scores[side]["perplexity"] == pytest.approx(unbroken_perplexity(model.state_dict(), lines), rel=1e-5)
    assert result.report["size"]["compression"] > 1.5


@pytest.mark.parametrize("window", [1, 4])
def test_the_halves_stay_unbroken_and_a_returned_state_is_given_back(plain, window):
    class Direct(models.TimeFirstLm):
        def forward(self, tokens, hidden):
            states, hidden = self.rnn.forward(self.encoder(tokens), hidden)  # No hook sees this call.
            return self.decoder(states), hidden

    write(Path(plain["data"]), lines := sentences(60, seed=1))
    report = quick(
        **plain | {"model": Direct(len(WORDS), width=24), "budget": None},
        target="2x",
        window=window,
        search="rules",
        method="magnitude",
    ).report
    halves = [report["metrics"][split]["dense"]["perplexity"] for split in ("search", "holdout")]
    assert math.sqrt(math.prod(halves)) == pytest.approx(
        unbroken_perplexity(texts.language_model().state_dict(), lines), rel=0.03
    )


def test_shared_text_is_noticed_wherever_the_windows_fall(plain, tmp_path):
    shifted = write(tmp_path / "shifted.txt", [["w1"], *sentences(400, seed=1)])
    with pytest.raises(SpecError, match="same text as holdout"):
        workload(plain, holdout=shifted)
    notes = " ".join(check_job(Inputs(JobSpec(**plain, test=shifted, train=shifted, epochs=1)), gpu=False).notes)
    assert "may flatter" in notes and "flatters each round" in notes


def test_a_budget_on_perplexity_holds_back_what_accuracy_allows(plain):
    budgets = ["accuracy:2pt"], ["accuracy:2pt", "perplexity:1%"]
    loose, both = (quick(**plain | {"budget": each}).report for each in budgets)
    growths = [
        r["metrics"]["holdout"]["pruned"]["perplexity"] / r["metrics"]["holdout"]["dense"]["perplexity"]
        for r in (loose, both)
    ]
    assert growths[1] <= 1.01 < growths[0]


def test_the_vocabulary_is_rebuilt_from_train_in_order_of_first_appearance(plain, tmp_path):
    train = write(tmp_path / "train.txt", [["<unk>"], WORDS[2:], *sentences(50, seed=3)])
    assert torch.equal(
        workload(plain, vocabulary=None, train=train).splits["search"].x, workload(plain).splits["search"].x
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace(" ", " \t").replace("\n", " \n").encode().rstrip(),
        lambda text: (text + "\n\n").encode(),
    ],
)
def test_files_read_the_same_however_they_were_saved(parallel, save):
    clean = workload(parallel).splits["holdout"]
    for path in map(Path, (parallel["data"][1], *parallel["vocabulary"])):
        path.write_bytes(save(path.read_text(encoding="utf-8")))
    again = workload(parallel).splits["holdout"]
    assert torch.equal(again.x, clean.x) and torch.equal(again.y, clean.y) and again.references == clean.references


def test_held_out_lines_never_reach_training_wherever_the_windows_fall(plain, tmp_path):
    lines = sentences(400, seed=1)
    splits = workload(plain, train=write(tmp_path / "train.txt", [["w1"], *lines]), epochs=1).splits
    for split in ("train", "calibration"):
        stream = " ".join(map(str, splits[split].x.flatten().tolist()))
        found = [f" 1 {' '.join(map(str, ids([line]).tolist()))} " in stream for line in lines]
        assert any(found[:190]) and not any(found[210:])


@given(st.lists(st.integers(0, 9), min_size=2, max_size=90), st.integers(1, 12), st.integers(1, 5))
def test_windows_hold_every_token_once_and_training_reads_on_in_each_lane(stream, window, batch_size):
    form = TextCollator(0, Convention())
    examples = form.cut(stream, window, "text")
    assert examples.y[examples.y != PADDING].tolist() == stream[1:]
    steps = torch.stack(form.epoch(examples, batch_size, torch.Generator().manual_seed(0)))
    assert len(steps.unique()) == steps.numel() > len(examples) - batch_size
    assert (steps.diff(dim=0) % len(examples) == 1).all()


@torch.no_grad()
def plain_bleu(model, lines):
    said = []
    for line in lines:
        words = [FOREIGN.index("<bos>")]
        while words[-1] != 0 and len(words) <= 2 * (len(line) + 1) + 10:
            words.append(int(model(ids([line])[None], torch.tensor([words]))[0, -1].argmax()))
        said.append(" ".join(FOREIGN[word] for word in words[1:] if word))
    return sacrebleu.corpus_bleu(said, [[" ".join(texts.translated(line)) for line in lines]], tokenize="none").score


@pytest.mark.parametrize("name", ["luong", "rnnsearch", "own"])
def test_bleu_is_sacrebleus_on_sentences_decoded_one_by_one(tmp_path, name):
    job, dense = (
        texts.parallel_job(tmp_path, name.replace("own", "luong")),
        texts.translator(name.replace("own", "luong")),
    )
    own = {"model": models.OwnTranslator(dense), "weights": None} if name == "own" else {}
    result = quick(**job | own, test=texts.parallel_files(tmp_path, "test", 30, seed=2), search="rules")
    metrics, lines = result.report["metrics"], sentences(30, seed=2)
    assert metrics["test"]["dense"]["bleu"] == pytest.approx(plain_bleu(dense, lines))
    assert metrics["test"]["pruned"]["bleu"] == pytest.approx(plain_bleu(result.model, lines))
    assert set(metrics["test"]["dense"]) == {"bleu", "accuracy", "loss", "perplexity"}
    assert metrics["holdout"]["dense"]["bleu"] - metrics["holdout"]["pruned"]["bleu"] <= 5
    assert (result.report["spec"]["task"], result.report["verdict"]) == ("seq2seq", "verified")


def test_the_search_decodes_nothing(parallel, monkeypatch):
    from evoprune.pruning.evaluation import scoring

    decoded = []
    monkeypatch.setattr(scoring, "observe_bleu", lambda *both: decoded.append(1) or observe_bleu(*both))
    counts = []
    for generations in (0, 6):
        report = quick(**parallel | {"budget": None}, target="2x", generations=generations).report
        counts.append((len(decoded), report["search"]["evaluations"]))
        decoded.clear()
    assert counts[0][0] == counts[1][0] > 0
    assert counts[0][1] < counts[1][1]


def test_the_standard_error_of_bleu_is_the_bootstraps():
    meant = [" ".join(line) for line in sentences(150, seed=0)]
    said = [" ".join(line.split()[: 3 + index % 6]) if index % 3 else "w1 w2" for index, line in enumerate(meant)]
    draws = [torch.randint(150, (150,)).tolist() for _ in range(200)]
    scores = [sacrebleu.corpus_bleu([said[i] for i in rows], [[meant[i] for i in rows]]).score for rows in draws]
    assert observe_bleu(said, meant).std() / math.sqrt(150) == pytest.approx(float(torch.tensor(scores).std()), rel=0.2)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (WORDS[:-1], "has 13 tokens, but the model's embedding has 14 rows"),
        ([*WORDS[:-1], "w1"], "has 'w1' on lines 4 and 14"),
        (["x", "y", *WORDS[2:]], "has no <eos>"),
        (["x", *WORDS[1:-1], "y"], "such as 'w11'.* no <unk>"),
        ([*WORDS[:-1], "w 11"], "line 14 holds 2 words"),
        ([*WORDS[:2], *WORDS[:1:-1]], "near chance.* order of training"),
    ],
)
def test_a_wrong_vocabulary_is_named(plain, words, problem):
    write(Path(plain["vocabulary"]), [[word] for word in words])
    with pytest.raises(SpecError, match=problem):
        quick(**plain)


def test_bad_text_is_named(plain, parallel, job, tmp_path):
    short = write(tmp_path / "short.xx", sentences(199, seed=1))
    cases = [
        (parallel | {"data": [parallel["data"][0], short]}, "valid.en' has 200 lines and .*short.xx' has 199"),
        (parallel | {"vocabulary": parallel["vocabulary"][::-1]}, "has 14 tokens, but the model's output has 15"),
        (parallel | {"train": short}, "train: has 1 and data has 2 files"),
        (parallel | {"data": short, "vocabulary": plain["vocabulary"]}, "Parallel text is two files"),
        (plain | {"vocabulary": None}, "needs the model's vocabulary"),
        (plain | {"budget": "bleu:1pt"}, "bleu does not apply to language-model"),
        (plain | {"test": job["data"]}, "line 1 is not text"),
        (job | {"vocabulary": short}, "applies to text"),
        (job | {"data": parallel["data"], "vocabulary": plain["vocabulary"]}, "no nn.Embedding"),
    ]
    for spec, problem in cases:
        with pytest.raises(SpecError, match=problem):
            workload(spec)
