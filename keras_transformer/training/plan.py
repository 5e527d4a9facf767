"""Settling what a run is: choose and record it at the first start, and hold a resume to the record."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_transformer import artifacts, atomic
from keras_transformer.data.encoded import Encoding
from keras_transformer.errors import UserError
from keras_transformer.models.config import TransformerConfig
from keras_transformer.progress import say
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer
from keras_transformer.training import checkpoints
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.fine_tuning import Parent, frozen_weights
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


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    config: TransformerConfig
    tokenizers: tuple[Tokenizer, Tokenizer]
    asked_sizes: Settings  # the vocabularies may have come out smaller
    data: dict[str, list[dict[str, Any]]]
    weights: list[float] | None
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


def settle(
    inputs: Inputs, parent: Parent | None, given: Settings, folder: RunFolder, cluster: Cluster
) -> Plan:
    """The chief's part: the plan, with the record and the prepared data in the folder."""
    data, plan = inputs.fingerprint(), Plan.read(folder)
    has_model = (folder.root / artifacts.MANIFEST).exists()
    if plan is not None and not checkpoints.saved(folder.checkpoints):
        if has_model and plan.finished:
            raise folder.not_resumable()
        # A run that never reached a checkpoint binds nobody, but its prepared data may still serve.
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
    # First, so that its refusals need not wait for the corpus.
    inherited = _inherit(parent, given, cluster) if parent else None
    with atomic.scratch_folder(folder.training) as scratch:
        cleaned = read_and_clean(inputs, given.get("holdout", Recipe.holdout), scratch)
        if parent:
            parent.check_spelling(cleaned.sample.items)
        plan = inherited or _from_nothing(cleaned, given, cluster)
        weights = list(inputs.weights) if inputs.weights else None
        plan = dataclasses.replace(
            plan, data=data, weights=weights, languages=inputs.languages or plan.languages
        )
        write_prepared(inputs, cleaned, plan.encoding, folder.data, plan.data_key)
    plan.write(folder)
    return plan


def _from_nothing(cleaned: Cleaned, given: Settings, cluster: Cluster) -> Plan:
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
    frozen_weights(bundle.model, recipe)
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
    return {name: value for name, value in given.items() if value != _settings(plan)[name]}


def _difference(plan: Plan, data: dict, parent: Parent | None, given: Settings) -> str | None:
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
    return {role: [[entry.get("read_as"), entry["sha256"]] for entry in data[role]] for role in data}


def _tokenizer_paths(folder: RunFolder) -> list[Path]:
    return [folder.training / f"{side}.model" for side in ("source", "target")]


def _read_tokenizer(path: Path, sha256: str) -> Tokenizer:
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} is missing or damaged, so the run cannot resume. Restore it from a copy.")
    return load_tokenizer(content)
