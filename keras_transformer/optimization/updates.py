"""The parts of an update that are the same on every backend."""

import keras
from keras import ops

from keras_transformer.layers.common import Tensor


def all_finite(gradients: list[Tensor]) -> Tensor:
    # A sum is finite only if all its terms are, and is cheaper than testing each.
    return ops.isfinite(sum(ops.sum(gradient) for gradient in gradients))


def loss_scale(optimizer: keras.optimizers.Optimizer) -> Tensor:
    """The factor that the step must divide out again. The optimizer undoes a static one itself."""
    return ops.convert_to_tensor(optimizer.dynamic_scale) if _is_dynamic(optimizer) else 1.0


def adjust_loss_scale(optimizer: keras.optimizers.Optimizer, finite: Tensor) -> None:
    """float16: halve the scale after an overflow, and double it after a long run without one.

    `LossScaleOptimizer.apply` does the same inside a conditional, which replicas cannot synchronise in.
    """
    if not _is_dynamic(optimizer):
        return
    good_steps = ops.where(finite, optimizer.step_counter + 1, 0)
    grow = good_steps >= optimizer.dynamic_growth_steps
    factor = ops.where(finite, ops.where(grow, 2.0, 1.0), 0.5)
    optimizer.dynamic_scale.assign(ops.maximum(optimizer.dynamic_scale * factor, 1.0))
    optimizer.step_counter.assign(ops.where(grow, 0, good_steps))


def _is_dynamic(optimizer: keras.optimizers.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
