"""Which direction each line and document gets, with a model that signs its work with the direction."""

import gettext
import io
import json
import re
from pathlib import Path

import docx
import numpy as np
import polib
import pytest
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from typer.testing import CliRunner

from keras_transformer import Translator
from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference.signatures import SignatureEngine
from keras_transformer.languages.directions import Directions, TaskPrompt, groups_of
from tests.documents.test_command import app, command, read, write

pytestmark = pytest.mark.quick

PAIRS = [
    ("en", "de"),
    ("en", "fr"),
    ("en", "pl"),
    ("en", "ar"),
    ("en", "zh-hant"),
    ("de", "en"),
    ("de", "fr"),
]
OFFERED = Directions(
    PAIRS[0], groups=groups_of({pair: TaskPrompt(source_mark=n) for n, pair in enumerate(PAIRS)})
)


class Signer:
    """Its signatures give the text after the first tag, that tag's languages, and any glossary terms."""

    def __init__(self):
        self.texts = []

    def __call__(self, signature, inputs, options):
        texts = [text.decode() for text in inputs["text"]]
        self.texts += texts
        signed = []
        for text, glossary in zip(texts, inputs.get("glossary", [b""] * len(texts)), strict=True):
            source, target, rest = re.fullmatch(r"(?s)(?:>>([\w-]+):([\w-]+)<< )?(.*)", text).groups()
            terms = re.findall(r"(?m)^\w+\t(.*)", glossary.decode())
            signed.append(" ".join([rest.upper(), source or "en", target or "de", *terms]) if rest else "")
        best, zeros = np.array([text.encode() for text in signed], object), np.zeros(len(texts))
        return {
            "translation": best,
            "score": zeros,
            "translations": best[:, None],
            "scores": zeros[:, None],
            "count": np.ones(len(texts), int),
            "truncated": zeros > 0,
            "alignments": np.zeros((len(texts), 0, 4), int),
            "confidences": np.zeros((len(texts), 0)),
        }


@pytest.fixture
def model():
    return Translator.from_engine(SignatureEngine(Signer(), OFFERED))


@pytest.fixture
def run(monkeypatch, tmp_path, model):
    monkeypatch.setattr(command, "_local_engine", lambda *arguments: model.engine)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, stdin=None, catch=False: CliRunner().invoke(
        app, ["m", *arguments], stdin, catch_exceptions=catch
    )


def catalogue(header):
    return f'msgid ""\nmsgstr ""\n"{header}\\n"\n\nmsgid "Go"\nmsgstr ""\n'


def xliff(*attributes):
    unit = '<body><trans-unit id="1"><source>Go</source></trans-unit></body>'
    return f'<xliff version="1.2">{"".join(f"<file {one}>{unit}</file>" for one in attributes)}</xliff>'


XLIFF_2 = (
    '<xliff version="2.0" srcLang="de"><file id="f"><unit id="1"><segment><source>Go</source></segment>'
    "</unit></file></xliff>"
)


@pytest.mark.parametrize("control", [[], ["--sample"], ["--beam", "2"]])
def test_flags_choose_for_lines_and_a_tag_comes_first(run, control):
    result = run("--to", "French", *control, stdin="a\n\n>>pl<< b\n>>de:<< c\n")
    assert result.stdout == "A en fr\n\nB en pl\nC de fr\n"
    assert run(*control, stdin="a").stdout == "A en de\n"


def test_languages_is_the_two_flags_in_one(run):
    assert run("--languages", "de", "fr", stdin="a").stdout == "A de fr\n"
    with pytest.raises(UserError, match="another direction"):
        run("--languages", "de", "fr", "--to", "en", stdin="a")


@pytest.mark.parametrize("flags", [["--to", "ja"], ["--from", "fr"], ["--from", "de", "--to", "pl"]])
def test_a_direction_that_is_lacking_is_refused_before_any_work(run, model, flags):
    write({"in/a.txt": "a"})
    with pytest.raises(UserError, match=r"does not translate .* It has: en to de, fr"):
        run("in", "-o", "out", *flags)
    assert not model.engine.run.texts and not Path("out").exists()


def test_an_empty_flag_is_not_the_default(run):
    with pytest.raises(UserError, match="--to is empty"):
        run("--to", "", stdin="a")


