"""Lines that wrap one sentence: telling them from lists and labels, and wrapping a translation likewise.

A line *runs on* if the next one could continue it: that begins with a small letter, or its first word would
not have fitted, or this one ends in a word that no sentence ends in. Lists have such lines by chance, so a
chain of them is joined only if it reads as a sentence, and the lines around it look wrapped too.

engines/tensorflow/wrapping.py does the same inside a graph.
"""

import re
from itertools import accumulate, groupby, pairwise

from keras_transformer.text.patterns import (
    BULLET,
    CLOSING,
    MARGIN,
    OPENING,
    OUTER_SPACE,
    SHIELD,
    UNSPACED,
    compiled,
    matches,
)

NARROWEST, WIDEST = 40, 120  # The widths, in characters, at which people wrap text.
NEIGHBOURS = 8  # So many lines on each side, within the paragraph, show whether it is wrapped, and how wide.
MOST_RAGGED = 3  # A chain with more line breaks must look wrapped, and most of its lines must be nearly full.

_FUNCTION_WORDS = (
    "a|an|the|and|or|but|of|to|in|on|at|by|for|from|with|without|into|than|that|if|when|while|because|your|"
    "is|are|was|were|be|been|has|have|will|would|can|could|must|shall|should|may|"
    "der|die|das|den|dem|des|eine[mnrs]?|und|oder|von|zum|zur|für|dass|"
    "le|la|les|une?|du|de|et|ou|pour|dans|que|qui|el|los|las|del|y|para|con|il|di|che|per|het|een|van"
)
_NEGATIONS = r"\bnot|\bcannot|\bnever|n['’]t|\bnicht|\bkeine?n?|\bpas"
_STOP = rf"[.!?…;:؟।۔։።。！？｡]{CLOSING}*"

# Each of these matches a whole line without its break. A `SHIELD` follows a full stop that ends no sentence.
BLANK = r"\s*"
ENDED = rf".*{_STOP}"
BEGINS_SMALL = rf"\s*{OPENING}*\p{{Ll}}.*"
ENDS_A_SENTENCE = rf".*{_STOP}(?: .*|{SHIELD})?"
ITEM = rf"\s*(?:{BULLET}|\d{{1,3}}[.)]{SHIELD}?|\(?[a-z\d]\)) .*"
BEGINS_A_SENTENCE = rf"\s*{OPENING}*[^\p{{Ll}}\s].*|.*[.!?]{CLOSING}* +{OPENING}*\p{{Lu}}.*|{ITEM}"
LEADS_ON = ".*[;:]"  # After such a line, a clause begins with a small letter.
RULED = r".*\S\t.*|.*\S {4,}\S.*|\PL*"  # A table's row, or a line with no words.
HANGS = rf".*\S +\S+ +(?:{_FUNCTION_WORDS})|.*(?:{_NEGATIONS})"
PHRASE = r".*\S +\S*[^,]"  # Two words or more. A short line with a comma, such as a greeting, stands alone.
FIRST_WORD = rf"^\s*([{UNSPACED}]|[^\s{UNSPACED}-]*-?).*"  # Programs also wrap after a hyphen.

IN_MARGIN = rf"^((?:[ \t]*{MARGIN})*)(.*)"  # Lines with different margins are in different paragraphs.
HANGING = r"  +\p{Ll}.*"  # After an item's line, this is the rest of the item.

INNER_BREAK = rf"[ \t]*\r?\n[ \t]*(?:{MARGIN})*"
# Each use of this turns one more sign of every inner margin into a space.
BLANKING, LONGEST_MARGIN = (r"(\n[ \t]*)[>#/]([>#/]*[ \t])", r"\1 \2"), 6
UNWRAPPING = (rf"(\pL-){INNER_BREAK}(\pL)", r"\1\2"), (INNER_BREAK, " ")
IN_WORD = rf"[^ {UNSPACED}]*"  # A translation is wrapped at a space, or anywhere in a script that has none.

_IN_MARGIN = re.compile(IN_MARGIN)
_INNER_BREAK = re.compile(f"((?<![ \\t]){INNER_BREAK})")


