import re

import polib
import pytest

from keras_transformer.errors import UserError
from keras_transformer.formats.documents import Document, document_kind

SRT = """7
00:00:01,000 --> 00:00:02,500 X1:10 X2:20
<i>A dog runs over
the green field.</i>

9
00:00:03,000 --> 00:00:04,000
- Who?
- Me, café.
10
00:00:05,000 --> 00:00:06,000
1984
"""
SRT_DONE = """7
00:00:01,000 --> 00:00:02,500 X1:10 X2:20
<i>A DOG RUNS OVER
THE GREEN FIELD.</i>

9
00:00:03,000 --> 00:00:04,000
- WHO?
- ME, CAFÉ.
10
00:00:05,000 --> 00:00:06,000
1984
"""
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

NOTE a comment
on two lines

intro
00:01.000 --> 00:02.000 line:0 align:start
<v Tom Lee>hello <c.loud>there</c>
<v Ann>fish &amp; <00:01.500>chips

NOTE last
"""
VTT_DONE = re.sub("hello|there|fish|chips", lambda word: word[0].upper(), VTT)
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
    PO.replace("#| msgid", "#, fuzzy\n#| msgid")
    .replace('all\\n"\nmsgstr ""', 'all\\n"\nmsgstr ""\n"SAY \\"HI\\"\\n"\n"TO ALL\\n"')
    .replace("#, c-format", "#, fuzzy, c-format")
    .replace('[0] ""\nmsgstr[1] ""', '[0] "%d FILE"\nmsgstr[1] "%d FILES"\nmsgstr[2] "%d FILES"')
)


def translated(content, suffix="", model=str.upper):
    data = content if isinstance(content, bytes) else content.encode()
    document = Document(document_kind("doc", suffix, data), [data], "doc")
    return document.translate(lambda texts: list(map(model, texts)))


@pytest.mark.parametrize(("text", "expected"), [(SRT, SRT_DONE), (VTT, VTT_DONE), (PO, PO_DONE)])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_only_the_text_changes(text, expected, end):
    assert translated(text.replace("\n", end)).text == expected.replace("\n", end)
    assert translated(text.rstrip().replace("\n", end)).text == expected.rstrip().replace("\n", end)


def test_a_wrapped_cue_is_one_sentence_and_each_speaker_another():
    assert translated(SRT).inputs == [(3, "A dog runs over the green field."), (8, "Who?"), (9, "Me, café.")]


def test_output_is_utf8_and_says_so():
    assert translated(SRT.encode("utf-16")).text == "\ufeff" + SRT_DONE
    assert translated(PO.encode("utf-8-sig")).text == PO_DONE
    assert translated(PO.replace("UTF-8", "ISO-8859-1").encode("latin-1")).text == PO_DONE


def test_polib_reads_the_new_entries_as_fuzzy_and_a_second_run_changes_nothing():
    text = translated(PO).text
    assert [entry.msgid for entry in polib.pofile(text).fuzzy_entries()] == [
        'Say "hi"\nto all\n',
        "%d file",
        "Doubt",
    ]
    assert translated(text, model=str.lower).text == text


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ('msgid "Copy %s here"\nmsgstr ""\n', "Kopieren"),
        ('#, c-format\nmsgid "All"\nmsgstr ""\n', "100 %"),
        ('msgid "One"\nmsgid_plural "All %d files"\nmsgstr[0] ""\nmsgstr[1] ""\n', "Eins"),
        ("1\n00:00:01,000 --> 00:00:02,000\nGo\n", "a --> b"),
    ],
)
def test_what_would_break_is_left_as_it_was_and_reported(text, output):
    outcome = translated(text, model=lambda _: output)
    assert (outcome.text, outcome.translated, len(outcome.untranslated)) == (text, 0, 1)


def test_webvtt_text_is_escaped():
    assert translated("WEBVTT\n\n00:01.000 --> 00:02.000\nGo", model=lambda _: "R&D").text.endswith("R&amp;D")


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (SRT.replace("03,000 -->", "03,000 ->"), ".srt", "line 7: .* not a valid timing"),
        ("Just words\n", ".srt", "no subtitle timings"),
        ("00:01.000 --> 00:02.000\nGo\n", ".vtt", "starts with the line WEBVTT"),
        ("<tmx/>", ".tmx", "Save it as plain text, SRT, WebVTT or PO"),
        (SRT.encode("cp1252"), ".srt", "line 9: .*encoding"),
        pytest.param(SRT + "a" * 100_000, ".srt", "line 12: .*limit of 100,000 characters", id="long cue"),
    ],
)
def test_refusals(text, suffix, message):
    with pytest.raises(UserError, match=message):
        translated(text, suffix)
