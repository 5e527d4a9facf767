"""Attention as one HTML file, which loads nothing."""

import base64
import json
from importlib.resources import files

import numpy as np

from keras_transformer.inference.results import Attention
from keras_transformer.visualization.attention_views import PALETTE, TICKS, shades, views


def attention_page(found: Attention) -> bytes:
    data = {
        "text": found.text,
        "translation": found.translation,
        "palette": PALETTE.tolist(),
        "shades": shades(np.arange(1001) / 1000).tolist(),  # of each weight in thousandths
        "ticks": TICKS,
        "views": [
            {**view._asdict(), "shape": view.weights.shape, "weights": _thousandths(view.weights)}
            for view in views(found)
        ],
    }
    page, script = (
        (files(__package__) / f"attention_page.{kind}").read_text(encoding="utf-8") for kind in ("html", "js")
    )
    # With no "<" in the data, no text can end its <script>.
    embedded = json.dumps(data, ensure_ascii=False).replace("<", "\\u003c")
    return page.replace("{{script}}", script).replace("{{data}}", embedded).encode()


def _thousandths(weights: np.ndarray) -> str:
    rounded = np.rint(1000 * np.nan_to_num(weights).clip(-32, 32))  # a subclass's need not lie in [0, 1]
    return base64.b64encode(rounded.astype("<i2").tobytes()).decode()