def test_a_bad_tag_names_its_line(run, model):
    write({"a.txt": "a\n" * 600 + ">>ja<< b\n"})
    with pytest.raises(UserError, match=r"a\.txt, line 601: .*to ja. It has"):
        run("a.txt")
    assert not model.engine.run.texts
    piped = run(stdin="a\n>>ja<< b\nc\n", catch=True)
    assert (piped.stdout, "standard input, line 2" in str(piped.exception)) == ("A en de\n", True)


def test_a_side_that_the_flags_leave_open_may_come_from_a_tag(run):
    assert run("--from", "de", stdin=">>fr<< a\n\n").stdout == "A de fr\n\n"
    with pytest.raises(UserError, match=r"line 1: .*Name the target too"):
        run("--from", "de", stdin="a")


def test_a_glossary_follows_each_direction(run):
    write({"terms.csv": "fr,en,de\nchien,dog,Hund\n", "de.csv": "en,de\ndog,Hund\n"})
    result = run("--glossary", "terms.csv", stdin="dog\n>>fr<< dog\n\n>>de:fr<< Hund\n")
    assert result.stdout == "DOG en de Hund\nDOG en fr chien\n\nHUND de fr chien\n"
    assert "DOG en fr chien" in run("--glossary", "terms.csv", "--to", "fr", stdin="<p>dog</p>").stdout
    with pytest.raises(UserError, match=r"de\.csv.*fr"):
        run("--glossary", "de.csv", "--to", "fr", stdin="dog")


def test_a_glossary_without_languages_is_not_silently_used_for_two(run):
    write({"terms.json": '{"dog": "Hund"}'})
    assert "same terms" in run("--glossary", "terms.json", stdin="dog\n>>fr<< dog\n").stderr
    with pytest.raises(UserError, match=r"line 2: .*no terms for en to fr"):
        run("--glossary", "terms.json", "--languages", "en", "de", stdin="dog\n>>fr<< dog\n")


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        (catalogue("Language: fr_CA"), [], '"GO en fr"'),
        (catalogue("Language: fr"), ["--to", "fra"], '"GO en fr"'),
        (catalogue("Language: fr"), ["--from", "de"], '"GO de fr"'),
        (catalogue("Language: zh_TW"), ["--to", "zh-Hant"], '"GO en zh-hant"'),
        (catalogue("Language: fr\\nX-Source-Language: de_DE"), [], '"GO de fr"'),
        (xliff('source-language="de-AT" target-language="fr"'), [], "GO de fr"),
        (xliff('source-language="en"'), ["--to", "pl"], 'target-language="pl"'),
        (XLIFF_2, ["--to", "fr"], 'trgLang="fr"'),
        ('<html lang="de"><p>Go', ["--to", "fr"], '<html lang="fr"><p>GO de fr'),
        ("<html lang=en><body lang=de>Go", ["--to", "en"], "<body lang=en>GO de en"),
        ('<html lang="{{ lang }}"><p>Go', [], "GO en de"),
        ("<html lang=en><p>Go", ["--to", "ar"], '<html dir="rtl" lang=ar>'),
        ('{"@@locale": "de", "a": "Go"}', ["--to", "fr"], '{"@@locale": "fr", "a": "GO de fr"}'),
    ],
)
def test_a_document_chooses_its_direction(run, text, flags, expected):
    write({"document": text})
    result = run("document", *flags)
    assert (expected in result.stdout, "warning" in result.stderr) == (True, False), result.output


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (catalogue("Language: fr"), ["--to", "de"], "states fr as its target language, but .* is de"),
        (catalogue("Language: fr"), ["--to", "en"], "states fr as its target language, but .* is en"),
        (catalogue("Language: ja"), [], "states ja as its target language.* It has: en to de"),
        (xliff('source-language="de" target-language="fr"'), ["--from", "en"], "states de as its source"),
        (xliff('source-language="pl" target-language="de"'), [], "does not translate from pl to de"),
        (xliff('target-language="fr"', 'target-language="de"'), [], "several target languages: fr, de"),
        ("<html lang=fr><p>Go", [], "states fr .* If it is in another language"),
        ("<html lang=de><p>Go", [], "Name the target too"),
    ],
)
def test_a_document_is_never_put_into_the_wrong_language(run, model, text, flags, message):
    with pytest.raises(UserError, match=message):
        run(*flags, stdin=text)
    assert not model.engine.run.texts


def test_a_page_may_be_overruled_with_a_warning(run):
    result = run("--from", "de", "--to", "en", stdin="<html lang=en><p>Go")
    assert result.stdout == "<html lang=en><p>GO de en"
    assert "states en as its language, but is translated from de" in result.stderr


