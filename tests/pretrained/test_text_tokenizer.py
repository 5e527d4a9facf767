"""`TextTokenizer` against `Tokenizer`, wherever a user may put the layer."""

import gzip
import json
import random
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from keras_transformer import Tokenizer, sample
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from keras_transformer.layers import Encoder, TextTokenizer, TokenEmbedding
from keras_transformer.layers.graph_tokenizer import in_graph
from keras_transformer.server.app import Server
from keras_transformer.text.tokenizer import BytePairTokenizer, PublishedTokenizer
from tests.decoding.allow_list import forbidden_ops
from tests.decoding.test_tokenizer import HARD, MARKS
from tests.model.support import two_replicas
from tests.pretrained import models
from tests.pretrained.families import TEXTS, downloaded
from tests.server.support import connect, request
from tests.support import DATA, needs_data, python

PAIRS = generated_pairs(300)
_draw = random.Random(0)
ODD = [*HARD, ">>fra<< A dog.", "\ufffe\uffff\U0010ffff", "a\0", "it's   'll\r\n"]
ODD += ["".join(_draw.choices([*_draw.sample(MARKS, 6), *" ae\n"], k=9)) for _ in range(300)]
INVALID = [b"\xff", b"a\xc3", b"\xed\xa0\x80 dog", b"\xf0\x9f\xa6x", b"\xc0\xaf"]


@pytest.fixture(scope="module")
def ours():
    return Tokenizer.train(PAIRS, 400)


@pytest.fixture(scope="module")
def kinds(ours):
    """Each kind of tokenizer, and the id with which its models pad."""
    model = models.unigram(TEXTS)
    names = ["<unk>", "</s>", *Tokenizer(model).piece_names[3:], ">>fra<<", "<pad>"]
    lines = Path(downloaded("facebook/bart-base", "merges.txt")).read_text("utf-8").splitlines()[1:]
    ids = json.loads(Path(downloaded("facebook/bart-base", "vocab.json")).read_bytes())
    return {
        "ours": (ours, 0),
        "marian": (PublishedTokenizer.of(model, names, 0, [1, len(names) - 1]), len(names) - 1),
        "bart": (BytePairTokenizer.of(ids, [tuple(one.split(" ")) for one in lines], [0, 1, 2, 50264], 3), 1),
    }


def test_half_a_surrogate_pair_counts_as_a_question_mark(ours, kinds):
    for tokenizer, _ in kinds.values():
        assert tokenizer.encode(["a \ud83e dog"]) == tokenizer.encode(["a ? dog"])
    learnt = (Tokenizer.train([*PAIRS, (text, text)], ours.vocab_size) for text in ("\udc80a", "?a"))
    assert len({one.serialized for one in learnt}) == 1


def padded(rows, value=0, **options):
    return keras.utils.pad_sequences(rows, **{"padding": "post", **options}, value=value)


def strings(tensor):
    return [text.decode() for text in np.asarray(tensor)]


@pytest.fixture(scope="module")
def served(kinds, tmp_path_factory):
    """Calls a signature over gRPC. The layers have been through a `.keras` file."""
    folder, text = tmp_path_factory.mktemp("served"), keras.Input((), dtype="string", name="text")
    outputs = {}
    for name, (tokenizer, _) in kinds.items():
        layer = TextTokenizer(tokenizer)
        outputs[name] = layer(text)
        outputs[f"{name}_text"] = layer(outputs[name], reverse=True)
    keras.Model(text, outputs).save(folder / "model.keras")
    model = keras.models.load_model(folder / "model.keras")

    def dice(seed, seeded):
        def step(ids, cache):
            return tf.zeros([tf.shape(ids)[0], 1000]), cache

        return {"ids": sample(step, None, tf.zeros_like(seed), 0, 8, seed=seed if seeded else None)}

    archive, seeds = keras.export.ExportArchive(), [tf.TensorSpec([None], "int64", name="seed")]
    archive.track_and_add_endpoint("serve", model, [tf.TensorSpec([None], "string", name="text")])
    tf.random.set_seed(0)  # An export must not keep this.
    archive.add_endpoint("seeded", lambda seed: dice(seed, True), seeds)
    archive.add_endpoint("unseeded", lambda seed: dice(seed, False), seeds)
    archive.write_out(str(folder / "export/1"), verbose=False)
    assert forbidden_ops(folder / "export/1") == set()
    (folder / "export/2").symlink_to(folder / "export/1")
    config = folder / "models.config"
    config.write_text(
        f'model_config_list {{ config {{ name: "ende" base_path: "{folder}/export" '
        'model_platform: "tensorflow" model_version_policy { all {} } } }'
    )
    with Server(config_file=config) as server, connect(server.address) as stubs:

        def call(signature="", **arguments):
            outputs = stubs.Predict(request(signature, **arguments)).outputs
            return {name: tf.make_ndarray(value) for name, value in outputs.items()}

        yield call


