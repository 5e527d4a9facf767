"""The imported kinds of tokenizer, in Python and in the graph, against `transformers`."""

import gzip
import io
import json
import pickle
import random
import time
from itertools import product
from pathlib import Path

import pytest
import sentencepiece
import tensorflow as tf
import tokenizers
import transformers

from keras_transformer import Tokenizer
from keras_transformer.errors import UserError
from keras_transformer.layers.graph_tokenizer import in_graph
from keras_transformer.text.bpe import ALPHABET
from keras_transformer.text.tokenizer import BytePairTokenizer, PublishedTokenizer, labels
from keras_transformer.training.vocabulary_extension import with_marks
from tests.decoding.allow_list import ALLOWED
from tests.pretrained.families import TEXTS, downloaded
from tests.support import DATA, needs_data

BART = "facebook/bart-base"
AWKWARD = [*"   \n\t\0\x1c\x85\xa0\u2003\ufeff▁'.aeé1한😀", "  ", "'s", "'ll", "'S", "aaa", "The", "00", "--"]
TAGS = ["<2de>", "<2zh_Hant>", "▁<extra_id_0>"]


@pytest.fixture(scope="module")
def bart():
    lines = Path(downloaded(BART, "merges.txt")).read_text("utf-8").splitlines()[1:]
    ids = json.loads(Path(downloaded(BART, "vocab.json")).read_bytes())
    return BytePairTokenizer.of(ids, [tuple(line.split(" ")) for line in lines], [0, 1, 2, 50264], 3)


