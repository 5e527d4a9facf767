"""What gettext, JSON and XLIFF catalogues share: prose and values, markup, languages, and the memory."""

import json
import re
from xml.sax.saxutils import escape, unescape

import polib
import pytest

from keras_transformer.errors import UserError
from tests.corpus.support import xliff1_file, xliff2_file
from tests.documents.message_readers import compiled, node, opened, program, through
from tests.documents.rewordings import shown
from tests.documents.test_gettext import catalogue
from tests.documents.test_plurals import TEMPLATE, plural

pytestmark = pytest.mark.quick

KINDS = ["PO", "JSON", "XLIFF"]


def holding(kind, *messages):
    if kind == "XLIFF":
        units = (
            f'<trans-unit id="{n}"><source>{escape(one)}</source></trans-unit>'
            for n, one in enumerate(messages)
        )
        return xliff1_file("".join(units))
    return catalogue(*messages) if kind == "PO" else json.dumps(messages)


def targets(kind, text):
    if kind == "XLIFF":
        return [unescape(one) for one in re.findall("(?s)<target[^>]*>(.*?)</target>", text)]
    return [entry.msgstr for entry in polib.pofile(text)] if kind == "PO" else json.loads(text)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("message", "read", "expected"),
    [
        (
            "Got <color=#f00>three keys</color> now",
            ["Got three keys now"],
            "GOT <color=#f00>THREE KEYS</color> NOW",
        ),
        ("§aGo to the §lgreen one", ["Go to the green one"], "§aGO TO THE §lGREEN ONE"),
        (
            "See [a guide](a/b.md), **go *now* too**",
            ["See a guide, go now too"],
            "SEE [A GUIDE](a/b.md), **GO *NOW* TOO**",
        ),
        ("[b]Buy[/b] it [url=a.b]here[/url]", ["Buy it here"], "[b]BUY[/b] IT [url=a.b]HERE[/url]"),
        (
            r"Dear you,\nit is done.\nBye.",
            ["Dear you,", "it is done.", "Bye."],
            r"DEAR YOU,\nIT IS DONE.\nBYE.",
        ),
        (r"Please do not\nturn it off", ["Please do not turn it off"], r"PLEASE DO NOT\nTURN IT OFF"),
        (r"Open C:\new\table", [r"Open C:\new\table"], r"OPEN C:\NEW\TABLE"),
        (
            "<h1>Welcome</h1><p>It is ready</p>",
            ["Welcome", "It is ready"],
            "<h1>WELCOME</h1><p>IT IS READY</p>",
        ),
        ("Load <code>mod_ssl on</code> now", ["Load X1 now"], "LOAD <code>mod_ssl on</code> NOW"),
        ("<style>p {\n  a: b }</style> Go", ["X1 Go"], "<style>p {\n  a: b }</style> GO"),
        ("From %-*s to %-*s now", ["From X1 to X2 now"], "FROM %-*s TO %-*s NOW"),
        ("You have %<count>d houses", ["You have X1 houses"], "YOU HAVE %<count>d HOUSES"),
        ("Save ~As", ["Save As"], "SAVE ~AS"),
    ],
)
def test_markup_is_kept_and_its_words_are_translated(kind, message, read, expected):
    asked = []
    text = through(kind, holding(kind, message), lambda one: asked.append(one) or one.upper())
    assert (sorted(asked), targets(kind, text)) == (sorted(read), [expected])


