"""Lines that wrap a sentence. The graph must decide and wrap as Python does."""

import gzip
import random
import textwrap

import pytest
import tensorflow as tf

from keras_transformer.engines.tensorflow import wrapping as in_graph
from keras_transformer.text.patterns import SHIELD
from keras_transformer.text.sentences import continued_lines
from keras_transformer.text.wrapping import continued, unwrapped, wrapped_like
from tests.support import DATA, needs_data

pytestmark = pytest.mark.quick

# A bar is a line break inside a sentence.
MARKED = [
    "Please do not|turn off the computer while the update is|being installed.",
    "Please do not|turn off the computer",
    "Don't|touch it.",
    "The quick brown fox|jumps over the lazy dog.\nIt sleeps.",
    "Introduction\nThe cat sleeps on the|sofa.",
    "The agreement was signed on Tuesday by the British Prime|Minister Theresa May.",
    "  - The first item of the list is long, and it|    goes on here.\n  - The second.",
    "It belongs to the well-|known family.\r",
    "> Please do not|> turn it off.\n>\n>> It is on the\n> left side.",
    "# This returns the files that|# were found.",
    "Rules\n- tins\n- do not put glass in any|  yellow bag\n- paper",
    "Shopping list\napples\noranges\nbananas",
    "Things to buy\n- red apples\n- green pears.",
    "Open file\nSave file\nClose the window\nQuit.",
    "Sort by\nname\nSign in\nsign out",
    "what are you looking at\ni have no idea\nsee you tomorrow.",
    "Dear John,\nthank you for the letter.",
    "Name\tAge of the\nyoung dog\t3.",
    "The dog sleeps in the\n\ngarden.",
    "It ends here.\nand so does this.",
]


def in_the_graph(texts):
    shielded = in_graph.shield_continued_lines(tf.constant(texts)).numpy()
    return [[SHIELD in line for line in text.decode().split("\n")[1:]] + [False] for text in shielded]


def test_only_the_lines_of_one_sentence_are_joined():
    texts = [marked.replace("|", "\n") for marked in MARKED]
    wanted = [[sign == "|" for sign in marked + "\n" if sign in "|\n"] for marked in MARKED]
    assert [continued_lines(text.split("\n"), "en") for text in texts] == wanted
    assert in_the_graph(texts) == wanted


def test_the_graph_agrees_on_any_mixture_of_lines():
    draw, lines = random.Random(0), "\n".join(MARKED).replace("|", "\n").split("\n")
    lines += textwrap.wrap("When the Minister of Finance came to Berlin, the talks began again " * 4, 50)
    texts = ["\n".join(draw.choices(lines, k=draw.randint(1, 25))) for _ in range(300)]
    found = [continued(text.split("\n")) for text in texts]
    assert in_the_graph(texts) == found
    assert sum(map(sum, found)) > 100


@needs_data
@pytest.mark.parametrize("name", ["multi30k/val.en.gz", "multi30k/val.de.gz", "debian-en-de/dev.en.gz"])
def test_a_corpus_of_one_text_a_line_is_not_joined(name):
    lines = gzip.decompress((DATA / name).read_bytes()).decode().split("\n")[:1000]
    assert not any(continued_lines(lines, name.split(".")[1]))


@needs_data
def test_wrapped_news_is_joined():
    news = (DATA / "terminology/wikt.975.en").read_text().split("\n")[:400]
    wrapped = [textwrap.wrap(line, 70) for line in news]
    wanted = [number < len(lines) for lines in wrapped for number in range(1, len(lines) + 1)]
    found = continued_lines([line for lines in wrapped for line in lines], "en")
    assert sum(one != other for one, other in zip(found, wanted, strict=True)) < 0.02 * sum(wanted)


def test_a_translation_comes_back_on_as_many_lines():
    cases = {
        (
            "Please do not\nturn it off.\n",
            "Bitte schalten Sie es nicht aus.",
        ): "Bitte schalten\nSie es nicht aus.",
        ("It is a\r\n  big house.", "Es ist ein großes Haus."): "Es ist ein\r\n  großes Haus.",
        ("It is a\n> big house.", "Es ist ein großes Haus."): "Es ist ein\n> großes Haus.",
        ("It is a very big\nhouse.", "Ein Riesenhaus."): "Ein\nRiesenhaus.",
        ("It is a\nbig dog", "那是大狗"): "那是\n大狗",
        ("It\nis\nso.", "Ja."): "Ja.\n\n",
        ("One line.\n", "Eine Zeile."): "Eine Zeile.",
    }
    assert [wrapped_like(*pair) for pair in cases] == list(cases.values())
    sources, translations = map(tf.constant, zip(*cases, strict=True))
    found = in_graph.wrapped_like(sources, translations[:, None]).numpy()[:, 0]
    assert [text.decode() for text in found] == list(cases.values())


def test_a_word_that_was_wrapped_at_its_hyphen_is_whole_again():
    assert unwrapped("a well- \n  known\r\n  dog - \nor cat") == "a well-known dog - or cat"
