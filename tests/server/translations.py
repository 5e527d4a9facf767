"""A request to each of a translator's signatures, and the comparison of two answers."""

import numpy as np

from keras_transformer.inference.signatures import INPUT_TYPES

_ROWS = {
    "text": ["She has counted two birds.", "We sold nine books on May 4. He has ten cats.", "", "Süd 🦘 ½"],
    "target": ["Sie hat zwei Vögel gezählt.", "Wir", "", "Süd"],
    "beam_size": [3, -1, 1, 2],
    "max_length": [-1, 20, -1, 6],
    "no_repeat_ngram": [-1, 2, -1, -1],
    "length_penalty": [1, -1, -1, 0],
    "split": [True, True, False, False],
    "target_prefix": ["", "Wir", "", ""],
    "glossary": ["birds\tBücher", "", "", ""],
    "examples": ["She has counted ten birds.\tSie zählte zehn Vögel.\n", "", "a\tb", "no tab"],
    "temperature": [1, 0.7, 1, 2],
    "top_k": [-1, 5, -1, 3],
    "top_p": [0.9, 1, 1, 1],
    "seed": [1, 2, 3, 4],
}


def columns(names):
    """These inputs, as a `Runner` takes them."""
    return {
        name: np.array([text.encode() for text in _ROWS[name]], object)
        if INPUT_TYPES[name] == "string"
        else np.array(_ROWS[name], INPUT_TYPES[name])
        for name in names
    }


def assert_same(found, wanted, tolerance=1e-4):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            assert found[name].tolist() == values.tolist(), name
