import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_transformer.engines.tensorflow.text import split_sentences
from tests.support import lines


@tf.function(input_signature=[tf.TensorSpec([None], "string")], autograph=False)
def _split(texts):
    return split_sentences(
        texts, tf.ones_like(texts, "bool"), lambda parts: tf.strings.length(parts) > 100, 100
    )


def split(text):
    return [part.decode() for part in _split([text]).to_list()[0]]


@pytest.mark.parametrize(
    "marked",
    [
        "It rains. |Does it? |Yes! |3 dogs ran… |A cat sat. |another did",
        "Dr. Smith met Mrs. J. R. Jones at 3.30 p.m. in St. Louis. |It cost $4.50. |# 8 paid. |- Why?",
        "The U.S. Army, e.g. at No. 5, has approx. ten, etc. |No. |They do not.",
        'He said, "Go home." |"Why?" she asked. |(See www.example.org.) |Done.',
        "Am 3. Oktober kam z. B. Prof. Meier. |Er war 25. |Sie nicht.",
        "1. First item\r\n|2. Second item\n\n  |Third",
        "今天下雨。|你去吗？|不去！ |“好的。”|他走了。",
        "彼は「行く。」と言った。|本当？！|はい。",
        "비가 옵니다. |가시겠어요? |네!",
        "Это Т. Иванов. |Да. |यह है। |हाँ।",
    ],
)
def test_sentences_end_where_the_bars_are(marked):
    assert split(marked.replace("|", "")) == marked.split("|")


def test_a_long_sentence_is_cut_at_clauses_then_spaces_then_anywhere():
    clause = "one two three four five six seven eight nine ten eleven twelve, "
    assert split(clause * 3) == [clause] * 3
    assert {part[-5:] for part in split("word " * 90)} == {"word "}
    assert max(len(part.encode()) for part in split("犬" * 500)) <= 100


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*'Aa..!。」"3犬🦘,  \n\0', "Mr", "x" * 70]), max_size=30))
def test_no_character_is_lost(parts):
    assert "".join(split("".join(parts))) == "".join(parts)


def test_a_paragraph_gives_its_sentences_translations_and_keeps_its_breaks(translator, trained):
    texts = lines(trained / "test.en")[:5]
    alone = translator.search(texts, n_best=2)
    layout = "\n{} {}\r\n\r\n  {} {}\n{}\n"
    joined = translator.search([layout.format(*texts)], n_best=2)[0]
    for k, alternative in enumerate(joined.alternatives):
        assert alternative.text == layout.format(*(one.alternatives[k].text for one in alone))
        assert alternative.score == pytest.approx(
            sum(one.alternatives[k].score for one in alone) / 5, abs=1e-4
        )
    assert translator.translate(["  ".join(texts)]) == [" ".join(one.text for one in alone)]
    assert len(translator.translate([" ".join(texts)], split=False)[0]) < len(joined.text) / 2


def test_an_over_long_sentence_is_not_dropped(translator):
    found = translator.search(["she has counted two birds, " * 200], beam_size=1, align=True)[0]
    assert max(word.source_end for word in found.words) > 4800
