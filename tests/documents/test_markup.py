"""Markup carried by alignment, with stand-ins for the model."""

import random
import re
from collections import Counter

import pytest

from keras_transformer.documents.markup import translating as markup
from keras_transformer.documents.markup.translating import translate_marked
from keras_transformer.documents.segments import Anchor, Close, Open, Segment, Verbatim, joined
from keras_transformer.inference.results import Translation, Word

pytestmark = pytest.mark.quick

WORD = re.compile(r"[^\W犬]+|\S")
MARKS = {"<": Open, "</": Close, "<|": Anchor, "<=": Verbatim}


def marked(text):
    """<1> opens a tag and </1> closes it, <|1> is an anchor, and <=1> is verbatim."""
    parts = re.split(r"(<[/|=]?)(\d+)>", text)
    content = [parts[0]]
    for sign, number, prose in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        content += [MARKS[sign](int(number)), prose]
    return joined(content)


def written(content):
    signs = {kind: sign for sign, kind in MARKS.items()}
    return "".join(part if isinstance(part, str) else f"{signs[type(part)]}{part.id}>" for part in content)


def answer(text, words=()):
    return Translation(text, 0.0, False, (), tuple(words))


def says(glossed):
    """A model that gives this. `Hund[dog]` is aligned with the first "dog", and `[dog#1]` with the second."""

    def model(source):
        text, words = "", []
        for before, word, origin, which in re.findall(r"(.*?)(\w+|\S)\[(.+?)(?:#(\d))?\]", glossed):
            span = [one.span() for one in WORD.finditer(source) if one[0] == origin][int(which or 0)]
            text += before + word
            words.append(Word(len(text) - len(word), len(text), *span, 1.0))
        return answer(text + glossed.rpartition("]")[2], words)

    return model


def shout(text):
    return answer(text.upper(), [Word(*one.span(), *one.span(), 1.0) for one in WORD.finditer(text)])


def backwards(text):
    result, words = "", []
    for one in reversed(list(WORD.finditer(text))):
        words.append(Word(len(result), len(result) + len(one[0]), *one.span(), 1.0))
        result += one[0].upper() + " "
    return answer(result, words)


def render(text, model):
    def translate(texts, align):
        return [one if align else answer(one.text) for one in map(model, texts)]

    return translate_marked([Segment(1, marked(text))], translate)[0]


def one(text, model):
    content = render(text, model).content
    return content and written(content)


def calls(*texts):
    seen = []
    translate_marked(
        [Segment(1, marked(text)) for text in texts],
        lambda batch, align: seen.append((batch, align)) or list(map(shout, batch)),
    )
    return seen


# The alignments of real sentences are those that t5-small gives.
NOT = "Ich[I] habe[take] Ihr[your] Auto[car] nicht[take] genommen[take].[.]"
TOLD = (
    "Ich[I] habe[told] Ihnen[you] gesagt[told],[that] dass[I#1] ich[I#1] das[never] Geld[money] nie[never] "
    "zurückgeben[back] werde[would].[.]"
)
CLICK = "Klicken[Click] Sie[Click] auf[Save] Speichern[Save].[.]"


@pytest.mark.parametrize(
    ("text", "glossed", "expected"),
    [
        ("I did <1>not</1> take your car.", NOT, "Ich habe Ihr Auto <1>nicht</1> genommen."),
        ("I did not <1>take</1> your car.", NOT, "Ich habe Ihr Auto nicht <1>genommen</1>."),
        ("I did not take <1>your <2>car</2></1>.", NOT, "Ich habe <1>Ihr <2>Auto</2></1> nicht genommen."),
        ("<1>I did not take your car</1>.", NOT, "<1>Ich habe Ihr Auto nicht genommen</1>."),
        ("I did not take your car<|1>.", NOT, "Ich habe Ihr Auto<|1> nicht genommen."),
        ("Click <1>Save</1>.", CLICK, "Klicken Sie auf <1>Speichern</1>."),
        ("Click <1>Save.</1>", CLICK, "Klicken Sie auf <1>Speichern.</1>"),
        ("a <1>life</1> jacket", "eine[a] Rettungsweste[jacket]", "eine <1>Rettungsweste</1>"),
        ("a <1>rock</1> wall", "eine[rock] Felswand[wall]", "eine <1>Felswand</1>"),
        ("by <1>subway</1> now", "mit[by] U[subway]-[subway]Bahn[subway]", "mit <1>U-Bahn</1>"),
        (
            "Read the <1>user guide</1>",
            "Lesen[Read] Sie[user] die[the] Anleitung[guide]",
            "Lesen Sie die <1>Anleitung</1>",
        ),
        ("See <1>Rome</1> in 2020.", "Sieh[See] 2020[Rome] Rome[.].[.]", "Sieh 2020 <1>Rome</1>."),
        ("a <1>red dog</1>", "ein[a] roter[red] kleiner[a] Hund[dog]", "ein <1>roter kleiner Hund</1>"),
        ('Say <1>"yes"</1> now', 'Sag[Say] „[yes]ja[yes]“["] nun[now]', "Sag <1>„ja“</1> nun"),
        ("Less CO<1>2</1> now", "Nun[now] weniger[Less] CO2[CO2]", "Nun weniger CO<1>2</1>"),
        ("<1>T</1>he dog", "Der[The] Hund[dog]", "<1>D</1>er Hund"),
        ("Two <1>cat</1>s sleep", "Zwei[Two] Katzen[cats] ruhen[sleep]", "Zwei <1>Katzen</1> ruhen"),
        ("the 1<1>st</1> day", "der[the] erste[1st] Tag[day]", "der erste<1></1> Tag"),
        ("the dog<1></1> runs", "es[the] rennt[runs] der[the] Hund[dog]", "es rennt der Hund<1></1>"),
        ("the <1>dog</1> runs", "犬[dog]が[dog]走[runs]る[runs]", "<1>犬が</1>走る"),
        (
            "Go. <1>It rains.</1> Stop.",
            "Los[Go].[.] Es[.#1] regnet[rains] sehr[.#1]![It] Halt[Stop].[.#2]",
            "Los. <1>Es regnet sehr!</1> Halt.",
        ),
        (
            "I told you that I would <|1>never give the money back.",
            TOLD,
            "Ich habe Ihnen gesagt, dass ich <|1>das Geld nie zurückgeben werde.",
        ),
        (
            "<1>I told you that I would</1> <2>never give the money back.</2>",
            TOLD,
            "<1>Ich habe Ihnen gesagt, dass ich</1> <2>das Geld nie zurückgeben werde.</2>",
        ),
    ],
)
def test_marks_go_to_the_words_that_correspond(text, glossed, expected):
    assert one(text, says(glossed)) == expected


