import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_transformer import Bert
from keras_transformer.errors import Adapted, UserError
from tests.bert.support import PIECES, SECONDS, TEXTS, assert_close, publish, small_bert
from tests.model.support import flat_weights, two_replicas
from tests.support import python

UNK, CLS, SEP, PAD, MASK = range(5)
DOCUMENTS = [
    ["the dog runs.", "a dog sleeps, very good dog."] * 2,
    ["the cat sings"],
    "a bird",
    ["bad cat"] * 9,
]


def sgd_steps(bert, *data, eagerly=True):
    """SGD at rate 1, because Adam hides a wrongly scaled gradient. A step or two is quickest untraced."""
    bert.compile(keras.optimizers.SGD(1.0), jit_compile=False, run_eagerly=eagerly)
    return bert.fit(*data, shuffle=False, verbose=0).history


def test_pre_training_makes_the_update_of_pytorch(tmp_path):
    model = publish(tmp_path / "before", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    bert = Bert.from_pretrained(tmp_path / "before")
    ids, segments = bert.tokenize(TEXTS, SECONDS)
    words, relation = np.full(ids.shape, -100), np.array([0, 1, 1, 0])
    words[:, 1:3] = [[5, 6], [7, 8], [9, 10], [11, 3]]
    history = sgd_steps(bert, (ids, segments), {"masked_words": words, "next_sentence": relation})

    arrays = {"input_ids": ids, "attention_mask": ids != PAD, "token_type_ids": segments}
    arrays |= {"labels": words, "next_sentence_label": relation}
    loss = model(**{name: torch.tensor(array).long() for name, array in arrays.items()}).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    model.save_pretrained(tmp_path / "before")
    assert_close(history["loss"][0], loss)
    assert_close(flat_weights(bert), flat_weights(Bert.from_pretrained(tmp_path / "before")))


def test_two_replicas_pre_train_as_one_device_does():
    alone = small_bert()
    with two_replicas().scope():
        mirrored = small_bert()
    batches = alone.pretraining_batches(DOCUMENTS, batch_size=5, max_length=20)
    counts = [(batches.batch(0, part, 2)[1]["masked_words"] >= 0).sum() for part in range(2)]
    assert counts[0] != counts[1]
    wanted, found = sgd_steps(alone, batches), sgd_steps(mirrored, batches, eagerly=False)
    assert set(found) == {"loss", "masked_words_accuracy", "next_sentence_accuracy"}
    for name in wanted:
        assert_close(found[name], wanted[name])
    assert_close(flat_weights(mirrored), flat_weights(alone))
    assert abs(flat_weights(alone) - flat_weights(small_bert())).max() > 0.1


def test_two_replicas_fine_tune_as_one_device_does():
    alone = small_bert(labels=["a", "b", "c"])
    with two_replicas().scope():
        mirrored = small_bert(labels=["a", "b", "c"])
    # Batches of 3 and 1: the replicas get 2 and 1 rows, then 1 and none.
    data = tf.data.Dataset.from_tensor_slices((alone.tokenize(TEXTS), [0, 2, 1, 2])).batch(3)
    wanted, found = sgd_steps(alone, data), sgd_steps(mirrored, data)
    assert_close([found["loss"], found["accuracy"]], [wanted["loss"], wanted["accuracy"]])
    assert_close(flat_weights(mirrored), flat_weights(alone))
    assert abs(flat_weights(alone) - flat_weights(small_bert(labels=["a", "b", "c"]))).max() > 0.1


def test_it_learns_masked_words_from_nothing():
    keras.utils.set_random_seed(0)
    sizes = {"num_layers": 1, "d_model": 32, "d_ff": 32, "num_heads": 2}
    bert = Bert(PIECES, **sizes, next_sentence=False, dropout=0.0, attention_dropout=0.0)
    documents = [f"{letter} {letter} {letter} {letter}" for letter in "bcdefghi"] * 400
    batches = bert.pretraining_batches(documents, max_length=6)
    bert.compile(keras.optimizers.Adam(0.005), jit_compile=False)
    unseen = bert.pretraining_batches(documents[:64], max_length=6, seed=1)
    history = bert.fit(batches, epochs=2, validation_data=unseen, verbose=0).history
    assert history["val_masked_words_accuracy"][-1] > 0.95


def test_batches_follow_the_paper():
    pieces = [*PIECES[:5], *(f"w{number}" for number in range(4000))]
    sentences = [" ".join(pieces[start : start + 10]) for start in range(5, len(pieces), 10)]
    bert = Bert(pieces, num_layers=1, d_model=2, d_ff=2, num_heads=1)
    documents = [sentences[start : start + 8] for start in range(0, 400, 8)]  # of 80 ids in a row
    batches = bert.pretraining_batches(documents, batch_size=101, max_length=43)
    assert len(batches) == 1
    fates, relations, seen = [], [], []
    for epoch in range(8):
        (ids, segments, positions), targets = batches.batch(epoch)
        assert (ids[-1] == PAD).all() and all((target[-1] == -1).all() for target in targets.values())
        starts = []
        for row, relation in enumerate(targets["next_sentence"][:-1]):
            real = targets["masked_words"][row] >= 0
            words, places = targets["masked_words"][row, real], positions[row, real]
            shown = ids[row, places]
            fates += np.where(shown == MASK, 0, np.where(shown == words, 2, 1)).tolist()
            ids[row, places] = words
            first, second = (ids[row][(segments[row] == n) & (ids[row] > MASK)] for n in range(2))
            whole = [CLS, *first, SEP, *second, SEP]
            assert ids[row].tolist() == whole + [PAD] * (43 - len(whole))
            assert len(set(places)) == round(0.15 * (len(whole) - 3)) and words.min() > MASK
            assert len(first) % 10 == 0
            assert (
                (second[0] == first[-1] + 1)
                if relation == 0
                else (second[0] - 5) // 80 != (first[0] - 5) // 80
            )
            starts.append(first[0])
            relations.append(relation)
        assert sorted(starts) == list(range(5, 4005, 40))
        seen.append(tuple(starts))
    assert len(set(seen)) == 8
    assert_close(np.bincount(fates) / len(fates), [0.8, 0.1, 0.1], 0.02)
    assert_close(np.mean(relations), 0.5, 0.05)


def test_a_long_sentence_is_not_lost():
    bert = small_bert(next_sentence=False)
    batches = bert.pretraining_batches([["dog " * 25, "", "cat"], []], max_length=12)
    ids = batches.batch(0)[0][0]
    assert sorted((ids != PAD).sum(axis=1))[-4:] == [0, 8, 12, 12]


def test_a_lone_sentence_is_cut_between_words():
    batches = small_bert().pretraining_batches(["bcdefg hijklm"] * 32)
    assert set(batches.batch(0)[0][1].argmax(axis=1)) == {8}


def test_with_labels_keeps_the_encoder_and_says_what_is_new():
    bert = small_bert(labels=["a", "b"])
    with pytest.warns(Adapted, match=r": the classifier\."):
        other = bert.with_labels(["c", "d"])
    inputs = bert.tokenize(TEXTS)
    assert_close(other._encode(*inputs, False)["pooled"], bert._encode(*inputs, False)["pooled"], 0)
    assert not np.any(other.classifier.bias) and other.config.labels == ("c", "d")


def test_it_is_a_layer_of_other_models_and_padding_changes_nothing():
    bert = small_bert(trainable=False)
    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, keras.layers.Dense(3)(bert(ids)["sequence"]))
    assert len(model.trainable_weights) == 2
    alone = model(bert.tokenize(TEXTS[:1])[0])
    assert_close(model(bert.tokenize(TEXTS)[0])[:1, : alone.shape[1]], alone)


