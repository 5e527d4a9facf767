import html
import random
import re

import pytest

from keras_transformer.errors import UserError
from tests.documents.stand_in_models import contents, opened, scrambled, translated, upper, writing

pytestmark = pytest.mark.quick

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
KINDS = ["SRT", "WebVTT"]


def stamp(seconds, kind):
    return f"00:{int(seconds) // 60:02d}:{seconds % 60:06.3f}".replace(".", "," if kind == "SRT" else ".")


def subtitles(*cues, kind="SRT", pause=0.1):
    blocks = [
        f"{n + 1}\n{stamp(n * (2 + pause), kind)} --> {stamp(n * (2 + pause) + 2, kind)}\n{cue}\n"
        for n, cue in enumerate(cues)
    ]
    return "\n".join(blocks if kind == "SRT" else ["WEBVTT\n", *blocks])


def cues_of(text):
    """As a player reads them: the lines from a timing to the next empty line."""
    return [
        block.partition("-->")[2].partition("\n")[2].rstrip("\n")
        for block in text.split("\n\n")
        if "-->" in block
    ]


@pytest.mark.parametrize(("kind", "text", "expected"), [("SRT", SRT, SRT_DONE), ("WebVTT", VTT, VTT_DONE)])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_only_the_text_changes(kind, text, expected, end):
    assert translated(kind, text.replace("\n", end), upper) == expected.replace("\n", end)
    assert translated(kind, text.rstrip().replace("\n", end), upper) == expected.rstrip().replace("\n", end)


def test_output_is_utf8():
    assert translated("SRT", SRT.encode("utf-16"), upper) == "\ufeff" + SRT_DONE


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("<i>Please turn the</i>\n<i>light off.</i>", ["Please turn the light off."]),
        ("Turn <b><i>the</i></b>\n<b><i>light</i></b> off.", ["Turn [O][O]the light[C][C] off."]),
        ("Turn <b>the</b>\n<i>light</i> off.", ["Turn [O]the[C] [O]light[C] off."]),
        ("<i>I</i> did <i>not</i>", ["[O]I[C] did [O]not[C]"]),
        ("{\\an8}<i>♪ La la ♪", ["La la"]),
        ("Get <i>down <b>now</i>!</b>", ["Get [O]down [A]now[C]!"]),
        ("<i>- Who?\n- Me.</i>", ["Who?", "Me."]),
        ("MAN: Get down\nWOMAN 2 (V.O.): I cannot\nmove.", ["Get down", "I cannot move."]),
        ("Anna: Get down\nBen: No.", ["Anna: Get down", "Ben: No."]),
        ("I TOLD HIM: GO.", ["I TOLD HIM: GO."]),
        ("[door slams]\nwho is there?", ["[door slams]", "who is there?"]),
        ("Ask Mr.\nSmith.\n-5 is cold.", ["Ask Mr. Smith. -5 is cold."]),
        ("&gt;&gt; I don&#39;t know\n&gt;&gt; Tom &amp; I", ["I don't know", "Tom & I"]),
        ("a < b, b > c", ["a < b, b > c"]),
        ("♪ ♪", []),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_model_gets_what_one_speaker_says(kind, cue, expected):
    assert contents(kind, subtitles(cue, kind=kind)) == expected


@pytest.mark.parametrize(
    ("cue", "template", "expected"),
    [
        ("<i>Turn the</i>\n<i>light off.</i>", ["Mach das Licht aus."], "<i>Mach das</i>\n<i>Licht aus.</i>"),
        ("<i>Turn the\nlight off.</i>", ["Mach das Licht aus."], "<i>Mach das\nLicht aus.</i>"),
        ("I did <i>not</i> go.", ["Ich ging ", 0, "nicht", 1, "."], "Ich ging <i>nicht</i>."),
        ("MAN: Get down!\nWOMAN: No.", ["Nein, nie."], "MAN: Nein, nie.\nWOMAN: Nein, nie."),
        ("{\\an8}- Thank\nyou.", ["Danke."], "{\\an8}- Danke."),
        ("It is\ntrue.", ["Nun gut - sehr wahr"], "Nun gut -\nsehr wahr"),
        ("Thank\nyou.", ["どうも有難う"], "どうも\n有難う"),
        ("Go", ["eins\n\nzwei\n"], "eins zwei"),
        ("Go", ["1 < 2 & 3"], "1 < 2 & 3"),
        ("Tom &amp; I", ["Tom & ich"], "Tom &amp; ich"),
    ],
)
def test_a_translation_takes_the_cues_shape(cue, template, expected):
    assert cues_of(translated("SRT", subtitles(cue), writing(*template))) == [expected]


