"""The learned projection that attention and the feed-forward network are made of."""

import keras
from keras import ops

from keras_transformer.layers.common import Tensor


class Linear(keras.layers.Dense):
    """Keras's `Dense`, with a cheaper `enable_lora`.

    Keras adds the adapter to the kernel first, and so pays for the whole kernel's gradient.
    """

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not self.lora_enabled:
            return super().call(inputs, training)
        down, up = (ops.cast(part, inputs.dtype) for part in (self.lora_kernel_a, self.lora_kernel_b))
        adapted = ops.matmul(ops.matmul(inputs, down), up * (self.lora_alpha / self.lora_rank))
        x = ops.matmul(inputs, self._kernel) + adapted
        return self.activation(x + self.bias if self.use_bias else x)
