"""A memory from files and folders: what counts as approved, how new it is, and for which direction."""

import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.errors import UserError
from keras_transformer.memory.files import MemoryFiles
from tests.memory.support import EN_DE, cache_folder, catalogue, message, write  # noqa: F401

pytestmark = pytest.mark.quick


def tmx(*units):
    return f'<tmx version="1.4"><header srclang="en"/><body>{"".join(units)}</body></tmx>'


def unit(marks="", inside="", **texts):
    variants = "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in texts.items())
    return f"<tu {marks}>{inside}{variants}</tu>"


def xliff_1(body):
    file = f'<file source-language="en" target-language="de"><body>{body}</body></file>'
    return f'<xliff version="1.2">{file}</xliff>'


def xliff_2(body):
    file = f'<file id="f"><unit id="u">{body}</unit></file>'
    return f'<xliff version="2.0" srcLang="en" trgLang="de">{file}</xliff>'


def opened(folder, files):
    return MemoryFiles([write(folder / name, text) for name, text in files.items()])


def test_dates_decide_and_a_later_file_without_any_is_newest(tmp_path):
    dated = tmx(
        unit('changedate="20240301T090000Z"', en="Save", de="2024"),
        unit('creationdate="20190301T090000Z"', en="Save", de="2019"),
        unit('changedate="20250301T090000Z" changeid="MT!"', en="Save", de="machine"),
    )
    files = {
        "a.tmx": dated,
        "b.po": catalogue(message("Save", "2021"), more="PO-Revision-Date: 2021-05-04 10:00+0200"),
    }
    assert opened(tmp_path, files).exact("Save", EN_DE) == "2024"
    assert opened(tmp_path, files | {"0.tsv": "Save\ttoday\n"}).exact("Save", EN_DE) == "today"
    assert opened(tmp_path, {"0.tsv": "Save\ttoday\n"} | files).exact("Save", EN_DE) == "2024"
    assert MemoryFiles([tmp_path]).exact("Save", EN_DE) == "today"


def test_many_files_keep_their_order(tmp_path):
    files = {
        f"{9 - number}.tsv": f"en\tde\nSave\tNummer {number}\nOnly {'abcdefg'[number]}\tNur\n"
        for number in range(7)
    }
    memory = opened(tmp_path, files)
    assert [memory.exact(text, EN_DE) for text in ("Save", "Only a")] == ["Nummer 6", "Nur"]


@pytest.mark.parametrize(
    ("marks", "is_approved"),
    [
        ("", True),
        ('state="translated"', True),
        ('state="final" state-qualifier="leveraged-mt"', True),
        ('state="translated" state-qualifier="leveraged-mt"', True),
        ('state="needs-review-translation"', False),
        ('state="needs-l10n"', False),
        ('state-qualifier="mt-suggestion"', False),
    ],
)
def test_xliff_that_needs_review_is_not_approved(tmp_path, marks, is_approved):
    body = f'<trans-unit id="1"><source>Save</source><target {marks}>Sichern</target></trans-unit>'
    assert bool(opened(tmp_path, {"a.xlf": xliff_1(body)}).exact("Save", EN_DE)) == is_approved


@pytest.mark.parametrize(("state", "is_approved"), [("translated", False), ("reviewed", True)])
def test_our_own_guess_in_xliff_2_is_approved_once_reviewed(tmp_path, state, is_approved):
    texts = "<source>Save</source><target>Sichern</target>"
    body = f'<segment state="{state}" subState="mt:needs-review">{texts}</segment>'
    assert bool(opened(tmp_path, {"a.xlf": xliff_2(body)}).exact("Save", EN_DE)) == is_approved


