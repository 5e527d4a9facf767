"""Learning-rate schedules (section 5.3)."""

from typing import Any

import keras
from keras import ops

from keras_transformer.checks import check_amount, check_size
from keras_transformer.layers.common import Tensor, register

PAPER_ADAM = {"beta_1": 0.9, "beta_2": 0.98, "epsilon": 1e-9}

_BASE_WIDTH = 512
_PAPER_WARMUP = 4000
_SHORTEST_WARMUP = 100
_HIGHEST_PEAK = 0.005
_HIGHEST_BETA_2 = 0.999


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
    """Adam with the betas and epsilon of section 5.3, unless `options` give others."""
    return keras.optimizers.Adam(learning_rate, **PAPER_ADAM | options)


def default_adam(d_model: int, pre_norm: bool) -> keras.optimizers.Adam:
    """Adam with equation 3. From the base model's width up, all settings are the paper's.

    A narrower model is trained on smaller batches, and often for fewer steps than the paper's warm-up takes.
    Its warm-up is therefore shorter, which by equation 3 also raises the peak. Its second moment averages
    over more steps, because a rare subword occurs in few of them.
    """
    if d_model >= _BASE_WIDTH:
        return paper_adam(WarmupSchedule(d_model, _PAPER_WARMUP))
    share = (d_model / _BASE_WIDTH) ** 3  # this gives the presets about the warm-ups of their recipes
    warmup_steps = max(_SHORTEST_WARMUP, round(share * _PAPER_WARMUP))
    if not pre_norm:  # such layers are unstable at high rates (Xiong et al. 2020), so they keep the paper's
        peak = min((d_model * _PAPER_WARMUP) ** -0.5, _HIGHEST_PEAK)
        return paper_adam(WarmupSchedule(d_model, warmup_steps, peak))
    peak = min((d_model * warmup_steps) ** -0.5, _HIGHEST_PEAK)
    beta_2 = min(PAPER_ADAM["beta_2"] ** share, _HIGHEST_BETA_2)
    return paper_adam(WarmupSchedule(d_model, warmup_steps, peak), beta_2=beta_2)
