"""What a run is: its settings, vocabularies and data, and the model that it starts from, if any.

The first command chooses these and records them. One that resumes the run is checked against the record.
"""

import dataclasses
import hashlib
import json
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer import artifacts, atomic, store
from keras_transformer.checks import check_names
from keras_transformer.data.encoded import Encoding
from keras_transformer.errors import Adapted, UserError
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.lora import enable_lora
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import named_weights, read_weights
from keras_transformer.progress import say
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer
from keras_transformer.training import checkpoints
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.preparation import Cleaned, Inputs, Prepared, read_and_clean, write_prepared
from keras_transformer.training.recipe import (
    MODEL_NAMES,
    RATE_NAMES,
    RECIPE_NAMES,
    RECIPES,
    Recipe,
    Settings,
    choose_preset,
    complete,
    pick,
)

# These shaped the weights or the prepared data. Any other setting may change when a run resumes.
_SIZES = tuple(name for name in MODEL_NAMES if name not in RATE_NAMES)
_FIXED = ("preset", "seed", "max_length", "holdout", "freeze", "lora_rank", *_SIZES)

_STEP_SIZE = 0.003  # fine-tuning's rate over the typical weight: 1e-4 for weights of 0.03, 1e-3 for T5's 0.3
_LORA_FACTOR = 3  # LoRA's rate is higher, as an adapter starts at zero and has few directions to move in
_MOST_UNKNOWN = 0.01  # the share of pieces that the parent's vocabulary may lack without a warning


