"""Learning-rate schedules (section 5.3)."""

from typing import Any

import keras
from keras import ops

from keras_transformer.checks import check_amount, check_size
from keras_transformer.layers.common import Tensor, register

PAPER_ADAM = {"beta_1": 0.9, "beta_2": 0.98, "epsilon": 1e-9}


@register
class WarmupSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Equation 3 at step `iterations + 1`: d_model^-0.5 * min(step^-0.5, step * warmup_steps^-1.5).

    Args:
        d_model: sets the peak, (d_model * warmup_steps)^-0.5.
        warmup_steps: the step at which the rate peaks.
        peak_rate: another peak than the paper's.
        total_steps: if given, the rate falls from its peak in a straight line, and is 0 after this step.
            The paper has no such decay; it suits short runs.
    """

    def __init__(
        self,
        d_model: int,
        warmup_steps: int = 4000,
        peak_rate: float | None = None,
        total_steps: int | None = None,
    ) -> None:
        check_size("d_model", d_model)
        check_size("warmup_steps", warmup_steps)
        if peak_rate is not None:
            check_amount("peak_rate", peak_rate, zero=True)
        if total_steps is not None:
            check_size("total_steps", total_steps, smallest=warmup_steps)
        self.d_model = d_model
        self.warmup_steps = warmup_steps
        self.peak_rate = peak_rate
        self.total_steps = total_steps

    def __call__(self, iterations: Tensor) -> Tensor:
        step = ops.cast(iterations, "float32") + 1
        if self.total_steps is None:
            decay = ops.sqrt(self.warmup_steps / step)
        else:
            decay = ops.relu((self.total_steps + 1 - step) / (self.total_steps + 1 - self.warmup_steps))
        peak = (self.d_model * self.warmup_steps) ** -0.5 if self.peak_rate is None else self.peak_rate
        return peak * ops.minimum(step / self.warmup_steps, decay)

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("d_model", "warmup_steps", "peak_rate", "total_steps")}


def paper_adam(learning_rate: Any, **options: Any) -> keras.optimizers.Adam:
    """Adam with the betas and epsilon of section 5.3."""
    return keras.optimizers.Adam(learning_rate, **PAPER_ADAM, **options)
