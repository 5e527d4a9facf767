"""Functions that are rewritten for one thread, against the same functions as TensorFlow runs them."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_transformer import Translator
from keras_transformer.engines.tensorflow.one_thread import on_one_thread
from keras_transformer.engines.tensorflow.parts import loop, traced
from tests.support import lines, python

doubled = traced(lambda x: (2 * x, tf.as_string(x)))


def nested(x):
    def turn(x, texts):
        odd = tf.equal(x % 2, 1)
        y, text = tf.cond(
            odd, lambda: tf.cond(x > 5, lambda: doubled(x), lambda: (x, texts[0])), lambda: doubled(-x)
        )
        return x + 1, tf.concat([texts, [text + tf.as_string(y)]], 0)

    tf.debugging.assert_non_negative(x, "It is negative.")
    return {"texts": loop(lambda x, _: x < 9, turn, x, tf.constant(["a"]))[1]}


def test_branches_calls_loops_and_assertions_keep_their_meaning():
    rewritten = on_one_thread(nested)
    for x in map(tf.constant, (0, 7, 9)):
        assert rewritten(x)["texts"].numpy().tolist() == nested(x)["texts"].numpy().tolist()
    with pytest.raises(tf.errors.InvalidArgumentError, match="It is negative"):
        rewritten(tf.constant(-1))


def test_other_control_flow_runs_in_the_usual_way():
    chosen = on_one_thread(lambda x: tf.switch_case(x, [lambda: x + 5, lambda: x * 7]))
    assert [int(chosen(tf.constant(x))) for x in (0, 1)] == [5, 7]


def test_an_export_needs_only_one_of_the_pools_threads(trained):
    """An `If` or a call that was left in the graph would wait for a second one for ever."""
    script = """
import sys, tensorflow as tf, tensorflow_text
config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=1, operation_timeout_in_ms=200_000)
with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
    loaded = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1])
    signature = loaded.signature_def["serving_default"]
    feed = {signature.inputs["text"].name: ["She has counted two birds."]}
    print(session.run(signature.outputs["translation"].name, feed)[0].decode())
"""
    assert python("-c", script, trained / "export/1").stdout == "Sie hat zwei Vögel gezählt.\n"


def test_the_form_that_a_gpu_gets_translates_alike(trained, translator, tmp_path):
    """The CPU takes that branch here, since it is listed in the GPU's place."""
    saved = SavedModel.FromString((trained / "export/1/saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    choices = [node for function in functions for node in function.node_def if node.op == "DeviceIndex"]
    assert choices
    for node in choices:
        node.attr["device_names"].list.s[:] = [b"CPU"]
    (tmp_path / "saved_model.pb").write_bytes(saved.SerializeToString())
    for name in "variables", "assets.extra":
        (tmp_path / name).symlink_to(trained / "export/1" / name)
    texts = [*lines(trained / "test.en")[:9], "SHE HAS TWO BIRDS.", "See www.a.org.\nShe has {n} birds."]
    found, wanted = (one.search(texts) for one in (Translator.load(tmp_path), translator))
    assert [one.text for one in found] == [one.text for one in wanted]
    np.testing.assert_allclose(*([one.score for one in each] for each in (found, wanted)), atol=1e-4)
