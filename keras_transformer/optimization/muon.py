"""Muon (Jordan et al. 2024): momentum, orthogonalised, for the layers' matrices, and Adam for the rest."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_transformer.layers.common import Tensor
from keras_transformer.optimization.keras_compat import PartialAdam, Update, adam_moments, has_only_cpus
from keras_transformer.optimization.schedules import PAPER_ADAM

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315  # a x + b x^3 + c x^5, repeated, takes a singular value to about 1
_ITERATIONS = 5
_LONGER_RUNS = 2, 3  # the same iterations, for `_newton_schulz`
_ADAM_RMS = 0.2  # the size of Adam's usual update. Matching it lets both share one rate (Liu et al. 2025)


class Muon(PartialAdam):
    """`keras.optimizers.Muon`'s update, but all weights of one shape are updated as one batch.

    That is far fewer ops to trace and compile. It is for our train step only, which gives every device
    the summed gradient. The embeddings get `adam_factor` times the rate. `in_bfloat16` is for a CPU that
    multiplies that type in hardware, and has the matrices orthogonalised in it.
    """

    def __init__(
        self,
        matrices: Sequence[keras.Variable],
        adam_factor: float,
        in_bfloat16: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**PAPER_ADAM | options)
        self.in_bfloat16 = in_bfloat16
        self._adam_factor = adam_factor
        self._matrix_ids = frozenset(map(id, matrices))

    def takes(self, weight: keras.Variable) -> bool:
        return id(weight) in self._matrix_ids

    def update_together(self, updates: Sequence[Update], learning_rate: Tensor) -> None:
        groups = defaultdict(list)
        for gradient, weight in updates:
            groups[self.takes(weight), tuple(weight.shape)].append((gradient, weight))
        for (is_matrix, _), group in groups.items():
            gradients, weights = zip(*group, strict=True)
            rule = self._muon_steps if is_matrix else self._adam_steps
            steps = ops.unstack(learning_rate * rule(ops.stack(gradients), weights))
            for weight, step in zip(weights, steps, strict=True):
                self.assign_sub(weight, step)

    def _muon_steps(self, gradients: Tensor, weights: Sequence[keras.Variable]) -> Tensor:
        momenta = [adam_moments(self, weight)[0] for weight in weights]
        moved = self._moved(momenta, _MOMENTUM, gradients)
        directions = gradients + _MOMENTUM * moved  # Nesterov momentum
        return _ADAM_RMS * math.sqrt(max(weights[0].shape)) * orthogonalized(directions, self.in_bfloat16)

    def _adam_steps(self, gradients: Tensor, weights: Sequence[keras.Variable]) -> Tensor:
        momenta, velocities = zip(*(adam_moments(self, weight) for weight in weights), strict=True)
        mean = self._moved(momenta, self.beta_1, (1 - self.beta_1) * gradients)
        square = self._moved(velocities, self.beta_2, (1 - self.beta_2) * ops.square(gradients))
        count = ops.cast(self.iterations + 1, gradients.dtype)
        unbiasing = ops.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        # At a higher rate, biases and norms switch off every ReLU of a layer, which then never learns again.
        factor = self._adam_factor if len(weights[0].shape) > 1 else 1.0
        return factor * unbiasing * mean / (ops.sqrt(square) + self.epsilon)

    def _moved(self, averages: Sequence[keras.Variable], decay: float, additions: Tensor) -> Tensor:
        """Set each of the `averages` to `decay` times itself plus its addition, and return them, stacked."""
        moved = decay * ops.stack([average.value for average in averages]) + additions
        for average, value in zip(averages, ops.unstack(moved), strict=True):
            self.assign(average, value)
        return moved


def orthogonalized(x: Tensor, in_bfloat16: bool = False) -> Tensor:
    """Each matrix of `[N, A, B]` with its singular values brought near 1, by Newton-Schulz iteration."""
    plain = (1,) * _ITERATIONS
    x = x / (ops.sqrt(ops.sum(ops.square(x), axis=(-2, -1), keepdims=True)) + 1e-7)
    if in_bfloat16:
        return ops.cast(_newton_schulz(ops.cast(x, "bfloat16"), plain), x.dtype)
    if not has_only_cpus():  # a GPU wants one large batch, and rounds its products too much for longer runs
        return _newton_schulz(x, plain)
    runs = _LONGER_RUNS if max(x.shape[1:]) >= 2 * min(x.shape[1:]) else plain
    return ops.map(lambda matrix: _newton_schulz(matrix, runs), x)  # one matrix at a time stays in the cache


def _newton_schulz(x: Tensor, runs: Sequence[int]) -> Tensor:
    """Each iteration multiplies X by a polynomial F in its Gram matrix G, which is on the shorter side.

    The next G is F G F, so a run of several iterations needs X only at its start and its end. That saves
    work for an oblong X, but rounding errors grow along a run.
    """
    a, b, c = _QUINTIC
    is_wide = x.shape[-2] <= x.shape[-1]
    identity = ops.eye(min(x.shape[-2:]), dtype=x.dtype)

    def polynomial(gram: Tensor) -> Tensor:
        return a * identity + b * gram + c * ops.matmul(gram, gram)

    for length in runs:
        transposed = ops.swapaxes(x, -1, -2)
        gram = ops.matmul(x, transposed) if is_wide else ops.matmul(transposed, x)
        product = factor = polynomial(gram)
        for _ in range(length - 1):
            gram = ops.matmul(factor, ops.matmul(gram, factor))
            factor = polynomial(gram)
            product = ops.matmul(factor, product) if is_wide else ops.matmul(product, factor)
        x = ops.matmul(product, x) if is_wide else ops.matmul(x, product)
    return x
