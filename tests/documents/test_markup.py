import random
import re

import pytest

from keras_transformer.formats.markup import translate_marked


def one(text, model):
    [rendering] = translate_marked([text], lambda texts: list(map(model, texts)))
    return rendering and rendering.text


def forgetful(text):
    """Copies words and numbers but no signs, like a model trained on plain sentences."""
    return re.sub(r"[%{}<>/$&;]", "", text).upper()


def wordy(text):
    """Copies only words."""
    return re.sub(r"[^A-Z ]", "", text.upper())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Copy %s to %(name)s now", "COPY %s TO %(name)s NOW"),
        ("{0} of {total:>3} in 12 days", "{0} OF {total:>3} IN 12 DAYS"),
        ("%1$s has %.2f and ${x}, {{y}}", "%1$s HAS %.2f AND ${x}, {{y}}"),
        ('Click <a href="x y">here</a> for %d', 'CLICK <a href="x y">HERE</a> FOR %d'),
        ("  One\n\tTwo \n", "  ONE\n\tTWO \n"),
        ("See https://example.org/a.", "SEE https://example.org/a."),
        ("Tom &amp; Jerry", "TOM &amp; JERRY"),
        ("%s: %d%%", "%s: %d%%"),
    ],
)
def test_markup_survives_a_model_that_drops_signs(text, expected):
    assert one(text, forgetful) == expected


def test_the_model_sees_whole_sentences_without_their_edges():
    seen = []
    texts = ["{\\an8}<i>- Run, %s!</i>", "♪ La la ♪", "A <b>big</b> dog", "100% sure", "--help me", "42"]
    results = translate_marked(texts * 2, lambda batch: seen.extend(batch) or batch)
    assert seen == ["Run, %s!", "La la", "A <b>big</b> dog", "100% sure", "--help me"]
    assert [result.text for result in results] == texts * 2


def test_only_named_placeholders_may_move():
    def backwards(text):
        return " ".join(reversed(text.split()))

    assert one("a {x} b {y} c", backwards) == "c {y} b {x} a"
    assert one("a %s b %d c", backwards) is None


def test_edge_placeholders_survive_any_model_and_inner_ones_are_given_up():
    assert one("Cannot open %s", wordy) == "CANNOT OPEN %s"
    assert one("Open %s now", wordy) is None


@pytest.mark.parametrize("output", ["", "mit %s", "<b>fett"])
def test_nothing_or_invented_markup_is_no_translation(output):
    assert one("Plain words", lambda text: output) is None


def test_whatever_the_model_does_markup_is_all_there_or_the_text_is_given_up():
    generator = random.Random(0)
    markup = ["%s", "%(n)d", "{0}", "<b>", "</b>"]

    def erratic(text):
        words = text.split() + generator.choices(["x", "%", "12", "%s"], k=generator.randrange(2))
        return " ".join(generator.sample(words, len(words) - generator.randrange(2)))

    kept = 0
    for _ in range(300):
        text = " ".join(generator.choices([*markup, "one", "two", "12"], k=5))
        if result := one(text, erratic):
            kept += 1
            assert [result.count(mark) for mark in markup] == [text.count(mark) for mark in markup]
    assert kept > 100