@pytest.mark.parametrize("output", ["a --> b", "<b>fett", "<font color", "{\\an8}oben", " "])
def test_what_srt_cannot_escape_is_left(output):
    assert translated("SRT", subtitles("Go"), writing(output)) == subtitles("Go")


def test_webvtt_text_is_escaped():
    text = translated("WebVTT", subtitles("Go", kind="WebVTT"), writing("R&D <b> --> 1 < 2"))
    assert cues_of(text) == ["R&amp;D &lt;b&gt; --&gt; 1 &lt; 2"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("I told you that I would", "never give it back.", "I told you that I would [A]never give it back."),
        ("<i>I told you</i>", "<i>I would.</i>", "I told you [A]I would."),
        ("I gave it to", "Anna.", "I gave it to [A]Anna."),
        ("She knows that", "I cook.", "She knows that [A]I cook."),
        ("I WOULD", "NEVER GO.", "I WOULD [A]NEVER GO."),
        ("I would...", "...never go.", "I would [A]never go."),
        ("<v Ann>I would", "<v Ann>never go.", "I would [A]never go."),
    ],
)
def test_a_sentence_over_two_cues_is_one_segment(first, second, expected):
    assert contents("SRT", subtitles(first, second)) == [expected]


@pytest.mark.parametrize(
    ("cues", "pause"),
    [
        (["I would", "never go."], 2),
        (["I would", "never go."], -1),
        (["I would", "- never go."], 0),
        (["I would", "BEN: never go."], 0),
        (["<v Ann>I would", "<v Ben>never go."], 0),
        (["I would--", "never mind."], 0),
        (["I would.", "never go."], 0),
        (["She has a dog", "I cook every evening."], 0),
        (["She has a dog", "We cook every evening."], 0),
        (["CHAPTER ONE", "Night fell."], 0),
        (["Far from the sea", "The night fell."], 0),
        (["so we take", "some flour and", "mix it"], 0),
        (["I <00:00:01.000>would", "never go."], 0),
    ],
)
def test_cues_that_stay_apart(cues, pause):
    assert len(contents("SRT", subtitles(*cues, pause=pause))) == len(cues)


def test_joining_is_bounded_and_stops_at_a_comma():
    cues = [f"stop. And word {n}" + ("," if n == 5 else "") for n in range(20)]
    assert [text.count("[A]") + 1 for text in contents("SRT", subtitles(*cues))] == [6, 8, 6]


@pytest.mark.parametrize(
    ("cues", "template", "expected"),
    [
        (
            ["I said I would", "never go back."],
            ["Ich sagte, ich ", 0, "gehe nie."],
            ["Ich sagte, ich", "gehe nie."],
        ),
        (["I would", "never go."], ["aa bb cc dd ee ff", 0], ["aa bb cc dd", "ee ff"]),
        (["I", "would", "go."], [0, 1, "Ich würde gehen."], ["Ich", "würde", "gehen."]),
        (["Thank", "you."], [0, "Danke."], ["Danke.", "Danke."]),
        (["<i>I would…</i>", "…go."], ["Ich ", 0, "ginge."], ["<i>Ich…</i>", "…ginge."]),
        (["I <b>do</b>", "go."], [0, "Ich gehe", 1, 2], ["<b>Ich</b>", "<b>gehe</b>"]),
    ],
)
def test_a_sentence_is_shared_so_that_every_cue_has_words(cues, template, expected):
    assert cues_of(translated("SRT", subtitles(*cues), writing(*template))) == expected


