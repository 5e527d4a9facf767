"""How long a run is, and the learning rate at each of its steps."""

import time

from keras_transformer.optimization.schedules import WarmupSchedule
from keras_transformer.training.recipe import Recipe


class Pace:
    """With `minutes`, the last step is estimated anew after every step, so that the decay ends on time."""

    def __init__(self, recipe: Recipe, d_model: int, seconds_spent: float) -> None:
        self._recipe, self._d_model = recipe, d_model
        self._origin = time.monotonic() - seconds_spent
        self._first: tuple[int, float] | None = None  # a step and its time, once compiling is over
        self._paused = 0.0
        self._longest_pause = 0.0
        self.step_seconds = 0.0
        self.last_step = recipe.steps or 100 * recipe.warmup_steps

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def pause(self, seconds: float) -> None:
        """Time that went into validation or saving. The run will end with two more such pauses."""
        self._paused += seconds
        self._longest_pause = max(self._longest_pause, seconds)

    def stepped(self, step: int) -> None:
        if self._first is None:
            self._first = step, self.seconds - self._paused
        elif step > self._first[0]:
            self.step_seconds = (self.seconds - self._paused - self._first[1]) / (step - self._first[0])
        if self._recipe.minutes is not None:
            budget = 60 * self._recipe.minutes
            left = budget - self.seconds - (2 * self._longest_pause or min(budget / 10, 30))
            if left <= 0:
                self.last_step = step
            elif self.step_seconds:
                self.last_step = step + int(left / self._seconds_per_step)

    @property
    def _seconds_per_step(self) -> float:
        return self.step_seconds + self._longest_pause / self._recipe.validate_every

    def seconds_left(self, step: int) -> float:
        return (self.last_step - step) * self._seconds_per_step

    def rate(self, steps_done: int) -> float:
        recipe = self._recipe
        peak = recipe.peak_rate or (self._d_model * recipe.warmup_steps) ** -0.5
        linear = recipe.decay == "linear"
        warmup = recipe.warmup_steps
        if linear or recipe.minutes is not None:  # a run too short for its warm-up would never reach the peak
            warmup = min(warmup, max(1, self.last_step // 4))
        return float(
            WarmupSchedule(self._d_model, warmup, peak, self.last_step if linear else None)(steps_done)
        )
