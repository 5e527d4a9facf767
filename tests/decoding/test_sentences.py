import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_transformer.engines.tensorflow.text import split_sentences
from keras_transformer.text import sentences


@tf.function(input_signature=[tf.TensorSpec([None], "string")], autograph=False)
def _split(texts):
    wanted = tf.ones_like(texts, "bool")
    return split_sentences(texts, wanted, lambda parts: tf.strings.length(parts) > 100, ["en"]).values


def split(text):
    """By the graph, which the ONNX engine must equal."""
    parts = [part.decode() for part in _split([text]).numpy()]
    assert sentences.split_sentences(text, lambda part: len(part.encode()) > 100, "en") == parts
    return parts


@pytest.mark.parametrize(
    "marked",
    [
        "It rains. |Does it? |Yes! |3 dogs ran… |A cat sat. |another did",
        "Dr. Smith met Mrs. J. R. Jones at 3.30 p.m. in St. Louis. |It cost $4.50. |# 8 paid. |- |Why?",
        "The U.S. Army, e.g. at No. 5, has approx. ten, etc. |No. |They do not.",
        'He said, "Go home." |"Why?" she asked. |(See www.example.org.) |Done.',
        "Am 3. Oktober kam z. B. Prof. Meier. |Er war 25. |Sie nicht.",
        "Smith et al. (2019) found it. |See para. 4 on pg. 7 of it.\u200b |\u200bAsk Supt. Hill.",
        "  |Indented.\n    |* |A bullet\n|- |It is\n  wrapped. |The end",
        "> |It is not\n> so. |No.\n|>> |- |Yes.\n|# |A comment",
        "MR. HILL IS IN. |HE IS NOT.",
        "1. First item\r\n|2. Second item\n\n  |Third",
        "今天下雨。|你去吗？|不去！ |“好的。”|他走了。",
        "彼は「行く。」と言った。|本当？！|はい。",
        "비가 옵니다. |가시겠어요? |네!",
        "Это Т. Иванов. |Да. |यह है। |हाँ।",
    ],
)
def test_sentences_end_where_the_bars_are(marked):
    assert split(marked.replace("|", "")) == marked.split("|")


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("de-AT", "Das ist inkl. MwSt. Teil des Preises. |Er war 25. |Es ging um BSE. |Gut."),
        ("fr", "Voir chap. 3 et suiv. du livre. |Il aime cet art. |Moi aussi."),
        ("nl", "Vraag het aan Mej. Jansen. |Zij weet het."),
        (None, "Vraag het aan Mej. |Jansen."),
        ("tlh", "Vraag het aan Mej. |Jansen."),
    ],
)
def test_abbreviations_are_those_of_the_source_language(language, marked):
    assert sentences.split_sentences(marked.replace("|", ""), lambda _: False, language) == marked.split("|")


def test_a_long_sentence_is_cut_at_clauses_then_spaces_then_anywhere():
    clause = "one two three four five six seven eight nine ten eleven twelve, "
    assert split(clause * 3) == [clause] * 3
    both = [
        "one, two, three, four, five, six, seven, eight, nine, ten, eleven; ",
        "twelve, thirteen, fourteen, fifteen",
    ]
    assert split("".join(both)) == both
    assert {part[-5:] for part in split("word " * 90)} == {"word "}
    assert max(len(part.encode()) for part in split("犬" * 500)) <= 100


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*'Aa..!。」"3犬🦘,  \n\0', "Mr", "x" * 70]), max_size=30))
def test_no_character_is_lost(parts):
    assert "".join(split("".join(parts))) == "".join(parts)
