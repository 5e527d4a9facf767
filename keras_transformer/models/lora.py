"""Low-rank adaptation (Hu et al. 2021): train a small product A B beside each frozen kernel."""

from typing import Any

import keras
from keras import ops

from keras_transformer.artifacts import Arrays
from keras_transformer.layers.common import Tensor
from keras_transformer.optimization.keras_compat import all_layers, change_class, frozen_kernel


class AdaptedDense(keras.layers.Dense):
    """x W + (x A) B. Keras's own computes x (W + A B), and so pays for the gradient of a whole kernel."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        down, up = (ops.cast(part, inputs.dtype) for part in (self.lora_kernel_a, self.lora_kernel_b))
        x = ops.matmul(inputs, frozen_kernel(self)) + ops.matmul(ops.matmul(inputs, down), up)
        return self.activation(x + self.bias if self.use_bias else x)

    def save_own_variables(self, store: Any) -> None:
        """Store A and B. Keras would merge them, and load both as zeros, from which they can never learn."""
        for index, weight in enumerate(self._in_stored_order()):
            store[str(index)] = weight

    def load_own_variables(self, store: Any) -> None:
        """If the file has no adapter, load its kernel and start with an adapter that adds nothing."""
        self.lora_kernel_b.assign(ops.zeros_like(self.lora_kernel_b))
        for index, weight in enumerate(self._in_stored_order()[: len(store.keys())]):
            weight.assign(store[str(index)])

    def _in_stored_order(self) -> list[keras.Variable]:
        bias = [self.bias] if self.use_bias else []
        return [frozen_kernel(self), *bias, self.lora_kernel_a, self.lora_kernel_b]

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        change_class(self, keras.layers.Dense)  # Keras refuses to quantise a subclass
        self.quantize(*args, **kwargs)


def enable_lora(model: keras.Layer, rank: int) -> None:
    """Freeze all of `model`, and give each of its projections a trainable adapter."""
    for weight in model.weights:
        weight.trainable = False
    for layer in all_layers(model):
        if type(layer) is keras.layers.Dense:
            layer.enable_lora(rank)
            change_class(layer, AdaptedDense)


def is_adapter(weight_name: str) -> bool:
    return ".lora_kernel_" in weight_name


def merge_adapters(weights: Arrays) -> Arrays:
    """The weights of the ordinary model that computes the same: each kernel W becomes W + A B."""
    merged = {name: array for name, array in weights.items() if not is_adapter(name)}
    for name in weights:
        if name.endswith(".lora_kernel_a"):
            layer = name.removesuffix(".lora_kernel_a")
            adapter = weights[name] @ weights[f"{layer}.lora_kernel_b"]
            merged[f"{layer}.kernel"] = merged[f"{layer}.kernel"] + adapter
    return merged
