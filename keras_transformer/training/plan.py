"""What a run is: its settings, vocabularies and data, and the model that it starts from, if any."""

import dataclasses
import hashlib
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer import artifacts, atomic
from keras_transformer.checks import check_names
from keras_transformer.data.batching import tempered
from keras_transformer.data.encoded import EncodedCorpus, Encoding
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions, LanguageRequest
from keras_transformer.languages.tags import Languages
from keras_transformer.models import store
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import named_weights, read_weights
from keras_transformer.optimization.step import freeze_rows
from keras_transformer.progress import logger
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer
from keras_transformer.training import recipe as recipes
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.new_pieces import Vocabularies, tables, with_new_rows
from keras_transformer.training.preparation import Cleaned, read_and_clean
from keras_transformer.training.recipe import (
    RATE_NAMES,
    SIZE_NAMES,
    Recipe,
    Settings,
    pick,
)
from keras_transformer.training.routes import Routes
from keras_transformer.training.synthesizer import BACK_TRANSLATED
from keras_transformer.training.tuning import tune

_STEP_SIZE = 0.003  # fine-tuning's rate over the typical weight: 1e-4 for weights of 0.03, 1e-3 for T5's 0.3
_LORA_FACTOR = 3  # LoRA's rate is higher, as an adapter starts at zero and has few directions to move in


