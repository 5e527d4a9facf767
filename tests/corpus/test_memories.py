"""TMX, XLIFF and PO."""

import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.errors import UserError
from tests.corpus.support import read, read_reported, save, tmx_file, tmx_unit, xliff1_file, xliff2_file

pytestmark = pytest.mark.quick

YES = tmx_unit(("en", "Yes"), ("de", "Ja"))


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ('Press <bpt i="1">&lt;b&gt;</bpt>Save<ept i="1">&lt;/b&gt;</ept> now', "Press Save now"),
        ("See <ph>{\\pic <sub>alt</sub>}</ph> <hi>th<ut>x</ut>is</hi>", "See this"),
        ('one<ph type="lb">&lt;br/&gt;</ph>two', "one two"),
        ("one<ph>&lt;BR /&gt;</ph>two<ph>{\\line}</ph>three<ut>\\tab </ut>four", "one two three four"),
        ('one <ph type="x-br"/> two<ph>&#10;</ph>three<ph>&lt;w:tab/&gt;</ph>four', "one two three four"),
        ('one<ept i="1">&lt;/li&gt;</ept><bpt i="2">&lt;li&gt;</bpt>two', "one two"),
        ("un<ph>&lt;brand/&gt;</ph>bro<ph>{\\pard}</ph>k<ph>&lt;param&gt;</ph>en", "unbroken"),
        ("<![CDATA[a < b]]> &#233;<!-- note -->", "a < b é"),
        ("wrapped\n      by an editor", "wrapped by an editor"),
        ("Word&#x1E;left\x0bthese", "Word left these"),
    ],
)
def test_tmx_inline_codes(tmp_path, segment, text):
    assert read(save(tmp_path / "a.tmx", tmx_file(tmx_unit(("en", segment), ("de", "x"))))) == [(text, "x")]


def test_tmx_direction_is_the_headers_and_lacking_units_are_counted(tmp_path):
    body = YES + tmx_unit(("en", "Alone")) + tmx_unit(("DE-de", "Nein"), ("en-GB", "No"))
    pairs, report = read_reported(save(tmp_path / "a.tmx", tmx_file(body, source="de-DE")))
    assert pairs == [("Ja", "Yes"), ("Nein", "No")]
    assert report.lines() == [
        "Skipped 1: a unit lacking one of the languages. For example, line 6: 'Alone' (en)"
    ]


def test_a_lacking_first_unit_does_not_turn_the_direction(tmp_path):
    text = tmx_file(tmx_unit(("de", "Allein")) + YES, source="*all*")
    assert read(save(tmp_path / "a.tmx", text)) == [("Yes", "Ja")]


def test_tmx_with_more_languages_asks(tmp_path):
    path = save(tmp_path / "a.tmx", tmx_file(tmx_unit(("en", "Car"), ("zh-CN", "车"), ("zh-TW", "車"))))
    with pytest.raises(UserError, match=r"3 languages: en, zh-cn, zh-tw.*languages=\("):
        ParallelCorpus.from_file(path)
    with pytest.raises(UserError, match="line 5: this unit has zh-CN, zh-TW"):
        read(path, languages=("en", "zh"))
    assert read(path, languages=("zh_tw", "en")) == [("車", "Car")]


def test_a_dtd_is_not_fetched_and_entities_are_refused(tmp_path):
    dtd = save(tmp_path / "tmx.dtd", '<!ENTITY e "from the DTD">').as_uri()
    path = tmp_path / "a.tmx"
    assert read(save(path, tmx_file(YES, prolog=f'<!DOCTYPE tmx SYSTEM "{dtd}">'))) == [("Yes", "Ja")]
    for doctype in (
        f'SYSTEM "{dtd}"',
        f'[<!ENTITY e SYSTEM "{dtd}">]',
        '[<!ENTITY e "ha"><!ENTITY f "&e;&e;">]',
    ):
        with pytest.raises(UserError, match="entity 'e'"):
            read(save(path, tmx_file(YES.replace("Yes", "&e;"), prolog=f"<!DOCTYPE tmx {doctype}>")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (tmx_file(YES + YES.replace("Yes", "R & D")), "line 6: not well-formed.*&amp;"),
        (tmx_file(YES)[:-10], "cut short"),
        (tmx_file(""), "no translation units"),
        ('<?xml version="1.0"?><resources/>', "neither TMX nor XLIFF"),
        ("", "is empty"),
    ],
)
def test_broken_xml(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / "a.tmx", text))


