import gzip
import io
import json
import zipfile

import pytest

from keras_transformer.errors import UserError
from keras_transformer.files.reading import MAX_LINE
from tests.corpus.support import read, save, tmx_file, tmx_unit, workbook, zipped

pytestmark = pytest.mark.quick

HUGE = MAX_LINE + 600_000
TOO_MUCH = {
    "line.tsv": (lambda: "a\tb\nc\t" + "x" * HUGE, "line 2: a line is longer"),
    "field.csv": (lambda: 'en,de\na,"' + ("x" * 9999 + "\n") * (HUGE // 10_000), "line 2: a quoted field"),
    "unit.tmx": (lambda: tmx_file(tmx_unit(("en", "x" * HUGE))), "line 5: a unit or tag is longer"),
    "tag.tmx": (lambda: tmx_file("", source="x" * HUGE), "line 3: a unit or tag is longer"),
    "entry.po": (
        lambda: 'msgid "a"\nmsgstr ""\n' + f'"{"x" * 9999}"\n' * 1100,
        "a catalogue entry is longer",
    ),
    "deep.tmx": (lambda: tmx_file(tmx_unit(("en", "<hi>" * 5000))), "line 5: .*limit of 100 levels"),
    "deep.jsonl": (lambda: '{"en": ' + "[" * 50_000, "line 1: .*limit of 100 levels"),
    "bomb.tmx.gz": (lambda: gzip.compress(b"<tmx>" + b" " * 40_000_000), "250 times"),
    "wide.csv": (lambda: "a," * 100_000, "limit of 1,000 columns"),
    "wide.jsonl": (lambda: json.dumps({f"k{n}": "a" for n in range(1001)}), "limit of 1,000 columns"),
    "bomb.zip": (lambda: zipped({"a.tsv": bytes(40_000_000)}), "250 times"),
    "bomb.xlsx": (lambda: zipped({"xl/workbook.xml": bytes(40_000_000)}), "250 times"),
    "nested.zip": (lambda: zipped({"a.zip": zipped({"a.tsv": "a\tb"})}), "zip inside a zip"),
    "broken.xlsx": (lambda: zipped({"a": "b"}), "not a readable workbook"),
    "old.xls": (lambda: b"\xd0\xcf\x11\xe0\xa1\xb1", r"Save it as \.xlsx"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_past_a_limit_the_message_names_it(tmp_path, name):
    content, message = TOO_MUCH[name]
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, content()))


def test_long_but_real_input_is_read(tmp_path):
    text = "[word] " * 50_000 + "end"
    assert read(save(tmp_path / "a.csv", f'en,de\n"{text}",b\n')) == [(text, "b")]
    assert read(save(tmp_path / "a.jsonl", f'{{"en": "{text}", "de": "b"}}')) == [(text, "b")]


def test_entities_in_a_workbook_are_not_expanded(tmp_path):
    book = zipfile.ZipFile(io.BytesIO(workbook(Sheet=[("Yes", "Ja")])))
    parts = {name: book.read(name) for name in book.namelist()}
    for name, part in parts.items():
        if b">Yes<" in part:
            parts[name] = b'<!DOCTYPE x [<!ENTITY e "ha">]>' + part.replace(b">Yes<", b">&e;<")
    with pytest.raises(UserError, match="declares the XML entity 'e'"):
        read(save(tmp_path / "a.xlsx", zipped(parts)))


def test_parts_of_a_workbook_that_are_not_xml_do_no_harm(tmp_path):
    book = zipfile.ZipFile(io.BytesIO(workbook(Sheet=[("Yes", "Ja")])))
    parts = {name: book.read(name) for name in book.namelist()} | {"xl/media/logo.png": b"\x89PNG\r\n\0"}
    assert read(save(tmp_path / "a.xlsx", zipped(parts))) == [("Yes", "Ja")]


def padded_workbook(before, padding):
    book = zipfile.ZipFile(io.BytesIO(workbook(Sheet=[("Yes", "Ja")])))
    return zipped({name: book.read(name).replace(before, padding + before, 1) for name in book.namelist()})


@pytest.mark.parametrize(
    ("before", "element", "message"),
    [
        (b"</row>", b"<c/>", "a row of more than the limit of 16,384 cells"),
        (b"</sheetData>", b"<row/>", "XML tags .* limit of 20 a byte"),
        (b"</cellXfs>", b"<xf/>", "XML tags .* limit of 20 a byte"),
    ],
)
def test_millions_of_empty_elements_are_refused_unparsed(tmp_path, monkeypatch, before, element, message):
    content = padded_workbook(before, element * 2_000_000)
    assert len(content) < 30_000
    monkeypatch.delattr("openpyxl.load_workbook")
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / "a.xlsx", content))


def test_a_row_as_wide_as_excels_is_read(tmp_path):
    assert read(save(tmp_path / "a.xlsx", padded_workbook(b"</row>", b"<c/>" * 16_382))) == [("Yes", "Ja")]