def test_a_saved_model_goes_on_in_a_new_process_on_jax_without_tensorflow(tmp_path):
    bert = small_bert(dropout=0.1, lower_case=False)
    x, y = bert.pretraining_batches(DOCUMENTS, max_length=20).batch(0)
    bert.compile(keras.optimizers.SGD(0.5, momentum=0.9), run_eagerly=True)
    bert.fit(x, y, shuffle=False, verbose=0)
    bert.save(tmp_path / "bert.keras")
    np.savez(tmp_path / "batch.npz", *x, **y)
    script = """
import json, sys
sys.modules["tensorflow"] = None
import keras, numpy as np
from keras_transformer import WarmupSchedule
bert = keras.models.load_model("bert.keras")
bert.run_eagerly, bert.jit_compile = False, True
y = dict(np.load("batch.npz"))
bert.fit(tuple(y.pop(f"arr_{n}") for n in range(3)), y, shuffle=False, verbose=0)
np.save("weights.npy", np.concatenate([np.ravel(weight) for weight in bert.get_weights()]))
try:
    bert.tokenize(["a"])
except ValueError as error:
    print(json.dumps([bert.vocabulary, bert.config.lower_case, str(error)]))
"""
    done = python("-c", script, cwd=tmp_path, KERAS_BACKEND="jax", JAX_DISABLE_MOST_OPTIMIZATIONS=1)
    vocabulary, lower_case, complaint = json.loads(done.stdout)
    assert (vocabulary, lower_case) == (PIECES, False) and "needs TensorFlow" in complaint
    bert.fit(x, y, shuffle=False, verbose=0)
    assert_close(np.load(tmp_path / "weights.npy"), flat_weights(bert))


