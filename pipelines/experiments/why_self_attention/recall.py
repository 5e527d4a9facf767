"""Long-range recall: name the symbol that came first, after `distance` others that mean nothing."""

from collections import deque
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_transformer.layers import LayerNormalization
from pipelines.experiments.why_self_attention import kinds

SYMBOLS, WIDTH, BATCH = 8, 32, 32
LEARNED = 0.9  # accuracy over the last 10 batches, each of which was new when it was scored


def problems(rng: np.random.Generator, distance: int) -> tuple[np.ndarray, np.ndarray]:
    """The symbols to recall have ids of their own, so no layer needs positions to find them."""
    ids = rng.integers(0, SYMBOLS, (BATCH, distance + 1), "int32")
    ids[:, 1:] += SYMBOLS
    return ids, ids[:, 0]


def network(kind: str, distance: int, seed: int) -> keras.Model:
    """The same frame for every kind, just deep enough that the last position can see the first."""
    keras.utils.set_random_seed(seed)
    ids = keras.Input((distance + 1,), BATCH, dtype="int32")
    x = keras.layers.Embedding(2 * SYMBOLS, WIDTH, keras.initializers.RandomNormal(stddev=1.0))(ids)
    for _ in range(kinds.depth(kind, distance)):
        x = x + kinds.layer(kind, WIDTH)(LayerNormalization()(x))
    return keras.Model(ids, keras.layers.Dense(SYMBOLS)(LayerNormalization()(x[:, -1])))


def learner(kind: str, distance: int, most_steps: int) -> Callable[[int, float], int | None]:
    """From a seed and a rate to the steps that learning took, or None. All calls share one compilation."""
    model, adam = network(kind, distance, 0), keras.optimizers.Adam(beta_2=0.98, global_clipnorm=1.0)
    adam.build(model.trainable_weights)

    @tf.function(jit_compile=True, autograph=False)
    def step(ids: Any, answers: Any) -> Any:
        with tf.GradientTape() as tape:
            logits = model(ids)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(answers, logits))
        adam.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return logits

    def learn(seed: int, rate: float) -> int | None:
        model.set_weights(network(kind, distance, seed).get_weights())
        adam.set_weights([np.zeros(variable.shape, variable.dtype) for variable in adam.variables])
        adam.learning_rate = rate
        rng, recent = np.random.default_rng(seed), deque([0.0] * 10, maxlen=10)
        for done in range(1, most_steps + 1):
            ids, answers = problems(rng, distance)
            recent.append(np.mean(step(ids, answers).numpy().argmax(-1) == answers))
            if np.mean(recent) >= LEARNED:
                return done
        return None

    return learn
