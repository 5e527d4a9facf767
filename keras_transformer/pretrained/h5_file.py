"""`tf_model.h5`, as the TensorFlow models of transformers 2 to 4 wrote it.

A weight lies at LAYER/SCOPE/.../VARIABLE:0, where the scopes spell PyTorch's name:

    encoder/tf_t5with_lm_head_model/encoder/block_._0/layer_._0/SelfAttention/q/kernel:0
    model/tf_marian_mt_model/model/encoder/layers.0/fc1/bias:0
    mlm___cls/tf_bert_for_pre_training/mlm___cls/predictions/transform/LayerNorm/gamma:0
"""

from functools import partial
from pathlib import Path

import h5py
import numpy as np

from keras_transformer.errors import UserError
from keras_transformer.pretrained.tensors import Loaders, reading

_VARIABLES = {"kernel": "weight", "embeddings": "weight", "gamma": "weight", "beta": "bias"}


def read_h5(path: Path) -> Loaders:
    loaders: Loaders = {}

    def add(place: str, item: h5py.HLObject) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        if item.external or item.is_virtual:
            raise UserError(f"{path} takes {place} from another file, which a checkpoint may not do.")
        name = _torch_name(place)
        if name in loaders:
            raise UserError(f"{path} has two tensors that stand for {name}; one is {place}.")
        loaders[name] = partial(_load, path, place)

    with reading(path), h5py.File(path, "r") as file:
        file.visititems(add)
    return loaders


def _load(path: Path, place: str) -> np.ndarray:
    with reading(path), h5py.File(path, "r") as file:
        array = np.asarray(file[place], "float32")
    return array.T if place.endswith("/kernel:0") else array


def _torch_name(place: str) -> str:
    *scopes, variable = place.removesuffix(":0").split("/")
    scopes = [scope for scope in scopes[1:] if not scope.startswith("tf_")]
    for shared in ("model.shared", "shared"):  # its scope is repeated or nested, depending on the release
        if shared in scopes:
            scopes = [shared]
    # `a___b` stands for b, and `a_._0` for a.0.
    scopes = [scope.rpartition("___")[2].replace("_._", ".") for scope in scopes]
    return ".".join([*scopes, _VARIABLES.get(variable, variable)])
