"""The three attentions of a sentence as labelled views in one colour scale, and as an HTML page."""

import base64
import json
import unicodedata
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps

from keras_transformer.inference.results import Attention
from keras_transformer.text.labels import END, START
from keras_transformer.text.tokenizer import SPACE_MARK

PALETTE = colormaps["Blues"](np.arange(256), bytes=True)[:, :3]
TICKS = (0, 0.05, 0.25, 0.5, 1)


class View(NamedTuple):
    """One of the three attentions, with its labels."""

    title: str
    caption: str
    rows: dict[str, tuple[str, ...]]  # the rows' labels, under the headings "reads" and "predicts"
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


def legend(found: Attention) -> list[tuple[str, str]]:
    """The labels that are not the user's text, each with what it is."""
    entries = []
    sides = (
        (found.source, found.text, "The model's prefix", "before your text to tell the model its task"),
        (
            found.target,
            found.translation,
            "A language's tag",
            "first to tell the model which language to write",
        ),
    )
    for pieces, text, name, purpose in sides:
        added = _before(text, pieces[:-1])
        if added:
            entries.append(("".join(added), f"{name}. It is put {purpose}."))
        elif added is None:
            entries.append(("…", f"{name}, if it has one, is put {purpose}."))
    return [
        *entries,
        (START, "The start mark, which the decoder reads before it has written anything."),
        (END, "The end mark. It closes the source, and the decoder writes it to finish the translation."),
        (SPACE_MARK, "A space. A piece without one continues the word before it."),
    ]


def _before(text: str, pieces: tuple[str, ...]) -> tuple[str, ...] | None:
    """The pieces before those that spell `text`. None if none do, as when the tokenizer has changed it."""

    def squeezed(spelled: str) -> str:
        return "".join(unicodedata.normalize("NFKC", spelled).replace(SPACE_MARK, " ").casefold().split())

    starts = (
        start for start in range(len(pieces) + 1) if squeezed("".join(pieces[start:])) == squeezed(text)
    )
    return next((pieces[:start] for start in starts), None)


def shades(weights: np.ndarray) -> np.ndarray:
    """Each weight's row of `PALETTE`. The square root keeps small weights visible beside a large one."""
    return np.rint(255 * np.sqrt(np.nan_to_num(weights).clip(0, 1))).astype("uint8")


def attention_page(found: Attention) -> bytes:
    """One HTML file, which loads nothing else."""
    data = {
        "text": found.text,
        "translation": found.translation,
        "legend": legend(found),
        "palette": PALETTE.tolist(),
        "shades": shades(np.arange(1001) / 1000).tolist(),  # of each weight in thousandths
        "ticks": TICKS,
        "views": [
            {**view._asdict(), "shape": view.weights.shape, "weights": _thousandths(view.weights)}
            for view in views(found)
        ],
    }
    page, script = (
        (files(__package__) / f"attention_page.{kind}").read_text(encoding="utf-8") for kind in ("html", "js")
    )
    # With no "<" in the data, no text can end its <script>.
    embedded = json.dumps(data, ensure_ascii=False).replace("<", "\\u003c")
    return page.replace("{{script}}", script).replace("{{data}}", embedded).encode()


def _thousandths(weights: np.ndarray) -> str:
    """As 16-bit integers in base64. A user's own attention class may give weights outside [0, 1]."""
    rounded = np.rint(1000 * np.nan_to_num(weights).clip(-32, 32))
    return base64.b64encode(rounded.astype("<i2").tobytes()).decode()
