"""Questions about passages: SQuAD's JSON, or a table with a question and its context in each row."""

import json
import random
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from evoprune.pruning.data.columns import column_named, find_column, list_in, literal_in
from evoprune.pruning.data.examples import GROUP, Examples, NamedInputCollator, group_numbers
from evoprune.pruning.data.tables import PARQUET, Table
from evoprune.pruning.data.text import padded
from evoprune.pruning.data.tokenized import as_examples
from evoprune.pruning.models.pretrained.huggingface import quiet_transformers
from evoprune.pruning.spec.errors import SpecError, describe, listing
from evoprune.pruning.spec.files import starts_with, text_lines

# A batch's extras. The second is [rows, time, 2]: each token's place in the passage, and -1 outside it.
QUESTION, CHARACTERS = "question", "characters"
USUAL_WINDOW, _OVERLAP = 384, 128  # tokens, as in BERT's own evaluation
_MOST_QUESTIONS = 40_000


@dataclass(frozen=True)
class Question:
    text: str
    passage: str
    answers: tuple[str, ...] | None  # Empty if it has none, and None if that is not known.


@dataclass(frozen=True)
class QuestionCollator(NamedInputCollator):
    questions: tuple[Question, ...] = ()
    may_abstain: bool = False  # as in SQuAD 2.0


def read_squad(path: Path, source: str, encoding: str) -> list[Question] | None:
    """None for a file that is not one JSON object with `data`."""
    document = None
    if starts_with(path, PARQUET):
        return None
    with suppress(ValueError, RecursionError):
        document = json.loads("".join(text_lines(path, source, encoding)), strict=False)
    articles = document.get("data") if isinstance(document, dict) else None
    if articles is None:
        return None
    try:
        if articles and "paragraphs" not in articles[0]:  # as transformers' examples keep it
            return [_question(each, each["context"]) for each in articles]
        paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
        return [_question(each, paragraph["context"]) for paragraph in paragraphs for each in paragraph["qas"]]
    except (KeyError, TypeError, AttributeError, UnicodeError) as error:
        raise SpecError(
            f"{source} is not laid out as SQuAD is ({describe(error)}). Each of its data needs paragraphs, each of "
            "those a context and qas, and each of those a question."
        ) from None


def _question(record: dict[str, Any], passage: str) -> Question:
    (record["question"] + passage).encode()  # JSON can hold half of a character, on which tokenizers crash.
    answers = () if record.get("is_impossible") else _answer_texts(record.get("answers"))
    return Question(record["question"].strip(), passage.strip(), answers)


def _answer_texts(answers: Any) -> tuple[str, ...] | None:
    """Of a list of answers or of their texts, or of one object with a list of texts."""
    if answers is None:
        return None
    answers = answers.get("text", ()) if isinstance(answers, dict) else answers
    listed = answers if isinstance(answers, list | tuple) else [answers]
    return tuple(str(each.get("text", "") if isinstance(each, dict) else each) for each in listed)


def questions_in(table: Table, text_columns: list[str], label_column: str | None) -> list[Question]:
    names = [
        column_named(table, ("question", "query")),
        column_named(table, ("context", "passage", "paragraph", "text")),
    ]
    if len(text_columns) == 2:
        names = [find_column(table, name, "text_column") for name in text_columns]
    if None in names:
        raise SpecError(
            f"{table.source} needs a question and a context in each row, and has {listing(list(table.columns))}. "
            "Name those two columns with text_column, or give SQuAD's JSON."
        )
    label = column_named(
        table, (label_column,) if label_column else ("answers.text", "answers", "answer", "answertext")
    )
    cells = table.columns[label] if label and any(table.columns[label]) else [None] * len(table.lines)
    rows = zip(*(table.filled(name or "") for name in names), cells, strict=True)
    return [Question(text, passage, None if cell is None else _answers_in(cell)) for text, passage, cell in rows]


def _answers_in(cell: str) -> tuple[str, ...] | None:
    cell = re.sub(r"array\((\[.*?\])(,\s*dtype=[^)]*)?\)", r"\1", cell, flags=re.DOTALL)  # as pandas writes a dict
    found = literal_in(cell)
    if isinstance(found, dict) or (isinstance(found, list) and list_in(cell) is None):
        return _answer_texts(found)
    listed = list_in(cell)
    return tuple(filter(None, [cell] if listed is None else listed))


def question_examples(tokenizer: Any, questions: list[Question], window: int, source: str, seed: int) -> Examples:
    """A long passage is cut into windows that overlap, and each is a row."""
    questions = [each for each in questions if each.text and each.passage]
    if not questions or not tokenizer.is_fast:
        problem = "has no questions" if not questions else "needs a tokenizer that says where each token stands"
        raise SpecError(f"{source} {problem}. Check it, and save the model with a tokenizer.json.")
    if len(questions) > _MOST_QUESTIONS:
        questions = random.Random(seed).sample(questions, _MOST_QUESTIONS)
    with quiet_transformers():
        # A question may take a quarter of the window, so that the passage always moves on.
        places = tokenizer([each.text for each in questions], add_special_tokens=False, return_offsets_mapping=True)
        ends = [own[: window // 4][-1][1] if own else 0 for own in places["offset_mapping"]]
        encoded = tokenizer(
            [each.text[:end] for each, end in zip(questions, ends, strict=True)],
            [each.passage for each in questions],
            truncation="only_second",
            max_length=window,
            stride=min(_OVERLAP, window // 3),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_attention_mask=True,
        )
    numbers, offsets = torch.tensor(encoded.pop("overflow_to_sample_mapping")), encoded.pop("offset_mapping")
    inside = padded([[int(side == 1) for side in encoded.sequence_ids(row)] for row in range(len(numbers))]) == 1
    characters = torch.stack([padded([[pair[end] for pair in row] for row in offsets]) for end in (0, 1)], 2)
    extras = {
        QUESTION: numbers,
        GROUP: group_numbers([each.passage for each in questions])[numbers],
        CHARACTERS: characters.masked_fill(~inside.unsqueeze(2), -1).int(),
    }
    plain = as_examples(encoded, source, extras).collator
    # A file whose answers are all empty is a test set without them.
    is_labelled = all(each.answers is not None for each in questions) and any(each.answers for each in questions)
    may_abstain = is_labelled and not all(each.answers for each in questions)
    collator = QuestionCollator(**vars(plain), questions=tuple(questions), may_abstain=may_abstain)
    return collator.examples(numbers if is_labelled else None, source)
