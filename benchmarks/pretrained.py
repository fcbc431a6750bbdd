"""Pretrained transformers, with no retraining: python -m benchmarks.pretrained WORKLOADS

Each job goes through `evoprune run`. Its `model/` is then opened and scored here, by transformers alone.
"""

import argparse
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sacrebleu
import torch
import transformers

from benchmarks.jobs import ESTIMATE, Job, run_job

DISTILGPT2 = "distilbert/distilgpt2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
_WINDOW, _WINDOWS = 256, 24
_PREFIX = "translate English to German: "


@dataclass(frozen=True)
class Setting:
    data: Path
    out: Path
    more: list[str]

    def job(self, model: str, *flags: str) -> tuple[Job, str]:
        """Also the folder of the pruned model."""
        out = Path(tempfile.mkdtemp(dir=self.out))
        return run_job([f"--model=hf:{model}", *flags, *self.more], out), str(out / "model")


def row(workload: str, job: Job | None, *cells: str) -> str:
    cost = [f"{job.seconds / 60:.1f}", f"{job.peak_bytes / 1e9:.2f}"] if job else ["", ""]
    return f"| {' | '.join([workload, *cells, *cost])} |"


def prunable(job: Job) -> str:
    return "{:.2f}x".format((size := job.report["size"]["prunable"])["parameters"] / size["nonzero"])


def perplexity_on(name: str, text: Path) -> Callable[[Any], float]:
    """With that model's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text.read_text(encoding="utf-8"), add_special_tokens=False, return_tensors="pt")["input_ids"]
    windows = ids[0, : _WINDOW * _WINDOWS].view(_WINDOWS, 1, _WINDOW)
    return lambda model: math.exp(sum(float(model(each, labels=each).loss) for each in windows) / _WINDOWS)


def perplexity(name: str, text: Path) -> str:
    return f"perplexity {perplexity_on(name, text)(transformers.AutoModelForCausalLM.from_pretrained(name)):.1f}"


def language_model(setting: Setting, model: str, jobs: dict[str, list[str]]) -> Iterator[str]:
    name, folder = model.partition("/")[2], setting.data / "wikitext-2"
    yield row(name, None, "dense", "", perplexity(model, folder / "test.txt"))
    for label, flags in jobs.items():
        data = f"--data={folder / 'valid.txt'}", f"--window={_WINDOW}", f"--max-examples={_WINDOWS}"
        job, pruned = setting.job(model, *data, *flags)
        yield row(name, job, label, prunable(job), perplexity(pruned, folder / "test.txt"))


def distilgpt2(setting: Setting) -> Iterator[str]:
    jobs = {f"`target: {target}`": [f"--target={target}"] for target in ("50%", "70%")}
    jobs["uniform SparseGPT, 70%"] = ["--target=70%", "--method=sparsegpt", "--groups=single", "--search=rules"]
    return language_model(setting, DISTILGPT2, jobs)


def smollm2(setting: Setting) -> Iterator[str]:
    return language_model(
        setting, SMOL, {"`target: 50%`, `search: rules`, in bf16": ["--target=50%", "--search=rules"]}
    )


def labelled_batches(table: Path) -> list[tuple[Any, torch.Tensor]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    rows = sorted(
        (line.split("\t") for line in table.read_text(encoding="utf-8").splitlines()[1:]), key=lambda r: len(r[0])
    )
    parts = [rows[start : start + 32] for start in range(0, len(rows), 32)]
    return [
        (
            tokenizer([text for text, _ in part], padding=True, return_tensors="pt"),
            torch.tensor([int(y) for _, y in part]),
        )
        for part in parts
    ]


def accuracy_on(table: Path) -> Callable[[Any], float]:
    batches = labelled_batches(table)
    rows = sum(len(y) for _, y in batches)
    return lambda model: 100 * sum(int((model(**x).logits.argmax(1) == y).sum()) for x, y in batches) / rows


def distilbert(setting: Setting) -> Iterator[str]:
    folder, kind = setting.data / "sst-2", transformers.AutoModelForSequenceClassification
    on_data, on_test, model = (
        accuracy_on(folder / "test.tsv"),
        accuracy_on(folder / "dev.tsv"),
        kind.from_pretrained(DISTILBERT),
    )
    yield row("DistilBERT", None, "dense", "", f"accuracy {on_test(model):.1f}%")
    files = {"data": "test", "train": "train", "test": "dev"}
    data = [f"--{field}={folder / name}.tsv" for field, name in files.items()]
    job, pruned = setting.job(DISTILBERT, "--budget=accuracy:1pt", f"--confidence={ESTIMATE}", *data)
    yield row(
        "DistilBERT", job, "`accuracy:1pt`", prunable(job), f"accuracy {on_test(kind.from_pretrained(pruned)):.1f}%"
    )

    # Global magnitude over the same weights, bisected on all of the job's data.
    weights = [model.get_parameter(name) for group in job.report["groups"] for name in group["weights"]]
    dense, lowest = [weight.clone() for weight in weights], on_data(model) - 1
    magnitudes = torch.cat([weight.abs().flatten() for weight in dense])

    def pruned_at(rate: float) -> Any:
        threshold = magnitudes.kthvalue(max(1, int(rate * len(magnitudes)))).values
        for weight, original in zip(weights, dense, strict=True):
            weight.copy_(original * (original.abs() > threshold))
        return model

    within, over = 0.0, 0.8
    for _ in range(5):
        middle = (within + over) / 2
        within, over = (middle, over) if on_data(pruned_at(middle)) >= lowest else (within, middle)
    yield row(
        "DistilBERT",
        None,
        "global magnitude",
        f"{1 / (1 - within):.2f}x",
        f"accuracy {on_test(pruned_at(within)):.1f}%",
    )


def bleu(name: str, folder: Path) -> str:
    model, tokenizer = (
        kind.from_pretrained(name) for kind in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer)
    )
    sides = ((folder / f"test.raw.{side}").read_text(encoding="utf-8").splitlines() for side in ("en", "de"))
    pairs, said = sorted(zip(*sides, strict=True), key=lambda pair: len(pair[0])), []
    for start in range(0, len(pairs), 50):
        x = tokenizer([_PREFIX + source for source, _ in pairs[start : start + 50]], padding=True, return_tensors="pt")
        said += tokenizer.batch_decode(
            model.generate(**x, max_new_tokens=2 * x["input_ids"].shape[1]), skip_special_tokens=True
        )
    return f"BLEU {sacrebleu.corpus_bleu(said, [[target for _, target in pairs]]).score:.1f}"


def t5(setting: Setting) -> Iterator[str]:
    folder = setting.data / "multi30k"
    flags = "--max-examples=240", "--generations=0", "--distill-steps=0", f"--confidence={ESTIMATE}"
    yield row("t5-small", None, "dense", "", bleu(T5, folder))
    job, pruned = setting.job(
        T5, "--budget=bleu:1pt", *flags, *(f"--data={folder}/valid.raw.{side}" for side in ("en", "de"))
    )
    yield row("t5-small", job, "`bleu:1pt`, `generations: 0`, `distill_steps: 0`", prunable(job), bleu(pruned, folder))


def main() -> None:
    benchmarks = {each.__name__: each for each in (distilgpt2, distilbert, t5, smollm2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    print(
        "| model | job | fewer prunable weights | on the test file | minutes | peak GB of a process |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as out, torch.no_grad():
        setting = Setting(
            options.workloads / "data", Path(out), [f"--workers={options.workers}"] if options.workers else []
        )
        for name in options.only:
            for line in benchmarks[name](setting):
                print(line, flush=True)


if __name__ == "__main__":
    main()
