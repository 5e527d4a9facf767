"""Lines and words, as TensorFlow ops."""

from collections.abc import Callable

import tensorflow as tf
import tensorflow_text

BREAK = r"\n\r\v\f\x{85}\x{2028}\x{2029}"
SPACE = rf"\s\p{{Z}}{BREAK}"
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


def one_line(texts: tf.Tensor) -> tf.Tensor:
    spaced = tf.strings.regex_replace(texts, rf"[{BREAK}]+", " ")
    return tf.strings.regex_replace(spaced, rf"^[{SPACE}\x{{FEFF}}]+|[{SPACE}]+$", "")


def words(texts: tf.Tensor, single: str = UNSPACED) -> tuple[tf.RaggedTensor, ...]:
    """Each text's words, with their starts and ends in bytes.

    A word is a run of letters and digits, or any other one character, as are those of the scripts `single`.
    """
    word = rf"(?:[^\P{{L}}{single}]|[\p{{N}}\p{{M}}])+|[^{SPACE}\p{{C}}]\p{{M}}*"
    return tuple(tensorflow_text.regex_split_with_offsets(texts, rf"{word}|(?s:.)", word))


_END, _SHIELD = "\x1e", "\x1f"

_TITLES = (
    "Mr|Mrs|Ms|Messrs|Dr|Prof|St|Sr|Sra|Jr|Mt|Ft|Gen|Gov|Sen|Rep|Rev|Hon|Pres|Col|Capt|Lt|Sgt|Cpl|Maj|Adm|"
    "Hr|Fr|Dipl|Ing|Mme|Mlle|Dra|Sig|Dott|vs|cf|viz|bzw|ca|vgl|ggf|evtl|inkl|sog|geb|Mio|Mrd|Abs|Str|ул|проф"
)
# These may end a sentence, so they are shielded only before a number or a small letter.
_SHORTENED = (
    "No|Nos|Nr|Fig|Figs|Eq|Vol|Art|Ch|Sec|Tel|Inc|Ltd|Corp|Co|Bros|Dept|Univ|Ave|Blvd|Rd|Jan|Feb|Mar|Apr|Jun|"
    "Jul|Aug|Sep|Sept|Oct|Okt|Nov|Dec|Dez|Mon|Tue|Wed|Thu|Fri|Calif|Mass|Fla|no|fig|vol|pp|al|etc|approx|est|"
    "incl|dept|misc|min|max|sec|hrs|lbs|oz|ft|usw|env|ex"
)
_MONTHS = "Januar|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember|Jahrhundert"
_EDGE = r"(?:^|[^\p{L}\p{N}'’])"
_SHIELDED = (  # before the shield, after it
    (rf"{_EDGE}(?:{_TITLES})\.", ""),
    (rf"{_EDGE}(?:{_SHORTENED})\.", rf"[{SPACE}]+[\p{{N}}\p{{Ll}}]"),
    (r"(?:^|[^\p{L}\p{N}'’°-])[\p{Lu}\p{Ll}]\.", ""),  # an initial, or a letter of U.S. or z. B.
    (r"(?m:^)[ \t]*\d{1,3}\.", ""),  # a list item
    (r"(?i:\b(?:am|im|de[rmns]|die|das|zu[mr]|vom|beim)) \d{1,3}\.", ""),  # German ordinals
    (r"\b\d{1,2}\.", rf" (?:{_MONTHS})"),
)
_CLOSE, _OPEN = r"[\p{Pe}\p{Pf}\p{Pi}\"']", r"(?:[\p{Ps}\p{Pi}\p{Pf}\"'¿¡]|[\p{Sc}\p{Pd}#•] ?)"
_ENDS = (  # before the end, after it
    (rf"[.!?…؟।۔։።]{_CLOSE}*[{SPACE}]+", rf"{_OPEN}*[\p{{Lu}}\p{{Lt}}\p{{Lo}}\p{{N}}]"),
    (rf"\p{{L}}\p{{Ll}}[.!?][{SPACE}]+", r"\p{Ll}"),  # for those who write without capitals
    (rf"(?:[。！？｡]|[{UNSPACED}][!?])[{SPACE}]*", rf"[^{SPACE}。！？!?｡\p{{Pe}}\p{{Pf}}{_END}]"),
    (
        rf"[。！？｡][\p{{Pe}}\p{{Pf}}]+[{SPACE}]*",
        rf"[^{SPACE}とっ、，。\p{{Pe}}\p{{Pf}}{_END}]",
    ),  # not 「…。」と言った
    (rf"[{BREAK}][{SPACE}]*", rf"[^{SPACE}{_END}]"),
)


