import csv
import datetime
import json

import openpyxl
import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.errors import UserError
from tests.corpus.support import PAIRS, read, read_reported, save, table, workbook

pytestmark = pytest.mark.quick

WRITERS = {
    "a.csv": table,
    "b.csv": lambda rows: table(rows, delimiter=";"),
    "c.csv": lambda rows: table(rows, delimiter="\t"),
    "d.txt": lambda rows: table(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
    "e.xlsx": lambda rows: workbook(Sheet=rows),
}
LAYOUTS = {
    "no header": PAIRS,
    "no header, extra column": [(*pair, "CC-BY (Tom, 2020)") for pair in PAIRS],
    "no header, title": [("My sentences",), (), *PAIRS],
    "title": [("Glossary, spring",), (), ("Exported", "Monday"), ("en", "de"), *PAIRS],
    "empty rows": [("en", "de"), *PAIRS[:2], (), ("", ""), *PAIRS[2:], ("", "")],
    "extra columns": [("ID", "English", "Note", "Deutsch")]
    + [(n, a, "ok", b) for n, (a, b) in enumerate(PAIRS)],
    "roles": [("Target text", "Source text", "source_id")] + [(b, a, 1) for a, b in PAIRS],
    "roles with languages": [("Target (de-DE)", "Source (en-US)")] + [(b, a) for a, b in PAIRS],
    "origin column": [("source", "text_en", "text_de")] + [("web", *pair) for pair in PAIRS],
    "group names": [("Source", "Target"), ("English (United States)", "German (Germany)"), *PAIRS],
    "offset": [(), *(("", *pair) for pair in PAIRS)],
    "joined files": [("en", "de"), *PAIRS[:2], ("en", "de"), *PAIRS[2:]],
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, name, layout):
    pairs, report = read_reported(save(tmp_path / name, WRITERS[name](LAYOUTS[layout])))
    assert pairs == PAIRS
    assert any("first two columns" in line for line in report.lines()) == layout.startswith(
        ("no h", "offset")
    )


@pytest.mark.parametrize("name", WRITERS)
def test_line_breaks_and_tabs_in_cells(tmp_path, name):
    pairs = [("one\ntwo", "eins\tzwei"), ("three", "drei\n\nvier"), *PAIRS]
    assert read(save(tmp_path / name, WRITERS[name]([("en", "de"), *pairs]))) == pairs


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hello', "Hallo"), ("two", "zwei"), ("three", "drei")],
        [('"Hello', "Hallo"), ("two", "zwei"), ('three"', "drei")],
        [("one", '"eins'), ('two"', "zwei")],
        [('"Go."', '"Geh."'), ('Say "two"', "zwei")],
        [("Hi.", "No."), ("it is", "to be"), ("no", "no")],
        [("the", "der"), ("to", "zu"), ("it", "es")],
        [("one\rtwo", "eins"), ("three", "drei")],
    ],
)
def test_raw_tsv_is_taken_literally(tmp_path, pairs):
    assert read(save(tmp_path / "a.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs))) == pairs


def test_excel_quotes_commas_in_tab_separated_text(tmp_path):
    path = save(tmp_path / "a.txt", 'Go.\tGeh.\r\n"Yes, sir."\tJa.\r\n', "utf-16")
    assert read(path) == [("Go.", "Geh."), ("Yes, sir.", "Ja.")]


def test_unquoted_commas_do_not_hide_the_semicolon(tmp_path):
    path = save(tmp_path / "a.csv", "Yes, sir;Ja, Herr\nNo, Tom;Nein, Tom\n")
    assert read(path) == [("Yes, sir", "Ja, Herr"), ("No, Tom", "Nein, Tom")]


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("dog,Hund; Köter\ncar,Auto; Wagen\n", [("dog", "Hund; Köter"), ("car", "Auto; Wagen")]),
        ("dog; Hund\ncar; Auto\n", [("dog", "Hund"), ("car", "Auto")]),
        ("Words, spring\n'Go';'Allez'\n", [("'Go'", "'Allez'")]),
    ],
)
def test_punctuation_is_not_taken_for_the_separator(tmp_path, text, pairs):
    assert read(save(tmp_path / "a.csv", text)) == pairs


def test_an_unclosed_csv_quote_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"a\.csv, line 3: a quote"):
        read(save(tmp_path / "a.csv", 'en,de\na,b\n"c,d\ne,f\n'))


def test_rows_that_would_misalign_are_counted(tmp_path):
    pairs, report = read_reported(save(tmp_path / "a.csv", "en,de\nYes, sir,Ja\nonly\nA\rB,C\n"))
    assert pairs == [("A\rB", "C")]
    assert list(report.skipped.values()) == [1, 1]
    assert "line 2: 'Yes' -> 'sir'" in report.lines()[0]


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("fr,en,de\nOui,Yes,Ja\n", "fr, en, de.*languages=", {"languages": ("en", "de")}),
        ("en,de,DE\nYes,Ja,Jo\n", "2 'de', 3 'DE'.*columns=", {"columns": (1, 2)}),
        ("source,target,translation\nYes,Jo,Ja\n", "columns=", {"columns": ("Source", "translation")}),
        ("CC-BY 2.0 (France)\tJa\tYes\n", "columns=", {"columns": (3, 2)}),
        ("1\tYes\t7\tJa\n", "2 'Yes'.*columns=", {"columns": ("2", "4")}),
        ("en\tde\tYes\tJa\nen\tde\tYes\tJa\n", "columns=", {"columns": (3, 4)}),
        ("en,zh-CN,zh-TW\nYes,Ja,Jo\n", "zh-cn, zh-tw", {"languages": ("en", "zh_CN")}),
    ],
)
def test_ambiguous_tables_list_the_choices(tmp_path, text, message, options):
    path = save(tmp_path / "a.csv", text)
    with pytest.raises(UserError, match=message):
        read(path)
    assert set(read(path, **options)) == {("Yes", "Ja")}


