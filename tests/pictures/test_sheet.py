"""The PNG, and its fonts."""

import io
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib import colormaps, font_manager
from PIL import Image

from keras_transformer.errors import Adapted, UserError
from keras_transformer.visualization.attention import Fonts, attention_sheet
from tests.pictures.support import made_up
from tests.support import unavailable

pytestmark = pytest.mark.filterwarnings("error")


def ink(text):
    """The text alone, white on black, cut to its width."""
    opacity = Fonts([text]).draw(text, size=40)[..., 3]
    inked = np.flatnonzero(opacity.any(axis=0))
    return opacity[:, inked[0] : inked[-1] + 1]


def need_a_font_for(text):
    codes = " ".join(f"{ord(one):x}" for one in text)
    if not shutil.which("fc-list") or not subprocess.check_output(["fc-list", f":charset={codes}"]):
        unavailable(f"needs fontconfig and a font with {text}")


def test_every_head_is_drawn_in_order():
    found = made_up(["▁A", "▁dog", "$\\frac{$"])
    pixels = np.array(Image.open(io.BytesIO(attention_sheet(found))).convert("RGB"))
    grey = (pixels == 187).all(axis=-1)
    runs = [np.lib.stride_tricks.sliding_window_view(grey, 18, axis).all(axis=-1) for axis in (0, 1)]
    corners = np.argwhere(runs[0][:, :-17] & runs[1][:-17])  # of the maps' frames, in reading order
    heads = [head for kind in (found.encoder, found.decoder, found.cross) for layer in kind for head in layer]
    for (y, x), weights in zip(corners, heads, strict=True):
        centres = pixels[y + 9 :: 18, x + 9 :: 18][: weights.shape[0], : weights.shape[1]]
        assert np.abs(centres - 255 * colormaps["Blues"](weights**0.5)[..., :3]).max() < 4


@pytest.mark.parametrize("letters", ["한국", "你好", "がぎ", "عٹ", "हन", "ภา"])
def test_other_scripts_are_drawn_in_their_own_letters(letters):
    need_a_font_for(letters)
    first, second = (ink(f"▁{letter}") for letter in letters)
    assert not np.array_equal(first, second)  # as two boxes would be
    assert first.shape[1] < ink("▁<U+>").shape[1]


@pytest.mark.parametrize("label", ["dog", "한국", "ภาษา"])
def test_each_label_takes_one_cell_in_any_font(label):
    need_a_font_for(label)
    fonts = Fonts([label])
    assert len(fonts.draw(*[label] * 51)) - len(fonts.draw(label)) == pytest.approx(50 * 18, abs=1)


def test_arabic_is_joined_and_runs_from_the_right():
    def strokes(text):
        return np.count_nonzero(np.diff(ink(text).any(axis=0).astype(int), prepend=0) == 1)

    assert strokes("سلم") == 1
    heights = (ink("اسس") > 127).sum(axis=0)  # the first letter is the tall one
    assert heights.argmax() > 0.8 * len(heights)


def test_devanagari_forms_conjuncts():
    need_a_font_for("क्ष")
    assert ink("क्ष").shape[1] < 0.7 * ink("कष").shape[1]


def test_a_missing_character_is_reported_and_drawn_as_its_number(monkeypatch, tmp_path):
    (tmp_path / "damaged.ttf").write_text("no font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(tmp_path / "damaged.ttf")])
    with pytest.warns(Adapted, match="No font on this machine has 한.*fonts-noto-cjk.*html"):
        assert np.array_equal(ink("a한"), ink("a<U+D55C>"))


def test_a_font_installed_since_matplotlib_listed_them_is_used(monkeypatch):
    need_a_font_for("한")
    listed = [entry for entry in font_manager.fontManager.ttflist if entry.name == "DejaVu Sans"]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", listed)
    assert ink("한").shape[1] < ink("<U+>").shape[1]


def test_dollar_signs_are_not_read_as_mathematics():
    assert ink("$a$").shape[1] > 2 * ink("a").shape[1]


def test_invisible_characters_need_no_font():
    assert attention_sheet(made_up(["می\u200cخواهم"], text="a\tb\nc \u2066d\u2069 e\U000e0100\u3000f"))


def test_too_large_a_picture_is_refused():
    with pytest.raises(UserError, match=r"80 million\. Write an \.html"):
        attention_sheet(made_up(["▁dog"] * 80, ["▁Hund"] * 80, layers=6, heads=8))
