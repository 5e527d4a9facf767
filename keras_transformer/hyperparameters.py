"""The sizes and options of the layers. They need no Keras, so that any engine can read them."""

import dataclasses
from typing import Any

import numpy as np

from keras_transformer.checks import check_amount, check_choice, check_flag, check_rate, check_size
from keras_transformer.errors import UserError

EXTRA_LENGTH = 50  # section 6.1: the output is at most the input's length + 50
ROTARY_BASE = 10000.0  # Su et al. 2021 keep the base of the paper's sinusoids

POSITION_KINDS = ("sinusoidal", "learned", "sines_then_cosines", "fairseq")
NORMS = ("post", "pre", "absent")
# Every name that Keras has, but for "threshold", which needs arguments.
ACTIVATIONS = (
    *("relu", "gelu", "swish", "silu", "celu", "elu", "exponential", "glu", "hard_shrink", "hard_sigmoid"),
    *("hard_silu", "hard_swish", "hard_tanh", "leaky_relu", "linear", "log_sigmoid", "log_softmax", "mish"),
    *("relu6", "selu", "sigmoid", "soft_shrink", "softmax", "softplus", "softsign", "sparse_plus"),
    *("sparse_sigmoid", "sparsemax", "squareplus", "tanh", "tanh_shrink"),
)
GELU_TANH = "gelu_tanh"  # GELU's approximation by tanh, as in T5 1.1. Keras has no name for it


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """The checked arguments of a `TransformerBlock`, which explains them. A model's config has more."""

    d_model: int | None = None
    d_ff: int = 2048
    num_heads: int = 8
    d_k: int | None = None
    d_v: int | None = None
    dropout: float = 0.1
    norm: str = "post"
    norm_epsilon: float = 1e-6
    rms_norm: bool = False
    activation: str = "relu"
    use_bias: bool = True
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    window: int | None = None
    num_key_value_heads: int | None = None
    gated: bool = False
    rotary_base: float = ROTARY_BASE

    def __post_init__(self) -> None:
        for name in ("d_ff", "num_heads"):
            check_size(name, getattr(self, name))
        for name in ("d_model", "d_k", "d_v", "window"):
            if getattr(self, name) is not None:
                check_size(name, getattr(self, name))
        for name in ("dropout", "attention_dropout", "activation_dropout", "norm_epsilon"):
            check_rate(name, getattr(self, name))
        for name in ("rms_norm", "use_bias", "gated"):
            check_flag(name, getattr(self, name))
        check_amount("rotary_base", self.rotary_base)
        check_choice("norm", self.norm, NORMS)
        check_choice("activation", self.activation, (*ACTIVATIONS, GELU_TANH))
        key_value_heads(self.num_heads, self.num_key_value_heads)
        inner_width(self.d_ff, self.activation)
        if self.d_model is not None:
            self.head_widths(self.d_model)

    def head_widths(self, d_model: int) -> tuple[int, int]:
        """d_k and d_v."""
        share, left_over = divmod(d_model, self.num_heads)
        if left_over and None in (self.d_k, self.d_v):
            raise UserError(
                f"d_model {d_model} is not a multiple of num_heads {self.num_heads}. "
                "Change one of them, or give d_k and d_v."
            )
        return self.d_k or share, self.d_v or share

    def layer_options(self) -> dict[str, Any]:
        """The fields of this class, without those that a model's config adds."""
        names = (field.name for field in dataclasses.fields(LayerOptions))
        return without_default_base({name: getattr(self, name) for name in names})


def without_default_base(settings: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases, and subclasses written for them, refuse `rotary_base`, so its default is left out."""
    return {name: value for name, value in settings.items() if name != "rotary_base" or value != ROTARY_BASE}


def key_value_heads(num_heads: int, num_key_value_heads: int | None) -> int:
    """How many heads of keys and values there are. Each serves an equal group of the query heads."""
    if num_key_value_heads is None:
        return num_heads
    check_size("num_key_value_heads", num_key_value_heads)
    if num_heads % num_key_value_heads:
        raise UserError(
            f"num_key_value_heads is {num_key_value_heads}; it must divide num_heads, {num_heads}."
        )
    return num_key_value_heads


def inner_width(d_ff: int, activation: str) -> int:
    """The width of the feed-forward network's activations. "glu" gates one half of d_ff by the other."""
    if activation == "glu" and d_ff % 2:
        raise UserError(f"d_ff is {d_ff}; with the activation glu it must be even.")
    return d_ff // 2 if activation == "glu" else d_ff


def rotation(d_k: int, base: float = ROTARY_BASE) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each dimension under rotary positions: its rate, the index of its partner, and that one's sign."""
    if d_k % 2:
        raise UserError(f"Rotary positions turn pairs of dimensions, so a head's keys cannot be {d_k} wide.")
    dimensions = np.arange(d_k, dtype="int32")
    rates = float(base) ** (-2 * (dimensions // 2) / d_k)
    return rates.astype("float32"), dimensions ^ 1, np.where(dimensions % 2, 1, -1).astype("float32")


def sinusoids_of(kind: str, d_model: int) -> tuple[np.ndarray, np.ndarray, int]:
    """For that kind of positions: each dimension's rate, whether it is a sine, and the first position."""
    if kind != "fairseq":  # section 3.5 has the rates 1 / 10000^(2i / d_model)
        dimensions = np.arange(d_model) if kind == "sinusoidal" else np.r_[0:d_model:2, 1:d_model:2]
        return (10000.0 ** (-2 * (dimensions // 2) / d_model)).astype("float32"), dimensions % 2 == 0, 0
    half = d_model // 2
    if d_model % 2 or half < 2:
        raise UserError(f"d_model is {d_model}; with fairseq's positions it must be even, and at least 4.")
    rates = 10000.0 ** (-np.arange(half) / (half - 1))
    return np.tile(rates, 2).astype("float32"), np.arange(d_model) < half, 2


def sinusoid_table(kind: str, d_model: int, length: int) -> np.ndarray:
    """The encodings `[length, D]` of the first positions."""
    rates, is_sine, first = sinusoids_of(kind, d_model)
    angles = np.arange(first, first + length, dtype="float32")[:, None] * rates
    return np.where(is_sine, np.sin(angles), np.cos(angles))


def check_buckets(buckets: int, max_distance: int) -> None:
    check_size("relative_buckets", buckets, smallest=4)
    check_size("max_distance", max_distance, smallest=buckets // 2 + 1)


def distance_buckets(count: int, max_distance: int, causal: bool) -> np.ndarray:
    """T5's bucket for each offset of a key from its query, from -max_distance to max_distance.

    Half of a direction's buckets hold one distance each. The rest widen logarithmically.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    count = count if causal else count // 2
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    exact = count // 2
    share = np.log(np.maximum(distances, exact) / exact) / np.log(max_distance / exact)
    far = exact + (share * (count - exact) + 1e-6).astype(int)  # rounding must not move an exact boundary
    buckets = np.where(distances < exact, distances, np.minimum(far, count - 1))
    return (buckets if causal else buckets + count * (offsets > 0)).astype("int32")
