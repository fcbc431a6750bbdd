"""Choosing how text is read for a Hugging Face model, by what the model is for."""

from pathlib import Path

from evoprune.pruning.data import columns, questions, sentences, tagged, tokenized
from evoprune.pruning.data.context import RawDataset, ReadingContext
from evoprune.pruning.data.examples import GROUP, Examples, group_numbers
from evoprune.pruning.data.label_columns import find_labels
from evoprune.pruning.data.pairs import Pairs, read_pairs, repeats_queries
from evoprune.pruning.data.tables import Table, is_surely_table, looks_like_table, read_text_lines
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import text_lines
from evoprune.pruning.spec.metrics import AGREEMENT, KL, MRR, NDCG, OUTPUT_ERROR, RECALL, family

_MOST_CHARACTERS = 16 << 20  # of plain text for a tokenizer: about four million tokens
_RANKING_METRICS = {RECALL, NDCG, MRR}


class TextReader:
    def __init__(self, context: ReadingContext) -> None:
        self._context, self._spec, self._model = context, context.spec, context.model
        self._settled, self._notes = context.settled, context.notes
        self._tokenizer = context.pretrained.tokenizer()
        self._generates = context.pretrained.keywords and context.model.can_generate()

    def read(self, path: Path, source: str, field: str) -> RawDataset:
        pretrained = self._context.pretrained
        if pretrained.task == "token-classification":
            return self._tagged(path, source, field)
        if pretrained.task == "question-answering":
            return self._questions(path, source)
        if pretrained.embedder:
            return self._sentences(self._texts(path, source, field))
        if not self._generates:
            return self._classified(self._texts(path, source, field), field)
        if self._model.config.is_encoder_decoder:
            return self._translations(self._context.table(path, source))
        return self._running_text(path, source)

    def general_text(self) -> Examples | None:
        """For a job on an embedder's texts: others, which are of many kinds."""
        if not (self._context.pretrained.embedder and "window" in self._settled):
            return None
        return self._embedded(sentences.general_text(), ["text"], [])

    def parallel_text(self, sides: list[list[str]], source: str) -> RawDataset:
        if not self._generates or not self._model.config.is_encoder_decoder:
            raise SpecError(f"{source} is parallel text, but the model is no seq2seq model. Check both.")
        if "prefix" not in self._settled:
            self._settled["prefix"] = tokenized.prefix_for(self._spec, self._model.config, sides[0][0], self._notes)
        sides = [[self._settled["prefix"] + line for line in sides[0]], sides[1]]
        return RawDataset(tokenized.parallel_text(self._tokenizer, self._model, sides, self._window(source), source))

    def _texts(self, path: Path, source: str, field: str) -> Table:
        """A table, or else a text on each line. Commas alone make a table only where labels may be wanted."""
        spec, task = self._spec, self._context.task
        has_no_labels = field == "train" or spec.is_label_free or task in ("embedding", "outputs")
        names = self._settled.get("text_column", spec.text_column)
        is_table = len(names) == 2 or task == "ranking" or (field == "data" and (names or spec.label_column))
        if is_table or looks_like_table(path, source, spec.encoding, "\t" if has_no_labels else "\t;,|", names):
            return self._context.table(path, source)
        return read_text_lines(path, source, spec.encoding, spec.seed, self._notes)

    def _window(self, source: str, usual: int = tokenized.DEFAULT_WINDOW) -> int:
        if self._tokenizer is None:
            raise SpecError(f"{source} is text, but the model comes with no tokenizer. Save that into its folder.")
        window = tokenized.window_for(self._spec, self._model.config, self._tokenizer, usual)
        return self._settled.setdefault("window", window)

    def _text_columns(self, table: Table) -> list[str]:
        """Those of `data`. A single one may have another name here, as where one of the files is lines of text."""
        known = self._settled.get("text_column", self._spec.text_column)
        if "text_column" in self._settled and len(known) == 1 and not columns.column_named(table, known):
            may_differ = len(table.columns) == 1 or not self._spec.text_column
            if may_differ and len(own := columns.text_columns(table, [], self._spec.label_column)) == 1:
                return own
        names = columns.text_columns(table, known, self._spec.label_column)
        self._settled.setdefault("text_column", names)
        return names

    def _classified(self, table: Table, field: str) -> RawDataset:
        window, source = self._window(table.source), table.source
        if pairs := self._pairs(table, field):
            sides = [pairs.queries, pairs.passages]
            encoded = tokenized.encoded_texts(self._tokenizer, sides, window, source, self._notes)
            examples = tokenized.as_examples(encoded, source, {GROUP: group_numbers(pairs.queries)})
            return RawDataset(examples, pairs.relevance)
        names = self._text_columns(table)
        _, labels = find_labels(self._context, table, names, field)
        texts = [table.columns[each] for each in names]
        return RawDataset(tokenized.classified_texts(self._tokenizer, texts, window, source, self._notes), labels)

    def _pairs(self, table: Table, field: str) -> Pairs | None:
        """A model with one score is a reranker if the queries in `data` have several passages, and budgets agree."""
        spec, wanted = self._spec, {family(each.metric) for each in self._spec.budgets}
        has_one_score = field == "data" and not spec.task and self._model.config.num_labels == 1
        may_rank = has_one_score and wanted <= {*_RANKING_METRICS, AGREEMENT, KL, OUTPUT_ERROR}
        must_rank = self._context.task == "ranking" or (may_rank and bool(wanted & _RANKING_METRICS))
        if not (may_rank or must_rank):
            return None
        try:
            pairs = read_pairs(table, spec.text_column, spec.label_column)
            if not pairs.has_rankings and field != "train":
                raise SpecError(
                    f"{table.source} has {len(pairs.queries):,} passages for {len(set(pairs.queries)):,} queries, "
                    "which leaves no order to score. Give several for each, or task: outputs with output-error:5%."
                )
        except SpecError:
            if must_rank or repeats_queries(table):
                raise
            return None
        self._context.task = "ranking"
        self._settled.setdefault("text_column", pairs.columns)
        self._settled["label_column"] = spec.label_column
        return pairs

    def _translations(self, table: Table) -> RawDataset:
        names = self._text_columns(table)
        if len(names) == 1:  # The labels are the texts to generate.
            target = columns.label_column(table, self._settled.get("label_column", self._spec.label_column), names)
            if target is None:
                raise SpecError(f"{table.source} has no target texts, which a seq2seq model's decoder reads. Add them.")
            names = [*names, target]
            self._settled.setdefault("label_column", target)
        return self.parallel_text([table.filled(each) for each in names], table.source)

    def _sentences(self, table: Table) -> RawDataset:
        names = columns.text_columns(
            table, self._spec.text_column if len(table.columns) > 1 else [], self._spec.label_column
        )
        self._settled.setdefault("text_column", names)
        return RawDataset(self._embedded(table, names, self._notes))

    def _embedded(self, table: Table, names: list[str], notes: list[str]) -> Examples:
        embedder = self._context.pretrained.embedder
        assert embedder is not None
        window = self._window(table.source, embedder.most_tokens or tokenized.DEFAULT_WINDOW)
        self._settled["prefix"] = self._spec.prefix
        texts = sentences.prompted_texts(table, names, embedder, self._spec.prefix)
        return sentences.embedded_texts(self._tokenizer, embedder, texts, window, table.source, notes)

    def _tagged(self, path: Path, source: str, field: str) -> RawDataset:
        spec, window = self._spec, self._window(source)
        self._settled |= {"text_column": spec.text_column, "label_column": spec.label_column}
        is_table = is_surely_table(path, source, spec.encoding) and path.suffix.lower() not in (".tsv", ".csv")
        found = None if is_table else tagged.read_conll(path, source, spec.encoding, spec.label_column)
        found = found or tagged.sentences_in(self._texts(path, source, field), spec.text_column, spec.label_column)
        examples, tags = tagged.tagged_examples(self._tokenizer, found, window, source, self._notes)
        return RawDataset(examples, tags if field != "train" or spec.epochs else None)

    def _questions(self, path: Path, source: str) -> RawDataset:
        spec, window = self._spec, self._window(source, questions.USUAL_WINDOW)
        self._settled |= {"text_column": spec.text_column, "label_column": spec.label_column}
        found = questions.read_squad(path, source, spec.encoding)
        if found is None:
            found = questions.questions_in(self._context.table(path, source), spec.text_column, spec.label_column)
        return RawDataset(questions.question_examples(self._tokenizer, found, window, source, spec.seed))

    def _running_text(self, path: Path, source: str) -> RawDataset:
        window = self._window(source)
        if self._spec.text_column or is_surely_table(path, source, self._spec.encoding):
            table = self._context.table(path, source)
            rows = zip(*(table.columns[each] for each in self._text_columns(table)), strict=True)
            text = "\n\n".join(" ".join(cells) for cells in rows)
        else:
            lines, length = [], 0
            for line in text_lines(path, source, self._spec.encoding):
                lines.append(line)
                length += len(line)
                if length > _MOST_CHARACTERS:
                    break
            text = "".join(lines)
        if len(text) > _MOST_CHARACTERS:
            self._notes.append(f"Of {source}, the first {_MOST_CHARACTERS:,} characters were read.")
        return RawDataset(tokenized.running_text(self._tokenizer, text[:_MOST_CHARACTERS], window, source))