def split(
    texts: tf.Tensor, wanted: tf.Tensor, too_long: Callable[[tf.Tensor], tf.Tensor], room: int
) -> tf.RaggedTensor:
    """The sentences of the `wanted` texts, and the others whole. They add up to the text, character for
    character, each with the space that follows it.

    A sentence that is `too_long` is cut at clauses, and if need be into parts of at most `room` bytes.
    """
    texts = marked = tf.strings.regex_replace(texts, f"[{_END}{_SHIELD}]", " ")
    for before, after in _SHIELDED:
        marked = tf.strings.regex_replace(marked, f"({before})({after})", rf"\1{_SHIELD}\2")
    # An initial's pattern takes up the character before it, which in U.S. is the last one's full stop.
    marked = tf.strings.regex_replace(marked, rf"({_SHIELD}[\p{{Lu}}\p{{Ll}}]\.)", rf"\1{_SHIELD}")
    for before, after in _ENDS:
        marked = tf.strings.regex_replace(marked, f"({before})({after})", rf"\1{_END}\2")
    sentences = _at_ends(tf.where(wanted, tf.strings.regex_replace(marked, _SHIELD, ""), texts))

    def shorten() -> tuple[tf.Tensor, tf.Tensor]:
        parts = sentences
        for most in (room, max(room // 4, 1)):  # in characters, of which each takes up to four bytes
            at_clause = rf".{{{most // 3},{most}}}[,;:，、；][{SPACE}]*"
            cuts = rf".{{1,{most}}}$|{at_clause}|.{{1,{most}}}[{SPACE}]+|.{{{most}}}"
            cut = tf.strings.regex_replace(parts.values, f"(?s:{cuts})", rf"\0{_END}")
            long = too_long(parts.values) & tf.gather(wanted, parts.value_rowids())
            finer = _at_ends(tf.where(long, tf.strings.regex_replace(cut, f"{_END}$", ""), parts.values))
            parts = tf.RaggedTensor.from_row_splits(
                finer.values, tf.gather(finer.row_splits, parts.row_splits), validate=False
            )
        return parts.values, parts.row_splits

    suspect = tf.reduce_any(tf.strings.length(sentences.values) > room)
    found = tf.cond(suspect, shorten, lambda: (sentences.values, sentences.row_splits))
    return tf.RaggedTensor.from_row_splits(*found, validate=False)


def with_gaps(sentences: tf.RaggedTensor, translations: tf.Tensor, keep_breaks: tf.Tensor) -> tf.Tensor:
    """`translations` `[sentences, N]`, each followed by its sentence's line breaks or else by a space."""
    rows = sentences.value_rowids()
    gaps = tf.strings.regex_replace(sentences.values, rf"(?s)^.*[^{SPACE}]", "")
    breaks = tf.strings.regex_full_match(gaps, rf"(?s).*[{BREAK}].*") & tf.gather(keep_breaks, rows)
    last = tf.range(1, tf.size(rows, rows.dtype) + 1) >= tf.gather(sentences.row_limits(), rows)
    unspaced = tf.strings.regex_full_match(translations, r"(?s)|.*[。！？｡，、；][\p{Pe}\p{Pf}]*")
    space = tf.where(last[:, None] | unspaced, "", " ")
    return tf.strings.join([translations, tf.where(breaks[:, None], gaps[:, None], space)])


def _at_ends(marked: tf.Tensor) -> tf.RaggedTensor:
    return tf.strings.split(marked, _END)
