"""Tiny BERTs with random weights. A job that needs no labels needs no trained model either."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from evoprune.pruning.runtime.scoring import score

WORDS = [f"w{index}" for index in range(20)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "##s", "query", "passage", ":", ",", *WORDS]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def tokenizer():
    """A word that ends in s takes two tokens."""
    inner = Tokenizer(models.WordPiece({word: index for index, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    specials = [("[CLS]", 2), ("[SEP]", 3)]
    inner.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **{f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")},
    )


def bert(folder, head="Model", labels=(), **settings):
    """Saved with its tokenizer. Gives the folder and the model."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    names = {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY), max_position_embeddings=48, initializer_range=0.2, **sizes, **names, **settings
    )
    model = getattr(transformers, f"Bert{head}")(config).eval().requires_grad_(False)
    for part in (model, tokenizer()):
        part.save_pretrained(folder)
    return str(folder), model


def sentences(count, seed, shortest=4, longest=6):
    chance, found = random.Random(seed), {}
    while len(found) < count:
        words = chance.choices(WORDS, k=chance.randint(shortest, longest))
        found[" ".join(word + "s" * (chance.random() < 0.1) for word in words)] = None
    return list(found)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def scores_of(started, rates=None, split="test"):
    """The job's own figures for the dense model or a pruned one, and that model."""
    member = started.member
    if rates is not None:
        member.become(started.source, started.recipe(rates))
    runner = member.teacher if rates is None else member.student
    return started.workload.values(score(runner, member.teacher, split)), runner.model
