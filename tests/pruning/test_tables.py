import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoprune import SpecError
from evoprune.pruning.data import columns
from evoprune.pruning.data import tables as reading
from evoprune.pruning.data.labels import class_map
from evoprune.pruning.data.tables import Table
from tests.reading import assert_same, load

ROWS = [
    ("Café, with a view; nice", "None"),
    ('She said "no"\nand left', "Praise"),
    *((f"plain words, number {index}", ["None", "Praise"][index % 2]) for index in range(12)),
]


def delimited(rows=ROWS, header=("text", "label"), **options):
    csv.writer(out := io.StringIO(), **options).writerows([header, *rows] if header else rows)
    return out.getvalue()


def parquet():
    pyarrow.parquet.write_table(
        pyarrow.table({"text": [r[0] for r in ROWS], "label": [r[1] for r in ROWS]}), out := io.BytesIO()
    )
    return out.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "upload"

    def read_(content, text=(), label=None, encoding="utf-8"):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = reading.read_table(path, "data", encoding, 0, [])
        names = columns.text_columns(table, list(text), label)
        names.append(columns.label_column(table, label, names))
        return list(zip(*(table.filled(name) for name in names), strict=True))

    return read_


SAVED = {
    "clean": delimited(),
    "bom-and-semicolons": delimited(delimiter=";").encode("utf-8-sig"),
    "tabs": delimited(delimiter="\t"),
    "bars": delimited(delimiter="|"),
    "title-and-empty-rows": "Reviews, 2024\n\n".replace(",", "")
    + delimited([("", ""), *ROWS[:5], (), *ROWS[5:], ("", "")]),
    "padded-title": "sep=;\nReviews;;\n;;\n"
    + delimited([(*row, "") for row in ROWS], (" TEXT ", "Label", ""), delimiter=";"),
    "title-with-the-separator": "Reviews, March 2024\n" + delimited(),
    "unnamed-column": delimited([(text, "", label) for text, label in ROWS], ("text", "", "label")),
    "index-column": delimited([(index, *row) for index, row in enumerate(ROWS)], ("", "review", "verdict")),
    "no-header": delimited(header=None),
    "repeated-header": delimited(ROWS[:6]) + delimited(ROWS[6:]),
    "json-lines": "\n\n".join(
        json.dumps({"label": label, "id": i, "text": text}) for i, (text, label) in enumerate(ROWS)
    ),
    "json-array": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1),
    "parquet": parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, name):
    assert read(SAVED[name]) == ROWS


def test_quotes_in_an_unquoted_tsv_are_text(read):
    rows = [('" an opening quote', "0"), ('a closing one "', "1"), *((f"words {i}", str(i % 2)) for i in range(9))]
    assert read("".join(f"{text}\t{label}\n" for text, label in [("sentence", "label"), *rows])) == rows


