"""Telling documents apart, keeping how they were saved, and translating HTML and Markdown in strings."""

import io
import re
import zipfile
from types import SimpleNamespace
from unittest import mock

import pytest

from keras_transformer.documents import limits
from keras_transformer.documents.file import DocumentFile, check_output_kind, document_kind
from keras_transformer.documents.job import Job
from keras_transformer.documents.translating import translate_markup
from keras_transformer.documents.updates.reusing import Earlier
from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference import translating
from keras_transformer.inference.options import SearchOptions
from keras_transformer.inference.results import Hypothesis, Translation
from keras_transformer.languages.directions import Directions, LanguageRequest
from keras_transformer.text.glossary import Glossary

pytestmark = pytest.mark.quick

SRT = "1\n00:00:01,000 --> 00:00:02,000\nCafé\n"
SAMPLES = {
    "SRT": SRT,
    "PO": 'msgid "Café"\nmsgstr "Café"\n',
    "HTML": "<p>Café</p>\n<p>Tea</p>\n",
    "Markdown": "# Café\n\nTea\n",
    "JSON": '{\n"1": "Café"\n}\n',
}


def search(texts, align):
    return [
        Translation(
            text.upper().replace("DROP X1", "GONE"),
            -len(text),
            text == "endless",
            (),
            warnings=("number",) if "7" in text else (),
        )
        for text in texts
    ]


def on_requests(search):
    return lambda requests: search([one.text for one in requests], requests[0].options.align)


def markup(texts, format, search, languages):
    """The results of `search` count as they are, with no check for losses."""
    engine, asked = SimpleNamespace(directions=Directions(languages)), [LanguageRequest()] * len(texts)
    with mock.patch.object(translating, "translate", lambda _, requests: on_requests(search)(requests)):
        return translate_markup(engine, texts, asked, format, SearchOptions(), Glossary())


def translated(kind, data, search=search):
    file = DocumentFile.read(kind, [data], "doc")
    job = Job("", Directions(), on_requests(search), SearchOptions(), LanguageRequest())
    done = job.open(file, Earlier()).translate(lambda *_: None)
    job.report.add("doc", [text for text, _ in done.texts], kind)
    return done.data


@pytest.mark.parametrize(
    ("suffix", "text", "kind"),
    [
        (".htm", "Words", "HTML"),
        (".md", "WEBVTT --> is a format", "Markdown"),
        (".srt", "WEBVTT\n", "WebVTT"),
        (".txt", SRT, "SRT"),
        ("", "<!-- a -->\n<!doctype HTML>\n<title>", "HTML"),
        ("", "<p class=a>One\ntwo</p>", "HTML"),
        ("", '<?xml version="1.0"?>\n<xliff version="1.2">', "XLIFF"),
        ("", '\ufeff{\n  "a \\" b": ', "JSON"),
        (".txt", '{"a": "b"}', None),
        (".txt", "<?xml version", None),
        (".en", "{name} has come.", None),
        (".cs", "[1] Viz výše.", None),
        ("", '["Quoted," he said.]', None),
        ("", "<b>Bold</b> words", None),
        ("", "# 1 in the charts", None),
    ],
)
def test_the_kind_is_told_by_the_name_or_else_by_a_plain_beginning(suffix, text, kind):
    assert document_kind("doc", suffix, text.encode()) == kind
    assert document_kind("doc", suffix, text.encode("utf-16")) == kind


@pytest.mark.parametrize(
    ("suffix", "head", "message"),
    [
        *[
            (suffix, b"a", r"\.txt")
            for suffix in (".xml", ".yml", ".tmx", ".csv", ".tex", ".properties", ".py")
        ],
        (".odt", b"PK\x03\x04", "Save it as DOCX"),
        ("", b"PK\x03\x04 xl/workbook.xml", "spreadsheet"),
        ("", b"%PDF-1.7", "DOCX"),
        ("", b'<?xml version="1.0"?><resources>', "it is XML"),
        (".dat", b"{\\rtf1", "markup language"),
        ("", b"#!/bin/sh", "source code"),
    ],
)
def test_other_structured_files_are_refused(suffix, head, message):
    with pytest.raises(UserError, match=f"cannot be translated.*{message}"):
        document_kind("doc", suffix, head)


def test_plain_text_is_not_written_under_the_name_of_a_document():
    for suffix in ".txt", ".de", ".json", ".jsonl":
        check_output_kind(None, f"out{suffix}", suffix)
    for suffix, kind in (".docx", "DOCX"), (".html", "HTML"):
        with pytest.raises(UserError, match=f"named as {kind}, but the output is plain text"):
            check_output_kind(None, f"out{suffix}", suffix)


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_ends_are_kept(kind, end):
    text = SAMPLES[kind].replace("\n", end)
    expected = text if kind == "PO" else text.replace("Café", "CAFÉ").replace("Tea", "TEA")
    assert translated(kind, text.encode()).decode() == expected
    assert translated(kind, text.rstrip().encode()).decode() == expected.rstrip()


@pytest.mark.parametrize(
    ("kind", "encoding", "mark"),
    [
        ("SRT", "utf-16", True),
        ("HTML", "utf-8-sig", True),
        ("PO", "utf-8-sig", False),
        ("JSON", "utf-16", False),
    ],
)
def test_the_output_is_utf8_with_a_mark_only_where_that_helps(kind, encoding, mark):
    clean = translated(kind, SAMPLES[kind].encode()).decode()
    assert translated(kind, SAMPLES[kind].encode(encoding)).decode() == ("\ufeff" if mark else "") + clean