def test_rolling_captions_get_each_line_translated_alike_with_rising_time_stamps():
    timed = "we<00:00:01.200><c> bake</c><00:00:01.400><c> it</c>"
    text = subtitles(
        f" \n{timed}", "we bake it\n ", "we bake it\nand<00:00:05.000><c> eat</c>", kind="WebVTT"
    )
    plain = [re.sub(r"\[.\]", "", one) for one in contents("WebVTT", text)]
    assert plain == ["we bake it"] * 3 + ["and eat"]
    swapped = writing("wir", 3, 4, " es", 5, 0, 1, " backen", 2)
    assert cues_of(translated("WebVTT", subtitles(timed, kind="WebVTT"), swapped)) == [
        "wir<00:00:01.200><c> es</c><00:00:01.400><c> backen</c>"
    ]


def test_comments_and_names_may_look_like_times_and_stray_text_is_translated_or_reported():
    text = (
        "WEBVTT\n\nNOTE\n00:00:01.500 is too early\n\n00:00:01.000\n00:01.000 --> 00:02.000\n\nOpen.\n\n"
        "Lost words\n\n00:03.000 --> 00:04.000\n\nNOTE empty\n\n12 -> 13\n00:05.000 --> 00:06.000\nShut.\n"
    )
    assert translated("WebVTT", text, upper) == text.replace("Open", "OPEN").replace("Shut", "SHUT")
    assert [line for line, _ in opened("WebVTT", text)[1].skipped] == [11]


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("SRT", SRT.replace("03,000 -->", "03,000 ->"), "line 7: .* not a valid timing"),
        ("WebVTT", "WEBVTT\n\n00:01.000 -> 00:02.000\nGo\n", "line 3: .* not a valid timing"),
        ("SRT", "Just words\n", "no subtitle timings"),
        ("WebVTT", "00:01.000 --> 00:02.000\nGo\n", "starts with the line WEBVTT"),
    ],
)
def test_refusals(kind, text, message):
    with pytest.raises(UserError, match=message):
        opened(kind, text)


def random_line(generator):
    words = generator.choices(
        ["go", "the", "Anna", "café", "R&amp;D", "7", "now,", "end."], k=generator.randint(1, 5)
    )
    for tag in generator.sample("ibu", generator.randrange(3)):
        place = generator.randrange(len(words))
        words[place : place + 2] = [f"<{tag}>{' '.join(words[place : place + 2])}</{tag}>"]
    return (
        generator.choice(["", "", "", "- ", "BEN: so ", "{\\an8}"])
        + " ".join(words)
        + generator.choice(["", "", "..."])
    )


def tags_of(cue):
    """Fails unless they nest."""
    stack, names = [], set()
    for slash, name in re.findall(r"<(/?)([A-Za-z][^<>]*)>", cue):
        names.add(name)
        if slash:
            assert stack.pop() == name
        else:
            stack.append(name)
    assert not stack
    return names


@pytest.mark.parametrize("kind", KINDS)
def test_any_translation_of_random_subtitles_keeps_their_structure(kind):
    generator = random.Random(0)
    hostile = ["Wort"] * 20 + [
        "-->",
        "<s>",
        "<",
        ">",
        "&",
        "\n\n",
        "12",
        "{\\b1}",
        "-",
        "00:00:01,000",
        "NOTE",
    ]
    changed = 0
    for _ in range(300):
        cues = ["\n".join(random_line(generator) for _ in range(generator.randint(1, 3))) for _ in range(5)]
        text = subtitles(*cues, kind=kind)
        assert translated(kind, text, list) == text

        shouted = cues_of(translated(kind, text, upper))
        assert [html.unescape(re.sub("<.*?>", "", cue)).upper().split() for cue in shouted] == [
            html.unescape(re.sub("<.*?>", "", cue)).upper().split() for cue in cues
        ]

        result = translated(kind, text, lambda content: scrambled(content, generator, hostile))
        frame = r"(?:\A|\n\n)\d+\n.*-->.*"
        assert re.findall(frame, result) == re.findall(frame, text)
        assert (result.count("-->"), result.count("\n\n")) == (text.count("-->"), text.count("\n\n"))
        assert set().union(*map(tags_of, cues_of(result))) == set().union(*map(tags_of, cues))
        for old, new in zip(cues, cues_of(result), strict=True):
            assert re.sub("</?[ibu]>", "", new).strip()
            assert new.count("\n") <= old.count("\n")
            assert re.findall(r"BEN: |\{\\\w+", new) == re.findall(r"BEN: |\{\\\w+", old)
            changed += new != old
    assert changed > 1000