@pytest.mark.parametrize("kind", KINDS)
def test_a_translation_that_loses_a_sign_of_unknown_markup_is_left(kind):
    text = holding(kind, "Go [[there]] now")
    assert through(kind, text, lambda one: "Geh [dahin]").count("Geh") == 0
    assert targets(kind, through(kind, text, lambda one: "Geh [[dahin]]")) == ["Geh [[dahin]]"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_menu_of_languages_stays(kind):
    names = ["Français", "English", "日本語", "German"]
    assert targets(kind, through(kind, holding(kind, *names))) == [*names[:3], "GERMAN"]
    assert opened(kind, holding(kind, *names))[1].copied == 3
    assert targets(kind, through(kind, holding(kind, "English", "Indonesia"))) == ["ENGLISH", "INDONESIA"]


def test_values_are_copied_and_counted():
    values = {"slug": "about-us", "direction": "left", "font": "Open Sans, sans-serif", "mode": "dark"}
    values |= {"fontFamily": "Open Sans", "className": "btn btn-primary", "build": "tsc -p src/app --watch"}
    prose = {
        "title": "home",
        "minutes_short": "minutes",
        "a": "Sign-in",
        "type": "File type",
        "b": "Größe (mm):",
    }
    document = opened("JSON", json.dumps(values | prose))[1]
    assert ([segment.key[0] for segment in document.segments], document.copied) == (list(prose), len(values))


def test_among_messages_a_word_in_small_letters_is_one_too():
    messages = {f"m{n}": "Open the file" for n in range(9)} | {
        "sep": "and",
        "page": "about-us",
        "icon": "home",
    }
    assert [segment.key for segment in opened("JSON", json.dumps(messages))[1].segments[9:]] == [("sep",)]


@pytest.mark.parametrize(
    ("source", "answer", "expected"),
    [
        ("~Save", "Speichern", "~Speichern"),
        ("S~ubject line", "Betreff und mehr", "Betreff ~und mehr"),
        ("_Open", "Открыть", "_Открыть"),
        ("Wait ~5 minutes", "Warte ~5 Minuten", "Warte ~5 Minuten"),
    ],
)
def test_access_keys(source, answer, expected):
    assert targets("PO", through("PO", catalogue(source), lambda text: answer)) == [expected]


def test_printf_placeholders_that_change_places_get_numbers(tmp_path):
    text = catalogue("Add %s to %5d", "Put %s in %5d", flags="#, c-format\n")
    new = through("PO", text, lambda one: "X2 erhält X1" if "Add" in one else "X1 in X2")
    assert targets("PO", new) == ["%2$5d erhält %1$s", "%s in %5d"]
    assert compiled(new, tmp_path).gettext("Add %s to %5d") == "%2$5d erhält %1$s"


STALE = """
# A note
#: a.c:1
#, fuzzy
#| msgid ""
#| "It will be deleted."
msgid "It will not be deleted."
msgstr "Es wird gelöscht."

msgid "It will be deleted."
msgstr "Es wird gelöscht."

#, fuzzy
#| msgctxt "old"
#| msgid "Same"
msgid "Same"
msgstr "Gleich"
"""


def test_a_fuzzy_entry_of_another_source_is_translated_afresh_and_its_text_kept(tmp_path):
    new = through("PO", catalogue() + STALE)
    assert targets("PO", new) == ["IT WILL NOT BE DELETED.", "Es wird gelöscht.", "Gleich"]
    assert compiled(new, tmp_path).gettext("Same") == "Gleich"
    assert not opened("PO", new)[1].segments
    (template := tmp_path / "a.pot").write_text(catalogue("It will not be deleted."))
    merged = polib.pofile(program("msgmerge", "-q", "-", template, text=new).decode())
    assert merged[0].tcomment.startswith("A note\nEarlier:") and "Es wird gelöscht." in merged[0].tcomment
    assert STALE in through("PO", catalogue() + STALE, lambda text: "")


def test_serbian_in_latin_letters():
    cyrillic = "Љубазни ђаци, ЊЕГОШ и џеп: абвгдђежзијклљмнњопрстћуфхцчџш"
    new = through("PO", catalogue("Go", language="sr@latin"), lambda text: cyrillic, ("en", "sr"))
    assert targets("PO", new) == ["Ljubazni đaci, NJEGOŠ i džep: abvgdđežzijklljmnnjoprstćufhcčdžš"]
    assert targets(
        "PO", through("PO", catalogue("Go", language="sr"), lambda text: cyrillic, ("en", "sr"))
    ) == [cyrillic]
    template = through("PO", catalogue("Go", language=""), lambda text: "Иди", ("en", "sr-Cyrl"), "sr-Latn")
    assert (polib.pofile(template).metadata["Language"], targets("PO", template)) == ("sr@latin", ["Idi"])


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("JSON", '{"@@locale": "en"}', '"pt_BR"'),
        ("JSON", '{"locale": "en"}', '"pt-BR"'),
        ("PO", catalogue(language=""), "Language: pt_BR"),
        ("HTML", '<html lang="en">', '"pt-BR"'),
    ],
)
def test_the_region_that_was_asked_for_is_recorded(kind, text, expected):
    assert expected in through(kind, text, languages=("en", "pt"), to="pt_BR")


def test_a_model_with_one_direction_refuses_a_page_in_another_language():
    with pytest.raises(UserError, match=r"states fr .* If it is in another language"):
        opened("HTML", '<html lang="fr"><p>Le chien court.</p>')


def test_an_apostrophe_before_an_argument_is_one_sign_to_every_reader():
    text = json.dumps(["{n, plural, other {Photos of {name}}}"])
    [message] = json.loads(through("JSON", text, lambda one: "Photos d'X1", ("en", "fr")))
    script = 'return require("@formatjs/icu-messageformat-parser").parse(data)[0].options.other.value'
    assert [part["value"] for part in node(script, message)] == ["Photos d’", "name"]
    assert "'" not in message


