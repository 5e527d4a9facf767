"""Noticing that a translation leaves part of its source out, or is not about it. Both engines follow this.

A span of the source is *uncovered* if the model finds the translation hardly less likely without it (Vamvas
and Sennrich 2022). That takes a pass of the model for each span, so only a suspect translation is tested:
one whose length is odd for its source, or that the model is unsure of.

An uncovered sentence is translated again in two parts. If it has only one clause, it is translated again
after a `LABEL`. What is still uncovered then is reported as `truncated`.
"""

import math

from keras_transformer.languages.tags import primary
from keras_transformer.text.patterns import CLOSING, SPACE, matches
from keras_transformer.text.sentences import DOUBTFUL_ENDS, clauses, halves

MOST_CUTS = 3  # A sentence is halved, and its parts again, at most so many times.
MOST_UNCOVERED = 0.3  # If a larger share of it is then in uncovered parts, its first translation stands.

# Without a covered span, t5-small's log-probability falls by about 4 for each of its subwords. It falls far
# less for a set phrase, which the model is sure of. So the least loss grows with its doubt, from 0.3 to 1.2.
LEAST_LOSS, LOSS_PER_DOUBT = (0.3, 1.2), 2.2
LEAST_PIECES = 2  # A lone subword may well have no counterpart.

# A translation is suspect if |log(its length / the usual length)| - DOUBT * its mean log-probability is above
# SUSPECT. In news, that holds for about 2% of t5-small's sentences.
DOUBT, SUSPECT = 0.6, 0.6
DOUBTFUL_END = 0.25  # This is added where a sentence may really be two, since models often drop the second.
HAS_DOUBTFUL_END = "(?s).*(?:{}).*".format("|".join(before + after for before, after, _ in DOUBTFUL_ENDS))

# A model that runs out of the lengths that it was trained on just stops, even in the middle of a word.
FINISHED = rf"(?s).*[.!?;]{CLOSING}*[{SPACE}]*"
UNFINISHED = r"(?s).*[\p{Ll}\p{Lu},-]"

# A model invents where a source looks like the misaligned part of its corpus, such as hotel reviews. With
# the number of a legal paragraph before it, the same source looks like the best aligned part.
LABEL = "(1) "

# Rough lengths of a text in characters, relative to English. An error here only makes more texts suspect.
_LENGTHS = {"zh": 0.33, "yue": 0.33, "ja": 0.44, "ko": 0.5, "am": 0.67, "he": 0.8, "ar": 0.9}
_LENGTHS |= dict.fromkeys(("ca", "de", "el", "es", "fr", "it", "nl", "pl", "pt", "ro", "ru", "tl"), 1.12)


def usual_length(language: str | None) -> float:
    return _LENGTHS.get(primary(language or ""), 1.0)


def is_suspect(source: str, translation: str, usual_ratio: float, mean_log_prob: float) -> bool:
    oddness = abs(math.log(max(len(translation), 1) / (len(source) * usual_ratio)))
    return oddness - DOUBT * mean_log_prob + DOUBTFUL_END * matches(HAS_DOUBTFUL_END, source) > SUSPECT


def least_loss(mean_log_prob: float) -> float:
    return min(LEAST_LOSS[0] - LOSS_PER_DOUBT * mean_log_prob, LEAST_LOSS[1])


def without_each_span(source: str) -> list[str]:
    """The source without one of its halves, and if it has several clauses, without one of those."""
    versions = (
        "".join([*spans[:index], *spans[index + 1 :]])
        for spans in (halves(source), clauses(source))
        for index in range(len(spans))
    )
    return list(filter(None, dict.fromkeys(versions)))
