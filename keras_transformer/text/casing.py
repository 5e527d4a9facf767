"""Giving the model words in the case that it knows them in. It drops or garbles PROHIBITED and Prohibited.

The vocabulary tells a word from a name or an acronym: each is cheapest to spell in its usual case.
engines/tensorflow/casing.py does the same inside a graph.
"""

from typing import NamedTuple

import numpy as np
import regex

from keras_transformer.text.patterns import matches
from keras_transformer.text.protection import STAND_IN
from keras_transformer.text.tokenizer import Tokenizer

WORD = r"[\pL\pN][\pL\pN\pM]*(?:['’]\pL+)*"
_MINOR = "a|an|the|and|but|or|nor|as|at|by|for|from|in|into|of|on|over|to|vs|with"  # Headlines leave these.
_OTHERS = rf"(?:(?:[^\p{{Ll}} ]\S*|{_MINOR}) +)*"
# No other word begins with a small letter, and three begin with a capital. Two are more likely a name.
TITLE_CASE = rf"\s*(?:{_OTHERS}[\"'“‘(]?\p{{Lu}}\S*(?: +|\s*$)){{3}}{_OTHERS}(?:[^\p{{Ll}} ]\S*)?\s*"
IN_TITLE_CASE = r"\pN*\p{Lu}(?:\p{Ll}.*|['’].*)?"  # Any other word's capitals are its writer's own.

BESIDE_A_NAME = 120  # There a small spelling costs this much more, since names have several words: New York.
IN_PIECES = 200  # So does each further subword, since most words that a vocabulary lacks are names.

# Alone, a short word in capitals is usually an acronym, even if it spells a word, as AIDS, LED and SWIFT do.
IN_CAPITALS, LONG_WORD = r"\p{Lu}{2,}", 6
ALWAYS_STRESSED = r"NOT|NEVER|MUST|ONLY|ALL|NONE|VERY|[A-Z]+N['’]T|NICHT|KEINE?|NUR"
NAMES_IN_CODE = (
    "SELECT|INSERT|UPDATE|DELETE|CREATE|COMMIT|OPTIONS|GET|PUT|POST|HEAD|NULL|TRUE|FALSE|"
    "README|LICENSE|COPYING|CHANGELOG"
)
LETTERS_PER_PIECE = 4  # If its small form needs more subwords than this gives it, it is no ordinary word.
# A translated word comes from the stressed ones if, without those in the source, its log-probability falls by
# this share of the largest fall.
LEAST_FALL = 0.5

# T5 obeys a text that begins as its tasks do, as in "summarize: ". With a capital, that is just a word.
LIKE_A_TASK = r"(?s)[a-z][\w ]{0,40}:.*"
# A sentence that does not match this stays as it is.
ANYTHING = rf"(?s){TITLE_CASE}|.*[A-ZÀ-ÞΑ-ΩА-Я]{{3}}.*|{LIKE_A_TASK}"

_WORD = regex.compile(f"({WORD})")


class Recased(NamedTuple):
    """A sentence in ordinary case."""

    text: str
    unstressed: str = ""  # If some words were in capitals for emphasis, the text without those.


def recased(sentence: str, tokenizer: Tokenizer, after_prefix: bool) -> Recased:
    """`after_prefix` says whether the model is told its task in words."""
    if not matches(ANYTHING, sentence):
        return Recased(sentence)
    is_title, is_task = matches(TITLE_CASE, sentence), after_prefix and matches(LIKE_A_TASK, sentence)
    parts = _WORD.split(sentence)  # Words are at the odd places.
    spellings, costs, is_shouted = {}, {}, {}
    for place in range(1, len(parts), 2):
        word = parts[place]
        capitalised = word[0].upper() + word[1:].lower()
        spellings[place] = [capitalised, capitalised if place == 1 else word.lower(), word.upper()]
        ids = tokenizer.encode_words(spellings[place])
        cost = np.array([tokenizer.costs[own].sum() for own in ids])
        is_ordinary = cost[1] < cost[2] and len(ids[1]) <= max(len(word) // LETTERS_PER_PIECE, 1)
        is_shouted[place] = is_ordinary and matches(IN_CAPITALS, word) and not matches(NAMES_IN_CODE, word)
        is_shouted[place] |= matches(ALWAYS_STRESSED, word)
        costs[place] = cost + np.array([0, IN_PIECES * (np.count_nonzero(tokenizer.costs[ids[1]]) - 1), 0])

    stressed, names = set(), {place for place, cost in costs.items() if place > 1 and cost.argmin() != 1}
    for place, cost in costs.items():
        word, in_run = parts[place], is_shouted.get(place - 2) or is_shouted.get(place + 2)
        if is_shouted[place] and (in_run or len(word) >= LONG_WORD or matches(ALWAYS_STRESSED, word)):
            parts[place] = spellings[place][1]
            stressed.add(place)
        elif is_title and matches(IN_TITLE_CASE, word) and not matches(STAND_IN, word):
            is_beside = any(place + 2 * side in names and parts[place + side] == " " for side in (-1, 1))
            parts[place] = spellings[place][(cost + np.array([0, BESIDE_A_NAME * is_beside, 0])).argmin()]
        elif is_task and place == 1:
            parts[place] = spellings[place][0]
    others = "".join(part for place, part in enumerate(parts) if place not in stressed).replace("  ", " ")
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
