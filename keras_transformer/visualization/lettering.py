"""Text as pixels, in whichever of the machine's fonts have its characters.

Matplotlib shapes the text and orders right-to-left runs. Its list of fonts is not used: that is cached, and
would miss one that the user has just installed.
"""

import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FaceFlags, FT2Font
from PIL import Image

from keras_transformer.errors import Adapted
from keras_transformer.text.labels import code_point

_BUNDLED = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


class Lettering:
    """Draws `texts`, any part of them, and ASCII. A character that no font has is drawn as its number."""

    def __init__(self, texts: Iterable[str]) -> None:
        wanted = {one for text in texts for one in text if _needs_glyph(one)}
        wanted |= set(map(chr, range(0x20, 0x7F)))
        self._fonts = {_BUNDLED: _covered(FT2Font(_BUNDLED), wanted)}  # the best first
        if wanted - self._fonts[_BUNDLED]:
            self._fonts |= _installed(wanted)
        missing = sorted(wanted.difference(*self._fonts.values()))
        self._stand_ins = {ord(one): code_point(one) for one in missing}
        if missing:
            warnings.warn(
                f"No font on this machine has {' '.join(missing[:8])}{' ...' * (len(missing) > 8)}, so the "
                f"picture shows numbers such as {code_point(missing[0])}. Install a font that does "
                "(on Debian and Ubuntu: apt install fonts-noto-core fonts-noto-cjk fonts-symbola), or write "
                "an .html file and open it on a machine that has one.",
                Adapted,
                stacklevel=2,
            )

    def line(self, text: str, size: int) -> Image.Image:
        """The ink of one line, `size` pixels to the em. It is 2 em high, so that no accent is cut off."""
        text = "".join(" " if one.isspace() else one for one in text).translate(self._stand_ins)
        font = font_manager.get_font(self._fonts_for(text))
        font.set_size(size, 72)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # only invisible characters can be
            font.set_text(text)
        font.draw_glyphs_to_bitmap()
        ink = Image.fromarray(font.get_image())
        line = Image.new("L", (ink.width, 2 * size))
        line.paste(ink, (0, round(1.4 * size + font.get_descent() / 64) - ink.height))
        return line

    def _fonts_for(self, text: str) -> list[str]:
        """As few as can write the letters, since letters join only within one font; then the rest."""
        chosen: list[str] = []
        for left in ({one for one in text if unicodedata.category(one)[0] in "LM"}, set(text)):
            left = left.difference(*(self._fonts[path] for path in chosen))
            while (
                left & self._fonts[best := max(self._fonts, key=lambda path: len(left & self._fonts[path]))]
            ):
                chosen.append(best)
                left -= self._fonts[best]
        return chosen or [_BUNDLED]


def _needs_glyph(character: str) -> bool:
    selector = "VARIATION SELECTOR" in unicodedata.name(character, "")
    return not (character.isspace() or unicodedata.category(character) == "Cf" or selector)


def _covered(font: FT2Font, wanted: set[str]) -> set[str]:
    return {one for one in wanted if font.get_char_index(ord(one))}


def _installed(wanted: set[str]) -> dict[str, set[str]]:
    """What each of the machine's fonts has of `wanted`: upright sans-serif ones first, then the fullest."""
    found = []
    for path in font_manager.findSystemFonts():
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):  # a damaged file, or a format that FreeType lacks
            continue
        boxes = "lastresort" in font.family_name.replace(" ", "").lower()
        if font.scalable and FaceFlags.COLOR not in font.face_flags and not boxes:
            has = _covered(font, wanted)
            styled = font.style_name not in ("Regular", "Book", "Normal", "Roman")
            found.append(((styled, "Sans" not in font.family_name, -len(has), path), has))
    return {rank[-1]: has for rank, has in sorted(found)}
