"""The settings of a run: what the user gave, completed from a preset."""

import dataclasses
import math
import tomllib
import typing
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_transformer import artifacts, checks
from keras_transformer.errors import UserError, argument
from keras_transformer.files.reading import read_text
from keras_transformer.inference.options import SearchDefaults
from keras_transformer.models.config import TransformerConfig

Settings = dict[str, Any]

_MAX_RECIPE_BYTES = 1 << 20  # a corpus that is named by mistake must not be read whole
_MAY_BE_ZERO = ("holdout", "augment", "weight_decay", "r_drop", "length_penalty", "beta_1", "parent_share")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The defaults are the paper's, for the base model; docs/training.md explains each."""

    preset: str | None = None  # None when fine-tuning
    seed: int = 0
    steps: int | None = 100_000
    minutes: float | None = None
    tokens: int = 25_000
    accumulate: int = 1
    max_length: int = 256
    holdout: float = 0.02
    both_ways: bool = False
    temperature: float = 5.0  # this balances several directions, which the paper lacks; see `tempered`
    augment: float = 0.0  # the share of rows that hold varied pairs
    init_scale: float = 1.0  # this multiplies a new model's random weights
    optimizer: str = "adam"
    beta_1: float = 0.9
    beta_2: float = 0.98
    adam_factor: float = 1.0  # with Muon, the rate of the embeddings, as a multiple of the other weights'
    weight_decay: float = 0.0
    peak_rate: float | None = None
    warmup_steps: int = 4000
    decay: str = "inverse_sqrt"
    r_drop: float = 0.0
    clip_norm: float | None = None
    precision: str = "float32"
    xla: bool = True
    save_every: int = 1500
    average: int = 5
    validate_every: int = 6000
    valid_size: int = 3000
    patience: int | None = None
    beam_size: int = 4
    length_penalty: float = 0.6
    split: bool = True
    protect: bool | None = None
    freeze: str | None = None  # the parts not to train, separated by commas
    lora_rank: int | None = None
    parent_share: float = 0.0  # the parent's share of a fine-tuned model's final weights
    prefix: str | None = None  # this replaces the parent's prefix

    def __post_init__(self) -> None:
        for name, kinds in typing.get_type_hints(type(self)).items():
            value = getattr(self, name)
            if value is None and type(None) in typing.get_args(kinds):
                continue
            if kinds in (int, int | None):
                checks.check_size(name, value, smallest=0 if name == "seed" else 1)
            elif kinds in (float, float | None):
                checks.check_amount(name, value, zero=name in _MAY_BE_ZERO)
            elif kinds in (bool, bool | None):
                checks.check_flag(name, value)
        if not isinstance(self.freeze, str | None):
            raise UserError(f'freeze is {self.freeze!r}; give one string, as in "embedding,encoder".')
        if not isinstance(self.prefix, str | None):
            raise UserError(f"prefix is {self.prefix!r}; it must be a string.")
        if self.seed >= 2**31:
            raise UserError(f"seed is {self.seed}; it must be below {2**31}.")
        if self.steps is None and self.minutes is None:
            raise UserError(f"Give {argument('steps')} or {argument('minutes')}.")
        checks.check_size("tokens per accumulated batch", self.tokens // self.accumulate, smallest=8)
        for name in ("holdout", "augment", "beta_1", "beta_2", "parent_share"):
            checks.check_rate(name, getattr(self, name))
        checks.check_choice("optimizer", self.optimizer, ("adam", "muon"))
        checks.check_choice("decay", self.decay, ("inverse_sqrt", "linear"))
        checks.check_choice("precision", self.precision, ("float32", "bfloat16", "float16"))
        SearchDefaults(self.beam_size, self.length_penalty)  # its constructor checks these two


AUGMENT = 0.05  # the default `augment` of every recipe but the paper's
_SHORT_RUN = {
    **{"optimizer": "muon", "weight_decay": 0.1, "beta_1": 0.8, "beta_2": 0.998, "adam_factor": 2.0},
    **{"init_scale": 0.5, "positions": "rotary", "warmup_steps": 100, "decay": "linear"},
    **{"augment": AUGMENT, "beam_size": 5, "length_penalty": 1.0},
}
RECIPES: dict[str, Settings] = {
    "tiny": {
        **_SHORT_RUN,
        **{"steps": 4000, "tokens": 2048, "peak_rate": 0.012, "save_every": 100, "validate_every": 500},
    },
    "small": {
        **_SHORT_RUN,
        **{"steps": 10_000, "tokens": 8192, "peak_rate": 0.007, "save_every": 200, "validate_every": 1000},
    },
    "base": {},
    "big": {"steps": 300_000, "save_every": 600, "average": 20},  # the paper saved every ten minutes
}
RECIPES["student"] = {**RECIPES["tiny"], "beam_size": 1}
# Adam alone learns badly at Muon's rates, and keeps the paper's moments and initial weights.
_ADAM = {"beta_1": Recipe.beta_1, "beta_2": Recipe.beta_2, "init_scale": Recipe.init_scale}
_WITH_ADAM = {
    **dict.fromkeys(("tiny", "student"), _ADAM | {"peak_rate": 0.005, "warmup_steps": 200}),
    "small": _ADAM | {"peak_rate": 0.003, "warmup_steps": 600},
}

RATE_NAMES = ("dropout", "attention_dropout", "activation_dropout", "label_smoothing")
SEARCH_NAMES = tuple(field.name for field in dataclasses.fields(SearchDefaults))
RECIPE_NAMES = tuple(field.name for field in dataclasses.fields(Recipe))
MODEL_NAMES = tuple(one.name for one in dataclasses.fields(TransformerConfig) if not one.name.endswith("_id"))
SIZE_NAMES = tuple(name for name in MODEL_NAMES if name not in RATE_NAMES)


def gather(recipe_file: Path | None, *overrides: Settings) -> Settings:
    """The settings that the user gave. Each of `overrides` wins over the file and over earlier ones."""
    given: Settings = {}
    for layer in (_read_file(recipe_file) if recipe_file else {}, *overrides):
        checks.check_names(layer, RECIPE_NAMES + MODEL_NAMES, "setting")
        if layer.get("steps") is not None and layer.get("minutes") is not None:
            raise UserError("Give steps or minutes, not both.")
        if layer.keys() & {"steps", "minutes"}:
            given.update(steps=None, minutes=None)  # either one replaces an earlier length of both kinds
        given.update(layer)
    # Check the values now, so that an error does not wait for the corpus to be read.
    Recipe(**pick(given, RECIPE_NAMES))
    if "preset" in given:
        TransformerConfig.preset(given["preset"], **pick(given, MODEL_NAMES))
    return given


def pick(settings: Settings, names: Iterable[str]) -> Settings:
    return {name: settings[name] for name in names if name in settings}


def vocabulary_sizes(config: TransformerConfig) -> Settings:
    return pick(dataclasses.asdict(config), ("vocab_size", "target_vocab_size"))


def preset_defaults(preset: str, given: Settings) -> Settings:
    """The preset's settings for a `Recipe`, which depend on the optimizer."""
    for_adam = _WITH_ADAM.get(preset, {}) if given.get("optimizer") == "adam" else {}
    return {"preset": preset, **pick(RECIPES[preset], RECIPE_NAMES), **for_adam}


def model_config(preset: str, given: Settings) -> TransformerConfig:
    """The preset's sizes, overridden by the model options in its recipe, and then by `given`."""
    config = TransformerConfig.preset(preset, **pick(given, MODEL_NAMES))
    # The recipe's options are dropped if they do not fit the user's sizes: rotary heads need an even width.
    with suppress(UserError):
        config = TransformerConfig.preset(preset, **pick(RECIPES[preset] | given, MODEL_NAMES))
    return config


def complete(given: Settings, defaults: Settings, devices: int, has_gpu: bool, precision: str) -> Recipe:
    """Complete `given` with `defaults`. By default, `accumulate` is chosen so that a batch fits memory."""
    recipe = Recipe(**{"precision": precision, **defaults, **pick(given, RECIPE_NAMES)})
    if "accumulate" in given:
        return recipe
    at_once = devices * (8192 if has_gpu else 4096)  # tokens whose activations fit any likely device
    return dataclasses.replace(recipe, accumulate=math.ceil(recipe.tokens / at_once))


def _read_file(path: Path) -> Settings:
    try:
        settings = tomllib.loads(read_text(path, max_bytes=_MAX_RECIPE_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f'{path} is not valid TOML: {error}. A line looks like: preset = "small"') from None
    settings = artifacts.RECIPE_FORMAT.upgrade(settings, path)
    try:
        checks.check_names(settings, RECIPE_NAMES + MODEL_NAMES, "setting")
        Recipe(**pick(settings, RECIPE_NAMES))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return settings


def parse_assignment(text: str) -> tuple[str, Any]:
    """The name and the value of one `--set key=value`."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UserError(f"--set takes key=value, as in dropout=0.2, not {text!r}.")
    if name == "prefix" and value.lower() != "none" and not value.startswith(("'", '"')):
        return name, text.partition("=")[2]  # a prefix keeps its trailing space
    words = {"none": None, "true": True, "false": False}
    if value.lower() in words:
        return name, words[value.lower()]
    for kind in (int, float):
        with suppress(ValueError):
            return name, kind(value)
    return name, value.strip("\"'")
