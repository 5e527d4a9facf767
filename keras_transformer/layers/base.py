"""Keras's contract for the layers: arguments, weights, output shapes and configs.

None of this is in the paper. It is here so that attention.py and feed_forward.py can hold only what is.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_transformer.checks import check_amount, check_flag, check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import ROTARY_BASE, key_value_heads, rotation, without_default_base
from keras_transformer.layers.cache import AttentionCache
from keras_transformer.layers.common import (
    Positions,
    Shape,
    Tensor,
    check_attention_mask,
    over_keys,
    over_queries,
    position_wise,
    take_options,
    takes_options_of,
)
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.patterns import Pattern, choose_pattern
from keras_transformer.layers.positions import rotate

# Arguments of Keras's attention that ours lacks, and what to do without each.
_NOT_OFFERED = {
    "attention_axes": "Reshape the inputs to (batch, length, width).",
    "flash_attention": "Leave it out.",
    "seed": "Call keras.utils.set_random_seed.",
    "sliding_window": "Pass window=sliding_window - 1.",
    "use_gate": "Override `call`.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseOptions:
    """The arguments that a layer passes on to each of its `keras.layers.Dense`."""

    kernel_initializer: Any = "glorot_uniform"
    bias_initializer: Any = "zeros"
    kernel_regularizer: Any = None
    bias_regularizer: Any = None
    kernel_constraint: Any = None
    bias_constraint: Any = None


class LayerWithProjections(keras.layers.Layer):
    """A layer that holds `Dense` layers. It stores their options, and whether they are quantised."""

    def __init__(self, **kwargs: Any) -> None:
        options = take_options(DenseOptions, kwargs)
        super().__init__(**kwargs)
        # `get_config` turns an object, such as an initialiser, into a dict.
        stored = {name: value for name, value in options.items() if isinstance(value, dict)}
        self._dense_options = DenseOptions(**options | keras.saving.deserialize_keras_object(stored))
        self.supports_masking = True

    def _dense(self, name: str, units: Any, **arguments: Any) -> keras.layers.Dense:
        for option, value in vars(self._dense_options).items():
            # One initialiser gives the same numbers at every call, so each projection needs a copy.
            is_initializer = isinstance(value, keras.Initializer)
            arguments[option] = type(value).from_config(value.get_config()) if is_initializer else value
        return keras.layers.Dense(units, **arguments, dtype=self.dtype_policy, name=name)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **keras.saving.serialize_keras_object(vars(self._dense_options))}

    def get_build_config(self) -> dict[str, Any] | None:
        return (config := super().get_build_config()) and {**config, **quantized_projections(self)}

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)
        quantize_projections(self, config.get("quantized", {}))


class DotProductBase(keras.layers.Layer):
    """The arguments, shapes and config of `ScaledDotProductAttention`."""

    def __init__(self, dropout: float = 0.0, scale: bool = True, **kwargs: Any) -> None:
        """The defaults are the paper's.

        Args:
            dropout: rate on the attention weights.
            scale: whether to divide the scores by sqrt(d_k).
        """
        super().__init__(**kwargs)
        self.scale = scale
        self.dropout = Dropout(dropout, dtype=self.dtype_policy, name="dropout")
        self.supports_masking = True
        self.built = True

    def build(self, query_shape: Shape, key_shape: Shape, value_shape: Shape) -> None:
        """There are no weights."""

    def compute_output_shape(self, query_shape: Shape, key_shape: Shape, value_shape: Shape) -> Shape:
        return (*query_shape[:-1], value_shape[-1])

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Run `call` on placeholders, because `compute_output_shape` cannot tell if scores are wanted."""
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dropout": self.dropout.rate, "scale": self.scale}


