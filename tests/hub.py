"""Tiny Hugging Face models, made and trained here."""

import functools
import random

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests import texts

WORDS = ["[PAD]", "[UNK]", "[END]", "good", "bad", "café", *texts.WORDS[2:], *texts.FOREIGN[3:]]


def tokenizer(ends):
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if ends:
        inner.post_processor = processors.TemplateProcessing("$A [END]", "$A [END] $B [END]", [("[END]", 2)])
    specials = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[END]"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=["input_ids", "attention_mask"], **specials
    )


def reviews(count, seed):
    """(text, label name)"""
    chance, rows = random.Random(seed), []
    for line in texts.sentences(count, seed):
        label = chance.choice(["None", "Praise"])
        line.insert(chance.randrange(len(line)), "good" if label == "Praise" else "bad")
        rows.append((" ".join([*line, "café"]), label))
    return rows


@torch.enable_grad()
def _fitted(model, batch, steps, rate=5e-3):
    optimizer = torch.optim.Adam(model.eval().parameters(), rate)
    for step in range(steps):
        optimizer.zero_grad()
        model(**batch(step)).loss.backward()
        optimizer.step()
    return model


@functools.cache
def classifier():
    torch.manual_seed(0)
    # Not in alphabetical order, so that only the names can map the labels.
    names = {"id2label": {0: "Praise", 1: "None"}, "label2id": {"Praise": 0, "None": 1}}
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS), dim=16, n_layers=2, n_heads=2, hidden_dim=32, max_position_embeddings=128, **names
    )
    words = tokenizer(ends=True)

    def batch(step):
        lines, labels = zip(*reviews(32, 100 + step), strict=True)
        return {
            **words(list(lines), padding=True, return_tensors="pt"),
            "labels": torch.tensor([each == "None" for each in labels]).long(),
        }

    return _fitted(transformers.DistilBertForSequenceClassification(config), batch, 60), words


@functools.cache
def language_model(family="gpt2"):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "bos_token_id": 2, "eos_token_id": 2}
    # The figures that tests/compatibility pins are those of GPT-2 after 200 steps.
    steps = 200 if family == "gpt2" else 60
    if family == "gpt2":
        config = transformers.GPT2Config(
            n_embd=24, n_layer=2, n_head=2, n_positions=64, initializer_range=0.15, **sizes
        )
    else:
        sizes |= {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(num_key_value_heads=1, max_position_embeddings=131072, **sizes)
    words = tokenizer(ends=False)

    def batch(step):
        ids = words(" ".join(word for line in texts.sentences(70, 100 + step) for word in line), return_tensors="pt")
        ids = ids["input_ids"][0, :320].view(-1, 32)
        return {"input_ids": ids, "labels": ids}

    return _fitted(transformers.AutoModelForCausalLM.from_config(config), batch, steps), words


@functools.cache
def translator():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, eos_token_id=2, **sizes)
    words = tokenizer(ends=True)

    def batch(step):
        lines = texts.sentences(32, 100 + step)
        encoded = words(
            [" ".join(line) for line in lines],
            text_target=[" ".join(texts.translated(line)) for line in lines],
            padding=True,
            return_tensors="pt",
        )
        return {**encoded, "labels": encoded["labels"].where(encoded["labels"] > 0, -100)}

    return _fitted(transformers.T5ForConditionalGeneration(config), batch, 300, 1e-2), words


COLOURS = ["red", "green", "blue"]


def pictures(count, seed):
    """[count, 8, 8, 3] bytes, in which the class's channel is brighter, and the classes."""
    chance = np.random.default_rng(seed)
    y = np.arange(count) % 3
    return (chance.integers(0, 170, (count, 8, 8, 3)) + 60 * np.eye(3)[y][:, None, None]).astype(np.uint8), y


def write_pictures(folder, count, seed, names=COLOURS):
    for index, (pixels, label) in enumerate(zip(*pictures(count, seed), strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / names[label] / f"{index}.PNG")
    return str(folder)


@functools.cache
def image_classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label=dict(enumerate(COLOURS)), **sizes)
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})

    def batch(step):
        x, y = pictures(30, 100 + step)
        return {**processor(list(x), return_tensors="pt"), "labels": torch.tensor(y)}

    return _fitted(transformers.ViTForImageClassification(config), batch, 40), processor


def saved(parts, folder, **options):
    for part in parts:
        part.save_pretrained(folder, **options)
    return str(folder)


def write_table(path, rows, header="text,label"):
    path.write_text("".join(f"{line}\n" for line in (header, *map(",".join, rows))), encoding="utf-8")
    return str(path)
