import random
import unicodedata

import pytest
import tensorflow as tf

from keras_transformer import Tokenizer
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import Adapted, UserError
from keras_transformer.layers.graph_tokenizer import GraphTokenizer
from keras_transformer.text.bpe import Sample

pytestmark = pytest.mark.quick

HARD = [
    *[
        "",
        " ",
        "  two  spaces ",
        "tab\tand\nnewline\r",
        "\0",
        "🦘 never seen",
        "한국어",
        "がぎ",
        "你好，世界！",
        "½ ﬁ",
    ],
    *[
        "▁",
        "a▁b ▁",
        "\ue000",
        "\ue000\ue001",
        "\ue000▁\ue002",
        "<s></s><unk><pad><0x41>",
        "\ufeffx",
        "\ufffd",
        "▅",
    ],
    unicodedata.normalize("NFD", "한국어 がぎ Müller"),
]
ASSIGNED = [c for c in map(chr, range(0x110000)) if unicodedata.category(c) not in ("Cn", "Cs", "Co")]
MARKS = [c for c in ASSIGNED if unicodedata.combining(c) or unicodedata.decomposition(c)]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(generated_pairs(500), 400)


def test_any_text_comes_back_in_nfc_from_python_and_from_the_graph(tokenizer):
    draw = random.Random(0)
    pools = ASSIGNED, MARKS, " ▁\ue000\ue001\ue002ae", ["twenty", " und", "<s>"]
    texts = ["".join(draw.choice(draw.choice(pools)) for _ in range(draw.randrange(12))) for _ in range(5000)]
    texts += HARD + ["".join(ASSIGNED[start : start + 500]) for start in range(0, len(ASSIGNED), 500)]
    wanted = [unicodedata.normalize("NFC", text) for text in texts]
    ids = tokenizer.encode(texts)
    assert tokenizer.decode(ids) == wanted
    assert min(piece for row in ids for piece in row) > 3  # no padding, unknown piece or mark

    graph = GraphTokenizer(tokenizer)
    graph_ids = graph.encode(tf.constant(texts))
    assert graph_ids.to_list() == ids
    assert [text.decode() for text in graph.decode(graph_ids.to_tensor()).numpy()] == wanted


def test_half_a_character_and_marks_still_give_valid_text(tokenizer):
    ids = [2, *tokenizer.encode(["a🦘"])[0][:-1], 1, 3, 0]
    assert tokenizer.decode([ids]) == ["a\ufffd"]
    assert GraphTokenizer(tokenizer).decode(tf.constant([ids])).numpy()[0].decode() == "a\ufffd"


def test_a_small_corpus_gives_a_smaller_vocabulary_and_says_so():
    with pytest.warns(Adapted, match="too small for 4,000 pieces"):
        small = Tokenizer.train([("a dog", "ein Hund")], 4000)
    assert 260 < small.vocab_size < 400
    assert len(small.encode(["ein Hund"])[0]) == 2


def test_more_characters_than_pieces_go_into_bytes_and_it_says_so():
    texts = ["".join(chr(0x4E00 + (7 * i + j) % 3000) for j in range(20)) + " the end" for i in range(600)]
    with pytest.warns(Adapted, match="too many for 500 pieces"):
        crowded = Tokenizer.train(texts, 500)
    assert crowded.vocab_size <= 500
    assert crowded.decode(crowded.encode(texts)) == texts


def test_the_same_texts_give_the_same_vocabulary(tokenizer):
    assert Tokenizer.train(generated_pairs(500), 400) == tokenizer


def test_a_sample_is_bounded_and_spans_the_stream():
    sample = Sample(100)
    sample.extend(range(1000))
    assert sample.items == list(range(0, 1000, 16))


def test_mistakes_are_named(tokenizer):
    for mistake, message in [
        (lambda: Tokenizer.train(["a"], 100), "at least 264"),
        (lambda: Tokenizer.train([("", " ")]), "no text"),
        (lambda: tokenizer.encode("a dog"), "a list of texts"),
        (lambda: tokenizer.decode([[400]]), "id 400 is outside"),
    ]:
        with pytest.raises(UserError, match=message):
            mistake()