class MultiHeadBase(LayerWithProjections):
    """The arguments, weights, shapes and config of `MultiHeadAttention`, and its later options."""

    _dot_product_class: ClassVar[type[DotProductBase]]

    @takes_options_of(DenseOptions)
    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        scale: bool = True,
        window: int | None = None,
        *,
        num_key_value_heads: int | None = None,
        rotary: bool = False,
        rotary_base: float = ROTARY_BASE,
        output_shape: int | Sequence[int] | None = None,
        activity_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        """The initialisers, regularisers and constraints apply to each of the four projections, as in Keras.

        Args:
            num_heads: h.
            key_dim: d_k, the width of one head's queries and keys.
            value_dim: d_v, the width of one head's values; d_k if not given.
            dropout: rate on the attention weights. The paper has none.
            use_bias: whether the four projections have biases.
            scale: whether to divide the scores by sqrt(d_k).
            window: if given, a query attends only to keys at most this many places before or after it
                (section 4), and time and memory are linear in length.
            num_key_value_heads: if given, groups of heads share their keys and values (Ainslie et al. 2023).
            rotary: whether to rotate queries and keys by their positions (Su et al. 2021).
            rotary_base: the pair of dimensions i turns by position / rotary_base^(2i / d_k).
            output_shape: the shape of each position's output; as wide as the query if not given.
        """
        for name, remedy in _NOT_OFFERED.items():
            if (value := kwargs.pop(name, None)) is not None and value is not False:
                raise UserError(f"Keras's attention takes {name}, but ours does not. {remedy}")
        super().__init__(**kwargs)
        self._projection_regularizer = keras.regularizers.get(activity_regularizer)
        self.num_heads = num_heads
        self.key_dim = key_dim
        self.value_dim = key_dim if value_dim is None else value_dim
        self.use_bias = use_bias
        for name in ("num_heads", "key_dim", "value_dim"):
            check_size(name, getattr(self, name))
        if window is not None:
            check_size("window", window)
        self.window = window
        self.num_key_value_heads = key_value_heads(num_heads, num_key_value_heads)
        check_flag("rotary", rotary)
        if rotary:
            rotation(key_dim)  # raises for an odd width
        check_amount("rotary_base", rotary_base)
        self.rotary, self.rotary_base = rotary, rotary_base
        sizes = output_shape if isinstance(output_shape, Sequence | None) else [output_shape]
        self._output_sizes = tuple(sizes or ())
        for size in self._output_sizes:
            check_size("output_shape", size)
        self.dot_product = self._dot_product_class(
            dropout, scale, dtype=self.dtype_policy, name="dot_product"
        )

    @classmethod
    def from_keras(cls, layer: keras.Layer) -> Self:
        """Convert a built `MultiHeadAttention` or `GroupQueryAttention` of Keras's, with its weights."""
        arguments, weights = _read_keras_attention(layer)
        ours = cls(**{**arguments, "trainable": True})
        ours.build(*((None, None, len(weights[name][0])) for name in ("query", "value", "key")))
        for name, arrays in weights.items():
            getattr(ours, f"{name}_dense").set_weights(arrays)
        ours.trainable = layer.trainable
        return ours

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        def projection(name: str, inputs: int | None, outputs: Any) -> keras.layers.Dense:
            dense = self._dense(name, outputs, use_bias=self.use_bias)
            dense.build((None, inputs))
            return dense

        for shape in (query_shape, value_shape):
            if len(shape) > 3:
                raise UserError(f"{self.name} takes inputs of shape (batch, length, width), not {shape}.")
        heads, groups = self.num_heads, self.num_key_value_heads
        width = math.prod(self._output_sizes) if self._output_sizes else query_shape[-1]
        self.query_dense = projection("query", query_shape[-1], heads * self.key_dim)
        self.key_dense = projection("key", (key_shape or value_shape)[-1], groups * self.key_dim)
        self.value_dense = projection("value", value_shape[-1], groups * self.value_dim)
        self.output_dense = projection("output", heads * self.value_dim, width)

    def _pattern(
        self,
        query: Tensor,
        value: Tensor,
        masks: tuple[Tensor | None, ...],
        causal: bool,
        positions: Positions | None,
        cache: AttentionCache | None,
    ) -> Pattern:
        """Which keys each query may attend to. A cache has its own masks and positions."""
        if cache is not None:
            return cache.pattern(self.window)
        query_mask, value_mask, key_mask, attention_mask = masks
        check_attention_mask(attention_mask, query, value)
        pairs = [over_queries(query_mask), over_keys(value_mask), over_keys(key_mask), attention_mask]
        return choose_pattern(query, value, pairs, causal, self.window, positions)

    def _project(self, projection: keras.Layer, x: Tensor) -> Tensor:
        y = position_wise(projection, x)
        # The projection sees one row a position, so it could not divide its own penalty by the batch size.
        if self._projection_regularizer is not None:
            self.add_loss(self._projection_regularizer(y) / ops.cast(ops.shape(y)[0], y.dtype))
        return y

    def _rotate_if_rotary(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotate(x, positions, self.rotary_base) if self.rotary else x

    def _repeat_if_grouped(self, x: Tensor) -> Tensor:
        """Give each head a copy of its group's keys or values."""
        group_size = self.num_heads // self.num_key_value_heads
        return ops.repeat(x, group_size, axis=1) if group_size > 1 else x

    def _to_output_shape(self, x: Tensor) -> Tensor:
        return ops.reshape(x, (*ops.shape(x)[:2], *self._output_sizes)) if self._output_sizes else x

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], *(self._output_sizes or query_shape[-1:]))

    def compute_output_spec(
        self, query: Tensor, value: Tensor, *args: Any, return_attention_scores: bool = False, **kwargs: Any
    ) -> Any:
        output = keras.KerasTensor(self.compute_output_shape(query.shape, value.shape), self.compute_dtype)
        scores = (query.shape[0], self.num_heads, query.shape[1], value.shape[1])
        return (output, keras.KerasTensor(scores, self.compute_dtype)) if return_attention_scores else output

    def get_config(self) -> dict[str, Any]:
        names = ("num_heads", "key_dim", "value_dim", "use_bias", "window", "num_key_value_heads", "rotary")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            **without_default_base({"rotary_base": self.rotary_base}),
            "dropout": self.dot_product.dropout.rate,
            "scale": self.dot_product.scale,
            "output_shape": list(self._output_sizes) or None,
            "activity_regularizer": keras.saving.serialize_keras_object(self._projection_regularizer),
        }


