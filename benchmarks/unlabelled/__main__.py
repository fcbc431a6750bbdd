"""Speed in onnxruntime from inputs alone: python -m benchmarks.unlabelled WORKLOADS"""

import argparse
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.jobs import run_in_process
from benchmarks.pretrained import DISTILBERT
from benchmarks.records import Record, RunLog, comma_separated, markdown_table
from benchmarks.unlabelled import served, texts
from benchmarks.unlabelled.served import Subject
from benchmarks.workloads import DEFAULT_CACHE
from evoprune.pruning.spec.job import JobSpec

_EMBEDDERS = {f"minilm-l{depth}": f"sentence-transformers/all-MiniLM-L{depth}-v2" for depth in (6, 12)}
_RERANKER, _TAGGER = "cross-encoder/ms-marco-MiniLM-L6-v2", "dslim/bert-base-NER"
_NAMES = *_EMBEDDERS, "reranker", "tagger", "distilbert"
_CLASSIFIER = "AutoModelForSequenceClassification"
_TEST_ROWS = 872  # as many as SST-2's dev file has, so that every index is equally large


def open_subject(name: str, folder: Path) -> Subject:
    sources = {
        "reviews": texts.reviews(folder, "dev"),
        "encyclopedia": texts.encyclopedia(folder, "test")[::8][:_TEST_ROWS],
        "captions": texts.captions(folder, "test")[:_TEST_ROWS],
    }
    reviews, encyclopedia = texts.reviews(folder, "train"), texts.encyclopedia(folder, "valid")
    if name in _EMBEDDERS:
        return Subject(_EMBEDDERS[name], "AutoModel", "cosine:0.05abs", reviews, sources, served.compare_vectors)
    if name == "reranker":
        ranked = {each: texts.retrieved(sources[each], 300) for each in ("encyclopedia", "captions")}
        pairs = texts.retrieved(encyclopedia, 4000)
        return Subject(_RERANKER, _CLASSIFIER, "agreement:15pt", pairs, ranked, served.compare_rankings)
    if name == "tagger":
        compare = partial(served.compare_entities, transformers.AutoConfig.from_pretrained(_TAGGER).id2label)
        tests = {each: sources[each] for each in ("encyclopedia", "captions")}
        return Subject(
            _TAGGER, "AutoModelForTokenClassification", "entity-agreement:10pt", encyclopedia, tests, compare
        )
    compare = partial(served.compare_classes, texts.review_labels(folder, "dev"))
    data = texts.reviews(folder, "test")
    return Subject(DISTILBERT, _CLASSIFIER, "agreement:3pt", data, {"reviews": sources["reviews"]}, compare)


def _jobs(name: str, subject: Subject, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The fields that differ. DistilBERT's two jobs get the same sentences, and one of them the labels too."""
    data = texts.write(options.cache / f"unlabelled-{name}.txt", subject.data)
    jobs = {"no labels": {"data": data, "budget": subject.budget}}
    if name == "distilbert":
        train = texts.write(options.cache / "unlabelled-reviews.txt", texts.reviews(options.workloads, "train"))
        jobs["labels"] = {"data": str(options.workloads / "data/sst-2/test.tsv"), "budget": "accuracy:1.5pt"}
        jobs = {job: fields | {"train": train} for job, fields in jobs.items()}
    return jobs


def _run(fields: dict[str, Any], folder: Path) -> Record:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    report = run_in_process(JobSpec(**fields), folder)
    return {"minutes": report["seconds"] / 60, "verdict": report["verdict"], "budgets": report["budgets"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", type=comma_separated(str, _NAMES), default=list(_NAMES))
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--time-limit", default="19m")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--log", type=Path, help="a file of the runs so far, which are not repeated")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    log, rows = RunLog(options.log), []
    shared = {"effort": options.effort, "time_limit": options.time_limit, "seed": options.seed, "runtime": "onnx"}
    for name in options.only:
        subject, folders, minutes = open_subject(name, options.workloads), {}, {}
        for job, fields in _jobs(name, subject, options).items():
            folders[job] = options.cache / f"unlabelled-{name}-{job.replace(' ', '-')}-{options.seed}"
            run = partial(_run, {"model": f"hf:{subject.model}"} | shared | fields, folders[job])
            minutes[job] = f"{log.figures({'workload': name, 'job': job} | shared, run)['minutes']:.0f}"
        with torch.no_grad():
            found = log.figures({"workload": name} | shared, partial(served.compare_served, subject, folders))
        for runner, each in found.items():
            speedup = "{1:.2f}x ({0:.2f} to {2:.2f})".format(*each["speedup"])
            scores = (f"{source} {key} {value:.3f}" for source in subject.tests for key, value in each[source].items())
            rows.append([name, runner, f"{each['ms']:.3g}", speedup, "; ".join(scores), minutes.get(runner, "")])
    print(markdown_table(["workload", "model", "ms", "over plain int8", "on text that no job saw", "minutes"], rows))


if __name__ == "__main__":
    main()
