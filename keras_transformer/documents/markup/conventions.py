"""What a translation takes from its document, whatever the model's habits: its ending and its script."""

import re

from keras_transformer.documents.markup.placeholders import COPIED
from keras_transformer.documents.segments import Marked
from keras_transformer.text.sentences import whole_sentences

_CLOSERS = "\"'”’“»«)]」』 "
_SENTENCE_ENDS = tuple(".!?。！？｡؟।۔։።")
_STOPS = tuple(".!。।۔")
_WRITES_NO_STOPS = re.compile("[\u0e00-\u0eff]")  # Thai and Lao
# Each sign that may end a label, with the ways to write it in other languages.
_SIGNS = {"...": ("...", "…"), "…": ("...", "…"), ":": (":", "：")}

_CYRILLIC = "абвгдђежзијклљмнњопрстћуфхцчџш"
_LATIN = "a b v g d đ e ž z i j k l lj m n nj o p r s t ć u f h c č dž š"
_SMALL = dict(zip(_CYRILLIC, _LATIN.split(), strict=True))
_TO_LATIN = str.maketrans(_SMALL | {old.upper(): new.capitalize() for old, new in _SMALL.items()})
_CYRILLIC_WORD = re.compile(rf"{COPIED.pattern}|(?P<word>[\u0400-\u045f]+)")


def as_label(source: str, translation: str) -> str:
    """If `source` is not written as a sentence, as menus, headings and cells are not, nor is the result.

    Models have learnt from sentences, so they add a full stop, and drop the colon or the dots of a label.
    """
    sign = next((sign for sign in _SIGNS if source.endswith(sign)), "")
    if not sign and (source.rstrip(_CLOSERS).endswith(_SENTENCE_ENDS) or _WRITES_NO_STOPS.search(source)):
        return translation
    if _ends_in_a_stop(translation):
        translation = translation[:-1].rstrip() or translation
    if sign and translation[-1].isalnum() and not any(one in translation for one in _SIGNS[sign]):
        translation += sign
    first = translation.split()[0]
    if source[0].isupper() and first.islower() and first not in source and len(first[0].upper()) == 1:
        return first[0].upper() + translation[1:]
    return translation


def _ends_in_a_stop(text: str) -> bool:
    """Whether the last character ends a sentence, unlike the dot of an abbreviation or an ellipsis."""
    if not text.endswith(_STOPS) or text.endswith(".."):
        return False
    return not text.endswith(".") or whole_sentences(f"{text[-40:]} 1")[-1].strip() == "1"


def romanized(content: Marked) -> Marked:
    """Serbian in Latin letters. Each Cyrillic letter has exactly one Latin spelling."""

    def latin(match: re.Match[str]) -> str:
        if not (word := match["word"]):
            return match[0]
        spelt = word.translate(_TO_LATIN)
        return spelt.upper() if word.isupper() else spelt

    return tuple(_CYRILLIC_WORD.sub(latin, part) if isinstance(part, str) else part for part in content)
