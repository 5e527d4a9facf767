import random
import re

import polib
import pytest

from keras_transformer.errors import UserError
from tests.corpus.support import read, save
from tests.documents.stand_in_models import contents, opened, scrambled, translated, upper, writing

pytestmark = pytest.mark.quick

PO = r"""# Translators: café
msgid ""
msgstr ""
"Content-Type: text/plain; charset=UTF-8\n"
"Plural-Forms: nplurals=3; plural=n==1 ? 0 : n<5 ? 1 : 2;\n"

#: a.c:1
msgid   "Done"
msgstr  "Fer"
        "tig"

#. A hint
#| msgid "Old"
msgctxt "menu"
msgid "Say \"hi\"\nto all\n"
msgstr ""

#, c-format
msgid "%d file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""

#, fuzzy
msgid "Doubt"
msgstr "Zweifel"

#~ msgid "Gone"
#~ msgstr ""
"""
PO_DONE = (
    PO.replace('#| msgid "Old"', "#, fuzzy")
    .replace('all\\n"\nmsgstr ""', 'all\\n"\nmsgstr ""\n"SAY \\"HI\\"\\n"\n"TO ALL\\n"')
    .replace("#, c-format", "#, fuzzy, c-format")
    .replace('[0] ""\nmsgstr[1] ""', '[0] "%d FILE"\nmsgstr[1] "%d FILES"\nmsgstr[2] "%d FILES"')
)


def catalogue(*messages, language="de", flags=""):
    header = f'msgid ""\nmsgstr ""\n"Language: {language}\\n"\n"Content-Type: text/plain; charset=UTF-8\\n"\n'
    return header + "".join(f'\n{flags}msgid "{polib.escape(text)}"\nmsgstr ""\n' for text in messages)


def filled(text, model):
    return [entry.msgstr for entry in polib.pofile(translated("PO", text, model))]


def shouting(content):
    return [part.replace("%D", "%d") if isinstance(part, str) else part for part in upper(content)]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_only_empty_entries_change(end):
    assert translated("PO", PO.replace("\n", end), shouting) == PO_DONE.replace("\n", end)
    assert translated("PO", PO.rstrip().replace("\n", end), shouting) == PO_DONE.rstrip().replace("\n", end)


def test_output_is_utf8_and_says_so():
    assert translated("PO", PO.encode("utf-8-sig"), shouting) == PO_DONE
    assert translated("PO", PO.replace("UTF-8", "ISO-8859-1").encode("latin-1"), shouting) == PO_DONE


def test_polib_reads_the_new_entries_as_fuzzy_and_a_second_run_has_nothing_to_do():
    text = translated("PO", PO, shouting)
    fuzzy = [entry.msgid for entry in polib.pofile(text).fuzzy_entries()]
    assert fuzzy == ['Say "hi"\nto all\n', "%d file", "Doubt"]
    assert contents("PO", text) == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("It could not\nfind the file that you\nwanted.", "It could not find the file that you wanted."),
        ("Please ask the\nAdministrator.", "Please ask the Administrator."),
        ("\nIt failed.\nTry again.\n\n", "\nIt failed.\nTry again.\n"),
        ("red\ngreen", "red\ngreen"),
        ("file name: %s\nfile size: %d", "file name: %s\nfile size: %d"),
        ("y - take it\nn - leave it", "y - take it\nn - leave it"),
        ("  -a, --all   list all the\n              files\n", "\t[V], [V]\tlist all the files\n"),
        ("Copied %<PRIu64> bytes", "Copied %<PRIu64> bytes"),
        ("Run `make clean` first.", "Run [V] first."),
        ("Set LD_PRELOAD, not %(user_name)s or {{ a_b }}", "Set [V], not %(user_name)s or {{ a_b }}"),
        ("Open <b>the <file></b><br/>now", "Open [O]the [V][C][A]now"),
        ("Don&#39;t close &brand; &amp; go", "Don't close [V] & go"),
        ("Save _As…", "Save As…"),
        ("E&xit", "Exit"),
        ("E_xit", "Exit"),
        ("R&D & AT&T", "R&D & AT&T"),
        ("Bad user_id", "Bad [V]"),
        ("Settings are in C:\\My_tools\\Config.", "Settings are in C:\\My_tools\\Config."),
    ],
)
def test_the_model_gets_prose(message, expected):
    assert contents("PO", catalogue(message)) == [expected]


def test_an_underscore_in_a_word_marks_a_key_in_a_catalogue_that_has_such_keys():
    assert contents("PO", catalogue("_File", "Select a_ll", "Set LD_PRELOAD")) == [
        "File",
        "Select all",
        "Set [V]",
    ]


def test_the_words_of_a_catalogue_tell_a_name_from_a_key():
    known = "_File", "Name", "Pass the word", "Password"
    wanted = {
        "Invalid file_name": "Invalid [V]",
        "No theme in module_path: %s": "No theme in [V]: %s",
        "Show pass_word": "Show password",
        "Send pass_word to %s": "Send password to %s",
        "Use hard_ware": "Use hardware",
    }
    assert contents("PO", catalogue(*known, *wanted))[len(known) :] == list(wanted.values())


