"""A sentence's three attentions, labelled and in one colour scale: as an HTML page, or as one PNG."""

import base64
import io
import json
import math
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ft2font import FaceFlags, FT2Font
from matplotlib.offsetbox import HPacker, OffsetImage, PaddedBox, VPacker

from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference.results import Attention
from keras_transformer.text.bpe import SPACE_MARK
from keras_transformer.text.tokenizer import END, START, code_point

PALETTE = colormaps["Blues"](np.arange(256), bytes=True)[:, :3]
TICKS = (0, 0.05, 0.25, 0.5, 1)
MAX_PIXELS = 80_000_000  # many viewers open no larger picture

_DPI = 72  # at which a point is a pixel, so all sizes here are in pixels
_CELL, _GAP, _FONT_SIZE = 18, 16, 14  # a cell is the square of one weight
_MARGIN = 3  # accents may reach this far beyond a text's lines. Maps get the same margin, to line up
_SCALE_WIDTH, _SCALE_HEIGHT = 256, 60  # the room for the colour scale, at the top
_DEFAULT_FAMILY = "DejaVu Sans"  # it comes with Matplotlib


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


class Fonts:
    """The font families that `texts` need. A character that none has is reported, and drawn as its number.

    Matplotlib takes each character from the first family that has it, shapes the text, and orders
    right-to-left runs.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        default = font_manager.get_font(font_manager.findfont(_DEFAULT_FAMILY))
        missing = _lacking(default, {each for text in texts for each in text if not each.isspace()})
        # The default goes last. It has only a part of some scripts, and letters join only within one font.
        self._families = [_DEFAULT_FAMILY]
        for entry in _installed_fonts() if missing else []:
            font = FT2Font(entry.fname, face_index=entry.index)
            if FaceFlags.COLOR not in font.face_flags and (left := _lacking(font, missing)) != missing:
                self._families.insert(-1, entry.name)
                missing = left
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

    def draw(self, *lines: str, size: int = _FONT_SIZE, align: str = "left") -> np.ndarray:
        """Lines of text as RGBA pixels. At the default size each takes one cell, to line up with a map."""
        figure, ruler, line_height = Figure(dpi=_DPI), RendererAgg(1, 1, _DPI), size * _CELL // _FONT_SIZE
        style: dict = {
            "size": size,
            "ha": align,
            "family": self._families,
            "parse_math": False,
            "transform": None,
        }
        # One `Text` for each line, because Matplotlib's own line spacing depends on the font.
        texts = [
            figure.text(0, 0, " ".join(line.split()).translate(self._stand_ins), **style) for line in lines
        ]
        width = math.ceil(max((text.get_window_extent(ruler).width for text in texts), default=0))
        canvas = RendererAgg(width + 2 * _MARGIN, line_height * len(lines) + 2 * _MARGIN, _DPI)
        for row, text in enumerate(reversed(texts)):
            text.set_x(_MARGIN + (width if align == "right" else 0))
            text.set_y(_MARGIN + (row + 0.25) * line_height)  # the baseline
            text.draw(canvas)
        return np.array(canvas.buffer_rgba())


def attention_sheet(found: Attention) -> bytes:
    """One PNG. Each of the three views has a row for every layer, and a map for every head."""
    with matplotlib.style.context("default"):  # a user's own settings could turn on TeX, or crop the picture
        picture = io.BytesIO()
        _figure(found).savefig(picture, format="png")
    return picture.getvalue()


def _figure(found: Attention) -> Figure:
    """Matplotlib packs the parts as boxes, and the figure then takes their size."""
    fonts = Fonts([found.text, found.translation, *found.source, *found.target])
    draw = cache(fonts.draw)  # text is slow to draw, and every map repeats its labels
    sentences = [line for text in (found.text, found.translation) for line in textwrap.wrap(text, 100)]
    parts: list[Artist] = [OffsetImage(draw(*sentences, size=16))]
    for view in views(found):
        parts += [OffsetImage(draw(view.title, size=22)), OffsetImage(draw(view.caption, size=16))]
        parts += _layers(view, draw)
    sheet, figure = VPacker(pad=_GAP, sep=_GAP, align="left", children=parts), Figure(dpi=_DPI)
    sheet.set_figure(figure)
    extent = sheet.get_bbox(RendererAgg(1, 1, _DPI))
    width, height = extent.width, extent.height + _SCALE_HEIGHT
    if width * height > MAX_PIXELS:
        raise UserError(
            f"A PNG of all heads would have {width * height // 10**6:,.0f} million pixels, and the limit is "
            f"{MAX_PIXELS // 10**6} million. Write an .html file, or give a shorter sentence."
        )
    sheet.set_offset((-extent.x0, -extent.y0))
    figure.add_artist(sheet)
    figure.set_size_inches(width / _DPI, height / _DPI)
    place = (_GAP / width, 1 - (_GAP + _CELL) / height, _SCALE_WIDTH / width, _CELL / height)
    scale = ScalarMappable(PowerNorm(0.5, 0, 1), "Blues")  # the same colours as `PALETTE[shades(...)]`
    figure.colorbar(scale, figure.add_axes(place), orientation="horizontal", ticks=TICKS, format="%g")
    return figure


def _layers(view: View, draw: Callable[..., np.ndarray]) -> Iterator[Artist]:
    """For each layer, the rows' labels under their headings, then each head's map under its columns'."""
    for layer, heads in enumerate(view.weights, 1):
        boxes: list[Artist] = [
            OffsetImage(draw(name, *rows, align="right")) for name, rows in view.rows.items()
        ]
        for head, weights in enumerate(heads, 1):
            name, columns = draw(f"Layer {layer}, head {head}"), np.rot90(draw(*view.columns))
            cells = OffsetImage(PALETTE[shades(weights)], zoom=_CELL, interpolation="nearest")
            framed = PaddedBox(
                cells, pad=1, draw_frame=True, patch_attrs={"color": "#bbbbbb", "linewidth": 0}
            )
            parts: list[Artist] = [
                OffsetImage(name),
                OffsetImage(columns),
                PaddedBox(framed, pad=_MARGIN - 1),
            ]
            boxes.append(VPacker(align="left", children=parts))
        yield HPacker(sep=_GAP, align="bottom", children=boxes)


def _installed_fonts() -> list[font_manager.FontEntry]:
    """The regular face of each of the machine's families: Noto Sans first, then other sans-serif ones."""
    manager, installed = font_manager.fontManager, set(font_manager.findSystemFonts())
    # Matplotlib caches its list of fonts, and would miss one that the user has just installed.
    for path in installed - {entry.fname for entry in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # a damaged file, or a font of bitmaps
            manager.addfont(path)
    usable = [
        entry
        for entry in manager.ttflist
        if entry.fname in installed
        and (entry.style, entry.weight, entry.stretch) == ("normal", 400, "normal")
        and "lastresort" not in entry.name.replace(" ", "").lower()  # its glyphs are only boxes
    ]
    return sorted(usable, key=lambda each: ("Noto Sans" not in each.name, "Sans" not in each.name, each.name))


def _lacking(font: FT2Font, characters: set[str]) -> set[str]:
    return {character for character in characters if not font.get_char_index(ord(character))}


def _is_invisible(character: str) -> bool:
    return unicodedata.category(character) == "Cf" or "VARIATION SELECTOR" in unicodedata.name(character, "")