@pytest.mark.parametrize(
    "text",
    [
        tmx(
            unit(
                en='<bpt i="1" x="1">&lt;b></bpt>Send<ept i="1">&lt;/b></ept> '
                '<ph x="2">%s</ph> to <ph x="3">%s</ph>',
                de='An <ph x="3">%s</ph> <ph x="2">%s</ph> <bpt i="7" x="1"/>senden<ept i="7"/><ph x="9"/>',
            )
        ),
        xliff_1(
            '<trans-unit id="1"><source><g id="1">Send</g> <x id="2"/> to <x id="3"/></source>'
            '<target>An <x id="3"/> <x id="2"/> <g id="1">senden</g></target></trans-unit>'
        ),
        xliff_2(
            '<segment><source><sc id="1"/>Send<ec startRef="1"/> <ph id="2"/> to <ph id="3"/></source>'
            '<target>An <ph id="3"/> <ph id="2"/> <sc id="1"/>senden<ec startRef="1"/></target></segment>'
        ),
    ],
)
def test_inline_codes_keep_their_places(tmp_path, text):
    memory = opened(tmp_path, {"memory": text})
    assert memory.exact("<b>Send</b> {what} to {whom}", EN_DE) == "An {whom} {what} <b>senden</b>"
    assert memory.exact("Send X1 to X2", EN_DE) == "An X2 X1 senden"
    assert memory.exact("Send to", EN_DE) is None
    assert "<" not in memory.examples("Send it to him", EN_DE)[0].target
    [pair] = ParallelCorpus.from_file(tmp_path / "memory")
    assert memory.without_own([pair]).lookup(pair[0]) == []


def test_a_context_in_tmx_is_read(tmp_path):
    units = [
        unit("", f'<prop type="x-context">{name}</prop>', en="Open", de=name) for name in ("verb", "state")
    ]
    assert opened(tmp_path, {"a.tmx": tmx(*units)}).exact("Open", EN_DE, "verb") == "verb"


def test_a_file_serves_any_two_of_its_languages(tmp_path):
    files = {"a.tmx": tmx(unit(en="Save", de="Sichern", fr="Sauver")), "b.csv": "de,en\nÖffnen,Open\n"}
    memory = opened(tmp_path, files)
    asked = [("Save", "en", "fr"), ("Sichern", "de", "fr"), ("Open", "en", "de"), ("Öffnen", "de", "en")]
    assert [memory.exact(text, (one, other)) for text, one, other in asked] == [
        "Sauver",
        "Sauver",
        "Öffnen",
        "Open",
    ]
    assert memory.exact("Open", ("en", "fr")) is memory.exact("Save", ("en", "it")) is None


def test_a_folder_gives_its_corpora_and_names_the_rest(tmp_path, capsys):
    files = {
        "po/de.po": message("Save", "Sichern"),
        "locale/sr@latin/LC_MESSAGES/app.po": catalogue(message("Save", "Sačuvaj"), "sr@latin"),
        "locale/sr/LC_MESSAGES/app.po": catalogue(message("Save", "Сачувај"), "sr"),
        "old/news.en": "Open\n",
        "old/news.de": "Öffnen\n",
        "README.md": "Yes, no\tmaybe\n",
        "main.ts": "one\n",
        "main.pl": "two\n",
        "prices.csv": "3\n4\n",
        ".git/x.tsv": "Save\tVersteckt\n",
    }
    for name, text in files.items():
        write(tmp_path / "all" / name, text)
    memory = MemoryFiles([tmp_path / "all"])
    asked = [("Save", "de"), ("Open", "de"), ("Save", "sr"), ("Save", "sr-Latn")]
    assert [memory.exact(text, ("en", tag)) for text, tag in asked] == [
        "Sichern",
        "Öffnen",
        "Сачувај",
        "Sačuvaj",
    ]
    said = capsys.readouterr().err
    assert all(name in said for name in ("README.md", "main.ts", "main.pl", "prices.csv"))


def test_the_fingerprint_follows_the_content(tmp_path):
    first, moved, changed = (
        opened(tmp_path / name, {"a.tsv": f"Save\t{text}\n"}).fingerprint
        for name, text in (("one", "Sichern"), ("two", "Sichern"), ("one", "Sichere"))
    )
    assert first == moved != changed


def test_a_named_file_must_be_a_corpus_or_blank(tmp_path):
    assert opened(tmp_path, {"corrections.tsv": ""}).lookup("Save") == []
    with pytest.raises(UserError, match="is not a corpus"):
        opened(tmp_path, {"notes.txt": "Just words\n"})
    with pytest.raises(UserError, match="does not exist"):
        MemoryFiles([tmp_path / "missing.tmx"])
    with pytest.raises(UserError, match="has no corpus"):
        MemoryFiles([write(tmp_path / "site/index.html", "<p>Hi</p>").parent])
