"""Giving the model words in the case that it knows them in. It drops or garbles PROHIBITED and Prohibited.

The vocabulary tells a word from a name or an acronym: each is cheapest to spell in its usual case.
engines/tensorflow/casing.py does the same inside a graph.
"""

from typing import NamedTuple

import numpy as np

from keras_transformer.text.patterns import compiled, matches
from keras_transformer.text.protection import STAND_IN
from keras_transformer.text.tokenizer import Tokenizer

WORD = r"[\pL\pN][\pL\pN\pM]*(?:['’]\pL+)*"
# Latin, Greek and Cyrillic letters, and digits. In a long pattern, \pL would make RE2 run out of memory.
_ALPHANUMERIC = r"\dA-Za-z\x{C0}-\x{24F}\x{370}-\x{52F}"
# Headlines leave these small.
_MINOR = "a|an|the|and|but|or|nor|as|at|by|for|from|in|into|of|on|over|to|vs|with"
_CAPITALISED = rf"[\p{{Lu}}\d][{_ALPHANUMERIC}]*(?:['’-][{_ALPHANUMERIC}]+)*"
_SIGN = rf"[^{_ALPHANUMERIC}]"
TITLE_CASE = rf"{_SIGN}*{_CAPITALISED}(?:{_SIGN}+(?:(?:{_MINOR}){_SIGN}+)*{_CAPITALISED}){{2,}}{_SIGN}*"
IN_TITLE_CASE = r"\pN*\p{Lu}(?:\p{Ll}.*|['’].*)?"  # Any other word's capitals are its writer's own.

# A shorter word in capitals is usually an acronym, even if it spells a word, as AIDS and SWIFT do.
STRESSED = r"\p{Lu}{6,}|NOT|NEVER|MUST|ONLY|ALL|NONE|VERY|DON['’]T|NICHT|KEINE?|NUR|PAS"
NAMES_IN_CODE = "SELECT|INSERT|UPDATE|DELETE|CREATE|COMMIT|OPTIONS|README|LICENSE|COPYING|CHANGELOG"
LETTERS_PER_PIECE = 4  # If its small form needs more subwords than this gives it, it is no ordinary word.
# A translated word comes from the stressed ones if, without those in the source, its log-probability falls by
# this share of the largest fall.
LEAST_FALL = 0.5

# T5 obeys a text that begins as its tasks do, as in "summarize: ". With a capital, that is just a word.
LIKE_A_TASK = r"(?s)[a-z][\w ]{0,40}:.*"
# A sentence that does not match this stays as it is.
ANYTHING = rf"(?s){TITLE_CASE}|.*[A-ZÀ-ÞΑ-ΩА-Я]{{3}}.*|{LIKE_A_TASK}"


class Recased(NamedTuple):
    """A sentence in ordinary case."""

    text: str
    unstressed: str = ""  # If some words were in capitals for emphasis, the text without those.


def recased(sentence: str, tokenizer: Tokenizer, after_prefix: bool) -> Recased:
    """`after_prefix` says whether the model is told its task in words."""
    if not matches(ANYTHING, sentence):
        return Recased(sentence)
    is_title, is_task = matches(TITLE_CASE, sentence), after_prefix and matches(LIKE_A_TASK, sentence)
    parts: list[str] = []
    stressed, done = set(), 0
    for found in compiled(WORD).finditer(sentence):
        word, is_first = found[0], not parts
        capitalised = word[0].upper() + word[1:].lower()
        spellings = [capitalised, capitalised if is_first else word.lower(), word.upper()]
        ids = tokenizer.encode_words(spellings)
        costs = [tokenizer.costs[own].sum() for own in ids]
        is_ordinary = costs[1] < costs[2] and len(ids[1]) <= max(len(word) // LETTERS_PER_PIECE, 1)
        if matches(STRESSED, word) and not matches(NAMES_IN_CODE, word) and is_ordinary:
            word = spellings[int(costs[1] < costs[0])]
            stressed.add(len(parts) + 1)
        elif is_title and matches(IN_TITLE_CASE, word) and not matches(STAND_IN, word):
            word = spellings[int(np.argmin(costs))]
        elif is_task and is_first:
            word = capitalised
        parts += sentence[done : found.start()], word
        done = found.end()
    parts.append(sentence[done:])
    others = "".join(part for index, part in enumerate(parts) if index not in stressed).replace("  ", " ")
    return Recased("".join(parts), others if stressed else "")


def with_stress(translation: str, piece_ends: list[int], falls: np.ndarray) -> str:
    """The translation with capitals where its subwords' log-probabilities fall most."""
    words = translation.split(" ")
    # A word takes in the space before it, which may be a subword of its own.
    word_ends = np.cumsum([len(word.encode()) + 1 for word in words]) - 1
    owners = np.searchsorted(word_ends, piece_ends)
    totals = np.bincount(owners, falls, len(words))[: len(words)]
    is_stressed = totals > max(LEAST_FALL * totals.max(), 0)
    return " ".join(word.upper() if own else word for word, own in zip(words, is_stressed, strict=True))
