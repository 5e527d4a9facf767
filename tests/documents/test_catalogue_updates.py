"""Merging by key. polib, msgfmt, `json` and the standard library's XML parser read what is written."""

import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import polib
import pytest

from keras_transformer.errors import UserError
from tests.documents.updating import edit, write
from tests.support import unavailable

pytestmark = pytest.mark.quick

HEADER = (
    'msgid ""\nmsgstr ""\n"Last-Translator: The team\\n"\n"Language: de\\n"\n'
    '"Content-Type: text/plain; charset={}\\n"\n"Plural-Forms: nplurals=2; plural=n != 1;\\n"\n\n'
)
TEMPLATE = 'msgid ""\nmsgstr "Content-Type: text/plain; charset=CHARSET\\n"\n\n'
PO = ("a.pot", "-o", "de.po")


def entries(*messages):
    return "".join(f'#: a.c:{line}\nmsgid "{text}"\nmsgstr ""\n\n' for line, text in enumerate(messages, 1))


def catalogue():
    if not shutil.which("msgfmt"):
        unavailable("needs gettext's msgfmt")
    subprocess.run(["msgfmt", "-c", "-o", "-", "de.po"], check=True, capture_output=True)
    return {
        one.msgid: (one.msgstr, "obsolete" if one.obsolete else one.fuzzy) for one in polib.pofile("de.po")
    }


def test_a_template_is_merged_into_a_translators_catalogue(runs):
    theirs = '# Kurz halten.\n#: old.c:9\nmsgid "Open it"\nmsgstr "Öffnen"\n\nmsgid "Gone"\nmsgstr "Weg"\n\n'
    theirs += '# Später.\nmsgid "Close it"\nmsgstr ""\n\n#~ msgid "Back again"\n#~ msgstr "Wieder da"\n'
    Path("de.po").write_bytes((HEADER.format("ISO-8859-1") + theirs).encode("latin-1"))
    write({"a.pot": TEMPLATE + entries("Open it", "Close it", "New one", "Back again")})
    assert "'Weg'" in runs(*PO, "--strict", status=3).stderr
    assert runs.asked == ["Close it", "New one"]
    wanted = {"Open it": ("Öffnen", False), "Close it": ("CLOSE IT", True), "New one": ("NEW ONE", True)}
    wanted |= {"Back again": ("Wieder da", False), "Gone": ("Weg", "obsolete")}
    assert catalogue() == wanted
    file = polib.pofile("de.po")
    assert file.metadata["Last-Translator"] == "The team"
    assert [(one.tcomment, one.occurrences) for one in file[:2]] == [
        ("Kurz halten.", [("a.c", "1")]),
        ("Später.", [("a.c", "2")]),
    ]
    before = Path("de.po").read_text()
    runs.report(*PO, "--strict")
    assert (Path("de.po").read_text(), runs.asked) == (before, [])


def test_only_the_models_own_entries_leave_with_their_source(runs):
    write({"a.pot": TEMPLATE + entries("Left alone", "Was edited", "Was approved")})
    runs(*PO)
    file = polib.pofile("de.po")
    file[1].msgstr, file[2].flags = "Bearbeitet", []
    file.save()
    write({"a.pot": TEMPLATE + entries("Was not edited")})
    runs(*PO)
    assert catalogue() == {
        "Was not edited": ("WAS NOT EDITED", True),
        "Was edited": ("Bearbeitet", "obsolete"),
        "Was approved": ("WAS APPROVED", "obsolete"),
    }


def test_a_message_that_gains_a_plural_keeps_its_translation_as_a_comment(runs):
    write({"de.po": HEADER.format("UTF-8") + 'msgid "One file"\nmsgstr "Eine Datei"\n'})
    write({"a.pot": TEMPLATE + 'msgid "One file"\nmsgid_plural "Many files"\nmsgstr[0] ""\nmsgstr[1] ""\n'})
    runs(*PO, "--strict", status=3)
    catalogue()
    [entry] = polib.pofile("de.po")
    assert entry.msgstr_plural == {0: "ONE FILE", 1: "MANY FILES"} and "Eine Datei" in entry.tcomment


def test_what_was_there_when_a_catalogue_was_filled_in_place_outlives_a_template(runs):
    write({"de.po": HEADER.format("UTF-8") + 'msgid "Open it"\nmsgstr "Öffnen"\n\n' + entries("Close it")})
    runs("de.po", "-o", "de.po")
    edit("de.po", "#: a.c:1", "# Prüfen!\n#: a.c:1")
    runs("de.po", "-o", "de.po")
    write({"a.pot": TEMPLATE + entries("Open it", "Close it")})
    runs(*PO)
    assert catalogue() == {"Open it": ("Öffnen", False), "Close it": ("CLOSE IT", True)}
    assert "Prüfen!" in Path("de.po").read_text()


@pytest.mark.parametrize(
    ("source", "text", "output", "theirs", "message"),
    [
        ("a.pot", TEMPLATE + entries("Go"), "de.po", 'msgid "Go"\nmsgstr "Los\n', "de.po, line 2"),
        ("a.pot", TEMPLATE + entries("Go"), "de.po", HEADER.replace(": de", ": fr").format("UTF-8"), "fr"),
        ("en.json", '{"a": "Go on"}', "de.json", '{"a": "Weiter",}', "de.json, line 1"),
        ("a.xlf", '<xliff version="1.2"/>', "de.xlf", "<notes/>", "de.xlf is XML, but not XLIFF"),
    ],
)
def test_an_output_that_cannot_be_merged_is_left_as_it_is(runs, source, text, output, theirs, message):
    write({source: text, output: theirs})
    with pytest.raises(UserError, match=message):
        runs(source, "-o", output)
    assert Path(output).read_text() == theirs