@dataclass(frozen=True)
class Plan:
    """Everything that defines a run. The fields are the keys of `run.json`."""

    recipe: Recipe
    config: TransformerConfig
    tokenizers: tuple[Tokenizer, Tokenizer]
    asked_sizes: Settings  # the vocabulary sizes asked for; those in `config` may have come out smaller
    data: dict[str, list[dict[str, Any]]]  # from `Inputs.fingerprint`
    weights: list[float] | None  # how often each corpus is drawn from
    languages: tuple[str, str] | None
    prefix: str = ""
    parent: dict[str, Any] | None = None  # the identity of the model that the run started from
    finished: dict[str, Any] | None = None  # the step at which the run ended, and its best result

    @property
    def encoding(self) -> Encoding:
        recipe = self.recipe
        longest = min(recipe.max_length, self.config.position_limit or recipe.max_length)
        return Encoding(*self.tokenizers, min(longest, recipe.tokens // recipe.accumulate), self.prefix)

    @property
    def data_key(self) -> str:
        """A hash of all that the prepared data depends on, which tells whether it can be used again."""
        parts = json.dumps(
            [_contents(self.data), self.recipe.holdout, self.encoding.max_length, self.prefix]
        ).encode()
        return hashlib.sha256(
            parts + b"".join(tokenizer.serialized for tokenizer in self.tokenizers)
        ).hexdigest()

    def write(self, folder: RunFolder) -> None:
        for tokenizer, path in zip(self.tokenizers, _tokenizer_paths(folder), strict=True):
            atomic.write_bytes(path, tokenizer.serialized)
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        record.update(recipe=dataclasses.asdict(self.recipe), config=dataclasses.asdict(self.config))
        record["tokenizers"] = [
            hashlib.sha256(tokenizer.serialized).hexdigest() for tokenizer in self.tokenizers
        ]
        folder.write_record(record)

    @classmethod
    def read(cls, folder: RunFolder) -> "Plan | None":
        if (record := folder.read_record()) is None:
            return None
        try:
            tokenizers = tuple(map(_read_tokenizer, _tokenizer_paths(folder), record["tokenizers"]))
            record.update(recipe=Recipe(**record["recipe"]), config=TransformerConfig(**record["config"]))
            record.update(tokenizers=tokenizers, languages=tuple(record["languages"] or ()) or None)
            return cls(**record)
        except (KeyError, TypeError) as error:
            raise UserError(f"The run's record in {folder.training} is damaged: {error!r}.") from None


@dataclass(frozen=True)
class Parent:
    """The model that a fine-tuning run starts from: the folder of `--from`."""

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
        """The recipe for fine-tuning. Adam moves a weight by about the rate, so that follows their size."""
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
        """Warn if the parent's vocabulary cannot spell the corpus, as an imported one may lack its script."""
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
    """The weights that `freeze` covers. It lists prefixes of their names, such as `encoder.layers.0`."""
    parts = [part.strip() for part in recipe.freeze.split(",")] if recipe.freeze else []
    names = list(named_weights(model))
    if wrong := [part for part in parts if not any(f"{name}.".startswith(f"{part}.") for name in names)]:
        check_names(wrong, {name.split(".")[0] for name in names}, "part to freeze called")
    return [name for name in names if any(f"{name}.".startswith(f"{part}.") for part in parts)]


def settle(
    inputs: Inputs, parent: Parent | None, given: Settings, folder: RunFolder, cluster: Cluster
) -> Plan:
    """The plan of a new or a resumed run, which is also written to the folder. Only the chief calls this."""
    data, plan = inputs.fingerprint(), Plan.read(folder)
    has_model = artifacts.kind_of(folder.root) is artifacts.Kind.MODEL
    if plan is not None and not checkpoints.saved(folder.checkpoints):
        if has_model and plan.finished:
            raise folder.not_resumable()
        # A run that never reached a checkpoint has nothing to lose, so another command may replace it. The
        # same command keeps the plan, to use its prepared data again.
        if not has_model and (_difference(plan, data, parent, given) or _changes(plan, given)):
            plan = None
    if plan is None:
        return _begin(inputs, data, parent, given, folder, cluster)

    if difference := _difference(plan, data, parent, given):
        raise UserError(
            f"{folder.root} holds a run with {difference}. "
            "Repeat its command to resume it, or pick another --out."
        )
    if changes := _changes(plan, given):
        say("Changed for the rest of the run: " + ", ".join(f"{k}={v}" for k, v in changes.items()) + ".")
    plan = dataclasses.replace(
        plan,
        recipe=dataclasses.replace(plan.recipe, **pick(changes, RECIPE_NAMES)),
        config=dataclasses.replace(plan.config, **pick(changes, MODEL_NAMES)),
        weights=list(inputs.weights) if inputs.weights else plan.weights,
    )
    plan.write(folder)
    return plan


def prepared_data(inputs: Inputs, plan: Plan, folder: Path, fallback: Path) -> Prepared:
    """The data in `folder` if it is this plan's, else the same prepared anew in `fallback`."""
    if _contents(inputs.fingerprint()) != _contents(plan.data):
        raise UserError("This worker's data differs from the chief's. Give all workers the same files.")
    if prepared := Prepared.find(folder, plan.data_key):
        return prepared
    with atomic.scratch_folder(fallback.parent) as scratch:
        cleaned = read_and_clean(inputs, plan.recipe.holdout, scratch)
        return write_prepared(inputs, cleaned, plan.encoding, fallback, plan.data_key)


def _begin(
    inputs: Inputs, data: dict, parent: Parent | None, given: Settings, folder: RunFolder, cluster: Cluster
) -> Plan:
    if parent is None and (given.get("freeze") or given.get("lora_rank")):
        raise UserError("freeze and lora_rank are for fine-tuning. Give the model to start from with --from.")
    # Check the settings against the parent first, so that an error does not wait for the corpus to be read.
    inherited = _inherit(parent, given, cluster) if parent else None
    with atomic.scratch_folder(folder.training) as scratch:
        cleaned = read_and_clean(inputs, given.get("holdout", Recipe.holdout), scratch)
        if parent:
            parent.check_spelling(cleaned.sample.items)
        plan = inherited or _from_scratch(cleaned, given, cluster)
        weights = list(inputs.weights) if inputs.weights else None
        plan = dataclasses.replace(
            plan, data=data, weights=weights, languages=inputs.languages or plan.languages
        )
        write_prepared(inputs, cleaned, plan.encoding, folder.data, plan.data_key)
    plan.write(folder)
    return plan


def _from_scratch(cleaned: Cleaned, given: Settings, cluster: Cluster) -> Plan:
    preset = given.get("preset") or choose_preset(sum(cleaned.counts), cluster.has_gpu)
    if not given.get("preset"):
        say(f"Chose the preset {preset} for {sum(cleaned.counts):,} pairs on {cluster}.")
    defaults = {"preset": preset, **RECIPES[preset]}
    recipe = complete(given, defaults, cluster.devices, cluster.has_gpu, cluster.best_precision)
    asked = TransformerConfig.preset(preset, **pick(given, MODEL_NAMES))
    source, target = _learn_vocabularies(cleaned, asked)
    target_size = target.vocab_size if asked.target_vocab_size else None
    config = dataclasses.replace(asked, vocab_size=source.vocab_size, target_vocab_size=target_size)
    sizes = {"vocab_size": asked.vocab_size, "target_vocab_size": asked.target_vocab_size}
    return Plan(recipe, config, (source, target), sizes, {}, None, None)


def _inherit(parent: Parent, given: Settings, cluster: Cluster) -> Plan:
    bundle, config = parent.bundle, parent.config(given)
    defaults = parent.defaults(given, cluster.has_gpu)
    recipe = complete(given, defaults, cluster.devices, cluster.has_gpu, cluster.best_precision)
    frozen_weights(bundle.model, recipe)  # refuses a part that the model does not have
    tokenizers = bundle.tokenizer, bundle.target_tokenizer
    return Plan(recipe, config, tokenizers, {}, {}, None, bundle.languages, bundle.prefix, parent.identity)


def _learn_vocabularies(cleaned: Cleaned, config: TransformerConfig) -> tuple[Tokenizer, Tokenizer]:
    pairs = cleaned.sample.items
    say(f"Learning the vocabulary from {len(pairs):,} pairs.")
    if config.target_vocab_size is None:
        shared = Tokenizer.train(pairs, config.vocab_size)
        return shared, shared
    sources, targets = zip(*pairs, strict=True)
    return Tokenizer.train(sources, config.vocab_size), Tokenizer.train(targets, config.target_vocab_size)


def _settings(plan: Plan) -> Settings:
    return {**dataclasses.asdict(plan.recipe), **dataclasses.asdict(plan.config), **plan.asked_sizes}


def _changes(plan: Plan, given: Settings) -> Settings:
    """The given settings that differ from the recorded ones."""
    return {name: value for name, value in given.items() if value != _settings(plan)[name]}


def _difference(plan: Plan, data: dict, parent: Parent | None, given: Settings) -> str | None:
    """Why this command cannot resume the recorded run, as the end of a message; None if it can."""
    if (plan.parent and plan.parent["sha256"]) != (parent and parent.identity["sha256"]):
        return f"--from {plan.parent['name']}, as it was then" if plan.parent else "no --from"
    for role, entries in plan.data.items():
        if _contents(data)[role] != _contents(plan.data)[role]:
            names = ", ".join(entry["name"] for entry in entries) or "none"
            return f"other {role} data ({names}, as it was then)"
    for name, value in pick(_changes(plan, given), _FIXED).items():
        return f"{name}={_settings(plan)[name]}, not {value}"
    return None


def _contents(data: dict) -> dict[str, list]:
    """A fingerprint without the files' names, which may change between two starts of a run."""
    return {role: [[entry.get("read_as"), entry["sha256"]] for entry in data[role]] for role in data}


def _tokenizer_paths(folder: RunFolder) -> list[Path]:
    return [folder.training / f"{side}.model" for side in ("source", "target")]


def _read_tokenizer(path: Path, sha256: str) -> Tokenizer:
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} is missing or damaged, so the run cannot resume. Restore it from a copy.")
    return load_tokenizer(content)
