"""A generated corpus for the demo and the tests: numbers and dates in words, English to German.

German names the ones before the tens and puts the day before the month, so a model must learn to reorder.
"""

import json
import random
from pathlib import Path


def _words(pairs: str) -> list[list[str]]:
    """[English, German] for each `english:german`. A lone colon holds the place of a number with no word."""
    return [pair.split(":") for pair in pairs.split()]


_ONES = _words(
    ": one:ein two:zwei three:drei four:vier five:fünf six:sechs seven:sieben eight:acht nine:neun ten:zehn "
    "eleven:elf twelve:zwölf thirteen:dreizehn fourteen:vierzehn fifteen:fünfzehn sixteen:sechzehn "
    "seventeen:siebzehn eighteen:achtzehn nineteen:neunzehn"
)
_TENS = _words(
    ": : twenty:zwanzig thirty:dreißig forty:vierzig fifty:fünfzig sixty:sechzig seventy:siebzig "
    "eighty:achtzig ninety:neunzig"
)
_MONTHS = _words(
    "January:Januar February:Februar March:März April:April May:Mai June:Juni July:Juli August:August "
    "September:September October:Oktober November:November December:Dezember"
)
_SENTENCES = [
    ("We sold {number} books on {date}.", "Wir haben am {date} {number} Bücher verkauft."),
    ("On {date} the ticket cost {number} euros.", "Am {date} kostete die Karte {number} Euro."),
    ("She has counted {number} birds.", "Sie hat {number} Vögel gezählt."),
    ("The village has {number} inhabitants.", "Das Dorf hat {number} Einwohner."),
    ("Can you send {number} letters by {date}?", "Kannst du bis zum {date} {number} Briefe schicken?"),
    ("I think that he found {number} coins.", "Ich glaube, dass er {number} Münzen gefunden hat."),
]


def generated_pairs(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """`count` different pairs."""
    draw = random.Random(seed)
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        number = draw.randrange(2, draw.choice([100, 1000, 10_000]))
        day, month = draw.randint(1, 28), draw.choice(_MONTHS)
        english, german = draw.choice(_SENTENCES)
        german_number = _german(number) + ("s" if number % 100 == 1 else "")
        source = english.format(number=_english(number), date=f"{month[0]} {day}")
        pairs[source] = german.format(number=german_number, date=f"{day}. {month[1]}")
    shuffled = list(pairs.items())
    draw.shuffle(shuffled)  # the first ones drawn are the commonest
    return shuffled


def write_generated(path: Path, count: int) -> Path:
    """Save `count` pairs as JSON Lines, unless an earlier run has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        records = ({"translation": {"en": en, "de": de}} for en, de in generated_pairs(count))
        path.write_text("".join(json.dumps(one, ensure_ascii=False) + "\n" for one in records), "utf-8")
    return path


def _english(number: int) -> str:
    for size, word in (1000, "thousand"), (100, "hundred"):
        if number >= size:
            return f"{_english(number // size)} {word} {_english(number % size)}".strip()
    if number < 20:
        return _ONES[number][0]
    return f"{_TENS[number // 10][0]}-{_ONES[number % 10][0]}".rstrip("-")


def _german(number: int) -> str:
    for size, word in (1000, "tausend"), (100, "hundert"):
        if number >= size:
            return _german(number // size) + word + _german(number % size)
    if number < 20:
        return _ONES[number][1]
    return (f"{_ONES[number % 10][1]}und" if number % 10 else "") + _TENS[number // 10][1]