def test_a_classifier_round_trips_and_a_later_format_is_refused(tmp_path):
    bert = small_bert(labels=["größer", "kleiner"])
    bert.compile()
    bert.save(tmp_path / "bert.keras")
    loaded = keras.models.load_model(tmp_path / "bert.keras")
    assert loaded.config == bert.config
    assert_close(loaded(loaded.tokenize(TEXTS)), bert(bert.tokenize(TEXTS)), 0)
    with pytest.raises(UserError, match=r"format version 2.*Upgrade"):
        Bert.from_config(bert.get_config() | {"format_version": 2})


@pytest.mark.parametrize(
    ("labels", "mistake", "complaint"),
    [
        ("ab", lambda bert: bert.compile(loss="sparse_categorical_crossentropy"), "gives logits"),
        ("ab", lambda bert: bert.compile(loss=keras.losses.SparseCategoricalCrossentropy()), "gives logits"),
        ("ab", lambda bert: bert.fit(TEXTS, [0] * 4), r"bert\.tokenize"),
        ("ab", lambda bert: bert.fit(bert.tokenize(TEXTS), [0, 1, 2, 0]), "A target is 2.*0 to 1"),
        ("ab", lambda bert: bert.evaluate(bert.tokenize(TEXTS), ["a"] * 4), "A target is 'a'"),
        ("ab", lambda bert: bert.fit(bert.tokenize(TEXTS), np.eye(4, 2)), "one class number for each row"),
        ("ab", lambda bert: bert.fit(np.ones((1, 2)), [0], validation_data=(np.ones((1, 2)), [5])), "is 5"),
        ("ab", lambda bert: bert.pretraining_batches(DOCUMENTS), "no masked-word head"),
        ("", lambda bert: bert.fit(bert.tokenize(TEXTS), np.zeros(4), verbose=0), "with_labels"),
        ("", lambda bert: bert.compile(loss="mse"), "must be a SequenceLoss"),
        ("", lambda bert: bert.pretraining_batches(DOCUMENTS[:1]), "two documents or more"),
        ("", lambda bert: bert.pretraining_batches(["", "🦘 🦘"]), "no text that the vocabulary knows"),
        ("", lambda bert: bert.pretraining_batches("a dog"), "must be a list"),
    ],
)
def test_mistakes_are_named(labels, mistake, complaint):
    bert = small_bert(labels=list(labels))
    bert.compile()
    with pytest.raises(UserError, match=complaint):
        mistake(bert)