def assert_as_in_python(served, kinds, texts):
    found = served(text=np.array(texts, object))
    texts = [text.decode(errors="replace") if isinstance(text, bytes) else text for text in texts]
    for name, (tokenizer, pad_id) in kinds.items():
        ids = tokenizer.encode(texts)
        assert_array_equal(found[name], padded(ids, pad_id), name)
        assert strings(found[f"{name}_text"]) == tokenizer.decode(ids), name


def test_served_ids_are_the_tokenizers_on_odd_text_and_invalid_utf8(served, kinds):
    assert_as_in_python(served, kinds, ODD + INVALID)
    assert served(text=np.array([], object))["ours"].shape == (0, 0)


@needs_data
def test_served_ids_are_the_tokenizers_on_real_text(served, kinds):
    news = gzip.decompress((DATA / "wmt14-en-de/newstest2014.de.gz").read_bytes()).decode().split("\n")
    korean = (DATA / "tatoeba-anki-kor/kor.txt").read_text("utf-8").splitlines()
    for texts in news[:1000], [line.split("\t")[1] for line in korean[-1000:]]:
        assert_as_in_python(served, kinds, texts)


def test_served_samples_repeat_only_with_a_seed(served):
    def draws(signature, seeds, version):
        return served(signature, seed=np.array(seeds, "int64"), spec={"version": {"value": version}})["ids"]

    assert len({draws("unseeded", [0], version).tobytes() for version in (1, 2, 1, 2)}) == 4
    both = draws("seeded", [4, 5], 1)
    assert_array_equal(both[1:], draws("seeded", [5], 2))
    assert not np.array_equal(*both)


@pytest.mark.parametrize("side", ["right", "left"])
def test_marks_limit_and_padding(ours, side):
    texts, padding = ["", "A dog", "A dog runs. " * 9], "post" if side == "right" else "pre"
    layer = TextTokenizer(ours, bos_id=2, eos_id=3, pad_id=400, max_length=12, padding_side=side)
    rows = [[2, *ids[:10], 3] for ids in ours.encode(texts)]
    assert_array_equal(layer(texts), padded(rows, 400, padding=padding))
    assert_array_equal(layer(texts[:2]), padded(rows[:2], 400, padding=padding))
    fixed = TextTokenizer.from_config(layer.get_config() | {"pad_to_max_length": True})
    assert_array_equal(fixed(texts[:2]), padded(rows[:2], 400, padding=padding, maxlen=12))
    assert fixed(keras.Input((), dtype="string")).shape == (None, 12)
    assert strings(layer(layer(texts[:2]), reverse=True)) == texts[:2]


@pytest.mark.parametrize("kind", ["ours", "marian", "bart"])
def test_a_long_text_keeps_its_first_ids_and_its_end_is_never_tokenised(kinds, kind, monkeypatch):
    tokenizer, pad_id = kinds[kind]
    texts = ["A dog runs. " * 2000, "Vögel 🦜 " * 2000, "A" + " " * 9000 + "dog runs.", "A dog", ""]
    layer = TextTokenizer(tokenizer, max_length=8)
    wanted = padded([ids[:8] for ids in tokenizer.encode(texts)], pad_id)
    assert_array_equal(tf.function(layer, autograph=False)(tf.constant(texts)), wanted)

    sizes, graph_class = [], type(in_graph(tokenizer))
    encode = graph_class.encode

    def recording(self, texts):
        sizes.extend(map(len, texts.numpy()))
        return encode(self, texts)

    monkeypatch.setattr(graph_class, "encode", recording)
    assert_array_equal(layer(texts[:2]), wanted[:2])
    assert max(sizes) < 5000


