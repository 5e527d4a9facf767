"""`model.safetensors`."""

from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import safe_open

from keras_transformer.pretrained.tensors import Loaders, reading


def read_safetensors(path: Path) -> Loaders:
    with reading(path), safe_open(path, "numpy") as file:
        names = file.keys()
    return {name: partial(_load, path, name) for name in names}


def _load(path: Path, name: str) -> np.ndarray:
    with reading(path), safe_open(path, "numpy") as file:
        return file.get_tensor(name)