def test_a_page_is_read_in_the_charset_that_it_declares():
    page = translated("HTML", '<meta charset="windows-1251"><p>да</p>'.encode("cp1251")).decode()
    assert page.lower() == '<meta charset="utf-8"><p>да</p>'


@pytest.mark.parametrize("kind", ["HTML", "DOCX"])
def test_a_document_past_the_limit_is_not_read_to_its_end(monkeypatch, kind):
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 1000)
    monkeypatch.setitem(limits.MAX_BYTES, "DOCX", 1000)
    with pytest.raises(UserError, match="limit of 1,000"):
        DocumentFile.read(kind, iter(lambda: b"line\n", None), "doc")


def word_file(xml):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", xml)
    return data.getvalue()


@pytest.mark.parametrize(
    ("kind", "piece", "count"),
    [
        ("HTML", b"<tr><td>1</td><td>a</td></tr>", 90_000),
        ("Markdown", b"|a|b|\n", 110_000),
        ("JSON", b'"a": "b",', 130_000),
        ("PO", b'\nmsgid "a"\nmsgstr ""', 160_000),
        ("SRT", SRT.encode(), 310_000),
        ("WebVTT", SRT.encode(), 310_000),
        ("XLIFF", b"<unit><source>a</source></unit>", 160_000),
        ("DOCX", b"<w:p><w:r><w:t>a</w:t></w:r></w:p>", 340_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_more_markup_than_memory_holds_is_refused_before_it_is_parsed(kind, piece, count):
    file = DocumentFile.read(kind, [word_file(piece * count) if kind == "DOCX" else piece * count], "doc")
    for parse in (file.stated, file.open):
        with pytest.raises(UserError, match=r"doc has [\d,]+ .*, more than the limit of [\d,]+\. Split it"):
            parse()


def test_strings_share_batches_and_each_gets_its_own_result(capsys):
    batches = []
    texts = ["<p>one</p>\r\n<p>endless</p>", "<p>one</p><p>drop <code>a</code></p><p>7 up</p>", "", "<hr>"]
    results = markup(texts, "html", lambda batch, align: batches.append(batch) or search(batch, align), None)
    assert batches == [["one", "endless", "drop X1", "7 up"]]
    assert [(one.text, one.score, one.truncated, one.warnings) for one in results] == [
        ("<p>ONE</p>\r\n<p>ENDLESS</p>", -5, True, ("cut",)),
        ("<p>ONE</p><p>drop <code>a</code></p><p>7 UP</p>", -3.5, False, ("number", "untranslated")),
        ("", 0, False, ()),
        ("<hr>", 0, False, ()),
    ]
    assert results[0].alternatives == (Hypothesis(results[0].text, -5),)
    assert capsys.readouterr() == ("", "")


def test_markdown_as_a_string():
    [result] = markup(["- Run `ls` **now**"], "markdown", search, ("en", "de"))
    assert result.text == "- RUN `ls` **NOW**"


def compounding(texts, align):
    """A model that takes each stand-in for a name, as T5 does."""
    words = {" files": "-Dateien", " day trial": "-Tage-Test", " page": "-Seite", "-bit": "-Bit"}
    pattern = "|".join(words)
    return [Translation(re.sub(pattern, lambda one: words[one[0]], text), 0.0, False, ()) for text in texts]


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        ("JSON", '{"a": "MESSAGE"}'),
        ("PO", 'msgid "MESSAGE"\nmsgstr ""\n'),
        (
            "XLIFF",
            '<xliff version="1.2"><file source-language="en" target-language="de"><body><trans-unit id="1">'
            "<source>MESSAGE</source></trans-unit></body></file></xliff>",
        ),
    ],
)
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Delete %d files", "Delete %d Dateien"),
        ("Delete {count} files", "Delete {count} Dateien"),
        ("Delete {{fileCount}} files", "Delete {{fileCount}} Dateien"),
        ("{n, plural, other {Delete # files}}", "Delete # Dateien"),
        ("Start a %d day trial", "%d-Tage-Test"),
        ("Use %d-bit", "%d-Bit"),
        ("Open the {account} page", "{account}-Seite"),
        ("Delete %s files", "%s-Dateien"),
    ],
)
def test_a_count_forms_no_compound(kind, template, message, expected):
    assert expected in translated(kind, template.replace("MESSAGE", message).encode(), compounding).decode()


def answering(text):
    return lambda texts, align: [Translation(text, 0.0, False, ())]


def test_a_picture_keeps_the_space_on_both_sides():
    [found] = markup(["It is late. <img> Go."], "html", answering("Es ist spät. Geh."), None)
    assert found.text == "Es ist spät. <img> Geh."


def test_a_tag_that_loses_its_words_is_reported():
    text = "<a href=a>Click</a> or <a href=b>sign in</a>"
    assert markup([text], "html", answering("Los"), None)[0].warnings == ("tag",)
    assert markup([text], "html", answering("Klicken oder anmelden"), None)[0].warnings == ()


def test_a_language_that_cannot_be_set_is_reported():
    with pytest.warns(Adapted, match="`lang` attributes stay"):
        markup(["<p lang=en>Go</p>"], "html", search, None)
