"""Attention as one PNG: for each of the three, a row for every layer and a labelled map for every head."""

import io
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from keras_transformer.errors import UserError
from keras_transformer.inference.results import Attention
from keras_transformer.visualization.attention_views import PALETTE, TICKS, View, shades, views
from keras_transformer.visualization.lettering import Lettering

MAX_PIXELS = 80_000_000  # many viewers open no larger picture
_CELL, _LABEL, _TEXT, _TITLE, _GAP = 18, 14, 16, 22, 20  # pixels
_LEAST_WIDTH = 900  # for the sentences


def attention_sheet(found: Attention) -> bytes:
    lettering = Lettering([found.text, found.translation, *found.source, *found.target])
    sections = [_Section(view, lettering) for view in views(found)]
    width = max(_LEAST_WIDTH, *(section.width for section in sections))
    if (pixels := width * sum(section.height for section in sections)) > MAX_PIXELS:
        raise UserError(
            f"A PNG of all heads would have {pixels // 10**6:,} million pixels, and the limit is "
            f"{MAX_PIXELS // 10**6} million. Write an .html file, or give a shorter sentence."
        )
    sentences = [
        _words(lettering, line, _TEXT)
        for text in (found.text, found.translation)
        for line in textwrap.wrap(text, width // _TEXT)
    ]
    parts = [_stacked([*sentences, _scale(lettering)]), *(section.draw() for section in sections)]
    picture = io.BytesIO()
    ImageOps.expand(_stacked(parts, _GAP), _GAP, "white").save(picture, "png")
    return picture.getvalue()


class _Section:
    """One of the three attentions. All its maps have the same labels, which are drawn once."""

    def __init__(self, view: View, lettering: Lettering) -> None:
        self._view, self._lettering = view, lettering
        self._rows = [_strip(lettering, [role, *pieces], "right") for role, pieces in view.rows.items()]
        self._columns = _strip(lettering, view.columns, "left").rotate(90, expand=True)
        layers, heads, rows, columns = view.weights.shape
        self._left, self._top = sum(strip.width for strip in self._rows), 2 * _LABEL + self._columns.height
        self._across = max(columns * _CELL, 9 * _LABEL) + _GAP  # room for "Layer 1, head 1"
        self._down = self._top + rows * _CELL + _GAP
        self.width, self.height = self._left + heads * self._across, layers * self._down

    def draw(self) -> Image.Image:
        sheet = Image.new("RGB", (self.width, self.height), "white")
        for layer, heads in enumerate(self._view.weights):
            x, y = 0, layer * self._down
            for strip in self._rows:  # each starts with its heading, one cell above the maps
                sheet.paste(strip, (x, y + self._top - strip.height + len(heads[0]) * _CELL + _CELL // 2))
                x += strip.width
            for head, weights in enumerate(heads):
                x = self._left + head * self._across
                sheet.paste(self._columns, (x - _CELL // 2, y + 2 * _LABEL))
                sheet.paste(_words(self._lettering, f"Layer {layer + 1}, head {head + 1}", _LABEL), (x, y))
                sheet.paste(_map(shades(weights)), (x, y + self._top))
        title, caption = self._view.title, self._view.caption
        return _stacked(
            [_words(self._lettering, title, _TITLE), _words(self._lettering, caption, _TEXT), sheet]
        )


def _map(shaded: np.ndarray) -> Image.Image:
    pixels = PALETTE[shaded].repeat(_CELL, axis=0).repeat(_CELL, axis=1)
    pixels[[0, -1]] = pixels[:, [0, -1]] = 187  # a grey frame
    return Image.fromarray(pixels)


def _strip(lettering: Lettering, labels: Sequence[str], side: str) -> Image.Image:
    """The labels one under another, a cell apart, with half a cell to spare at either end."""
    lines, margin = [lettering.line(label, _LABEL) for label in labels], _CELL // 2
    width = max(line.width for line in lines) + 2 * margin
    strip = Image.new("RGB", (width, (len(lines) + 1) * _CELL), "white")
    for index, line in enumerate(lines):
        x = margin if side == "left" else width - margin - line.width
        strip.paste("black", (x, (index + 1) * _CELL - line.height // 2), line)
    return strip


def _scale(lettering: Lettering) -> Image.Image:
    scale = Image.new("RGB", (len(PALETTE) + _GAP, _CELL + 2 * _LABEL), "white")
    scale.paste(Image.fromarray(np.tile(PALETTE, (_CELL, 1, 1))), (_GAP // 2, 0))
    for tick, x in zip(TICKS, shades(np.array(TICKS)).tolist(), strict=True):
        label = _words(lettering, str(tick), _LABEL)
        scale.paste(label, (_GAP // 2 + x - label.width // 2, _CELL))
    return scale


def _words(lettering: Lettering, text: str, size: int) -> Image.Image:
    return ImageOps.invert(lettering.line(text, size))


def _stacked(parts: Sequence[Image.Image], gap: int = 0) -> Image.Image:
    size = max(part.width for part in parts), sum(part.height + gap for part in parts) - gap
    whole, y = Image.new("RGB", size, "white"), 0
    for part in parts:
        whole.paste(part, (0, y))
        y += part.height + gap
    return whole