def test_columns_by_any_name(tmp_path):
    path = save(tmp_path / "a.csv", "left,right\nYes,Ja\n")
    assert read(path, columns=("right", "left")) == [("Ja", "Yes")]
    with pytest.raises(UserError, match=r"no column 'up'.*1 'left', 2 'right'"):
        read(path, columns=("up", "left"))


def test_indonesian_is_told_from_a_key_column(tmp_path):
    assert ParallelCorpus.from_file(save(tmp_path / "a.csv", "id,en\nAnjing,Dog\n")).languages == ("id", "en")
    assert read(save(tmp_path / "a.csv", "id,en,de\ndog,Dog,Hund\n")) == [("Dog", "Hund")]


def test_words_below_a_header_are_not_another_header(tmp_path):
    assert read(save(tmp_path / "a.csv", "en,fr\nto,de\nyes,oui\n")) == [("to", "de"), ("yes", "oui")]


def test_running_text_is_not_a_table(tmp_path):
    with pytest.raises(UserError, match="to from_files"):
        read(save(tmp_path / "train.en", "Yes, it runs.\nNo, it sits.\n"))
    with pytest.raises(UserError, match="to from_files"):
        read(save(tmp_path / "one_column.tsv", "de\nJa, Tom\nNein\nGut, danke\nHallo\n"))


def test_workbook_cells_read_as_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in [("en", "de"), (7, 2.5), (True, datetime.date(2024, 2, 1)), (0.25, 3)]:
        book.active.append(row)
    book.active["A2"].number_format, book.active["A4"].number_format = "000", "0%"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [("007", "2.5"), ("TRUE", "2024-02-01"), ("25%", "3")]


def test_workbook_sheets(tmp_path):
    content = workbook(
        Notes=[("By", "Tom")], One=[("en", "de"), ("Yes", "Ja")], Two=[("de", "en"), ("Nein", "No")]
    )
    pairs, report = read_reported(save(tmp_path / "a.xlsx", content))
    assert pairs == [("Yes", "Ja"), ("No", "Nein")]
    assert report.lines() == ["Sheets read: One, Two. Not read: Notes."]
    with pytest.raises(UserError, match=r"several sheets.*: A, B"):
        read(save(tmp_path / "a.xlsx", workbook(A=PAIRS, B=PAIRS)))


def test_json_values_stay_text_and_gaps_are_counted(tmp_path):
    lines = ['{"src": 1.50, "tgt": "x"}', '{"src": null, "tgt": "y"}', '{"src": "\\ud83d", "tgt": "z"}']
    pairs, report = read_reported(save(tmp_path / "a.jsonl", "\n".join(lines)))
    assert (pairs, report.skipped.total()) == ([("1.50", "x")], 2)


@pytest.mark.parametrize("keys", [("en", "de"), ("left", "right")])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("gap", [None, "", "absent"])
def test_a_gap_in_the_first_record_does_not_turn_the_direction(tmp_path, keys, nested, gap):
    records = [dict(zip(keys, pair, strict=True)) for pair in [(gap, "Nein"), ("Yes", "Ja")]]
    if gap == "absent":
        del records[0][keys[0]]
    lines = [json.dumps({"translation": record} if nested else record) for record in records]
    assert read(save(tmp_path / "a.jsonl", "\n".join(lines))) == [("Yes", "Ja")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"en": "a", "de": "b"}\n{"en": "a",\n', "line 2: not valid JSON"),
        ('[{"en": "a", "de": "b"}]', "line 1: not one object.*JSON array"),
        ('{"aaa": "Yes", "bbb": "Ja", "ccc": "Oui"}', "1 'aaa', 2 'bbb', 3 'ccc'.*columns="),
    ],
)
def test_json_refusals(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / "a.jsonl", text))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
def test_a_failed_formula_is_skipped_and_counted(tmp_path, name):
    good = [("Total", "Summe"), ("#NAME? means a typo", "#NAME? heißt Tippfehler"), ("#YES!", "#JA!")]
    bad = [("- Free delivery", "#NAME?"), ("Price", "#N/A"), ("#REF!", "Preis"), ("Sum", "#WERT!")]
    rows = [("en", "de"), *good, *bad]
    content = (
        workbook(S=rows) if name == "a.xlsx" else table(rows, delimiter="," if name == "a.csv" else "\t")
    )
    pairs, report = read_reported(save(tmp_path / name, content))
    assert (pairs, report.skipped) == (good, {"a spreadsheet's error value": 4})


def test_a_cell_that_excel_stored_as_an_error_is_skipped(tmp_path):
    book = openpyxl.Workbook()
    for row in [("en", "de"), ("Total", "Summe"), ("Price", "#DIV/0!")]:
        book.active.append(row)
    assert book.active["B3"].data_type == "e"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [("Total", "Summe")]