def continued(lines: list[str]) -> list[bool]:
    """For each line, whether its sentence goes on in the next."""
    found: list[bool] = []
    parted = (_IN_MARGIN.match(line.rstrip(" \r")).groups() for line in lines)  # type: ignore[union-attr]
    for (_, is_blank), paragraph in groupby(
        parted, lambda line: (line[0].strip(" \t"), matches(BLANK, line[1]))
    ):
        own = [text for _, text in paragraph]
        found += [False] * len(own) if is_blank else _continued_in_paragraph(own)
    return found


def _continued_in_paragraph(lines: list[str]) -> list[bool]:
    def around(values: list, index: int) -> list:
        return values[max(index - NEIGHBOURS, 0) : index + NEIGHBOURS + 1]

    lengths = [len(line.replace(SHIELD, "")) for line in lines]
    runs_on, full, stray, sure = ([False] * len(lines) for _ in range(4))
    for index, (line, following) in enumerate(pairwise(lines)):
        if matches(f"{ENDED}|{RULED}", line) or matches(f"{ITEM}|{RULED}", following):
            continue
        with_word = lengths[index] + 1 + len(compiled(FIRST_WORD).sub(r"\1", following))
        is_long, small = NARROWEST <= lengths[index] <= WIDEST, matches(BEGINS_SMALL, following)
        full[index], hangs = is_long and with_word > max(around(lengths, index)), matches(HANGS, line)
        hangs |= matches(ITEM, line) and matches(HANGING, following)
        runs_on[index] = full[index] or hangs or (small and (is_long or matches(PHRASE, line)))
        stray[index], sure[index] = not runs_on[index], small and (hangs or full[index])

    found: list[bool] = []
    for is_chain, chain in groupby(runs_on):
        first, stop = len(found), len(found) + len(list(chain))
        if not is_chain:
            found += [False] * (stop - first)
            continue
        near, strays, fulls = around(lengths, first), sum(around(stray, first)), sum(around(full, first))
        looks_wrapped = max(near) <= WIDEST and 4 * sum(around(runs_on, first)) >= len(near)
        looks_wrapped &= strays <= 1 or 3 * fulls >= len(near)  # A stray line may be a heading.
        begins = matches(BEGINS_A_SENTENCE, lines[first]) or (
            first > 0 and matches(LEADS_ON, lines[first - 1])
        )
        ends = any(matches(ENDS_A_SENTENCE, line) for line in lines[first + 1 : stop + 1])
        ends |= matches(ITEM, lines[first]) and matches(HANGING, lines[first + 1])
        is_sure, is_short = any(sure[first:stop]), stop - first <= MOST_RAGGED
        is_even = 4 * sum(3 * length >= 2 * max(near) for length in lengths[first:stop]) >= 3 * (stop - first)
        is_joined = (
            (is_short or is_even) and (ends or is_sure) if looks_wrapped else is_short and ends and is_sure
        )
        found += [begins and is_joined] * (stop - first)
    return found


def unwrapped(sentence: str) -> str:
    if "\n" in sentence:
        for pattern, replacement in UNWRAPPING:
            sentence = compiled(pattern).sub(replacement, sentence)
    return sentence


def blank_margins(sentence: str) -> str:
    """With spaces in place of the signs in its inner margins, so that its words keep their places."""
    pattern, replacement = BLANKING
    for _ in range(LONGEST_MARGIN if "\n" in sentence else 0):
        sentence = compiled(pattern).sub(replacement, sentence)
    return sentence


def wrapped_like(sentence: str, translation: str) -> str:
    """The translation with the sentence's inner line breaks, so that each line has the same share of both."""
    if "\n" not in sentence:
        return translation
    parts = _INNER_BREAK.split(compiled(OUTER_SPACE).sub("", sentence))
    lines = parts[::2]
    done: list[str] = []
    left = reversed(list(accumulate(map(len, reversed(lines)))))
    for line, line_break, rest in zip(lines, parts[1::2], left, strict=False):
        aim = max(len(translation) * len(line) // max(rest, 1), 1)
        start = len(compiled(f"{IN_WORD}$").sub("", translation[:aim], count=1))
        end = aim + len(compiled(IN_WORD).match(translation[aim:])[0])
        cut = start if start and (aim - start < end - aim or end >= len(translation)) else end
        done += translation[:cut].rstrip(" "), line_break
        translation = translation[cut:].lstrip(" ")
    return "".join([*done, translation])