def test_xliff_1(tmp_path):
    body = """
    <group><trans-unit><source>A <g id="1">big</g> <x id="2"/> dog</source>
      <target>Ein <g id="1">Hund</g></target>
      <alt-trans><source>Cat</source><target>Katze</target></alt-trans><note>n</note></trans-unit></group>
    <trans-unit><source>One. Two.</source>
      <seg-source><mrk mtype="seg" mid="1">One.</mrk> <mrk mtype="seg" mid="2">Two.</mrk></seg-source>
      <target><mrk mtype="seg" mid="2">Zwei.</mrk> <mrk mtype="seg" mid="1">Eins.</mrk></target></trans-unit>
    <trans-unit><source>No target</source><alt-trans><target>Vorschlag</target></alt-trans></trans-unit>
    <trans-unit><source>Copy</source><target state="needs-translation">Copy</target></trans-unit>
    <trans-unit translate="no"><source>ACME</source><target>ACME</target></trans-unit>"""
    pairs, report = read_reported(save(tmp_path / "a.sdlxliff", xliff1_file(body)))
    assert pairs == [("A big dog", "Ein Hund"), ("One.", "Eins."), ("Two.", "Zwei.")]
    assert list(report.skipped.values()) == [1, 1, 1]


def test_xliff_2(tmp_path):
    body = """<unit><originalData><data id="d">&lt;b&gt;</data></originalData>
      <segment><source><pc id="1">One</pc><ph id="2"/>.</source>
      <target><sc id="1"/>Eins<ec/>.</target></segment>
      <ignorable><source> </source></ignorable>
      <segment><source>Two.</source><target>Zwei.</target></segment></unit>"""
    assert read(save(tmp_path / "a.xlf", xliff2_file(body))) == [("One.", "Eins."), ("Two.", "Zwei.")]


@pytest.mark.parametrize(
    "code",
    [
        '<ph id="1">&lt;mq:ch val="&#10;" /&gt;</ph>',
        '<ph id="1">&lt;mq:rxt displaytext="&amp;lt;br/&amp;gt;" /&gt;</ph>',
        '<ph id="1">&lt;br/&gt;</ph>',
        '<x id="1" ctype="x-html-br"/>',
        '<x id="1" equiv-text="&#10;"/>',
        '<x id="7"/>',
    ],
)
def test_xliff_1_line_breaks_divide_words(tmp_path, code):
    body = f'<trans-unit><source>do<x id="8"/>or{code}closed</source><target>zu</target></trans-unit>'
    tags = '<tag id="7"><ph>&lt;w:br/&gt;</ph></tag><tag id="8"><ph>&lt;bookmark/&gt;</ph></tag>'
    text = xliff1_file(body).replace("<body>", f"<header><tag-defs>{tags}</tag-defs></header><body>")
    assert read(save(tmp_path / "a.mqxliff", text)) == [("door closed", "zu")]


@pytest.mark.parametrize("code", ['<ph id="1" dataRef="d"/>', '<ph id="1" equiv=" "/>', '<cp hex="000B"/>'])
def test_xliff_2_line_breaks_divide_words(tmp_path, code):
    body = f"""<unit><originalData><data id="d">&lt;br&gt;</data></originalData>
      <segment><source>door{code}closed</source><target>zu</target></segment></unit>"""
    assert read(save(tmp_path / "a.xlf", xliff2_file(body))) == [("door closed", "zu")]


def trados_unit(source, target, status):
    return f"""<trans-unit xmlns:sdl="http://sdl.com/FileTypes/SdlXliff/1.0"><source>{source}</source>
      <seg-source><mrk mtype="seg" mid="1_x0020_a">{source}</mrk></seg-source>
      <target><mrk mtype="seg" mid="1_x0020_a">{target}</mrk></target>
      <sdl:seg-defs><sdl:seg id="1 a" {status}/></sdl:seg-defs></trans-unit>"""


@pytest.mark.parametrize("deleted", ['mtype="x-sdl-deleted"', 'mtype="x-mq-tc" mq:tctype="del"'])
def test_tracked_deletions_are_no_text(tmp_path, deleted):
    target = f'<mrk {deleted}>Öffnen</mrk><mrk mtype="x-sdl-added">Schließen</mrk>'
    target += f" Sie <mrk {deleted}>nie</mrk> ihn."
    text = xliff1_file(trados_unit("Close it.", target, 'conf="ApprovedTranslation"'))
    assert read(save(tmp_path / "a.sdlxliff", text)) == [("Close it.", "Schließen Sie ihn.")]


