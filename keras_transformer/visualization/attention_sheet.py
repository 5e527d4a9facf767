"""Attention as one PNG: for each of the three views, a row for every layer and a map for every head."""

import io
import math
import textwrap
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FaceFlags, FT2Font
from matplotlib.patches import Rectangle
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D
from numpy.typing import ArrayLike

from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference.results import Attention
from keras_transformer.text.labels import code_point
from keras_transformer.visualization.attention_page import PALETTE, TICKS, View, shades, views

MAX_PIXELS = 80_000_000  # many viewers open no larger picture

# Positions are in cells, the squares of one weight each, from the top left. Font sizes are in pixels.
_CELL_PIXELS = 18
_DPI = 72  # at which a point is a pixel
_LABEL_SIZE, _TEXT_SIZE, _TITLE_SIZE = 14, 16, 22
_TITLE_HEIGHT = 4  # cells, for a view's title and caption
_MIN_WIDTH = 50  # cells, for the sentences
_MIN_MAP_WIDTH = 7  # cells, for "Layer 1, head 1"
_DEFAULT_FAMILY = "DejaVu Sans"  # it comes with Matplotlib


class Fonts:
    """Turns `texts`, any part of them, and ASCII into outlines, in the font families that have them.

    Matplotlib takes each character from the first family in a list that has it, shapes the text, and orders
    right-to-left runs. A character that no font has is reported, and drawn as its number.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        needed = {character for text in texts for character in text if not character.isspace()}
        default = font_manager.get_font(font_manager.findfont(_DEFAULT_FAMILY))
        self._coverage = {_DEFAULT_FAMILY: _covered(default, needed)}  # the preferred families first
        if needed - self._coverage[_DEFAULT_FAMILY]:
            self._coverage |= _installed_families(needed)
        self._outlines: dict[tuple[str, int], Path] = {}
        missing = needed.difference(*self._coverage.values())
        self._stand_ins = {ord(each): "" if _is_invisible(each) else code_point(each) for each in missing}
        if visible := sorted(each for each in missing if not _is_invisible(each)):
            examples = " ".join(visible[:8]) + (" ..." if len(visible) > 8 else "")
            warnings.warn(
                f"No font on this machine has {examples}, so the picture shows numbers such as "
                f"{code_point(visible[0])}. Install a font that does "
                "(on Debian and Ubuntu: apt install fonts-noto-core fonts-noto-cjk fonts-symbola), or write "
                "an .html file and open it on a machine that has one.",
                Adapted,
                stacklevel=2,
            )

    def outline(self, text: str, size: int = _LABEL_SIZE) -> Path:
        """One line as a shape, in pixels. It starts at x = 0, and y = 0 is half way up its small letters."""
        if (text, size) not in self._outlines:
            drawable, families = self._choose(text)
            drawable = drawable.replace("$", r"\$")  # or two of them would enclose mathematics
            self._outlines[text, size] = TextPath((0, -0.3 * size), drawable, size, FontProperties(families))
        return self._outlines[text, size]

    def _choose(self, text: str) -> tuple[str, list[str]]:
        """`text` as it can be drawn, and the families to draw it in."""
        text = "".join(" " if each.isspace() else each for each in text).translate(self._stand_ins)
        # Letters join only within one font, so the family that has most of them goes first.
        letters = {each for each in text if unicodedata.category(each)[0] in "LM"}
        ranked = sorted(self._coverage, key=lambda family: -len(letters & self._coverage[family]))
        families, uncovered = [], set(text)
        for family in ranked:
            if uncovered & self._coverage[family]:
                families.append(family)
                uncovered -= self._coverage[family]
        return text, [*families, _DEFAULT_FAMILY]


def attention_sheet(found: Attention) -> bytes:
    with matplotlib.style.context("default"):  # a user's own settings could turn on TeX, or crop the picture
        picture = io.BytesIO()
        _figure(found).savefig(picture, format="png")
    return picture.getvalue()


def _figure(found: Attention) -> Figure:
    """One Axes holds everything, in cells, so that a cell has the same size in every map."""
    fonts = Fonts([found.text, found.translation, *found.source, *found.target])
    grids = [_Grid(view, fonts) for view in views(found)]
    width = max(_MIN_WIDTH, *(grid.width for grid in grids))
    characters = width * _CELL_PIXELS // _TEXT_SIZE  # of the widest kind, such as Chinese
    lines = [line for text in (found.text, found.translation) for line in textwrap.wrap(text, characters)]
    y = 2 * len(lines) + 3  # below the sentences and the colour scale
    height = y + sum(grid.height for grid in grids)
    if (pixels := width * height * _CELL_PIXELS**2) > MAX_PIXELS:
        raise UserError(
            f"A PNG of all heads would have {pixels // 10**6:,} million pixels, and the limit is "
            f"{MAX_PIXELS // 10**6} million. Write an .html file, or give a shorter sentence."
        )

    figure = Figure(figsize=np.array([width + 2, height + 2]) * _CELL_PIXELS / _DPI, dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1, width + 1), ylim=(height + 1, -1))  # a margin of one cell
    axes.set_axis_off()
    _write(axes, [fonts.outline(line, _TEXT_SIZE) for line in lines], 0, 2 * np.arange(len(lines)) + 0.5)
    _draw_scale(axes, fonts, 2 * len(lines))
    for grid in grids:
        grid.draw(axes, y)
        y += grid.height
    return figure


class _Grid:
    """The maps of one view, under its title. Each layer has the rows' labels, and each map the columns'."""

    def __init__(self, view: View, fonts: Fonts) -> None:
        self._view, self._fonts = view, fonts
        layers, heads, rows, columns = view.weights.shape
        self._row_labels = [list(map(fonts.outline, [name, *labels])) for name, labels in view.rows.items()]
        self._column_labels = list(map(fonts.outline, view.columns))
        self._header_height = 2 + _cells(self._column_labels)  # a map's name, and its upright column labels
        self._head_width = max(columns, _MIN_MAP_WIDTH) + 1
        self._layer_height = self._header_height + rows + 1
        self.width = sum(_cells(labels) + 1 for labels in self._row_labels) + heads * self._head_width
        self.height = _TITLE_HEIGHT + layers * self._layer_height

    def draw(self, axes: Axes, top: int) -> None:
        view, outline = self._view, self._fonts.outline
        rows, columns = view.weights.shape[2:]
        titles = [outline(view.title, _TITLE_SIZE), outline(view.caption, _TEXT_SIZE)]
        _write(axes, titles, 0, top + np.array([1, 2.75]))
        for layer, heads in enumerate(view.weights):
            x, y = 0, top + _TITLE_HEIGHT + layer * self._layer_height + self._header_height
            for labels in self._row_labels:  # each list starts with its heading, one cell above the maps
                x += _cells(labels) + 1
                _write(axes, labels, x - 0.5, y + np.arange(rows + 1) - 0.5, align=1)
            for head, weights in enumerate(heads):
                name = outline(f"Layer {layer + 1}, head {head + 1}")
                _write(axes, [name], x, y - self._header_height + 0.5)
                _write(axes, self._column_labels, x + np.arange(columns) + 0.5, y - 0.5, rotation=90)
                axes.pcolormesh(x + np.arange(columns + 1), y + np.arange(rows + 1), PALETTE[shades(weights)])
                axes.add_artist(Rectangle((x, y), columns, rows, fill=False, edgecolor="#bbbbbb"))
                x += self._head_width


def _draw_scale(axes: Axes, fonts: Fonts, y: int) -> None:
    width = 14
    axes.imshow(PALETTE[None], extent=(0, width, y + 1, y), aspect="auto")
    labels = [fonts.outline(str(tick)) for tick in TICKS]
    _write(axes, labels, shades(np.array(TICKS)) / 255 * width, y + 1.75, align=0.5)


def _write(
    axes: Axes, outlines: Sequence[Path], x: ArrayLike, y: ArrayLike, align: float = 0, rotation: int = 0
) -> None:
    """Draw each outline at its (x, y): its start if `align` is 0, and its end if that is 1.

    A sheet has thousands of labels, and a `Text` for each would be several times slower.
    """
    paths = [each.transformed(Affine2D().translate(-align * _width(each), 0)) for each in outlines]
    collection = PathCollection(
        paths,
        offsets=np.column_stack(np.broadcast_arrays(x, y)),
        offset_transform=axes.transData,
        transform=Affine2D().rotate_deg(rotation),
        facecolors="black",
        snap=False,
    )
    axes.add_collection(collection, autolim=False)


def _width(outline: Path) -> float:
    return outline.vertices[:, 0].max(initial=0)


def _cells(outlines: Sequence[Path]) -> int:
    """The width of the widest."""
    return math.ceil(max(map(_width, outlines)) / _CELL_PIXELS)


def _installed_families(needed: set[str]) -> dict[str, set[str]]:
    """What each of the machine's font families has of `needed`, if anything. Sans-serif ones come first."""
    manager, installed = font_manager.fontManager, set(font_manager.findSystemFonts())
    # Matplotlib caches its list of fonts, and would miss one that the user has just installed.
    for path in installed - {entry.fname for entry in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # a damaged file, or a font of bitmaps
            manager.addfont(path)
    coverage = {}
    for entry in sorted(manager.ttflist, key=lambda entry: ("Sans" not in entry.name, entry.name)):
        regular = (entry.style, entry.weight, entry.stretch) == ("normal", 400, "normal")
        only_boxes = "lastresort" in entry.name.replace(" ", "").lower()
        if entry.fname in installed and regular and not only_boxes and entry.name != _DEFAULT_FAMILY:
            font = FT2Font(entry.fname, face_index=entry.index)
            if FaceFlags.COLOR not in font.face_flags and (covered := _covered(font, needed)):
                coverage[entry.name] = covered
    return coverage


def _covered(font: FT2Font, characters: set[str]) -> set[str]:
    return {character for character in characters if font.get_char_index(ord(character))}


def _is_invisible(character: str) -> bool:
    return unicodedata.category(character) == "Cf" or "VARIATION SELECTOR" in unicodedata.name(character, "")
