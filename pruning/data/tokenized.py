"""Text through a Hugging Face model's own tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import MASK, Examples, NamedInputCollator, Rows
from evoprune.pruning.data.text import Seq2SeqCollator, TextCollator, padded
from evoprune.pruning.models.outputs import Convention, Tokens
from evoprune.pruning.models.pretrained.huggingface import quiet_transformers
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import JobSpec

DEFAULT_WINDOW = 512  # however many positions the model has: the cost of a window grows faster than its length
_NGRAM_TOKENS = 24  # So many equal tokens in a row are taken for copied text.


def window_for(spec: JobSpec, config: Any, tokenizer: Any, usual: int = DEFAULT_WINDOW) -> int:
    positions = getattr(config, "max_position_embeddings", None) or 0
    if any(name in config.model_type for name in ("roberta", "camembert", "mpnet")):
        positions -= 2  # Their position ids start at 2.
    most = min(limit for limit in (positions, tokenizer.model_max_length) if limit > 0)
    if spec.window and not 2 <= spec.window <= most:
        raise SpecError(
            f"is {spec.window}, but the model takes 2 to {most} tokens. Give one within that.", field="window"
        )
    return spec.window or min(most, usual)


def classified_texts(tokenizer: Any, columns: list[list[str]], window: int, source: str, notes: list[str]) -> Examples:
    return as_examples(encoded_texts(tokenizer, columns, window, source, notes), source, {})


def encoded_texts(
    tokenizer: Any, columns: list[list[Any]], window: int, source: str, notes: list[str], **options: Any
) -> Any:
    """One column of texts or two, each row cut to the window."""
    if not columns[0]:
        raise SpecError(f"{source} holds no text. Check the file.")
    with quiet_transformers():
        encoded = tokenizer(*columns, truncation=True, max_length=window, return_attention_mask=True, **options)
    lengths = [len(ids) for ids in encoded[MASK]]
    if not min(lengths):
        raise SpecError(f"{source}: the text '{columns[0][lengths.index(0)][:40]}' has no tokens. Remove its row.")
    if window in lengths:
        notes.append(f"{source}: {lengths.count(window):,} texts were cut to {window} tokens.")
    return encoded


def as_examples(encoded: Any, source: str, extras: dict[str, Tensor]) -> Examples:
    arrays = {name: padded(rows).clamp(min=0) for name, rows in encoded.items()}
    lengths = torch.tensor([len(ids) for ids in encoded[MASK]])
    return NamedInputCollator(arrays, lengths=lengths, extras=extras).examples(None, source)


@dataclass(frozen=True)
class TokenizedTextCollator(TextCollator):
    """Each window stands alone, as perplexity is usually reported for these models: its first token is no target."""

    def cut(self, ids: list[int], window: int, source: str) -> Examples:
        rows = [ids[start : start + window] for start in range(0, len(ids) - 1, window)]
        if not rows:
            raise SpecError(f"{source} has under two tokens. Give more text.")
        tokens = padded(rows, window)
        return Examples(tokens[:, :-1].clamp(min=0), tokens[:, 1:].contiguous(), source, collator=self, running=True)

    def without_lines_of(self, examples: Examples, other: Examples) -> tuple[Examples, int]:
        """Tokens do not keep to lines, so whole windows are dropped: those that share a long n-gram with `other`."""
        known = set(_ngram_hashes(other.x.flatten()[None])[0].tolist())
        kept = [row for row, hashes in enumerate(_ngram_hashes(examples.x)) if known.isdisjoint(hashes.tolist())]
        if not kept:
            raise SpecError(f"{examples.source} holds only held-out text. Give other text, or drop train.")
        return examples.take(kept), len(examples) - len(kept)

    def epoch(self, examples: Examples, batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        return torch.randperm(len(examples), generator=generator).split(batch_size)


def _ngram_hashes(ids: Tensor) -> Tensor:
    """[rows, starts]: a polynomial hash, modulo 2**64, of the n-gram at each start."""
    starts = max(ids.shape[1] - _NGRAM_TOKENS + 1, 0)
    hashes = ids.new_zeros(len(ids), starts)
    for offset in range(_NGRAM_TOKENS if starts else 0):
        hashes = hashes * 1_000_003 + ids[:, offset : offset + starts]
    return hashes


def running_text(tokenizer: Any, text: str, window: int, source: str) -> Examples:
    with quiet_transformers():
        ids = tokenizer(text, add_special_tokens=False, return_attention_mask=False)["input_ids"]
    return TokenizedTextCollator(0, Convention(names=("input_ids",))).cut(ids, window, source)


@dataclass(frozen=True)
class TokenizedSeq2SeqCollator(Seq2SeqCollator):
    tokenizer: Any
    bleu_tokenizer: ClassVar[str] = "13a"

    def translate(self, model: nn.Module, x: Tokens) -> list[str]:
        source = x.ids[0]
        most = min(2 * source.shape[1] + 10, (getattr(model.config, "max_position_embeddings", None) or 1 << 30) - 1)
        # Greedy, whatever the model's generation config says, so that BLEU is repeatable.
        options = {"num_beams": 1, "do_sample": False, "num_return_sequences": 1, "max_new_tokens": most}
        options |= {"use_cache": True, "return_dict_in_generate": False}
        with quiet_transformers():
            ids = model.generate(source, attention_mask=torch.ones_like(source), **options)  # type: ignore[operator]
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)


def parallel_text(tokenizer: Any, model: nn.Module, sides: list[list[str]], window: int, source: str) -> Examples:
    with quiet_transformers():
        encoded = tokenizer(sides[0], text_target=sides[1], truncation=True, max_length=window)
    x, y = padded(encoded["input_ids"]), padded(encoded["labels"])
    settings: Any = model.generation_config
    start = settings.decoder_start_token_id
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART's start is the language, at the labels' end.
        start = int(model.prepare_decoder_input_ids_from_labels(labels=torch.tensor(encoded["labels"][:1]))[0, 0])  # type: ignore[operator]
    convention = Convention(names=("input_ids", "decoder_input_ids"))
    collator = TokenizedSeq2SeqCollator(settings.bos_token_id if start is None else start, 0, (), convention, tokenizer)
    return Examples(x, y, source, collator=collator, references=tuple(sides[1]))


def prefix_for(spec: JobSpec, config: Any, first_source: str, notes: list[str]) -> str:
    """T5's own for the two languages that the files' suffixes name, unless the text already has it."""
    tasks = getattr(config, "task_specific_params", None) or {}
    known = {name: each["prefix"] for name, each in tasks.items() if isinstance(each, dict) and each.get("prefix")}
    if spec.prefix is not None or not known or first_source.startswith(tuple(each.strip() for each in known.values())):
        return spec.prefix or ""
    task = "translation_" + "_to_".join(PurePath(path).suffix[1:].lower() for path in spec.paths("data"))
    if task in known:
        return known[task]
    notes.append(f"The model knows prefixes such as '{next(reversed(known.values()))}', and none was given as prefix.")
    return ""
