"""Texts for an embedder, each behind one of its prompts."""

from dataclasses import replace
from importlib.resources import files
from typing import Any

import torch

from evoprune.pruning.data.examples import Examples, NamedInputCollator, group_numbers
from evoprune.pruning.data.tables import Table, plain_name
from evoprune.pruning.data.tokenized import classified_texts
from evoprune.pruning.models.pretrained.pooling import POOLING_MASK
from evoprune.pruning.models.pretrained.sentence_embedders import SentenceEmbedder

_PROMPTS_OF_COLUMNS = {
    **dict.fromkeys(("query", "question", "anchor"), ("query",)),
    **dict.fromkeys(("document", "passage", "positive", "negative", "answer"), ("document", "passage", "corpus")),
}


def general_text() -> Table:
    """Sentences of many kinds, which were written for this project by a language model."""
    lines = files("evoprune.pruning.data").joinpath("general_text.txt").read_text(encoding="utf-8").splitlines()
    return Table({"text": lines}, list(range(1, len(lines) + 1)), "the general text")


def prompted_texts(
    table: Table, columns: list[str], embedder: SentenceEmbedder, prefix: str | None
) -> list[tuple[str, str]]:
    """Each cell with its prompt: `prefix`, or the one that its column names, or else any of the model's.

    Users may ask for any of those, so the texts are dealt out among them. Equal texts get the same.
    """
    named, pairs = dict(embedder.prompts), []
    for column in columns:
        own = [named[name] for name in _PROMPTS_OF_COLUMNS.get(plain_name(column), ()) if name in named]
        prompts = own[:1] or list(dict.fromkeys([embedder.default_prompt, *named.values()]))
        prompts = prompts if prefix is None else [prefix]
        texts = [text for text in table.columns[column] if text]
        pairs += [
            (prompts[n % len(prompts)], text) for n, text in zip(group_numbers(texts).tolist(), texts, strict=True)
        ]
    return list(dict.fromkeys(pairs))  # A query that stands beside each of its passages is one text.


def embedded_texts(
    tokenizer: Any, embedder: SentenceEmbedder, pairs: list[tuple[str, str]], window: int, source: str, notes: list[str]
) -> Examples:
    def cased(text: str) -> str:
        return text.lower() if embedder.lower_case else text

    examples = classified_texts(tokenizer, [[cased(prompt + text) for prompt, text in pairs]], window, source, notes)
    if embedder.pools_prompt:
        return examples
    collator = examples.collator
    assert isinstance(collator, NamedInputCollator) and collator.lengths is not None
    lengths = {prompt: _prompt_length(tokenizer, cased(prompt)) for prompt in {prompt for prompt, _ in pairs}}
    places = torch.arange(int(collator.lengths.max()))
    first = torch.tensor([lengths[prompt] for prompt, _ in pairs]).unsqueeze(1)
    pooled = (places >= first) & (places < collator.lengths.unsqueeze(1))
    return replace(examples, collator=replace(collator, arrays=collator.arrays | {POOLING_MASK: pooled.long()}))


def _prompt_length(tokenizer: Any, prompt: str) -> int:
    """With the special token before it, but not the one that would end it."""
    ids = tokenizer(prompt)["input_ids"] if prompt else []
    return len(ids) - (bool(ids) and ids[-1] in tokenizer.all_special_ids)
