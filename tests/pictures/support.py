import numpy as np

from keras_transformer.inference.results import Attention


def made_up(source, target=("▁Ein", "▁Hund"), text="A dog", layers=2, heads=3):
    """Random weights, so that no two heads are alike."""
    rng = np.random.default_rng(0)
    s, t = len(source) + 1, len(target) + 1
    shapes = (s, s), (t, t), (t, s)
    weights = (rng.dirichlet(np.full(keys, 0.5), (layers, heads, rows)) for rows, keys in shapes)
    labels = (*source, "</s>"), (*target, "</s>"), ("<s>", *target)
    return Attention(text, "Ein Hund", False, *labels, *weights)