JSON = ("en.json", "-o", "de.json")


def test_json_is_filled_where_it_stands(runs):
    source = {
        "menu": {"open": "Open it", "close": "Close it", "ok": "Status"},
        "copy": "Not yet done",
        "new": {"a": "Go"},
    }
    theirs = '{\n  "copy": "Not yet done",\n  // Kurz halten.\n  "menu": {\n    "ok": "Status",\n'
    theirs += '    "open": "Öffnen",\n    "close": ""\n  },\n  "own": "Eigenes"\n}\n'
    write({"en.json": json.dumps(source, indent=2), "de.json": theirs})
    runs(*JSON, "--strict")
    assert runs.asked == ["Close it", "Not yet done", "Go"]
    assert Path("de.json").read_text() == theirs.replace('""', '"CLOSE IT"').replace(
        '"Not yet done",', '"NOT YET DONE",\n  "new": {\n    "a": "GO"\n  },'
    )


def test_a_stale_message_is_reported_until_it_is_edited_or_emptied(runs):
    write(
        {"en.json": json.dumps({"a": "Open it", "b": "Close it", "c": "Save it", "d": "Drop it", "e": "Old"})}
    )
    runs(*JSON)
    write({"de.json": json.dumps({"a": "Auf", "b": "Zu", "c": "Sichern", "d": "Weg", "e": "OLD"})})
    write({"en.json": json.dumps({"a": "Do not open", "b": "Do not close", "c": "Do save"})})
    for _ in range(2):
        assert "4 texts to review" in runs(*JSON, "--strict", status=3).stderr
        assert json.loads(Path("de.json").read_text()) == {"a": "Auf", "b": "Zu", "c": "Sichern", "d": "Weg"}
    write({"de.json": '{"a": "Nicht auf", "b": "", "c":  "Sichern"}'})
    runs(*JSON, "--strict")
    assert json.loads(Path("de.json").read_text()) == {"a": "Nicht auf", "b": "DO NOT CLOSE", "c": "Sichern"}


@pytest.mark.parametrize("has_record", [False, True])
def test_an_edited_item_of_an_array_stays_with_its_source(runs, has_record):
    items = [{"q": "What is it?", "a": "It is a cat."}, {"q": "Why so?", "a": "Just because."}]
    write({"en.json": json.dumps({"faq": items})})
    if has_record:
        runs(*JSON)
    write(
        {
            "de.json": json.dumps(
                {"faq": [{"q": "WHAT IS IT?", "a": "Eine Katze."}, {"q": "Warum?", "a": "Darum."}]}
            )
        }
    )
    runs(*JSON)
    write({"en.json": json.dumps({"faq": [{"q": "Hello there!", "a": "Good day."}, *items]})})
    runs(*JSON, "--strict")
    answers = [item["a"] for item in json.loads(Path("de.json").read_text())["faq"]]
    assert answers == ["GOOD DAY.", "Eine Katze.", "Darum."]


def xliff(version, **units):
    if version == 1:
        body = "".join(
            f'<trans-unit id="{id}"><source>{text}</source></trans-unit>' for id, text in units.items()
        )
        return (
            f'<xliff version="1.2"><file original="a" source-language="en"><body>{body}</body></file></xliff>'
        )
    body = "".join(
        f'<unit id="{id}"><segment><source>{text}</source></segment></unit>' for id, text in units.items()
    )
    return f'<xliff version="2.0" srcLang="en"><file id="f">{body}</file></xliff>'


@pytest.mark.parametrize("version", [1, 2])
def test_xliff_keeps_targets_and_marks_the_stale_ones(runs, version):
    write(
        {
            "a.xlf": xliff(
                version, a="Open it", b="Close it", c='Save <ph id="1"/>', d="Drop it", e="Old", f="Same"
            )
        }
    )
    runs("a.xlf", "-o", "de.xlf")
    for old, new in ("OPEN IT", "Auf"), ("CLOSE IT", "Zu"), ("SAVE", "Sichern"), ("DROP IT", "Weg"):
        edit("de.xlf", old, new)
    write({"a.xlf": xliff(version, n="New", a="Open it", b="Do not close", c="Save all", f="Same")})
    assert "3 texts to review" in runs("a.xlf", "-o", "de.xlf", "--strict", status=3).stderr
    assert runs.asked == ["New", "Save all"]
    root = ElementTree.parse("de.xlf").getroot()
    units = {unit.get("id"): unit for unit in root.iter("trans-unit" if version == 1 else "unit")}
    targets = {id: unit.findtext(".//target") for id, unit in units.items()}
    assert targets == {"n": "NEW", "a": "Auf", "b": "Zu", "c": "SAVE ALL", "f": "SAME", "d": "Weg"}
    assert units["b"].findtext(".//source") == "Do not close" and "Sichern" in units["c"].findtext(".//note")
    assert "2 texts to review" in runs("a.xlf", "-o", "de.xlf", "--strict", status=3).stderr


def test_in_place_the_models_target_follows_its_source(runs):
    write({"de.xlf": xliff(1, a="Open it", b="Close it")})
    runs("de.xlf", "-o", "de.xlf")
    for old, new in ("CLOSE IT", "Zu"), ("Open it", "Do not open"):
        edit("de.xlf", old, new)
    runs("de.xlf", "-o", "de.xlf", "--strict")
    assert [one.text for one in ElementTree.parse("de.xlf").iter("target")] == ["DO NOT OPEN", "Zu"]
