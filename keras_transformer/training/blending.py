"""The end of fine-tuning: the weights move part of the way back to the parent's.

That restores most of what was lost on general text, of which a run has none to train or validate on.
"""

import statistics

from keras_transformer.artifacts import Arrays, Record
from keras_transformer.training.plan import Plan
from keras_transformer.training.vocabulary_extension import vocabulary_weights

_KEPT_GAIN = 0.85  # a blend must keep this much of what the run gained on validation, by BLEU and by chrF
_SMALLEST_GAIN = 1.0  # below this much BLEU, chance would decide whether a blend keeps the gain
_FEWEST_PAIRS = (
    100  # fewer validation pairs can hide that a blend undoes a house style in every sixth sentence
)


def shares_to_try(parent_share: float, validation_pairs: int) -> list[float]:
    """The whole share is tried only where validation can show what it costs."""
    half = parent_share / 2
    return [parent_share, half] if validation_pairs >= _FEWEST_PAIRS else [half]


def blended(weights: Arrays, parent: Arrays, share: float, plan: Plan) -> Arrays:
    """`weights` with that `share` of the parent's. The rows of new subwords stay as they were trained."""
    # In this form, a frozen weight stays exactly as it is.
    blend = {name: array + share * (parent[name] - array) for name, array in weights.items()}
    if plan.first_new_ids:
        for name, side in vocabulary_weights(plan.config).items():
            first = plan.first_new_ids[side]
            blend[name][first:] = weights[name][first:]
    return blend


def has_clear_gain(tuned: Record, before: Record) -> bool:
    return _gain(tuned, before, "bleu") >= _SMALLEST_GAIN


def keeps_gain(blend: Record, tuned: Record, before: Record) -> bool:
    return all(
        _gain(blend, before, one) >= _KEPT_GAIN * _gain(tuned, before, one) for one in ("bleu", "chrf")
    )


def _gain(result: Record, before: Record, measure: str) -> float:
    """How far a validation `result` is above the parent's, in the mean over the sets."""
    now, then = result["validation"], before["validation"]
    return statistics.fmean(now[name][measure] - then[name][measure] for name in now)
