"""What the attention page and the attention sheet both show: the three attentions, in one colour scale."""

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps

from keras_transformer.inference.results import Attention

PALETTE = colormaps["Blues"](np.arange(256), bytes=True)[:, :3]
TICKS = (0, 0.05, 0.25, 0.5, 1)


class View(NamedTuple):
    title: str
    caption: str
    rows: dict[str, tuple[str, ...]]  # the pieces that name the rows, under what a row does with them
    columns: tuple[str, ...]
    weights: np.ndarray  # [layers, H, rows, columns]


def views(found: Attention) -> list[View]:
    steps = {"reads": found.decoder_input, "predicts": found.target}
    return [
        View(
            "Encoder self-attention",
            "Each row is a piece of the source. It attends to the source, in the columns.",
            {"reads": found.source},
            found.source,
            found.encoder,
        ),
        View(
            "Decoder self-attention",
            "Each row is a step of the decoder. It attends to what has been read so far, in the columns.",
            steps,
            found.decoder_input,
            found.decoder,
        ),
        View(
            "Encoder-decoder attention",
            "Each row is a step of the decoder. It attends to the source, in the columns.",
            steps,
            found.source,
            found.cross,
        ),
    ]


def shades(weights: np.ndarray) -> np.ndarray:
    """Rows of `PALETTE`. By the square root, or small weights would vanish beside one large one."""
    return np.rint(255 * np.sqrt(np.nan_to_num(weights).clip(0, 1))).astype("uint8")