@pytest.mark.parametrize(
    ("source", "segments"),
    [
        (
            '<x id="START_HEADING_LEVEL1" ctype="x-h1"/>Hi<x id="CLOSE_HEADING_LEVEL1" ctype="x-h1"/>'
            '<x id="START_PARAGRAPH"/>Ready.<x id="CLOSE_PARAGRAPH"/>',
            ["Hi", "Ready."],
        ),
        ('<x id="START_TAG_MAT_ICON"/>delete<x id="CLOSE_TAG_MAT_ICON"/> Remove it', ["^ Remove it"]),
        ('<x id="START_TAG_MAT_ICON"/>Remove it', ["^Remove it"]),
        ('<bpt id="1">&lt;i class="material-icons"></bpt>home<ept id="1">&lt;/i></ept> Go', ["^ Go"]),
        ('<g id="1" ctype="x-html-li">One</g><g id="2" ctype="x-html-code">ls</g> it', ["One", "$ it"]),
        (
            '<pc id="0" dispStart="&lt;p>">One</pc><pc id="1" equivStart="START_PARAGRAPH">Two</pc>',
            ["One", "Two"],
        ),
    ],
)
def test_xliff_codes_for_blocks_and_icons(source, segments):
    text = xliff1_file(f'<trans-unit id="1"><source>{source}</source></trans-unit>')
    assert [shown(segment.content) for segment in opened("XLIFF", text)[1].segments] == segments
    assert f">{source}</target>" in through("XLIFF", text, str).replace("&gt;", ">")


@pytest.mark.parametrize("state", ["new", "needs-translation"])
def test_a_persons_target_stays_whatever_its_state(state):
    text = xliff1_file(
        f'<trans-unit id="1"><source>Open</source><target state="{state}">Auf</target></trans-unit>'
    )
    assert through("XLIFF", text) == text


def test_keys():
    text = catalogue() + '\nmsgctxt "menu"\nmsgid "Go"\nmsgstr ""\n'
    assert opened("PO", text)[1].segments[0].key == ("menu", "Go")
    text = xliff2_file('<unit id="u"><segment><source>Go</source></segment></unit>')
    assert opened("XLIFF", text)[1].segments[0].key == (re.search('<file id="(.*?)"', text)[1], "u")


def approved(kind, text, memory, languages=("en", "de")):
    file, document = opened(kind, text, languages)
    needless = set(document.approve(lambda source, context: memory.get(source)))
    return needless, file.render(document, [None] * len(document.segments)).decode()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("source", "target", "is_used"),
    [
        ("_Open <b>%s</b>", "<b>%s</b> ö_ffnen", True),
        ("Add %s to %d", "%2$d erhält %1$s", True),
        ("Add %s to %d", "%d erhält %s", False),
        ("Hello {name}", "Hallo {Name}", False),
        ("Go <b>on</b>", "Weiter", False),
        ("{n, plural, other {# files}}", "{n, plural, one {Datei} other {# Dateien}}", True),
        ("{n, plural, other {# files}}", "{n, plural, other {# Dateien}}", False),
        ("{n, plural, other {# files}}", "{n, plural, one {Datei} other {# Dateien}", False),
    ],
)
def test_an_approved_message_is_used_as_it_is_if_it_is_valid(kind, source, target, is_used):
    needless, text = approved(kind, holding(kind, "Other", source), {source: target})
    assert (target in targets(kind, text), 1 in needless, 0 in needless) == (is_used, is_used, False)


def test_approved_entries_of_gettext(tmp_path):
    text = TEMPLATE + plural("%d file", "%d files") + '\nmsgid "Go\\n"\nmsgstr ""\n'
    memory = {"%d file": "%d Datei", "%d files": "%d Dateien", "Go\n": "Los"}
    needless, new = approved("PO", text, memory)
    entry = polib.pofile(new)[0]
    assert (needless, entry.flags, entry.comment) == ({0, 1}, ["c-format"], "From the translation memory")
    assert compiled(new, tmp_path).ngettext("%d file", "%d files", 2) == "%d Dateien"
    assert approved("PO", text, memory, ("en", "pl"))[0] == set()


def test_one_approved_plural_does_not_serve_for_several_forms():
    text, memory = '{"a_one": "One cat", "a_other": "Cats"}', {"One cat": "Kot", "Cats": "Koty"}
    assert approved("JSON", text, memory)[0] == {0, 1}
    assert approved("JSON", text, memory, ("en", "pl"))[0] == {0}


TRADOS = (
    '<trans-unit xmlns:sdl="urn:sdl" id="1"><source>Go</source><seg-source><mrk mtype="seg" mid="1">Go</mrk>'
    '</seg-source><sdl:seg-defs><sdl:seg id="1"/></sdl:seg-defs></trans-unit>'
)


@pytest.mark.parametrize(
    ("kind", "text", "exact", "close"),
    [
        (
            "PO",
            catalogue("Go"),
            "#. From the translation memory\nmsgid",
            "a 99% match in the memory\n#, fuzzy",
        ),
        ("XLIFF", holding("XLIFF", "Go"), '"translated" state-qualifier="exact-match"', '"leveraged-mt"'),
        (
            "XLIFF",
            xliff2_file("<unit><segment><source>Go</source></segment></unit>"),
            '"tm:exact',
            '"mt:needs',
        ),
        ("XLIFF", xliff1_file(TRADOS), 'origin="tm" percent="100"', 'origin="mt" percent="99"'),
    ],
)
def test_a_target_says_where_it_came_from(kind, text, exact, close):
    for match, expected in ((1.0, exact), (0.999, close)):
        file, document = opened(kind, text)
        document.matches[0] = match
        assert expected in file.render(document, [("Los",)]).decode()