def test_it_takes_any_rank_and_any_container(ours):
    layer, texts = TextTokenizer(ours), ["A dog", "", "Zwei Vögel singen.", "b"]
    wanted = padded(ours.encode(texts))
    assert_array_equal(layer(texts[2]), wanted[2])
    assert_array_equal(layer(np.reshape(texts, (2, 1, 2))), wanted.reshape(2, 1, 2, -1))
    assert layer([]).shape == (0, 0)
    assert layer(wanted.reshape(2, 2, -1), reverse=True).shape == (2, 2)
    assert strings(layer(ours.encode(texts), reverse=True)) == texts
    assert layer([-1, *wanted[0].tolist(), 9999, 2**32 + 300], reverse=True) == texts[0]
    dataset = tf.data.Dataset.from_tensor_slices(texts)
    for batches in dataset.batch(4).map(layer), dataset.map(layer).padded_batch(4):
        assert_array_equal(batches.get_single_element(), wanted)


def test_a_classifier_learns_from_strings_on_two_replicas_and_exports(ours, tmp_path):
    keras.utils.set_random_seed(0)
    texts, labels = np.array(PAIRS, object).ravel(), np.tile([0.0, 1.0], len(PAIRS))
    with two_replicas().scope():
        text = keras.Input((), dtype="string", name="text")
        x = Encoder(1, d_ff=16, num_heads=2)(
            TokenEmbedding(400, 16)(TextTokenizer(ours, max_length=64)(text))
        )
        model = keras.Model(text, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)))
        model.compile(keras.optimizers.Adam(0.02), keras.losses.BinaryCrossentropy(from_logits=True))
    model.fit(texts, labels, epochs=2, verbose=0)
    logits = model(tf.constant(texts)).numpy()
    assert ((logits[:, 0] > 0) == labels).mean() > 0.98
    model.export(tmp_path / "1", verbose=False)
    with Server("ende", tmp_path) as server, connect(server.address) as stubs:
        [answer] = stubs.Predict(request(text=texts[:1])).outputs.values()
    assert_allclose(tf.make_ndarray(answer), logits[:1], atol=1e-4)  # Padding has no effect.


def test_on_jax_the_layers_need_no_tensorflow_until_it_is_made(ours, tmp_path):
    ours.save(tmp_path / "tokenizer.json")
    script = f"""
import sys
from keras_transformer import Tokenizer, layers
assert "tensorflow_text" not in sys.modules
import tensorflow as tf
layer = layers.TextTokenizer(Tokenizer.load({str(tmp_path / "tokenizer.json")!r}))
[mapped] = tf.data.Dataset.from_tensors(["A dog"]).map(layer).as_numpy_iterator()
print(mapped.tolist(), layer(["A dog"]).tolist(), layer(mapped, reverse=True).tolist())
"""
    ids = ours.encode(["A dog"])
    assert python("-c", script, KERAS_BACKEND="jax").stdout == f"{ids} {ids} [b'A dog']\n"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: TextTokenizer("tokenizer.json"), "tokenizer is a str"),
        (lambda ours: TextTokenizer(ours, pad_id=300), "uses for text"),
        (lambda ours: TextTokenizer(ours, bos_id=True), "bos_id is True"),
        (lambda ours: TextTokenizer(ours, bos_id=2, eos_id=3, max_length=2), "at least 3"),
        (lambda ours: TextTokenizer(ours, pad_to_max_length=True), "needs a max_length"),
        (lambda ours: TextTokenizer(ours, padding_side="pre"), "right, left"),
        (lambda ours: TextTokenizer(ours)([[4, 5]]), "reverse=True"),
        (lambda ours: TextTokenizer(ours)(["a", None]), "takes strings"),
        (lambda ours: TextTokenizer(ours)(keras.Input(())), "dtype='string'"),
        (lambda ours: TextTokenizer(ours)(np.ones((1, 2)), reverse=True), "not float"),
        (lambda ours: TextTokenizer(ours)(["a"], reverse=True), "rows of ids"),
    ],
)
def test_misuse_is_explained(ours, misuse, message):
    with pytest.raises(UserError, match=message):
        misuse(ours)