@given(st.lists(st.text('ab ,;|"\né', min_size=1, max_size=12), min_size=4, max_size=12), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_is_read_back(read, cells, separator):
    rows = [(f"{index} {cell}.", str(index % 2)) for index, cell in enumerate(cells)]
    assert read(delimited(rows, delimiter=separator), ["text"]) == rows


def test_a_known_pair_is_inferred_in_its_order_and_others_are_asked_for(read):
    rows = [(f"second {i}", f"first {i}", str(i % 2)) for i in range(9)]
    assert read(delimited(rows, ("Hypothesis", "premise", "label")))[0] == ("first 0", "second 0", "0")
    with pytest.raises(SpecError, match="title, body could be the text.* text_column"):
        read(delimited(rows, ("title", "body", "label")))
    assert read(delimited(rows, ("title", "body", "label")), ["Body"])[0] == ("first 0", "0")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (delimited() + "one, two,None\n", "line 17 has 3 values"),
        (delimited() + '"open,None\n', "line 17 a quote is not closed"),
        (delimited() + "unlabelled,\n", "1 rows have no 'label', the first in line 17"),
        (delimited([(*row, row[1]) for row in ROWS], ("text", "a", "b")), "a, b could be the labels"),
        (delimited() + "a\0b,None\n", "line 17 .* holds a NUL"),
        ("text,label\n", "no rows under a header"),
        ('{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ('{"text": "\\ud83d", "label": 1}', "record 1 holds half of a character"),
        (parquet()[:-20], "cut off or damaged"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_broken_table_is_named_with_its_line(read, content, problem):
    with pytest.raises(SpecError, match=problem):
        read(content)


def test_json_lines_under_a_stray_line_are_not_taken_for_csv(tmp_path):
    (tmp_path / "a.JSONL").write_text("// exported\n" + SAVED["json-lines"])
    with pytest.raises(SpecError, match="line 1 is not JSON"):
        reading.read_table(tmp_path / "a.JSONL", "data", "utf-8", 0, [])


def test_a_long_table_is_sampled_from_end_to_end(read, monkeypatch):
    monkeypatch.setattr(reading, "MOST_ROWS", 50)
    kept = [int(text[4:]) for text, _ in read(delimited([(f"row {index}", index % 2) for index in range(1000)]))]
    assert len(kept) == 50 and kept == sorted(kept) and 300 < sum(kept) / 50 < 700


@pytest.mark.parametrize(
    ("own", "given", "labels", "expected"),
    [
        (["POSITIVE", "NEGATIVE"], [], ["negative", " Positive", "1", "0.0"], [1, 0, 1, 0]),
        (["5", "1"], [], ["1", "5.0"], [1, 0]),
        (["tench, Tinca tinca", "goldfish"], [], ["Goldfish", "tench"], [1, 0]),
        (None, [], ["TRUE", "false", "LABEL_1"], [1, 0, 1]),
        (None, [], ["spam", "Ham", "ham"], [1, 0, 0]),
        (["a", "b"], ["spam", "ham"], ["ham"], [1]),
    ],
)
def test_labels_are_mapped_by_name_or_number(own, given, labels, expected):
    assert class_map(given, own, set(labels), 2, folders=False).encode(labels, "data").tolist() == expected


def test_a_pair_is_kept_whole_where_one_side_repeats(read):
    rows = [(f"premise {i // 5}", f"hypothesis {i}", str(i % 2)) for i in range(30)]
    assert read(delimited(rows, ("premise", "hypothesis", "label"))) == rows


def test_numbers_are_taken_by_name_and_an_unclear_comma_is_named():
    table = Table({"b": ["1,5", "2"], "a": ["3", "4"], "c": ["998", "1,002"]}, [2, 3], "data")
    assert columns.features(table, ["A", "b"], []).tolist() == [[3, 1.5], [4, 2]]
    with pytest.raises(SpecError, match="'1,002' may mark thousands"):
        columns.features(table, ["c"], [])


def test_a_label_that_the_model_lacks_is_named():
    with pytest.raises(SpecError, match="'neutral' is none of the model's 2 classes"):
        class_map([], ["yes", "no"], {"yes", "neutral"}, 2, folders=False).encode(["neutral"], "data")


def test_a_table_of_numbers_gives_the_examples_of_its_arrays(mlp, data, tmp_path):
    rows = [
        [*(repr(value).replace(".", ",") for value in x), "abcd"[y]]
        for x, y in zip(*(each.tolist() for each in data), strict=True)
    ]
    (tmp_path / "valid.csv").write_text(delimited(rows, [*(f"f{i}" for i in range(12)), "Class"], delimiter=";"))
    assert_same(load(mlp, tmp_path / "valid.csv"), load(mlp, data))


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1251", "хорошо"), ("shift_jis", "表示が良い"), ("gbk", "很好看"), ("cp1252", "café"), ("utf-16", "café")],
)
@pytest.mark.parametrize("kind", ["csv", "json lines"])
def test_a_table_in_another_encoding_is_refused_until_that_is_set(read, encoding, word, kind):
    rows = [(f"{word if index == 7 else 'plain'} words {index}", str(index % 2)) for index in range(12)]
    records = "\n".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) for text, label in rows)
    content = (delimited(rows) if kind == "csv" else records).encode(encoding)
    line = 1 if encoding == "utf-16" else 9 if kind == "csv" else 8
    with pytest.raises(SpecError, match=f"^data: line {line} is not text in the encoding utf-8. Set encoding"):
        read(content)
    assert read(content, encoding=encoding) == rows


def test_the_specs_encoding_reaches_every_table(mlp, tmp_path):
    rows = [[*range(index, index + 12), "абвг"[index % 4]] for index in range(8)]
    path = tmp_path / "valid.csv"
    path.write_bytes(delimited(rows, [*(f"f{i}" for i in range(12)), "label"]).encode("cp1251"))
    with pytest.raises(SpecError, match="valid.csv': line 2 is not text"):
        load(mlp, path)
    sets = load(mlp, path, test=path, encoding="Windows-1251")
    assert sets.classes.names == list("абвг") and sets.examples["test"].y.tolist() == [0, 1, 2, 3] * 2
