"""The benchmark's inputs, made from the workloads' text."""

import csv
import re
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

Pairs = list[tuple[str, str]]
PASSAGES_PER_QUERY = 5
_QUERY_WORDS, _LONGEST_SENTENCE = 6, 40


def reviews(folder: Path, split: str) -> list[str]:
    return [row["sentence"] for row in _sst_2(folder, split)]


def review_labels(folder: Path, split: str) -> list[int]:
    return [int(row["label"]) for row in _sst_2(folder, split)]


def _sst_2(folder: Path, split: str) -> list[dict[str, str]]:
    with (folder / f"data/sst-2/{split}.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def captions(folder: Path, split: str) -> list[str]:
    return (folder / f"data/multi30k/{split}.raw.en").read_text(encoding="utf-8").splitlines()


def encyclopedia(folder: Path, split: str) -> list[str]:
    """WikiText's sentences, without the words that it replaced."""
    text = (folder / f"data/wikitext-2/{split}.txt").read_text(encoding="utf-8")
    text = re.sub(r" @(.)@ ", r"\1", text.replace(" <unk>", ""))
    paragraphs = (line.strip() for line in text.splitlines() if not line.strip().startswith("="))
    sentences = (each for line in paragraphs for each in re.split(r"(?<= \.) ", line))
    return list(dict.fromkeys(each for each in sentences if 6 <= len(each.split()) <= _LONGEST_SENTENCE))


def retrieved(sentences: list[str], queries: int, seed: int = 0) -> Pairs:
    """What a first stage hands a reranker: for a few words of one sentence, the best matches by TF-IDF."""
    random, vectorizer = np.random.default_rng(seed), TfidfVectorizer(stop_words="english")
    index, pairs = vectorizer.fit_transform(sentences), []
    for row in random.permutation(len(sentences))[:queries]:
        words = vectorizer.build_analyzer()(sentences[row])
        if len(words) >= 3:
            query = " ".join(words[each] for each in sorted(random.permutation(len(words))[:_QUERY_WORDS]))
            matches = (index @ vectorizer.transform([query]).T).toarray().ravel()
            # Without the sentence itself, which any model would put first.
            best = [each for each in np.argsort(-matches)[: PASSAGES_PER_QUERY + 1] if each != row]
            pairs += [(query, sentences[each]) for each in best[:PASSAGES_PER_QUERY]]
    return pairs


def write(path: Path, rows: list[str] | Pairs) -> str:
    lines = [row if isinstance(row, str) else "\t".join(row) for row in rows]
    header = [] if isinstance(rows[0], str) else ["query\tpassage"]
    path.write_text("\n".join([*header, *lines]) + "\n", encoding="utf-8")
    return str(path)