@pytest.fixture(scope="module")
def madlad():
    model = io.BytesIO()
    options = {"vocab_size": 360, "byte_fallback": True, "user_defined_symbols": [*TAGS, "<br>"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, minloglevel=2, **options
    )
    names = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece([*range(360)])
    return PublishedTokenizer.of(model.getvalue(), names, 0, [1, 2])


def assert_encodes(tokenizer, texts, wanted):
    assert tokenizer.encode(texts) == wanted
    assert in_graph(tokenizer).encode(tf.constant(texts, "string")).to_list() == wanted


def assert_as_transformers(bart, texts):
    wanted = transformers.AutoTokenizer.from_pretrained(BART)(texts, add_special_tokens=False).input_ids
    assert_encodes(bart, texts, wanted)
    assert bart.decode(wanted) == texts
    decoded = in_graph(bart).decode(tf.ragged.constant(wanted, "int32").to_tensor(1))
    assert [text.decode() for text in decoded.numpy()] == texts


def test_bart_on_awkward_strings(bart):
    draw = random.Random(0)
    assert_as_transformers(bart, ["".join(draw.choices(AWKWARD, k=draw.randrange(20))) for _ in range(3000)])
    assert_encodes(bart, [], [])
    assert not {0, 1, 2, 3, 50264} & set(bart.encode(["<s><pad></s><unk> <mask>"])[0])


@needs_data
def test_bart_on_real_text(bart):
    news = gzip.decompress((DATA / "wmt14-en-de/newstest2014.en.gz").read_bytes()).decode().split("\n")
    korean = (DATA / "tatoeba-anki-kor/kor.txt").read_text("utf-8").splitlines()
    assert_as_transformers(bart, [*news, *(line.split("\t")[1] for line in korean)])


def test_any_list_of_merges_ranks_as_the_tokenizers_library_does():
    """Random ones make a piece in two ways, or before its parts, or never."""
    texts = ["".join(letters) for size in range(1, 9) for letters in product("ab", repeat=size)]
    for seed in range(10):
        draw, pieces, merges = random.Random(seed), ["a", "b"], []
        for _ in range(25):
            merges.append((draw.choice(pieces[:8]), draw.choice(pieces[:8])))
            pieces.append("".join(merges[-1]))
        merges = list(dict.fromkeys(merges))
        draw.shuffle(merges)
        ids = {piece: index for index, piece in enumerate(dict.fromkeys(["<unk>", *ALPHABET, *pieces]))}
        theirs = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
        wanted = [found.ids for found in theirs.encode_batch(texts)]
        assert_encodes(BytePairTokenizer.of(ids, merges, [], 0), texts, wanted)


@pytest.mark.parametrize("unit", ["a", " ", "😀", "a \n"])
def test_an_endless_text_takes_no_quadratic_time(bart, unit):
    graph, started = in_graph(bart), time.process_time()
    assert graph.encode(tf.constant([unit * 100_000])).to_list() == bart.encode([unit * 100_000])
    assert time.process_time() - started < 30  # about one second


def test_barts_graph_has_only_ops_that_tf_serving_has(bart):
    graph, texts = in_graph(bart), tf.TensorSpec([None], "string")
    traced = tf.function(lambda x: (graph.encode_words(x), graph.piece_ends(x))).get_concrete_function(texts)
    assert {op.type for op in traced.graph.get_operations()} <= set(ALLOWED.split())


def test_a_term_is_encoded_as_it_is_inside_a_sentence(bart, madlad):
    terms = ["Transformer", "neural net", "", "中文"]
    wanted = bart.encode([" Transformer", " neural net", "", "中文"])
    for tokenizer, ids in ((bart, wanted), (madlad, madlad.encode(terms))):
        assert tokenizer.encode_words(terms) == ids
        assert in_graph(tokenizer).encode_words(tf.constant(terms)).to_list() == ids


def test_pieces_end_at_the_same_bytes_in_python_and_in_the_graph(bart, madlad):
    assert bart.piece_ends("Hi, é😀") == ("Hi, é😀", [2, 3, 6, 9, 10])
    texts = ["<2de> two 한국 birds", "", "a 🦘, é"]
    for tokenizer in (bart, madlad):
        ends = [tokenizer.piece_ends(text)[1] for text in texts]
        assert list(map(len, ends)) == list(map(len, tokenizer.encode(texts)))
        assert in_graph(tokenizer).piece_ends(tf.constant(texts))[1].to_list() == ends


def test_a_piece_with_part_of_a_character_has_a_label(bart):
    ids = [0, *bart.encode(["Hi “한"])[0]]
    assert labels(bart, ids) == ["<s>", "Hi", "▁ “ 1-2/3", "“ 3/3", "한 1-2/3", "한 3/3"]
    assert labels(bart, ids[:3]) == ["<s>", "Hi", "▁ <0xE2> <0x80>"]


def test_a_vocabulary_that_is_not_byte_level_is_refused():
    ids = {piece: index for index, piece in enumerate(["<unk>", *ALPHABET])}
    for vocabulary, merges, message in [
        ({"<unk>": 0, "a": 1}, [], "needs every byte"),
        (ids, [("a", "b")], "lacks 'ab'"),
        (ids | {"ab": 5}, [], "an id of its own"),
    ]:
        with pytest.raises(UserError, match=message):
            BytePairTokenizer.of(vocabulary, merges, [], 0)


def test_instruction_pieces_are_read_and_never_written(madlad, tmp_path):
    (tmp_path / "spiece.model").write_bytes(madlad.sentencepiece_model)
    theirs = transformers.T5Tokenizer.from_pretrained(tmp_path, extra_ids=0)
    texts = ["<2de> two birds", "<2zh_Hant> ten <extra_id_0> and<br>one"]
    assert_encodes(madlad, texts, theirs(texts, add_special_tokens=False).input_ids)
    never = madlad.never_chosen(360)
    assert [never[madlad.ids[piece]] for piece in (*TAGS, "<br>")] == [True, True, True, False]
    assert labels(madlad, madlad.encode(texts)[0][:2]) == ["▁", "<2de>"]


def test_byte_fallback(madlad):
    texts = ["two 한국 birds 🦘", "<0x41>"]
    wanted = sentencepiece.SentencePieceProcessor(model_proto=madlad.sentencepiece_model).encode(texts)
    assert_encodes(madlad, texts, wanted)
    assert madlad.spells_in_bytes
    assert madlad.decode(wanted) == texts


def test_marks_of_every_kind_are_silent_named_and_saved(bart, madlad, translator, tmp_path):
    names = [">>de<<", "deu_Latn"]
    texts = [*names, ">>de<< two birds", ">>xx<< a deu_Latn"]
    for plain in (bart, madlad, translator.tokenizer):
        marked, marks = with_marks(plain, names), [plain.vocab_size, plain.vocab_size + 1]
        assert_encodes(marked, texts, plain.encode(texts))
        assert labels(marked, marks) == names
        assert marked.decode([marks]) == [""]
        assert marked.never_chosen(marked.vocab_size)[marks].all()
        marked.save(tmp_path / "tokenizer.json")
        for copy in (Tokenizer.load(tmp_path / "tokenizer.json"), pickle.loads(pickle.dumps(marked))):
            assert (type(copy), copy, copy.encode(texts)) == (type(plain), marked, plain.encode(texts))
