"""The graph's rules for case and units, against Python's, on random sentences."""

import random

import tensorflow as tf

from keras_transformer import Translator
from keras_transformer.engines.tensorflow import casing as casing_in_graph
from keras_transformer.engines.tensorflow import units as units_in_graph
from keras_transformer.engines.tensorflow.directions import GraphDirections
from keras_transformer.languages.directions import Directions
from keras_transformer.layers.graph_tokenizer import in_graph
from keras_transformer.text.casing import recased
from keras_transformer.text.units import with_kept_units


def sentences(words, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(words, k=draw.randint(1, 6))) for _ in range(400)]


def test_both_engines_give_the_model_the_same_case(trained):
    tokenizer = Translator.load(trained / "model").tokenizer
    words = [
        "She",
        "Has",
        "Two",
        "Birds,",
        "May",
        "Vögel",
        "The",
        "of",
        "THE",
        "HAS",
        "COUNTED",
        "DON'T",
        "X1",
    ]
    texts = sentences([*words, "NASA", "It'S", "12Th", "note:"], 0)
    wanted, everywhere = [recased(text, tokenizer, True) for text in texts], tf.ones(len(texts), "bool")
    found = casing_in_graph.recased(
        tf.constant(texts), everywhere, everywhere, in_graph(tokenizer), tokenizer.costs
    )
    assert [
        tuple(map(bytes.decode, pair)) for pair in zip(*(side.numpy() for side in found), strict=True)
    ] == wanted
    assert sum(one.text != text for one, text in zip(wanted, texts, strict=True)) > 100


def test_both_engines_find_the_same_swapped_units():
    texts = sentences(
        ["5", "ten", "feet", "foot", "square", "miles", "metres", "pounds", "acres", "long,"], 1
    )
    translations = sentences(["5", "Meter", "Metern", "Fuß", "Hektar", "Kilogramm", "Meilen", "lang"], 2)
    wanted = [with_kept_units(*pair, "en", "de") for pair in zip(texts, translations, strict=True)]
    rows, directions = tf.zeros(len(texts), "int32"), GraphDirections(Directions(("en", "de")))
    found = units_in_graph.with_kept_units(
        tf.constant(texts), tf.constant(translations), rows == 0, rows, directions
    )
    assert [text.decode() for text in found.numpy()] == wanted
    assert sum(one != text for one, text in zip(wanted, texts, strict=True)) > 30
    assert (
        with_kept_units("It is 1 mile, or 9 feet.", "1 Kilometer, 9 Fuß", "en", "de")
        == "It is 1 Meile, or 9 feet."
    )