def test_tags_and_named_placeholders_move_with_their_words():
    assert one("a <1>b {x}</1> c <=2> {y}", backwards) == "{y} <=2> C <1>{x} B</1> A"


def test_with_no_alignment_a_sentence_keeps_its_tag_and_words_are_shared_in_proportion():
    unaligned = says("Eins zwei drei vier fünf. Sechs. Sieben acht.")
    assert one("A. <1>B c d e.</1> F g.", unaligned) == "Eins zwei drei vier fünf. <1>Sechs.</1> Sieben acht."
    assert one("a <|1>b", says("eins zwei drei vier")) == "eins zwei <|1>drei vier"


def test_anchors_keep_their_order_and_each_stretch_gets_a_word():
    assert one("a <|1>b <|2>c <|3>d", backwards) == "D <|1>C <|2>B <|3>A"
    assert one("<|0>a<|1> b<|2>", says("x[a] y[a]")) == "<|0>x<|1> y<|2>"
    assert re.fullmatch(r"x.* y.*", one("a<|1> b<|2> c<|3> d", says("x[a] y[d]")))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Copy %s to %(name)s now", "COPY %s TO %(name)s NOW"),
        ("{0} of {total:>3} in 12 days", "{0} OF {total:>3} IN 12 DAYS"),
        ("%1$s has %.2f and ${x}, {{y}}", "%1$s HAS %.2f AND ${x}, {{y}}"),
        ("Copied %<PRIu64> bytes", "COPIED %<PRIu64> BYTES"),
        ("Now 50%off, 100% sure", "NOW 50%OFF, 100% SURE"),
        ("use %s%d or %dMB, v{n}", "USE %s%d OR %dMB, V {n}"),
        ("The X1 and x2 cost %d", "THE X1 AND X2 COST %d"),
        ("Hello <1>{na</1><2>me}</2> there", "HELLO <1>{name}</1><2></2> THERE"),
        ("  One\n\t<1>Two </1>\n", "  ONE\n\t<1>TWO </1>\n"),
        ("See https://example.org/a%20b.", "SEE https://example.org/a%20b."),
        ("we<|1><2> are</2><|3><4> here</4>", "WE<|1><2> ARE</2><|3><4> HERE</4>"),
        ("%s: %d%%", "%s: %d%%"),
    ],
)
def test_what_is_not_prose_is_kept(text, expected):
    assert one(text, shout) == expected


def test_the_model_sees_each_plain_text_once_and_aligns_only_where_a_mark_is_between_words():
    texts = ["<|0><1>- Run, %s!</1>", "♪ La la ♪", "A <1>big</1> dog", "A big dog", "--help me", "42", "<=1>"]
    assert calls(*texts, "<1>Stop</1>.", "Run, <=1>!", *texts) == [
        (["Run, X1!", "La la", "--help me", "Stop."], False),
        (["A big dog"], True),
    ]


def test_an_unchanged_text_keeps_its_marks_exactly():
    text = "un<1>bel</1>ievable {na<|2>me} <3> </3>"
    assert one(text, answer) == text