def test_a_template_gets_the_language_and_its_plural_forms(run):
    template = catalogue("Language: \\nPlural-Forms: nplurals=INTEGER; plural=EXPRESSION;\\nX-Mine: a\\\\b")
    template += '\nmsgid "file"\nmsgid_plural "files"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    filled = polib.pofile(run("--to", "pl", stdin=template).stdout)
    assert (filled.metadata["Language"], filled.metadata["X-Mine"]) == ("pl", "a\\b")
    form = gettext.c2py(re.search("plural=(.*);", filled.metadata["Plural-Forms"])[1])
    assert [form(n) for n in (1, 2, 5, 22)] == [0, 1, 2, 1]
    assert list(filled[1].msgstr_plural.values()) == ["FILE en pl", "FILES en pl", "FILES en pl"]


def test_missing_plural_forms_are_those_of_the_chosen_language(run):
    message = json.dumps({"a": "{n, plural, one {a file} other {some files}}"})
    branches = re.findall(r"(\w+) \{(.*?) en pl", run("--to", "pl", stdin=message).stdout)
    assert branches == [("one", "A FILE"), *((key, "SOME FILES") for key in ("few", "many", "other"))]


def word_file(*runs):
    """python-docx's template has en-US as its default language."""
    document, data = docx.Document(), io.BytesIO()
    for text, language in runs:
        own = document.add_paragraph().add_run(text).element
        if language:
            own.get_or_add_rPr().append(OxmlElement("w:lang", {qn("w:val"): language}))
    document.save(data)
    return data.getvalue()


@pytest.mark.parametrize(
    ("runs", "source", "warns"),
    [
        ([("Go", None), ("Guten Morgen", "de-CH")], "de", False),
        ([("Good morning", None), ("Los", "de-CH")], "en", False),
        ([("Go", "fi-FI")], "en", True),
    ],
)
def test_a_word_file_is_in_the_language_of_most_of_its_text(run, runs, source, warns):
    result = run("--to", "fr", stdin=word_file(*runs))
    first = docx.Document(io.BytesIO(result.stdout_bytes)).paragraphs[0]
    assert (first.text.endswith(f"{source} fr"), "warning" in result.stderr) == (True, warns)
    assert 'w:val="fr-FR"' in first.runs[0].element.xml


def test_each_file_of_a_folder_chooses_for_itself(run):
    write(
        {f"in/{code}.po": catalogue(f"Language: {code}") for code in ("fr", "ja", "pl")} | {"in/a.txt": "a."}
    )
    assert "catalogues for other languages: ja.po" in run("in", "-o", "out").stderr
    ends = {name: text.splitlines()[-1] for name, text in read("out").items()}
    assert ends.pop("ja.po") == 'msgstr ""'
    assert ends == {"a.txt": "A. en de", "fr.po": 'msgstr "GO en fr"', "pl.po": 'msgstr "GO en pl"'}


def test_what_looks_like_a_tag_inside_a_document_is_text(run, monkeypatch):
    model = Translator.from_engine(SignatureEngine(Signer(), Directions(PAIRS[0], groups=OFFERED.groups)))
    monkeypatch.setattr(command, "_local_engine", lambda *arguments: model.engine)
    page = "<p>\ufeff&gt;&gt;fr&lt;&lt; go</p><p>&gt;&gt;fr&lt;&lt; on</p>"
    outputs = [run(stdin=page).stdout, model.search([page], format="html")[0].text]
    assert [text.count("&gt;&gt;fr&lt;&lt;") for text in outputs] == [2, 2]
    texts = model.engine.run.texts
    assert texts and not any(text.lstrip("\ufeff").startswith(">>fr<<") for text in texts)


def test_strings_of_markup_each_have_their_direction(model):
    texts = ["<p>a</p>", ">>pl<< <p>a</p>", "<html lang=de><p>a</p>", "<p>b</p>"]
    assert model.translate(texts, format="html", target_language=[None, None, "en", "fr"]) == [
        "<p>A en de</p>",
        "<p>A en pl</p>",
        "<html lang=en><p>A de en</p>",
        "<p>B en fr</p>",
    ]
    assert model.translate([">>fr<< # a"], format="markdown") == ["# A en fr"]
    with pytest.raises(UserError, match=r"texts\[1\] states fr"):
        model.translate(["a", "<html lang=fr>a"], format="html")
    with pytest.warns(Adapted, match="translated from en"):
        model.translate(["<html lang=fr>a"], format="html", source_language="en")
