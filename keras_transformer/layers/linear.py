"""The products that attention and the feed-forward network are made of."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import keras
from keras import ops

from keras_transformer.layers.common import Tensor

Product = Callable[[Tensor], Tensor]

_substitutes: ContextVar[Mapping[int, Callable] | None] = ContextVar("substitutes", default=None)


@contextmanager
def substituting(products: Mapping[int, Callable]) -> Iterator[None]:
    """Inside, these functions stand in for `matmul` or a `Linear`, by its `id`: decoding has faster forms."""
    token = _substitutes.set(products)
    try:
        yield
    finally:
        _substitutes.reset(token)


def matmul(a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    """a b, or a bᵀ, over any leading dimensions."""
    if product := (_substitutes.get() or {}).get(id(matmul)):
        return product(a, b, transposed)
    return ops.matmul(a, ops.swapaxes(b, -1, -2) if transposed else b)


class Linear(keras.layers.Dense):
    """Keras's `Dense`, with a cheaper `enable_lora`.

    Keras adds the adapter to the kernel first, and so pays for the whole kernel's gradient.
    """

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if product := (_substitutes.get() or {}).get(id(self)):
            return self.activation(product(inputs))
        if not self.lora_enabled:
            return super().call(inputs, training)
        down, up = (ops.cast(part, inputs.dtype) for part in (self.lora_kernel_a, self.lora_kernel_b))
        adapted = ops.matmul(ops.matmul(inputs, down), up * (self.lora_alpha / self.lora_rank))
        x = ops.matmul(inputs, self._kernel) + adapted
        return self.activation(x + self.bias if self.use_bias else x)
