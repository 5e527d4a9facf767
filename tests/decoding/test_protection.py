"""Stand-ins and warnings, without a model. The graph's steps must equal Python's."""

import json
import random

import pytest
import tensorflow as tf

from keras_transformer import Tokenizer, Translator
from keras_transformer.engines.tensorflow import stand_ins as in_graph
from keras_transformer.engines.tensorflow.glossary import TermFinder
from keras_transformer.engines.tensorflow.inflection import Inflector
from keras_transformer.errors import UserError
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Translation
from keras_transformer.inference.warnings import with_warnings
from keras_transformer.languages.directions import Directions
from keras_transformer.text import stand_ins
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.protection import rules_for
from keras_transformer.text.terms import MOST_TRIED, Attempt
from tests.support import command

PANGRAM = "The quick brown fox jumps over the lazy dog, 0123456789 % & / : = $ #."

pytestmark = pytest.mark.filterwarnings("ignore:The corpus is too small")


@pytest.fixture(scope="module")
def rules():
    tokenizer = Tokenizer.train(
        [PANGRAM, PANGRAM.upper(), "café", "그는 " + "".join(map(chr, range(0xAC00, 0xAC20)))]
    )
    return rules_for(tokenizer, tokenizer)


def parse_glossary(lines):
    return Glossary(line.split("\t") for line in lines.split("\n") if "\t" in line)


def protect(text, rules, glossary=""):
    return stand_ins.protect(text, rules, parse_glossary(glossary), rules.writable, True, "en", {})


@pytest.mark.parametrize(
    "marked",
    [
        "See ‹https://a.org/x_(y)?z=1&l=en›, or (‹www.a.org/b›).",
        "Mail ‹jo.b+x@a.co.uk›. Open ‹C:\\Program Files\\App› or ‹/usr/bin/env› and ‹src/main.py›!",
        "Use ‹--force› on ‹my_file›, ‹@jo›, ‹<b>› and ‹`rm -r x`›.",
        "Dear ‹<<First name>>›, call ‹os.getcwd()› in ‹src/main/java›, he/she/they said ‹می\u200cخواهم›.",
        "It has ‹%d› files, ‹%1$s›, ‹{0}›, ‹{{a b}}› and ‹$HOME›.",
        "Mr. ‹Dvořák› paid ‹¥500› for ‹< 5› kg at ‹5 µg/m³› in ‹東京› ",
        "Nothing in 50%off, and/or 3/4, 100% sure, $5, #1, e.g. U.S. or a.m. -- is copied.",
        "A cafe\u0301 is readable, and so is 힣, of a script that the model has learnt in bytes.",
    ],
)
def test_what_is_copied(marked, rules):
    found = protect(marked.replace("‹", "").replace("›", ""), rules)
    assert list(found.originals) == [part.split("›")[0] for part in marked.split("‹")[1:]]


@pytest.mark.parametrize(
    ("text", "for_model"),
    [
        ("Hi🙂, it’s “me”… ﬁne", 'Hi X1, it\'s "me"... fine'),
        ("I SAID I SAW www.A.org TODAY", "I said I saw X1 today"),
        ("STOP!", "Stop!"),
        ("BMW", "BMW"),
        ("가각 NASA 간", "가각 NASA 간"),
        ("12:30 {a}", ""),
    ],
)
def test_what_the_model_gets(text, for_model, rules):
    assert protect(text, rules).text == for_model


@pytest.mark.parametrize(
    ("draft", "restored"),
    [
        ("X2 und X1 .", "www.a.org und Dvořák."),
        ("X1 X1 und X7 X2", "Dvořák und www.a.org"),
        ("X1-Konzert auf X2-Seite", "Dvořák-Konzert auf www.a.org Seite"),
        ("X12 nichts", "X12 nichts Dvořák www.a.org"),
    ],
)
def test_each_original_comes_back_once_whatever_the_model_wrote(draft, restored, rules):
    assert protect("Dvořák is at www.a.org", rules).restore(draft) == restored


