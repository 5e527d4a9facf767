"""Go or no-go: a candidate's translations against a baseline's."""

from collections.abc import Sequence
from dataclasses import dataclass

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from keras_transformer.evaluation.scores import Scores, score

_SHOWN = 5


@dataclass(frozen=True)
class Regression:
    line: int
    source: str
    reference: str
    baseline: str
    candidate: str
    chrf_change: float


@dataclass(frozen=True)
class Comparison:
    baseline: Scores
    bleu_change: float
    p_value: float  # of a change this large by chance, by the paired bootstrap (Koehn 2004)
    max_drop: float
    go: bool
    regressions: list[Regression]  # the worst, by sentence chrF


def compare(
    pairs: Sequence[tuple[str, str]], candidate: list[str], baseline: list[str], bleu: BLEU, max_drop: float
) -> Comparison:
    references = [reference for _, reference in pairs]
    before, after = score(baseline, references, bleu), score(candidate, references, bleu)
    p_value = 1.0  # for equal outputs sacreBLEU would report its smallest value, as no resample differs more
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
    worst = sorted(regressions, key=lambda regression: regression.chrf_change)[:_SHOWN]
    change = after.bleu - before.bleu
    return Comparison(before, change, p_value, max_drop, change >= -max_drop, worst)