@pytest.mark.parametrize(
    ("text", "output", "problem"),
    [
        ("Open %s now", "Jetzt öffnen", markup.LOST),
        ("Open <=1> now", "X1 und X1", markup.LOST),
        ("Open %s now", "X11", markup.LOST),
        ("Open %s now", "100%X1", markup.LOST),
        ("Copy %s to %s", "Nach X2 X1 kopieren", markup.SWAPPED),
        ("Copy {} to {}", "Nach X2 X1 kopieren", markup.SWAPPED),
        ("Plain words", "mit %s", markup.INVENTED),
        ("Plain words", "siehe http://example.org", markup.INVENTED),
        ("Open {a} now", "X1 } öffnen", markup.INVENTED),
        ("Plain words", " ", markup.EMPTY),
        ("<1><=2> or <=3></1> and <=4>", "X1 X3 X2 oder", markup.TANGLED),
    ],
)
def test_a_translation_that_would_break_something_is_given_up(text, output, problem):
    assert render(text, says(output))[::2] == (None, problem)


def test_a_paragraph_may_have_more_placeholders_than_there_are_stand_ins():
    text = " ".join(f"<{2 * n}>word <={2 * n + 1}></{2 * n}> {{v{n}}}." for n in range(1200))
    assert one(text, shout) == text.replace("word", "WORD")


def random_content(generator, numbers, depth=0):
    parts = []
    for _ in range(generator.randrange(7 - depth)):
        choice = generator.random()
        if choice < 0.2 and depth < 4:
            number = next(numbers)
            parts += [Open(number), *random_content(generator, numbers, depth + 1), Close(number)]
        elif choice < 0.4:
            parts.append(generator.choice([Anchor, Anchor, Verbatim])(next(numbers)))
        else:
            prose = ["dog ", " a", "run", "s", ". ", ", ", " ", "\n", "- ", "{n}", "12", "犬", "X1", "é", '"']
            parts += generator.choices(prose, k=2)
    return parts


def structure(content):
    """Each mark's parent, and each parent's anchors in order. Fails unless the tags nest."""
    path, parents, anchors = [None], Counter(), {}
    for part in content:
        if isinstance(part, Close):
            assert path.pop() == part.id
        elif not isinstance(part, str):
            parents[part, path[-1]] += 1
            if isinstance(part, Open):
                path.append(part.id)
            elif isinstance(part, Anchor):
                anchors.setdefault(path[-1], []).append(part.id)
    assert path == [None]
    return parents, anchors


def prose(content):
    return "".join(part if isinstance(part, str) else "\0" * isinstance(part, Verbatim) for part in content)


def test_whatever_the_model_does_the_marks_keep_their_structure_and_change_no_word():
    generator, kept = random.Random(0), 0

    def erratic(text):
        own = random.Random(text)
        words = text.upper().split() + own.choices(["und", ".", "<b>", "dog", "\n"], k=own.randrange(3))
        result = " ".join(own.sample(words, len(words)) if own.random() < 0.5 else words)
        spans = [one.span() for one in WORD.finditer(result) if own.random() < 0.9]
        return answer(result, [Word(*span, own.randrange(len(text)), 0, 1.0) for span in spans])

    for _ in range(3000):
        content = joined(random_content(generator, iter(range(10_000))))
        bare = joined([part for part in content if isinstance(part, str | Verbatim)])
        result, plain = (
            translate_marked([Segment(1, own)], lambda texts, _: list(map(erratic, texts)))[0]
            for own in (content, bare)
        )
        assert result.inputs == plain.inputs
        if result.content is None:
            assert result.problem in (plain.problem, markup.TANGLED)
            continue
        kept += 1
        assert result.content == joined(result.content)
        assert structure(result.content) == structure(content)
        assert prose(result.content) == prose(plain.content)
        assert prose(result.content).count("{n}") == prose(content).count("{n}")
    assert kept > 2700


def test_a_word_for_word_translation_moves_no_mark():
    generator = random.Random(1)
    for _ in range(1000):
        content = joined(random_content(generator, iter(range(10_000))))
        text = written(content).replace("{n}", " {n} ").replace("<=", " <=")
        text = re.sub(r"(<=\d+>)", r"\1 ", text)
        expected = text.upper().replace("{N}", "{n}")
        assert (one(text, shout) or "") == expected


@pytest.mark.parametrize(
    ("text", "said", "expected"),
    [
        ("Turn off <1>tracking</1>", "Schalte tracking aus.", "Schalte <1>tracking</1> aus"),
        ("Help", "hilfe!", "Hilfe"),
        ("Save as...", "Speichern unter.", "Speichern unter..."),
        ("Name:", "Name", "Name:"),
        ("Name:", "Nom :", "Nom :"),
        ("Open", "開く。", "開く"),
        ("Number", "Nr.", "Nr."),
        ("It is off.", "Es ist aus.", "Es ist aus."),
        ('Say "no."', 'Sag "nein".', 'Sag "nein".'),
        ("ฝนตก", "It rains.", "It rains."),
    ],
)
def test_a_label_is_not_made_a_sentence(text, said, expected):
    assert one(text, lambda source: answer(said)) == expected
