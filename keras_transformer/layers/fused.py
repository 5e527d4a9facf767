"""Equation 1 as one GPU kernel, which never stores the scores (Dao et al. 2022). Only JAX offers one."""

import keras
from keras import ops

from keras_transformer.layers.common import Tensor


def can_fuse(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether cuDNN takes these `[B, H, length, d]`. Keras falls back by itself on a GPU that is too old."""
    if not _on_jax_gpu() or len(query.shape) != 4 or key.shape != value.shape:
        return False
    is_half = keras.backend.standardize_dtype(query.dtype) in ("bfloat16", "float16")
    sizes_fit = all(isinstance(size, int) and size % 8 == 0 for size in (*query.shape[2:], key.shape[2]))
    return is_half and sizes_fit and query.shape[:2] == key.shape[:2]


def fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """For a `query` that is already scaled."""
    if mask is not None:
        mask = mask[(None,) * (4 - len(mask.shape))]
        mask = ops.broadcast_to(mask, (query.shape[0], mask.shape[1], query.shape[2], key.shape[2]))
    by_position = (ops.swapaxes(x, 1, 2) for x in (query, key, value))
    return ops.swapaxes(ops.dot_product_attention(*by_position, mask=mask, scale=1.0), 1, 2)


def _on_jax_gpu() -> bool:
    if keras.backend.backend() != "jax":
        return False
    import jax

    # cuDNN's kernel cannot be split between devices in every way that `keras.distribution` may ask.
    return jax.default_backend() == "gpu" and keras.distribution.distribution() is None
