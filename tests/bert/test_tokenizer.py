import itertools

import pytest

from keras_transformer import Bert
from keras_transformer.errors import Adapted, UserError
from tests.bert.support import PIECES, small_bert, their_tokenizer

HARD = [
    "",
    " \t\r\n",
    "A DOG's É é e\u0301 İ ΣΟΦΟΣ",
    "d\u00adog c\x00at\u200b b\ufffdird \x1c\x85a\x0bb",
    "dog\u00a0cat\u2028bird\u3000a",
    "a你好a 한국어 🦘 $b—c„d“",
    "a[MASK]b [mask] [MA\u200bSK] [SEP][PAD][UNK] [CLS]",
    "\ue004 d\ue000og ##s",
    "b" * 100,
    "b" * 101 + " dog",
]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"lower_case": False}, {"do_lower_case": False}),
        ({"strip_accents": False}, {"strip_accents": False}),
        ({"split_chinese": False}, {"tokenize_chinese_chars": False}),
    ],
)
def test_hard_texts_get_the_ids_of_transformers(ours, theirs):
    found = small_bert(max_positions=128, **ours).tokenize(HARD)[0]
    assert found.tolist() == their_tokenizer(**theirs)(HARD, padding=True)["input_ids"]


@pytest.mark.parametrize("max_length", [8, 9])
def test_pairs_are_cut_as_transformers_cuts_them(max_length):
    texts = [" ".join("bcdefghi"[:length]) for length in range(9)]
    firsts, seconds = map(list, zip(*itertools.product(texts, texts), strict=True))
    bert = small_bert()
    for sides in ([firsts], [firsts, seconds]):
        with pytest.warns(Adapted, match=rf"\d+ of 81 rows were cut to {max_length} pieces"):
            ids, segments = bert.tokenize(*sides, max_length=max_length)
        wanted = their_tokenizer()(*sides, padding=True, truncation=True, max_length=max_length)
        assert (ids.tolist(), segments.tolist()) == (wanted["input_ids"], wanted["token_type_ids"])


def test_only_a_line_feed_ends_a_piece_in_vocab_txt(tmp_path):
    pieces = (*PIECES, "a\rb", "\u2028", "\x85", "", "\x00", "##\x00", "\x1b$B", "\ufeff", " ")
    (tmp_path / "vocab.txt").write_bytes("".join(f"{piece}\n" for piece in pieces).encode())
    assert Bert(tmp_path / "vocab.txt", num_layers=1, d_model=2, d_ff=2, num_heads=1).vocabulary == pieces


def test_no_texts_blank_texts_and_half_a_character():
    bert = small_bert()
    assert bert.tokenize([])[0].shape == (0, 2)
    assert bert.tokenize(["", "\ud800"])[0].tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: small_bert().tokenize("a dog"), "list of texts, not one str"),
        (lambda: small_bert().tokenize(["a", float("nan")]), "Item 1 of the texts is float"),
        (lambda: small_bert().tokenize(["a"], []), "1 texts and 0 seconds"),
        (lambda: small_bert().tokenize(["a"], max_length=33), "only 32 positions"),
        (lambda: small_bert(num_segments=1, next_sentence=False).tokenize(["a"], ["b"]), "no pairs"),
        (lambda: small_bert(num_layer=2), "Did you mean 'num_layers'"),
        (lambda: small_bert(labels=2), "two or more different names"),
        (lambda: small_bert(labels=["a", "b", "a"]), "two or more different names"),
        (lambda: Bert(PIECES[:4]), r"lacks \[MASK\]"),
        (lambda: Bert("google-bert/bert-base-uncased"), "from_pretrained"),
    ],
)
def test_mistakes_are_named(mistake, complaint):
    with pytest.raises(UserError, match=complaint):
        mistake()