def test_the_graph_takes_the_same_steps(rules):
    draw = random.Random(0)
    words = [
        "dog",
        "DOG",
        "THE",
        "hot dog",
        "Dvořák",
        "X1",
        "{a}",
        "www.dog.org",
        "🙂",
        "12",
        "…",
        "\xad",
        "\x02",
    ]
    words += [".", "-", "I", "ß", "dogs", "e\u0301", "{a}, " * 15, "\n"]
    texts = [
        "".join(one + draw.choice(["", " ", " "]) for one in draw.choices(words, k=draw.randrange(7)))
        for _ in range(400)
    ]
    glossaries = ["", "dog\tHund\nDvořák\tD", "hot dog\tx\x07y\nthe\tdie\nI\t\x07", "\tprotect=off\n"]
    rows, wanted = draw.choices(range(4), k=len(texts)), draw.choices([True, True, False], k=len(texts))
    drafts = [" ".join(draw.choices(["X1", "X2", "X3-a", ".", "ja", "Z9"], k=4)) for _ in texts]

    tried = [
        [Attempt(draw.randrange(4), draw.choice(["", "form"])) for _ in range(MOST_TRIED)] for _ in texts
    ]
    finder = TermFinder(Inflector(["en"]))

    @tf.function(autograph=False)
    def run(texts, wanted, drafts):
        yes = tf.ones_like(wanted)
        attempts = (tf.constant([[one[side] for one in own] for own in tried]) for side in (0, 1))
        english = tf.zeros_like(rows)
        given = in_graph.Glossaries(
            finder, tf.constant(glossaries), tf.constant(rows), english, in_graph.Attempts(*attempts)
        )
        found, terms = in_graph.protect(texts, wanted, yes, yes, rules, given)
        restored, lacking = found.restore(drafts)[:, 0], found.lacks_stand_ins(drafts)[:, 0]
        return found, terms, restored, lacking, found.with_stand_ins(restored, rules)

    outputs = run(tf.constant(texts), tf.constant(wanted), tf.constant(drafts)[:, None])
    found, terms, restored, lacking, undone = tf.nest.map_structure(lambda x: x.numpy(), outputs)
    for i, text in enumerate(texts):
        own_rules, glossary = (
            rules if wanted[i] and text.strip() else None,
            parse_glossary(glossaries[rows[i]]),
        )
        ours = stand_ins.protect(
            text, own_rules, glossary, rules.writable, True, "en", dict(enumerate(tried[i]))
        )
        assert (found.text[i].decode(), found.copied[i], found.crowded[i]) == (
            ours.text,
            ours.copied,
            ours.crowded,
        )
        columns = (
            column[terms.owners == i] for column in (terms.numbers, terms.starts, terms.ends, terms.written)
        )
        assert list(zip(*columns, strict=True)) == [
            (one.number, *one.span, one.written.encode()) for one in ours.terms
        ]
        assert undone[i].decode() == ours.with_stand_ins(restored[i].decode(), rules)
        assert (restored[i].decode(), lacking[i]) == (
            ours.restore(drafts[i]),
            ours.lacks_stand_ins(drafts[i]),
        )
    assert 0 < found.crowded.sum() < found.capitals.sum()


@pytest.mark.parametrize(
    ("text", "translation", "warnings"),
    [
        ("It cost 1,000.50 at 10:30.", "Es kostete 1 000,50 um 10.30 Uhr.", ()),
        ("Room 07 has 3 beds.", "Zimmer 7 hat ٣ Betten.", ()),
        ("It cost 1,500 euros.", "Es kostete 150 Euro.", ("number",)),
        ("Good day. The door is open.", "Guten Tag. The door is open.", ("untranslated",)),
        ("Save As…", "Save As...", ("untranslated",)),
        ("Good day, Jo!", "Good day , Jo !", ("untranslated",)),
        ("Hotel", "Hotel", ()),
        ("John Smith", "John Smith", ()),
        ("Ursula von der Leyen", "Ursula von der Leyen", ()),
        ("We meet at 5 p.m.", "Wir treffen uns um 17.00 Uhr.", ()),
        ("It ends at 10:00pm.", "Es endet um 22 Uhr.", ()),
        ("Set it to 0.", "Stellen Sie es ein.", ("number",)),
        ("We have 5 dogs.", "Wir haben 17 Hunde.", ("number",)),
        ("It is 40 feet long.", "Es ist 40 Meter lang.", ("number",)),
        ("It is 40 feet (12 metres) long.", "Es ist 40 Fuß (12 Meter) lang.", ()),
        ("www.example.org/a/b 12", "www.example.org/a/b 12", ()),
        ("See www.a.org?lang=en now", "Siehe www.a.org?lang=de", ("characters",)),
        ("Mr. Dvořák came.", "Herr Dvoák kam.", ("characters",)),
        ("A house, a HOUSE.", "Ein Gebäude, ein GEBÄUDE.", ()),
        ("A house, a house.", "Ein Gebäude, ein Haus.", ("term",)),
        ("Two houses.", "In zwei Gebäuden.", ()),
        ("Two houses.", "Zwei Häuser.", ("term",)),
        ("At www.a.org/house now", "Jetzt auf www.a.org/house", ()),
    ],
)
def test_warnings_with_the_vocabulary_and_without(text, translation, warnings, rules):
    request = Request(text, Directions(("en", "de")).default, glossary=Glossary([("house", "Gebäude")]))
    for known in rules, None:
        found = with_warnings(Translation(translation, 0.0, False, ()), request, known)
        assert found.warnings == warnings


def test_protection_is_stored_and_is_on_by_default_only_with_languages(translator, tmp_path):
    def copies(**settings):
        Translator(translator.model, translator.tokenizer, **settings).save(tmp_path)
        return Translator.load(tmp_path, engine="onnx").search(["12:30"])[0].text == "12:30"

    languages = {"languages": ("en", "de")}
    assert [copies(), copies(protect=True), copies(**languages)] == [False, True, True]
    assert not copies(**languages, protect=False)
    answers = [command("translate", tmp_path, "--json", *flag, stdin="12:30") for flag in ([], ["--protect"])]
    assert [json.loads(one.stdout)["warnings"] for one in answers] == [["number"], []]
    with pytest.raises(UserError, match="protect"):
        translator.translate(["a"], protect="no")
