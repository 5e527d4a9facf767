"""A shortlist for each hypothesis: estimate all logits cheaply, then compute only the best ones exactly.

The estimate is a low-rank copy of the output layer (after Shim et al. 2017, SVD-softmax). Unlike a table of
likely translations, it needs no corpus, rules no piece out, and never depends on the batch's other rows.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

LEAST_PIECES = 8192  # a smaller output layer costs less than the detour
_LENGTH = 48
_RANK = 3 / 8  # of d_model
_DAMPING = 0.02  # of the mean variance; keeps a share for directions that the sample hardly shows


class Estimate(NamedTuple):
    """logits ≈ (x down) upᵀ + bias, but for a shift of each row."""

    down: np.ndarray  # [D, rank]
    up: np.ndarray  # [V, rank]
    bias: np.ndarray  # [V]
    shift: np.ndarray  # [D]; the exact logits are higher by x · shift


def fit_estimate(table: np.ndarray, bias: np.ndarray, states: np.ndarray) -> Estimate:
    """The estimate with the least squared error on the decoder outputs `states` `[n, D]`."""
    shift, mean = table.mean(axis=0), states.mean(axis=0)
    centred = table - shift
    variances, axes = np.linalg.eigh(np.cov(states.T))
    deviations = np.sqrt(variances + _DAMPING * variances.mean() + 1e-12)
    spread = centred @ (axes * deviations).astype("float32")
    kept = np.linalg.eigh(spread.T @ spread)[1][:, -max(1, round(_RANK * table.shape[1])) :]
    down, up = axes / deviations @ kept, spread @ kept
    offset = bias + centred @ mean - up @ (mean @ down)
    return Estimate(*(np.ascontiguousarray(array, "float32") for array in (down, up, offset, shift)))


def shortlist(estimates: tf.Tensor, always: int) -> tf.Tensor:
    """The ids `[N, length]` of each row's best estimates, and the id `always`."""
    return tf.pad(tf.math.top_k(estimates, _LENGTH).indices, [[0, 0], [0, 1]], constant_values=always)


def corrected(estimates: tf.Tensor, ids: tf.Tensor, exact: tf.Tensor) -> tf.Tensor:
    """`estimates` `[N, V]` with `exact` at `ids`, both `[N, length]`."""
    rows = tf.broadcast_to(tf.range(tf.shape(ids)[0])[:, None], tf.shape(ids))
    return tf.tensor_scatter_nd_update(estimates, tf.stack([rows, ids], axis=-1), exact)
