"""Training that starts from another model: its settings, frozen parts and LoRA."""

import dataclasses
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer import artifacts, store
from keras_transformer.checks import check_names
from keras_transformer.errors import Adapted, UserError
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.lora import enable_lora
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import named_weights, read_weights
from keras_transformer.training.recipe import MODEL_NAMES, RATE_NAMES, Recipe, Settings, pick

_STEP_SIZE = 0.003  # of the typical weight: 1e-4 for weights of 0.03, 1e-3 for T5's of 0.3
_LORA_FACTOR = 3  # an adapter starts at zero, and has few directions to move in
_MOST_UNKNOWN = 0.01


@dataclass(frozen=True)
class Parent:
    """The model folder of `--from`."""

    bundle: store.Bundle
    identity: dict[str, Any]  # for the child's manifest

    @classmethod
    def open(cls, folder: Path) -> "Parent":
        bundle = store.load(folder)
        sha256 = artifacts.read_manifest(folder)["files"]["weights"]["sha256"]
        return cls(bundle, {"name": str(folder), "sha256": sha256, "parent": bundle.history.get("parent")})

    def config(self, given: Settings) -> TransformerConfig:
        config = self.bundle.model.config
        for name, value in pick(given, ("preset", *MODEL_NAMES)).items():
            if name not in RATE_NAMES and value != getattr(config, name, None):
                raise UserError(f"With --from, the parent model fixes {name}. Leave it out.")
        return dataclasses.replace(config, **pick(given, RATE_NAMES))

    def defaults(self, given: Settings, has_gpu: bool) -> Settings:
        """Adam moves each weight by about the rate, so the rate follows the size of the weights."""
        kernels = [
            array for name, array in read_weights(self.bundle.model).items() if name.endswith(".kernel")
        ]
        rate = _STEP_SIZE * statistics.median(float(np.sqrt(np.mean(kernel**2))) for kernel in kernels)
        return {
            **self.bundle.search,
            "peak_rate": float(f"{rate * (_LORA_FACTOR if given.get('lora_rank') else 1):.1g}"),
            "steps": 1000,
            "tokens": 8192 if has_gpu else 2048,
            "warmup_steps": 100,
            "decay": "linear",
            "save_every": 250,
            "validate_every": 250,
            "average": 1,
            "valid_size": 3000 if has_gpu else 200,
        }

    def check_spelling(self, pairs: Sequence[tuple[str, str]]) -> None:
        """An imported vocabulary may not cover the corpus's script."""
        tokenizers = {"source": self.bundle.tokenizer, "target": self.bundle.target_tokenizer}
        sides = zip(*pairs[:: len(pairs) // 2000 + 1], strict=True)
        for (side, tokenizer), texts in zip(tokenizers.items(), sides, strict=True):
            unknown = [not tokenizer.pieces[piece] for ids in tokenizer.encode(texts) for piece in ids]
            if unknown and (share := statistics.fmean(unknown)) > _MOST_UNKNOWN:
                message = f"The parent's vocabulary cannot spell {share:.0%} of the {side}'s pieces."
                warnings.warn(f"{message} Start from a model of these languages.", Adapted, stacklevel=2)


def adapt(model: Transformer, recipe: Recipe) -> None:
    """Leave trainable only what the recipe trains."""
    if recipe.lora_rank:
        enable_lora(model, recipe.lora_rank)
    weights = named_weights(model)
    for name in frozen_weights(model, recipe):
        weights[name].trainable = False
    if not model.trainable_weights:
        raise UserError(f"freeze={recipe.freeze} leaves nothing to train.")


def frozen_weights(model: Transformer, recipe: Recipe) -> list[str]:
    """A part is any beginning of weights' names, such as `embedding` or `encoder.layers.0`."""
    parts = [part.strip() for part in recipe.freeze.split(",")] if recipe.freeze else []
    names = list(named_weights(model))
    if wrong := [part for part in parts if not any(f"{name}.".startswith(f"{part}.") for name in names)]:
        check_names(wrong, {name.split(".")[0] for name in names}, "part to freeze called")
    return [name for name in names if any(f"{name}.".startswith(f"{part}.") for part in parts)]
