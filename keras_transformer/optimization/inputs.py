"""Checks of what a user gives `compile`, `fit` and `evaluate`. They run on the host, where they can raise."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_transformer.errors import UserError


def check_takes_logits(loss: Any, model_name: str) -> None:
    """Keras's cross-entropies take probabilities by default. Given logits, they silently learn nothing."""
    for one in keras.tree.flatten(loss):
        is_stock = isinstance(one, str) or getattr(one, "__module__", "").startswith("keras.")
        name = one if isinstance(one, str) else getattr(one, "__name__", "")
        options = one.get_config() if is_stock and isinstance(one, keras.losses.Loss) else {}
        if (is_stock and "crossentropy" in name.lower()) or options.get("from_logits") is False:
            raise UserError(
                f"A {model_name} gives logits, and this loss takes probabilities. Leave it out, or pass "
                "keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
            )


class BatchGate:
    """Stands between Keras's iterator and our step, for one call of `fit` or `evaluate`.

    Attributes:
        check: raises for a bad batch. It is None for batches of our own making.
        to_skip: how many of the next steps ran before an interruption, in the epoch that Keras starts again.
    """

    def __init__(self, purpose: str, check: Callable[[Any], None] | None, to_skip: int = 0) -> None:
        self._purpose, self._any_passed = purpose, False
        self.check, self.to_skip = check, to_skip

    def run(self, step: Callable, *arguments: Any) -> Any:
        """`arguments` are the iterator and, on JAX, the state before it."""
        *state, iterator = arguments
        if self.to_skip:
            self.to_skip -= 1
            return ({}, *state) if state else {}
        return step(*state, self._checked(iterator))

    def _checked(self, iterator: Iterator) -> Iterator:
        for batch in iterator:
            self._any_passed = True
            if self.check:
                self.check(batch)
            yield batch
        if not self._any_passed:
            raise UserError(f"The data to {self._purpose} on is empty.")
