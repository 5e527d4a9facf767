"""BLEU and chrF, by sacreBLEU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex
from sacrebleu.metrics import BLEU, CHRF

from keras_transformer.data.encoded import chunks
from keras_transformer.errors import UserError
from keras_transformer.formats.languages import primary
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.progress import Progress

# Languages whose spaces, if they have any, do not part words. sacreBLEU's MeCab tokenisers need dictionaries
# that may or may not be installed, so characters keep the score the same on every machine.
_TOKENIZERS = {"zh": "zh", "yue": "zh", **dict.fromkeys(("ja", "ko", "th", "km", "lo", "my"), "char")}
_BY_CHARACTER = regex.compile(r"[\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Khmer}\p{Lao}\p{Myanmar}]")
_AT_ONCE = 256


@dataclass(frozen=True)
class Scores:
    bleu: float
    chrf: float
    signature: str  # of BLEU: what sacreBLEU needs to give the same figure
    sentences: int

    def __str__(self) -> str:
        return f"BLEU {self.bleu:.2f}  chrF {self.chrf:.2f}"


def bleu_metric(language: str | None, references: Sequence[str], tokenize: str | None = None) -> BLEU:
    """BLEU with the tokeniser for that language, or failing a language, for the references' script."""
    if tokenize is None:
        tokenize = _TOKENIZERS.get(primary(language or "")) or _by_script("".join(references[:1000]))
    if tokenize not in BLEU.TOKENIZERS:
        raise UserError(f"sacreBLEU has no tokeniser {tokenize!r}; it has {', '.join(BLEU.TOKENIZERS)}.")
    try:
        return BLEU(tokenize=tokenize, force=True)
    except (ImportError, RuntimeError) as error:
        raise UserError(f"The tokeniser {tokenize} is not installed. {str(error).strip()}") from None


def _by_script(text: str) -> str:
    letters = max(1, sum(map(str.isalpha, text)))
    if len(_BY_CHARACTER.findall(text)) > 0.2 * letters:
        return "char"
    return "zh" if len(regex.findall(r"\p{Han}", text)) > 0.2 * letters else "13a"


def score(translations: Sequence[str], references: Sequence[str], bleu: BLEU) -> Scores:
    return Scores(
        bleu.corpus_score(translations, [references]).score,
        CHRF().corpus_score(translations, [references]).score,
        str(bleu.get_signature()),
        len(references),
    )


def translate_all(model: BaseTranslator, sources: Sequence[str], title: str, **options: Any) -> list[str]:
    """Each line's translation as given, with progress. Lines of like length go together, which is faster."""
    translations = [""] * len(sources)
    by_length = sorted(range(len(sources)), key=lambda row: len(sources[row]))
    with Progress(title, len(sources)) as shown:
        for number, rows in enumerate(chunks(by_length, _AT_ONCE)):
            shown.update(_AT_ONCE * number)
            found = model.translate([sources[row] for row in rows], split=False, **options)
            for row, text in zip(rows, found, strict=True):
                translations[row] = text
    return translations
