"""Our layers outside translation: an encoder learns the rank of each number in a row.

    python pipelines/examples/sorting.py

The inputs are floats, padded with zeros that a Keras mask hides, and the attention is a subclass.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import ops

from keras_transformer import SequenceLoss, WarmupSchedule
from keras_transformer.layers import Encoder, MultiHeadAttention

LONGEST, D_MODEL, PADDING = 12, 32, -1


@keras.saving.register_keras_serializable(package="examples")
class CountingAttention(MultiHeadAttention):
    """Weighs each key by a sigmoid, not a softmax. The weights need not sum to 1, so a head can count."""

    def attend(self, query, key, value, mask=None, **context):
        weights = ops.sigmoid(ops.matmul(query, ops.swapaxes(key, -1, -2)))
        if mask is not None:
            weights = ops.where(mask, weights, 0.0)
        return ops.matmul(weights, value), weights


def problems(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of 4 to 12 numbers `[B, T, 1]`, then zeros; and how many in its row are smaller than each."""
    rng = np.random.default_rng(seed)
    real = np.arange(LONGEST) < rng.integers(4, LONGEST + 1, (count, 1))
    numbers = rng.uniform(-1, 1, (count, LONGEST))
    ranks = np.where(real, numbers, np.inf).argsort().argsort()
    return (numbers * real)[..., None].astype("float32"), np.where(real, ranks, PADDING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    keras.utils.set_random_seed(0)

    numbers = keras.Input((None, 1))
    x = keras.layers.Dense(D_MODEL, bias_initializer="random_normal")(keras.layers.Masking()(numbers))
    # A rank does not depend on where a number stands, so there is no positional encoding.
    x = Encoder(1, d_ff=64, num_heads=2, dropout=0.0, norm="pre", attention=CountingAttention)(x)
    model = keras.Model(numbers, keras.layers.Dense(LONGEST)(x))
    schedule = WarmupSchedule(D_MODEL, warmup_steps=steps // 10, peak_rate=0.01, total_steps=steps)
    model.compile(keras.optimizers.Adam(schedule), SequenceLoss(label_smoothing=0.0, pad_id=PADDING))
    model.fit(*problems(64 * steps, seed=0), batch_size=64)

    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "sorting.keras"))
        model = keras.models.load_model(Path(folder, "sorting.keras"))
    unseen, ranks = problems(1000, seed=1)
    right = (model.predict(unseen, verbose=0).argmax(-1) == ranks)[ranks != PADDING]
    print(f"Right ranks in unseen rows: {right.mean():.1%}")


if __name__ == "__main__":
    main()
