"""The files that taggers, rerankers and the others come with, as people save them. And a job on each."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from evoprune import SpecError
from evoprune.pruning.data.tagged import Sentences, tagged_examples
from evoprune.pruning.report.summary import summarize
from tests.encoders import TAGS, bert, sentences, write_lines
from tests.parts import checked, prepare
from tests.reading import whole
from tests.support import quick

TEXTS = [text.replace(" ", " , ", index % 3) for index, text in enumerate(sentences(24, seed=0))]
WORDS = [text.split() for text in sentences(24, seed=0)]
TAGGED = [[TAGS[(row + place) % 5] for place in range(len(words))] for row, words in enumerate(WORDS)]
QUERIES, PASSAGES = sentences(12, 1, 2, 3), np.reshape(sentences(36, 2), (12, 3)).tolist()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    heads = {
        "embedding": ("Model", (), {}),
        "classification": ("ForSequenceClassification", ["no", "yes"], {}),
        "token-classification": ("ForTokenClassification", TAGS, {}),
        "ranking": ("ForSequenceClassification", ["score"], {}),
        "question-answering": ("ForQuestionAnswering", (), {}),
        "multi-label": (
            "ForSequenceClassification",
            ["red", "blue", "dark green"],
            {"problem_type": "multi_label_classification"},
        ),
        "outputs": ("ForMaskedLM", (), {}),
    }
    return {
        task: bert(tmp_path_factory.mktemp(task), head, names, **more)[0] for task, (head, names, more) in heads.items()
    }


@pytest.fixture
def assert_alike(folders, tmp_path):
    def assert_alike(task, files, labelled):
        found = []
        for name, lines in files.items():
            path = write_lines(tmp_path / name, lines)
            workload = prepare(folders[task], path, test=path).workload
            batch = whole(workload.splits["test"])
            assert (workload.task.name, batch.y is not None) == (task, labelled), name
            found.append((batch.x.arrays, batch.y, batch.extras))
            torch.testing.assert_close(found[-1], found[0], msg=name)
        return found[0]

    return assert_alike


def records(rows):
    return [json.dumps(row) for row in rows]


@pytest.mark.parametrize("task", ["embedding", "classification"])
def test_texts_with_no_labels(assert_alike, task):
    files = {
        "lines.txt": TEXTS,
        "spaced.txt": ["\ufeff", *(f" {text}\r\n" for text in TEXTS)],
        "quoted.csv": ["Text", *(f'"{text}"' if "," in text else text for text in TEXTS)],
        "unquoted.csv": ["My sentences", "", "sentence", *TEXTS],
        "bare.csv": TEXTS,
        "trailing.csv": ["```csv", "text;", *(f"{text};" for text in TEXTS), "```"],
        "indexed.tsv": ["id\tbody", *(f"{row}\t{text}" for row, text in enumerate(TEXTS))],
        "records.jsonl": records({"text": text} for text in TEXTS),
        "strings.json": [json.dumps(TEXTS)],
    }
    arrays, *_ = assert_alike(task, files, labelled=False)
    assert len(arrays["input_ids"]) == len(TEXTS)


def test_a_table_that_is_called_txt_is_known_by_the_header_of_data(folders, tmp_path):
    lines = ["review,stars", *(f"{text},{row % 2}" for row, text in enumerate(sentences(24, seed=0)))]
    data, test = (write_lines(tmp_path / name, lines) for name in ("data.csv", "test.txt"))
    assert len(prepare(folders["classification"], data, "agreement:9pt", test=test).workload.splits["test"]) == 24


def conll(form, head=()):
    rows = zip(WORDS, TAGGED, strict=True)
    return [
        *head,
        *("".join(form.format(n + 1, *pair) + "\n" for n, pair in enumerate(zip(*row, strict=True))) for row in rows),
    ]


def test_tagged_sentences(assert_alike):
    numbers = [[TAGS.index(tag) for tag in tags] for tags in TAGGED]
    files = {
        "plain.conll": conll("{1} {2}"),
        "2003.txt": conll("{1} NN B-NP {2}", ["-DOCSTART- -X- -X- O", ""]),
        "header.tsv": [line.lower() + "\n" for line in conll("{1}\t{2}", ["Word\tTag"])],
        "numbered.iob2": [f"# sent_id = 1\n{each}" for each in conll("{0}\t{1}\t{2}\t-")],
        "commas.csv": conll("{1},{2}", ["tokens,ner_tags"]),
        "titled.txt": conll("{1};{2}", ["Entities of May", "", "word;tag"]),
        "by-id.csv": [
            "Sentence #,Word,Tag",
            *(
                f"{n},{w},{t}"
                for n, row in enumerate(zip(WORDS, TAGGED, strict=True))
                for w, t in zip(*row, strict=True)
            ),
        ],
        "names.jsonl": records({"tokens": w, "tags": t} for w, t in zip(WORDS, TAGGED, strict=True)),
        "numbers.jsonl": records({"id": 1, "tokens": w, "ner_tags": t} for w, t in zip(WORDS, numbers, strict=True)),
        "pandas.csv": ["tokens,labels", *(f'"{np.array(w)}","{t}"' for w, t in zip(WORDS, TAGGED, strict=True))],
    }
    files["header.tsv"][0] = "Word\tTag"
    _, y, _ = assert_alike("token-classification", files, labelled=True)
    assert y[y >= 0].tolist() == np.hstack(numbers).tolist()
    untagged = {"words.conll": conll("{1}"), "lines.txt": [" ".join(words) + "\n" for words in WORDS]}
    assert_alike("token-classification", untagged, labelled=False)


def test_words_keep_their_blanks_for_a_byte_level_tokenizer():
    tokenizer = transformers.RobertaTokenizer(
        {word: place for place, word in enumerate(["<s>", "</s>", "a", "Ġ", "Ġa"])}, [("Ġ", "a")]
    )
    examples, _ = tagged_examples(tokenizer, Sentences([["a", "a"]]), 8, "data", [])
    assert whole(examples).x.arrays["input_ids"].tolist() == [[0, 4, 4, 1]]


def test_queries_and_passages(assert_alike):
    rows = [
        (query, own[place], int(place == 0)) for place in range(3) for query, own in zip(QUERIES, PASSAGES, strict=True)
    ]
    rows = rows[:12] + sorted(rows[12:], key=lambda row: QUERIES.index(row[0]))
    files = {
        "named.csv": ["Query;Passage;Label", *(f"{q};{p};{r}" for q, p, r in rows)],
        "words.csv": ["qid,question,answer,is_selected", *(f"7,{q},{p},{bool(r)}" for q, p, r in rows)],
        "bare.tsv": [f"{q}\t{p}\t{r}" for q, p, r in rows],
        "sides.jsonl": records(
            {"query": q, "positive": p[:1], "negative": p[1:]} for q, p in zip(QUERIES, PASSAGES, strict=True)
        ),
    }
    assert_alike("ranking", files, labelled=True)
    files = {
        "lists.jsonl": records({"query": q, "documents": p} for q, p in zip(QUERIES, PASSAGES, strict=True)),
        "bare.txt": [f"{q}\t{each}" for q, p in zip(QUERIES, PASSAGES, strict=True) for each in p],
    }
    assert_alike("ranking", files, labelled=False)


def test_questions(assert_alike):
    rows = [(question, own[0], own[0].split()[1]) for question, own in zip(QUERIES, PASSAGES, strict=True)]
    paragraphs = [{"context": p, "qas": [{"question": q, "answers": [{"text": a}]}]} for q, p, a in rows]
    flat = [{"question": q, "context": p, "answers": {"text": [a], "answer_start": [3]}} for q, p, a in rows]
    files = {
        "dev.json": [json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]})],
        "flat.json": [json.dumps({"data": flat}, indent=2)],
        "hub.jsonl": records(flat),
        "pandas.csv": [
            "question,context,answers",
            *(f'{q},{p},"{ {"text": np.array([a], object)} }"' for q, p, a in rows),
        ],
        "table.csv": ["Question,Context,Answer", *map(",".join, rows)],
    }
    assert_alike("question-answering", files, labelled=True)
    assert_alike("question-answering", {"open.csv": ["question,context", *(f"{q},{p}" for q, p, _ in rows)]}, False)


def test_several_labels_a_row(assert_alike):
    flags = [[row & 1, row >> 1 & 1, row >> 2 & 1] for row in range(24)]
    names = [[name for name, flag in zip(["red", "blue", "dark green"], own, strict=True) if flag] for own in flags]
    rows = list(zip(sentences(24, seed=0), flags, names, strict=True))
    files = {
        "names.csv": ["text,labels", *(f"{text},{'; '.join(own).title()}" for text, _, own in rows)],
        "columns.csv": ["text,Dark Green,red,blue", *(f"{text},{own[2]},{own[0]},{own[1]}" for text, own, _ in rows)],
        "names.jsonl": records({"text": text, "labels": own} for text, _, own in rows),
        "flags.jsonl": records({"text": text, "labels": own} for text, own, _ in rows),
        "numbers.jsonl": records({"text": text, "labels": np.flatnonzero(own).tolist()} for text, own, _ in rows),
    }
    assert assert_alike("multi-label", files, labelled=True)[1].tolist() == flags


@pytest.mark.parametrize(
    ("task", "lines", "budget", "words"),
    [
        ("embedding", TEXTS, "accuracy:1pt", "no labels score.*cosine:0.02abs"),
        ("classification", TEXTS, "accuracy:1pt", "needs labels.*agreement:1pt"),
        ("token-classification", TEXTS, "f1:1pt", "needs labels.*entity-agreement:5pt"),
        ("token-classification", [*conll("{1} {2}"), "w1 w2 O"], "f1:1pt", "has 3 columns, and the others 2"),
        ("token-classification", [*conll("{1} {2}"), "w1 B-ORG"], "f1:1pt", "'B-ORG' is none of"),
        ("token-classification", conll("{1} {2}"), "f1:1pt", "near chance"),
        ("ranking", [f"{a}\t{b}" for a, b in zip(TEXTS, TEXTS[::-1], strict=True)], "recall@2:5pt", "no order"),
        ("question-answering", ['{"data": [{"paragraphs": [{}]}]}'], "f1:1pt", "not laid out as SQuAD"),
    ],
)
def test_bad_files_are_named(folders, tmp_path, task, lines, budget, words):
    with pytest.raises(SpecError, match=words):
        checked(folders[task], write_lines(tmp_path / "data.txt", lines), budget)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (
            "token-classification",
            {"budget": "entity-agreement:70pt", "structure": "blocks,channels", "effort": "quick"},
        ),
        ("ranking", {"budget": "agreement:25pt", "structure": "channels", "runtime": "onnx", "bits": 8}),
        ("question-answering", {"budget": "kl:0.05abs", "structure": "channels", "runtime": "onnx", "bits": 32}),
        ("multi-label", {"target": "2x", "bits": 4, "minimize": "weights"}),
        ("outputs", {"budget": "kl:0.02abs", "structure": "2:4"}),
    ],
)
def test_a_job_with_no_labels(folders, task, options, older_exporter):
    texts = sentences(160, seed=0, shortest=5, longest=5)
    if task in ("ranking", "question-answering"):
        queries = np.repeat(sentences(40, 1, 3, 3), 4).tolist()
        texts = [{"question": query, "context": text} for query, text in zip(queries, texts, strict=True)]
    minimize = {"minimize": "macs"} if "runtime" in options else {}
    report = quick(folders[task], texts, **{"distill_steps": 5} | minimize | options).report
    assert (report["spec"]["task"], report["verdict"]) == (task, "measured" if "target" in options else "verified")
    assert report["size"]["compression"] > 1 and report["transformers_class"]
    assert {"ranking": "queries", "question-answering": "passages"}.get(task, "examples") in summarize(report).headline


def test_a_segmenter_is_retrained_on_black_and_white_masks():
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1, bias=False)).eval()
    x = torch.randn(120, 1, 6, 6)
    model[2].weight.data -= model[2].weight.mean()
    y = (255 * (model(x) > 0)).to(torch.uint8)
    report = quick(model, (x[:60], y[:60]), "miou:15pt", train=(x[60:], y[60:]), epochs=1).report
    assert (report["spec"]["task"], report["verdict"]) == ("segmentation", "verified")
    assert report["metrics"]["holdout"]["dense"]["miou"] == pytest.approx(1) and report["rounds"][0]["used_labels"]