@dataclass(frozen=True)
class Plan:
    """Everything that defines a run. The fields are the keys of `run.json`."""

    recipe: Recipe
    config: TransformerConfig
    tokenizers: tuple[Tokenizer, Tokenizer]
    asked_sizes: Settings  # the vocabulary sizes asked for; those in `config` may have come out smaller
    data: dict[str, list[dict[str, Any]]]  # from `Inputs.fingerprint`
    weights: list[float] | None  # how often each corpus is drawn from
    directions: Directions  # stored as in a manifest
    routes: Routes | None = None  # if the model has several directions
    parent: dict[str, Any] | None = None  # the identity of the model that the run started from
    parent_competes: bool = True  # not if it would offer a direction that it never learnt
    first_new_ids: list[int] | None = None  # of each side, if fine-tuning added pieces
    finished: dict[str, Any] | None = None  # the step at which the run ended, and its best result

    def encoding(self, route: Languages | None = None) -> Encoding:
        """For pairs in that direction, or in the default one."""
        recipe, prompt = self.recipe, self.directions.choose(LanguageRequest(*route or ())).prompt
        longest = min(recipe.max_length, self.config.position_limit or recipe.max_length)
        return Encoding(*self.tokenizers, min(longest, recipe.tokens // recipe.accumulate), prompt)

    @property
    def encodings(self) -> list[Encoding]:
        """Of each prepared corpus."""
        found = list(map(self.encoding, self._corpus_routes))
        if count := len(self.data.get("back-translated", ())):
            tag = self.tokenizers[0].piece_names.index(BACK_TRANSLATED)
            found[-count:] = [dataclasses.replace(found[-1], tag=tag)] * count
        return found

    @property
    def _corpus_routes(self) -> Sequence[Languages | None]:
        """The prepared corpora are those given and any reverses, the same distilled, then plain text."""
        texts = len(self.data.get("monolingual", ())) + len(self.data.get("back-translated", ()))
        if not self.routes:
            return [None] * (len(self.data["training"]) * self._versions + texts)
        real = [*self.routes.with_reverses(self.routes.training)]
        return [*real * self._versions, *self.routes.training[:1] * texts]

    @property
    def _versions(self) -> int:
        """Of each corpus: with its own targets, and with a teacher's."""
        return 2 if "teacher" in self.data else 1

    @property
    def marked(self) -> bool:
        """Whether each target starts with a mark."""
        return self.directions.default.prompt.target_mark is not None

    @property
    def data_key(self) -> str:
        """A hash of all that the prepared data depends on, which tells whether it can be used again."""
        encoding = self.encoding()
        parts = [contents(self.data), self.recipe.holdout, encoding.max_length, encoding.prompt.prefix]
        if self.routes:
            parts.append([self.encoding(route).prompt for route in self.routes.trained])
        return _sha256(json.dumps(parts).encode() + b"".join(one.serialized for one in self.tokenizers))

    def shares(self, corpora: Sequence[EncodedCorpus]) -> Sequence[float] | None:
        """How often each prepared corpus is drawn from. None means by its size."""
        if self.weights:
            given, ways = len(self.data["training"]), 2 if self.routes and self.routes.both_ways else 1
            each = [weight / self._versions for weight in self.weights[:given]]
            return each * ways * self._versions + self.weights[given:]
        if not self.routes or len(self.routes.trained) == 1:
            return None
        return tempered(corpora, self._corpus_routes, self.recipe.temperature)

    def write(self, folder: RunFolder) -> None:
        for tokenizer, path in zip(self.tokenizers, folder.tokenizers, strict=True):
            atomic.write_bytes(path, tokenizer.serialized)
        atomic.write_bytes(folder.record, artifacts.to_json(artifacts.RUN_FORMAT.stamp(self.as_record())))

    def as_record(self) -> artifacts.Record:
        """The plan as JSON, in which hashes stand for the tokenizers."""
        hashes = [_sha256(tokenizer.serialized) for tokenizer in self.tokenizers]
        plain = dataclasses.replace(self, tokenizers=hashes, directions=None)  # type: ignore[arg-type]
        return {**dataclasses.asdict(plain), "config": self.config.as_stored(), **self.directions.as_record()}

    @classmethod
    def from_record(cls, record: artifacts.Record, tokenizers: Iterable[Tokenizer]) -> "Plan":
        parsed: dict[str, Any] = {
            "recipe": Recipe(**record["recipe"]),
            "config": TransformerConfig(**record["config"]),
            "tokenizers": tuple(tokenizers),
            "directions": Directions.from_record(record),
            "routes": record["routes"] and Routes.from_record(record["routes"]),
        }
        of_directions = Directions().as_record()
        return cls(**{name: value for name, value in record.items() if name not in of_directions} | parsed)

    @classmethod
    def read(cls, folder: RunFolder) -> "Plan":
        try:
            record = artifacts.RUN_FORMAT.upgrade(json.loads(folder.record.read_bytes()), folder.record)
            stored = zip(folder.tokenizers, record["tokenizers"], strict=True)
            return cls.from_record(record, [_read_tokenizer(folder, *one) for one in stored])
        except UserError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            advice = f"Restore it from a copy. {folder.elsewhere}"
            raise UserError(f"{folder.record} is damaged ({cause}). {advice}") from None


class Parent:
    """The model that a fine-tuning run starts from."""

    def __init__(self, folder: Path) -> None:
        self.bundle = store.load(folder)
        self._weights = read_weights(self.bundle.model)
        sha256 = artifacts.read_manifest(folder)["files"]["weights"]["sha256"]
        self.identity = {"name": str(folder), "sha256": sha256, "parent": self.bundle.history.get("parent")}

    def plan(self, given: Settings, data: dict, cluster: Cluster) -> Plan:
        """The plan for fine-tuning this model. It is an error if a setting does not fit the model."""
        bundle, config, has_gpu = self.bundle, self.bundle.model.config, cluster.has_gpu
        for name, value in pick(given, ("preset", *SIZE_NAMES)).items():
            if value != getattr(config, name, None):
                raise UserError(f"In fine-tuning, the parent model fixes {name}. Leave it out.")
        config = dataclasses.replace(config, **pick(given, RATE_NAMES))

        # Adam moves a weight by about the learning rate, so the rate follows the weights' size.
        kernels = [array for name, array in self._weights.items() if name.endswith(".kernel")]
        rate = _STEP_SIZE * statistics.median(float(np.sqrt(np.mean(kernel**2))) for kernel in kernels)
        defaults = {
            **bundle.search,
            "peak_rate": float(f"{rate * (_LORA_FACTOR if given.get('lora_rank') else 1):.1g}"),
            "steps": 1000,
            "augment": recipes.AUGMENT,
            "tokens": 8192 if has_gpu else 2048,
            "warmup_steps": 100,
            "decay": "linear",
            "save_every": 250,
            "validate_every": 250,
            "average": 1,
            "valid_size": 3000 if has_gpu else 200,
        }
        recipe = recipes.complete(given, defaults, cluster.devices, has_gpu, cluster.best_precision)
        pair = bundle.tokenizer, bundle.target_tokenizer
        sizes = {"vocab_size": config.vocab_size, "target_vocab_size": config.target_vocab_size}
        return Plan(recipe, config, pair, sizes, data, None, bundle.directions, parent=self.identity)

    def prepare(self, inputs: Inputs, given: Settings, plan: Plan, scratch: Path) -> tuple[Plan, Cleaned]:
        """Read the data, and give `plan` its directions and the pieces that it needs."""
        recipe, vocabularies = plan.recipe, Vocabularies(self.bundle)
        # The settings are checked first, so that an error does not wait for the corpus to be read.
        adapt(self.bundle.model, plan)  # only to check `freeze`: the run builds its own model
        tuning = tune(self.bundle.directions, inputs, recipe.both_ways, recipe.prefix, vocabularies)
        for note in tuning.notes:
            logger.info(note)
        if self.bundle.directions.groups and not (tuning.directions.languages or "split" in given):
            recipe = dataclasses.replace(recipe, split=False)  # the parent takes such a text whole
        cleaned = read_and_clean(inputs, recipe.holdout, scratch, tuning.routes)
        pairs = [pair for sample in cleaned.samples.values() for pair in sample]
        sources, targets = zip(*pairs, strict=True)
        vocabularies.spell(*((sources + targets,) * 2 if recipe.both_ways else (sources, targets)))
        if inputs.reverse:
            vocabularies.add_source_mark(BACK_TRANSLATED)
        source, target = vocabularies.tokenizers
        has_grown = (source, target) != plan.tokenizers
        return dataclasses.replace(
            plan,
            recipe=recipe,
            config=vocabularies.fit(plan.config),
            tokenizers=(source, target),
            directions=tuning.directions,
            routes=tuning.routes,
            parent_competes=tuning.parent_competes,
            first_new_ids=[one.vocab_size for one in plan.tokenizers] if has_grown else None,
        ), cleaned

    def weights_for(self, plan: Plan) -> artifacts.Arrays:
        """Those that the run starts from."""
        return with_new_rows(self._weights, self.bundle, plan.tokenizers, plan.config)


def adapt(model: Transformer, plan: Plan) -> None:
    """Leave trainable only what the recipe trains, and the rows of any new pieces."""
    recipe = plan.recipe
    if recipe.lora_rank:
        model.enable_lora(recipe.lora_rank)
    weights = named_weights(model)
    # `freeze` lists prefixes of the weights' names, such as `encoder.layers.0`.
    for part in map(str.strip, recipe.freeze.split(",") if recipe.freeze else ()):
        frozen = [weight for name, weight in weights.items() if f"{name}.".startswith(f"{part}.")]
        if not frozen:
            check_names([part], {name.split(".")[0] for name in weights}, "part to freeze called")
        for weight in frozen:
            weight.trainable = False
    if not model.trainable_weights:
        raise UserError(f"freeze={recipe.freeze} leaves nothing to train.")
    for name, side in tables(plan.config).items() if plan.first_new_ids else ():
        first = plan.first_new_ids[side]  # type: ignore[index]
        if not weights[name].trainable and first < plan.tokenizers[side].vocab_size:
            freeze_rows(weights[name], first)


def contents(data: dict) -> dict[str, list]:
    """A fingerprint without the files' names, which may change between two starts of a run."""
    return {role: [[entry.get("read_as"), entry["sha256"]] for entry in data[role]] for role in data}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_tokenizer(folder: RunFolder, path: Path, sha256: str) -> Tokenizer:
    """From `path`, or from any copy that the run or its model has."""
    for copy in (path, *folder.tokenizers, *folder.root.glob("*tokenizer-*.model")):
        if copy.is_file() and _sha256(content := copy.read_bytes()) == sha256:
            return load_tokenizer(content)
    raise UserError(f"{path} is missing or damaged, so the run cannot resume. Restore it from a copy.")
