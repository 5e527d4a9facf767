"""A shortlist for each hypothesis: estimate all logits cheaply, then compute only the best ones exactly.

The estimate is a low-rank copy of the output layer (after Shim et al. 2017, SVD-softmax). Unlike a table of
likely translations, it needs no corpus, rules no piece out, and never depends on the batch's other rows.
Only the SavedModel uses it.
"""

import random
from typing import NamedTuple

import numpy as np

from keras_transformer.inference.options import MAX_OUTPUT_PIECES, MAX_SOURCE_PIECES, SearchOptions
from keras_transformer.inference.requests import Engine, Request
from keras_transformer.languages.directions import LanguageRequest
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.tokenizer import sample_texts

LEAST_PIECES = 8192  # A smaller output layer costs less than the detour.
_SAMPLES, _SAMPLE_LENGTH = 256, 32
_RANK = 3 / 8  # The estimate's rank, as a share of d_model.
_DAMPING = 0.02  # This share of the mean variance is kept for directions that the sample hardly shows.


class Estimate(NamedTuple):
    """logits ≈ (x down) upᵀ + bias, but for a shift of each row."""

    down: np.ndarray  # [D, rank]
    up: np.ndarray  # [V, rank]
    bias: np.ndarray  # [V]
    shift: np.ndarray  # [D]; the exact logits are higher by x · shift


def sample_pairs(info: ModelInfo, exact: Engine) -> tuple[list[list[int]], list[list[int]]]:
    """Ids of made-up texts and their translations. Fitting on those leaves the test corpus unseen."""
    texts = sample_texts(info.tokenizer, _SAMPLES, commonest=None)
    offered, draw = info.directions, random.Random(0)
    pairs = draw.choices(offered.pairs(), k=len(texts)) if offered.has_choice else [()] * len(texts)
    chosen = [offered.choose(LanguageRequest(*pair)) for pair in pairs]
    options = SearchOptions(beam_size=1, max_length=_SAMPLE_LENGTH, split=False)
    found = exact.translate([Request(*row, options) for row in zip(texts, chosen, strict=True)])
    sources, targets = [], []
    for (_, prompt), text, translation in zip(chosen, texts, found, strict=True):
        sources.append(prompt.source_ids(info.tokenizer.encode([prompt.prefix + text])[0]))
        targets.append(prompt.target_ids(info.target_tokenizer.encode([translation.text])[0]))
    return (
        [ids[: info.config.most_pieces(MAX_SOURCE_PIECES)] for ids in sources],
        [ids[: info.config.most_pieces(MAX_OUTPUT_PIECES)] for ids in targets],
    )


def fit_estimate(table: np.ndarray, bias: np.ndarray, states: np.ndarray) -> Estimate:
    """The estimate with the least squared error on the decoder outputs `states` `[n, D]`."""
    shift, mean = table.mean(axis=0), states.mean(axis=0)
    centred = table - shift
    variances, axes = np.linalg.eigh(np.cov(states.T))
    deviations = np.sqrt(variances + _DAMPING * variances.mean() + 1e-12)
    spread = centred @ (axes * deviations).astype("float32")
    kept = np.linalg.eigh(spread.T @ spread)[1][:, -max(1, round(_RANK * table.shape[1])) :]
    down, up = axes / deviations @ kept, spread @ kept
    offset = bias + centred @ mean - up @ (mean @ down)
    return Estimate(*(np.ascontiguousarray(array, "float32") for array in (down, up, offset, shift)))