@pytest.mark.parametrize(
    ("message", "template", "expected"),
    [
        ("It could not\nfind the file\nyou want.\n", ["aa bb cc dd ee ff\n"], "aa bb\ncc dd\nee ff\n"),
        ("Thank you\nvery much", ["Danke"], "Danke"),
        ("Greet the\nuser {{ name }}", ["Hi {{ name }} da"], "Hi {{ name }}\nda"),
        ("  -a   list the\n       files\n", ["\t", 0, "\tzeigt alles\n"], "  -a   zeigt\n       alles\n"),
        ("Save _As…", ["Datei ablegen…"], "Datei _ablegen…"),
        ("E&xit", ["Max"], "Ma&x"),
        ("_Save %s", ["%s ablegen"], "%s _ablegen"),
        ("_Open…", ["開く…"], "開く(_O)…"),
        ("<b>_Go</b>", [0, "A & <x>", 1], "<b>_A &amp; &lt;x></b>"),
        ("Don&#39;t", ["Geht's"], "Geht&#39;s"),
        ("Go", ['1 < 2 & "3\\"'], '1 < 2 & "3\\"'),
    ],
)
def test_a_translation_takes_the_messages_shape(message, template, expected):
    assert filled(catalogue(message), writing(*template)) == [expected]


@pytest.mark.parametrize(
    ("text", "output"),
    [
        (catalogue("All", flags="#, c-format\n"), "100 %"),
        (catalogue("All\n"), "Alle"),
        (catalogue("All"), "\nAlle"),
        (catalogue("All"), "<a href=x>Alle"),
        (catalogue("&All"), "Dies & das"),
        (catalogue("All"), "Al\0le"),
        ('#, c-format\nmsgid "One"\nmsgid_plural "All %d files"\nmsgstr[0] ""\nmsgstr[1] ""\n', "Eins"),
    ],
)
def test_what_would_break_is_left_as_it_was(text, output):
    assert translated("PO", text, writing(output)) == text


def test_each_branch_of_an_icu_message_is_a_sentence():
    text = catalogue("{who} has {n, plural, one {a file} other {# files}}.\n")
    assert contents("PO", text) == ["[V] has a file.", "[V] has [V] files."]
    assert filled(text, upper) == ["{n, plural, one {{who} HAS A FILE.} other {{who} HAS # FILES.}}\n"]


def test_a_damaged_icu_message_is_left_and_reported():
    text = catalogue("{n, plural, one {# file}")
    assert translated("PO", text, upper) == text
    [(line, reason)] = opened("PO", text)[1].skipped
    assert (line, "ICU" in reason) == (6, True)


def test_a_catalogue_for_another_language_is_refused():
    with pytest.raises(UserError, match="for fr, but the model translates into de"):
        opened("PO", catalogue("Go", language="fr"))
    assert opened("PO", catalogue("Go", language="fr"), languages=None)[1].segments
    for language in ["de_AT", "de_DE.UTF-8", "de@euro", "German", ""]:
        assert contents("PO", catalogue("Go", language=language)) == ["Go"]


def test_a_keyword_may_stand_alone_on_its_line(tmp_path):
    text = catalogue() + '\nmsgid\n"Closed"\nmsgstr\n"Zu"\n\nmsgid "Open"\nmsgstr\n""\n'
    assert read(save(tmp_path / "a.po", text)) == [("Closed", "Zu")]
    assert translated("PO", text, upper).endswith('"Zu"\n\n#, fuzzy\nmsgid "Open"\nmsgstr "OPEN"\n')


def test_any_translation_of_a_random_catalogue_keeps_its_structure():
    generator = random.Random(0)
    words = [
        "the file",
        "go",
        "Stop.",
        '"é"',
        "\\",
        "\n",
        "\t",
        "  ",
        "<b>big one</b>",
        "<br/>",
        "`ls`",
        "&amp;",
    ]
    hostile = ["Wort"] * 20 + ['"', "\\", "<i>", "&lt;", "%", "{", "\nmsgid", "\u2028", "\r", "#~"]
    changed = 0

    def erratic(content):
        breaks = re.findall("[\n\t]", "".join(part for part in content if isinstance(part, str)))
        parts = scrambled(content, generator, hostile)
        for place, one in zip(
            sorted(generator.choices(range(len(parts) + 1), k=len(breaks)))[::-1], breaks[::-1], strict=True
        ):
            parts.insert(place, one)
        return parts

    for _ in range(200):
        messages = list(
            {
                "".join(word + generator.choice(["", " ", " "]) for word in generator.choices(words, k=6)): 0
                for _ in range(5)
            }
        )
        text = catalogue(*messages, flags="#, c-format\n")
        assert filled(text, list) == messages

        result = translated("PO", text, erratic).replace("\u2028", " ")  # where polib would end a line
        entries = polib.pofile(result)
        assert [entry.msgid for entry in entries] == messages
        for entry in entries:
            old, new = entry.msgid, entry.msgstr
            assert entry.fuzzy == bool(new)
            if new:
                changed += 1
                assert (new[0] == "\n", new[-1] == "\n") == (old[0] == "\n", old[-1] == "\n")
                marks = r"</?\w+/?>|`ls`|[%{]"
                assert sorted(re.findall(marks, new)) == sorted(re.findall(marks, old))
    assert changed > 200