def walk(value: object, *path: str) -> Iterator[tuple[str, Any]]:
    """Every variable and layer in `value`, under its path of attributes."""
    if isinstance(value, keras.Variable | keras.Layer):
        yield ".".join(path), value
    if isinstance(value, keras.Layer):
        for name, part in sorted(vars(value).items()):
            # A Dense layer keeps its kernel in `_kernel`; Keras's other private attributes are bookkeeping.
            if not name.startswith("_") or isinstance(part, keras.Variable | keras.Layer):
                yield from walk(part, *path, name.lstrip("_"))
    elif isinstance(value, list | tuple | dict):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(part, *path, str(key))


def quantized_layers(layer: keras.Layer) -> dict[str, keras.layers.Dense]:
    parts = walk(layer)
    return {path: one for path, one in parts if isinstance(one, keras.layers.Dense) and one.quantization_mode}


def quantized_projections(layer: keras.Layer) -> dict[str, Any]:
    """The config entry that names the quantised `Dense` layers, which have no config of their own."""
    found = {path: one.dtype_policy.name for path, one in quantized_layers(layer).items()}
    return {"quantized": found} if found else {}


def quantize_projections(layer: keras.Layer, policies: dict[str, str]) -> None:
    """Quantise the layers that `quantized_projections` named, so that their stored weights fit."""
    for path, projection in list(walk(layer)):  # quantising adds attributes, so finish the walk first
        if path in policies:
            projection.dtype_policy = policies[path]


def _read_keras_attention(layer: keras.Layer) -> tuple[dict[str, Any], dict[str, list[np.ndarray]]]:
    """Our constructor's arguments, and each projection's kernel, as a matrix, and its bias if it has one."""
    if type(layer) not in (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention):
        raise UserError(
            f"from_keras takes Keras's MultiHeadAttention or GroupQueryAttention, not {type(layer).__name__}."
        )
    if not layer.built:
        raise UserError(f"{layer.name} has no weights yet. Call it once, and then convert it.")
    config = layer.get_config()
    # Only one of the two classes has public attributes for its projections, so find them by their type.
    parts = (part for part in vars(layer).values() if isinstance(part, keras.layers.EinsumDense))
    projections = {part.name.removeprefix("attention_"): part for part in parts}
    if any(projection.quantization_mode for projection in projections.values()):
        raise UserError(f"{layer.name} is quantised. Convert it first, and then quantise ours.")
    if len(projections["query"].get_config()["output_shape"]) != 3:
        config["attention_axes"] = True  # it was built for inputs with more axes, such as an image's
    elif config.get("attention_axes") is not None:
        config["attention_axes"] = None if tuple(config["attention_axes"]) in ((1,), (-2,)) else True
    shared = "dropout", "use_bias", "output_shape", "attention_axes", "use_gate", "activity_regularizer"
    names = (*shared, "dtype", "trainable", *(field.name for field in dataclasses.fields(DenseOptions)))
    arguments = {name: config[name] for name in names if name in config}
    if "head_dim" in config:
        arguments.update(num_heads=config["num_query_heads"], key_dim=config["head_dim"])
        arguments.update(num_key_value_heads=config["num_key_value_heads"])
    else:
        arguments.update({name: config[name] for name in ("num_heads", "key_dim", "value_dim")})
    if config["sliding_window"]:
        arguments["window"] = config["sliding_window"] - 1  # Keras counts the query's own position

    weights = {}
    for name, projection in projections.items():
        kernel = keras.ops.convert_to_numpy(projection.kernel)
        inputs = int(np.prod(kernel.shape[: 2 if name == "output" else 1]))
        weights[name] = [kernel.reshape(inputs, -1)]
        if config["use_bias"]:
            weights[name].append(keras.ops.convert_to_numpy(projection.bias).ravel())
    return arguments, weights