def test_rejected_and_copied_targets_are_skipped(tmp_path):
    plain = "<trans-unit {}><source>Open</source><target {}>{}</target></trans-unit>"
    units = [
        trados_unit("Close", "Schließen", 'conf="Translated"'),
        trados_unit("Unplug", "Einstecken", 'conf="RejectedTranslation"'),
        trados_unit("Unplug", "Einstecken", 'conf="RejectedSignOff"'),
        trados_unit("Wipe", "Wipe", 'origin="source"'),
        trados_unit("Hotel", "Hotel", 'conf="Translated" origin="source"'),
        plain.format('mq:status="Rejected"', "", "Zu"),
        plain.format('mq:status="NotStarted"', "", "Open"),
        plain.format('mq:status="NotStarted"', "", "Auf"),  # translated in another tool
        plain.format("", 'state-qualifier="rejected-inaccurate"', "Zu"),
    ]
    pairs, report = read_reported(save(tmp_path / "a.sdlxliff", xliff1_file("".join(units))))
    assert pairs == [("Close", "Schließen"), ("Hotel", "Hotel"), ("Open", "Auf")]
    assert report.skipped == {"marked as rejected": 4, "marked as not yet translated": 2}


def test_xliff_2_initial_segments_are_skipped(tmp_path):
    body = """<unit><segment state="translated"><source>Yes</source><target>Ja</target></segment>
      <segment state="initial"><source>No</source><target>No</target></segment></unit>"""
    pairs, report = read_reported(save(tmp_path / "a.xlf", xliff2_file(body)))
    assert (pairs, report.skipped) == ([("Yes", "Ja")], {"marked as not yet translated": 1})


def test_xliff_without_a_target_language(tmp_path):
    text = xliff1_file("<trans-unit><source>Yes</source><target>Ja</target></trans-unit>", ("en", ""))
    path = save(tmp_path / "a.xlf", text)
    assert read(path) == read(path, languages=("en", "de")) == [("Yes", "Ja")]
    assert read(path, languages=("de", "en")) == [("Ja", "Yes")]


CATALOGUE = r"""# A comment
msgid ""
msgstr "Language: de\n"

#: main.c:1
msgctxt "menu"
msgid "Say "
"\"hi\"\n"
msgstr "Sag \"hallo\"\n"
msgid "%d file"
msgid_plural "%d files"
msgstr[0] "%d Datei"
msgstr[1] "%d Dateien"

#,fuzzy, c-format
#| msgid "Old"
msgid "Doubtful"
msgstr "Alt"

msgid "Open"
msgstr ""

#~ msgid "Gone"
#~ msgstr "Weg"

msgid "Last"
msgstr "Letzte"
# The end
"""


def test_po(tmp_path):
    pairs, report = read_reported(save(tmp_path / "de.po", CATALOGUE))
    assert pairs == [
        ('Say "hi"', 'Sag "hallo"'),
        ("%d file", "%d Datei"),
        ("%d files", "%d Dateien"),
        ("Last", "Letzte"),
    ]
    assert report.skipped == {"fuzzy": 1, "untranslated": 1, "obsolete": 1}


@pytest.mark.parametrize(
    "entry", ['msgid "Yes"\nmsgstr\n"Ja"', 'msgid\n"Yes"\nmsgstr"Ja"', 'msgid\t"Y" "es"\nmsgstr "J""a"']
)
def test_po_space_between_keywords_and_strings_is_free(tmp_path, entry):
    assert read(save(tmp_path / "a.po", f'msgid ""\nmsgstr "Language: de\\n"\n\n{entry}\n')) == [
        ("Yes", "Ja")
    ]


def test_po_escapes_are_cs(tmp_path):
    text = r'msgid "\042a\a\x22 \\303"' + "\n" + r'msgstr "caf\303\251"'
    assert read(save(tmp_path / "a.po", text)) == [('"a\a" \\303', "café")]
    with pytest.raises(UserError, match="line 2: the escaped bytes here are not UTF-8"):
        read(save(tmp_path / "a.po", text.replace(r"\303\251", r"\351")))


@pytest.mark.parametrize(
    ("rule", "forms", "pairs"),
    [
        ("nplurals=1; plural=0;", "A", [("one", "A"), ("many", "A")]),
        ("nplurals=3; plural=n==0 ? 0 : n==1 ? 1 : 2;", "ABC", [("many", "A"), ("one", "B"), ("many", "C")]),
    ],
)
def test_po_plural_rules(tmp_path, rule, forms, pairs):
    text = f'msgid ""\nmsgstr "Plural-Forms: {rule}\\n"\n\nmsgid "one"\nmsgid_plural "many"\n'
    text += "".join(f'msgstr[{index}] "{form}"\n' for index, form in enumerate(forms))
    assert read(save(tmp_path / "a.po", text)) == pairs


@pytest.mark.parametrize(
    ("text", "line"),
    [('msgid "a"\nmsgstr "b\n', 2), ('msgid "a"\n\nmsgid "b"\nmsgstr "c"\n', 3), ('\nmsgid "a"\n', 2)],
)
def test_broken_po(tmp_path, text, line):
    with pytest.raises(UserError, match=f"line {line}: this is not valid gettext"):
        read(save(tmp_path / "a.po", text))
