"""Queries and their passages, for a reranker."""

from dataclasses import dataclass

from evoprune.pruning.data.columns import column_named, find_column, list_in
from evoprune.pruning.data.tables import LABEL_NAMES, Table, number, plain_name
from evoprune.pruning.spec.errors import SpecError, listing

_QUERIES = ("query", "querytext", "question", "anchor", "sentence1", "text1", "texta")
_PASSAGES = (
    "passage",
    "passagetext",
    "document",
    "doc",
    "candidate",
    "context",
    "answer",
    "sentence2",
    "text2",
    "textb",
)
_LISTS = ("passages", "documents", "docs", "candidates", "texts", "contexts")
_POSITIVES, _NEGATIVES = ("positive", "positives", "pos"), ("negative", "negatives", "neg")
_RELEVANCE = (*LABEL_NAMES, "relevance", "relevant", "rel", "isselected", "grade", "score", "scores")
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


@dataclass(frozen=True)
class Pairs:
    queries: list[str]
    passages: list[str]
    relevance: list[str] | None
    columns: list[str]  # of the query and the passage, if the table has one for each

    @property
    def has_rankings(self) -> bool:
        """Whether a typical query has several passages."""
        return len(self.queries) >= 2 * len(set(self.queries))


def repeats_queries(table: Table) -> bool:
    query = column_named(table, _QUERIES)
    return query is not None and len(table.lines) >= 2 * len(set(table.columns[query]))


def read_pairs(table: Table, text_columns: list[str], label_column: str | None) -> Pairs:
    """A row is one pair, or a query with a list of passages, or one with its positives and negatives."""
    given = [find_column(table, name, "text_column") for name in text_columns]
    query = given[0] if given else column_named(table, _QUERIES)
    sides = {column_named(table, _POSITIVES): "1", column_named(table, _NEGATIVES): "0"}
    if query and None not in sides and len(given) < 2:
        rows = [
            (each, passage, relevance)
            for column, relevance in sides.items()
            for each, cell in zip(table.filled(query), table.columns[column or ""], strict=True)
            for passage in _cells(cell)
        ]
        queries, passages, labels = map(list, zip(*dict.fromkeys(rows), strict=True)) if rows else ([], [], [])
        return Pairs(queries, passages, labels, [])

    passage = given[1] if given[1:] else column_named(table, (*_PASSAGES, *_LISTS, "text", "sentence"))
    if not (query and passage):
        texts = [name for name, cells in table.columns.items() if any(" " in cell for cell in cells[:50])]
        if len(texts) != 2:
            raise SpecError(
                f"{table.source}: ranking needs a query and a passage in each row, and it has "
                f"{listing(list(table.columns))}. Name those two columns with text_column."
            )
        query, passage = texts
    others = [name for name in table.columns if name not in (query, passage)]
    label = column_named(table, _RELEVANCE) or (others[0] if len(others) == 1 and others[0].isdecimal() else None)
    if label_column and plain_name(label_column) in map(plain_name, table.columns):
        label = find_column(table, label_column, "label_column")
    lists = [_cells(cell) for cell in table.filled(passage)]
    queries = [each for each, passages in zip(table.filled(query), lists, strict=True) for _ in passages]
    relevance = _relevance(table, label, lists) if label and any(table.columns[label]) else None
    return Pairs(queries, [each for passages in lists for each in passages], relevance, [query, passage])


def _cells(cell: str) -> list[str]:
    found = list_in(cell)
    return [each for each in ([cell] if found is None else found) if each]


def _relevance(table: Table, column: str, passages: list[list[str]]) -> list[str]:
    values = []
    for cell, own, line in zip(table.filled(column), passages, table.lines, strict=True):
        found = [_WORDS.get(each.lower(), each) for each in _cells(cell)]
        if len(found) != len(own) or None in map(number, found):
            raise SpecError(
                f"{table.source}: '{column}' is '{cell[:40]}' in line {line}. Give a number for each passage, "
                "with 0 for one that is not relevant."
            )
        values += found
    return values
