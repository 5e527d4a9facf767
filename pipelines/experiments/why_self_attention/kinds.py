"""The four rows of the paper's Table 1. Each maps `[B, n, d]` to the same, and looks only backwards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REACH = 8  # how far back one restricted attention or one convolution sees
HEADS = 4


@dataclass(frozen=True)
class Kind:
    complexity: str  # as the paper gives it
    sequential: str  # its sequential operations


KINDS = {
    "Self-attention": Kind("n² d", "1"),
    "Restricted self-attention": Kind("r n d", "1"),
    "Recurrent": Kind("n d²", "n"),
    "Convolution": Kind("k n d²", "1"),
}
# A local layer needs more layers for a longer path. This one gets as many, with a path of 1.
CONTROL = "Self-attention, as deep as restricted"


def layer(kind: str, width: int) -> Callable[[Any], Any]:
    import keras  # here, so that redrawing needs no framework

    from keras_transformer.layers import MultiHeadAttention

    if kind == "Recurrent":
        return keras.layers.LSTM(width, return_sequences=True)
    if kind == "Convolution":
        return keras.layers.Conv1D(width, REACH + 1, padding="causal", activation="relu")
    window = REACH if kind == "Restricted self-attention" else None
    attention = MultiHeadAttention(HEADS, width // HEADS, window=window)
    return lambda x: attention(x, x, use_causal_mask=True)


def depth(kind: str, distance: int) -> int:
    """The fewest layers that connect two positions so far apart; for the control, a local layer's."""
    return 1 if kind in ("Self-attention", "Recurrent") else -(-distance // REACH)


def path_length(kind: str, distance: int) -> int:
    return {"Recurrent": distance, CONTROL: 1}.get(kind, depth(kind, distance))
