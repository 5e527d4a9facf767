"""The four rows of the paper's Table 1. Each maps `[B, n, d]` to the same, and looks only backwards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REACH = 8  # how far back one restricted attention or one convolution sees
HEADS = 4


@dataclass(frozen=True)
class Kind:
    complexity: str  # as the paper gives it
    exponents: dict[str, int]  # of that
    sequential: int  # the exponent of n in its sequential operations
    local: bool = False


KINDS = {
    "Self-attention": Kind("n² d", {"length": 2, "width": 1}, 0),
    "Restricted self-attention": Kind("r n d", {"length": 1, "width": 1}, 0, local=True),
    "Recurrent": Kind("n d²", {"length": 1, "width": 2}, 1),
    "Convolution": Kind("k n d²", {"length": 1, "width": 2}, 0, local=True),
}


def layer(kind: str, width: int) -> Callable[[Any], Any]:
    import keras  # here, so that redrawing needs no framework

    from keras_transformer.layers import MultiHeadAttention

    if kind == "Recurrent":
        return keras.layers.LSTM(width, return_sequences=True)
    if kind == "Convolution":
        return keras.layers.Conv1D(width, REACH + 1, padding="causal", activation="relu")
    attention = MultiHeadAttention(HEADS, width // HEADS, window=REACH if KINDS[kind].local else None)
    return lambda x: attention(x, x, use_causal_mask=True)


def depth(kind: str, distance: int) -> int:
    """The fewest layers that connect two positions so far apart."""
    return -(-distance // REACH) if KINDS[kind].local else 1


def path_length(kind: str, distance: int) -> int:
    return distance if kind == "Recurrent" else depth(kind, distance)
