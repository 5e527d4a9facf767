"""BLEU and chrF by sacreBLEU, and comparing two models: a candidate and a baseline, or fast and exact."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from keras_transformer.data.corpus import closest_direction
from keras_transformer.data.encoded import chunks
from keras_transformer.errors import UserError
from keras_transformer.inference.requests import Engine
from keras_transformer.inference.results import Translation
from keras_transformer.languages.choosing import offering
from keras_transformer.languages.tags import Languages, primary
from keras_transformer.progress import Progress, counted, logger
from keras_transformer.translator import Translator

# These languages do not separate words by spaces. sacreBLEU's MeCab tokenisers need dictionaries that may not
# be installed, so Japanese and Korean are scored by character, which gives the same score on every machine.
_TOKENIZERS = {"zh": "zh", "yue": "zh", **dict.fromkeys(("ja", "ko", "th", "km", "lo", "my"), "char")}
_BY_CHARACTER = regex.compile(r"[\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Khmer}\p{Lao}\p{Myanmar}]")
_AT_ONCE = 256  # The lines that are translated between two updates of the progress bar.
_WORST_SHOWN = 5  # The regressions that a comparison lists.
_MOST_LINES = 3003
_LEAST_AGREEMENT = 50  # The lowest BLEU against the exact model. Rounding alone leaves far more.


@dataclass(frozen=True)
class CorpusScores:
    """How well a whole test set was translated."""

    bleu: float
    chrf: float
    signature: str  # What sacreBLEU needs to give the same BLEU.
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
    """The tokeniser for a script without spaces, if a fifth of the letters are in one. Else the default."""
    letters = max(1, sum(map(str.isalpha, text)))
    if len(_BY_CHARACTER.findall(text)) > 0.2 * letters:
        return "char"
    return "zh" if len(regex.findall(r"\p{Han}", text)) > 0.2 * letters else "13a"


def score(translations: Sequence[str], references: Sequence[str], bleu: BLEU) -> CorpusScores:
    return CorpusScores(
        bleu.corpus_score(translations, [references]).score,
        CHRF().corpus_score(translations, [references]).score,
        str(bleu.get_signature()),
        len(references),
    )


def asking_for(languages: Languages | None) -> dict[str, Any]:
    """The options of `search` and `score` that choose a direction."""
    return {"source_language": languages[0], "target_language": languages[1]} if languages else {}


def same_direction(
    languages: Languages | None, own: Sequence[Languages], others: Sequence[Languages], name: str
) -> Languages | None:
    """What to ask of the baseline `name`, with the directions `others`, beside a candidate with `own`."""
    if not others or (len(own) < 2 and len(others) < 2):
        return None
    if languages is None and (not own or own[0] == others[0]):
        return None
    found = closest_direction(languages or own[0], offering(others), name)
    return found.languages if len(others) > 1 else None


def translate_all(model: Translator, sources: Sequence[str], title: str, **options: Any) -> list[str]:
    return [one.text for one in search_all(model, sources, title, **options)]


def search_all(model: Translator, sources: Sequence[str], title: str, **options: Any) -> list[Translation]:
    """Translate each line, by default whole. Lines of similar length go together, which is faster."""
    options.setdefault("split", False)
    found: dict[int, Translation] = {}
    by_length = sorted(range(len(sources)), key=lambda row: len(sources[row]))
    with Progress(title, len(sources)) as shown:
        for number, rows in enumerate(chunks(by_length, _AT_ONCE)):
            shown.update(_AT_ONCE * number)
            own = model.search([sources[row] for row in rows], **options)
            found.update(zip(rows, own, strict=True))
    return [found[row] for row in range(len(sources))]


def timed_translations(
    model: Translator, sources: Sequence[str], title: str, **options: Any
) -> tuple[list[str], float]:
    """`translate_all`, and the seconds that it took."""
    model.search(sources[:16], split=False, **options)  # The first call is slow.
    start = time.perf_counter()
    return translate_all(model, sources, title, **options), time.perf_counter() - start


@dataclass(frozen=True)
class Regression:
    """A line that the candidate translates worse than the baseline does."""

    line: int
    source: str
    reference: str
    baseline: str
    candidate: str
    chrf_change: float


@dataclass(frozen=True)
class Comparison:
    """A candidate beside a baseline. `go` is whether BLEU fell by no more than `max_drop`."""

    baseline: CorpusScores
    bleu_change: float
    p_value: float  # The chance of so large a change, by the paired bootstrap (Koehn 2004).
    max_drop: float
    go: bool
    regressions: list[Regression]  # The worst ones, by sentence chrF.


def compare(
    pairs: Sequence[tuple[str, str]], candidate: list[str], baseline: list[str], bleu: BLEU, max_drop: float
) -> Comparison:
    references = [reference for _, reference in pairs]
    before, after = score(baseline, references, bleu), score(candidate, references, bleu)
    # For equal outputs sacreBLEU would report its smallest p-value, because no resample differs by more.
    p_value = 1.0
    if after.bleu != before.bleu:
        test = PairedTest(
            [("baseline", baseline), ("candidate", candidate)], {"BLEU": bleu}, [references], "bs"
        )
        p_value = float(test()[1]["BLEU"][1].p_value or 0)  # type: ignore[union-attr]

    chrf, regressions = CHRF(), []
    for line, ((source, reference), old, new) in enumerate(zip(pairs, baseline, candidate, strict=True), 1):
        if old != new:
            change = chrf.sentence_score(new, [reference]).score - chrf.sentence_score(old, [reference]).score
            if change < 0:
                regressions.append(Regression(line, source, reference, old, new, change))
    worst = sorted(regressions, key=lambda regression: regression.chrf_change)[:_WORST_SHOWN]
    change = after.bleu - before.bleu
    return Comparison(before, change, p_value, max_drop, change >= -max_drop, worst)


def check_cost(
    exact: Engine, in_int8: Engine, pairs: Sequence[tuple[str, str | None]], language: str | None
) -> None:
    """Say what the engine `in_int8` costs. Without references, say how far it strays from `exact`."""
    sources, references = zip(*pairs[:_MOST_LINES], strict=True)
    wanted, exact_seconds = timed_translations(Translator.from_engine(exact), sources, "Translating exactly")
    found, seconds = timed_translations(Translator.from_engine(in_int8), sources, "Translating with int8")
    bleu = bleu_metric(language, wanted)
    agreement = 100.0 if found == wanted else score(found, wanted, bleu).bleu
    if agreement < _LEAST_AGREEMENT:
        raise UserError(f"int8 scores BLEU {agreement:.1f} against the exact model, so was not written.")
    if references[0] is None:
        logger.info(
            f"On {len(sources)} strings of the vocabulary's words, int8 scores BLEU {agreement:.1f} "
            "against the exact model. Give --source and --target, or --corpus, for its cost on real text."
        )
    else:
        before, after = (score(texts, references, bleu).bleu for texts in (wanted, found))
        change = f"{after - before:+.2f}, from {before:.2f} to {after:.2f}"
        logger.info(f"int8 changes BLEU by {change}, on {counted(len(sources), 'line')}.")
    logger.info(f"Here it ran at {exact_seconds / seconds:.2f} times the speed.")
