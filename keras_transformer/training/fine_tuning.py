"""Fine-tuning a parent model: the run's settings, the weights that train, and the new model's directions."""

import re
import statistics
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_transformer import artifacts
from keras_transformer.checks import check_names
from keras_transformer.errors import UserError, either
from keras_transformer.languages.directions import Directions, Group, TaskPrompt
from keras_transformer.languages.tags import Languages, english_name, named_language, primary
from keras_transformer.models import store
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.trained_on import known_length
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import named_weights, read_weights
from keras_transformer.optimization.step import freeze_rows
from keras_transformer.pretrained.t5 import languages_in
from keras_transformer.progress import logger
from keras_transformer.training import recipe as recipes
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.corpus_languages import (
    CorpusLanguages,
    describe_directions,
    find_corpus_languages,
)
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.plan import Plan
from keras_transformer.training.preparation import CleanedData, read_and_clean
from keras_transformer.training.recipe import RATE_NAMES, RECIPE_NAMES, SIZE_NAMES, Recipe, Settings, pick
from keras_transformer.training.synthetic_pairs import BACK_TRANSLATED_TAG
from keras_transformer.training.vocabulary_extension import (
    VocabularyExtension,
    vocabulary_weights,
    with_new_rows,
)

_RELATIVE_RATE = 0.003  # the rate divided by a typical weight: 1e-4 for weights of 0.03, 1e-3 for T5's 0.3
_LORA_FACTOR = 3  # LoRA needs a higher rate, as an adapter starts at zero and has few directions to move in
_DROPOUT = 0.1
_CHECKED_PAIRS = 100  # this many pairs of a corpus show whether its sources begin with a task


class Parent:
    """The model that a fine-tuning run starts from."""

    def __init__(self, folder: Path) -> None:
        self.bundle = store.load(folder)
        self.trusted_length = known_length(self.bundle.info)
        self._weights = read_weights(self.bundle.model)
        sha256 = artifacts.read_manifest(folder)["files"]["weights"]["sha256"]
        self.identity = {"name": str(folder), "sha256": sha256, "parent": self.bundle.history.get("parent")}

    def settings(self, given: Settings, cluster: Cluster) -> tuple[Recipe, TransformerConfig]:
        """Complete `given` with the defaults for fine-tuning. Raises if a setting does not fit the model."""
        bundle, config, has_gpu = self.bundle, self.bundle.model.config, cluster.has_gpu
        for name, value in pick(given, ("preset", "init_scale", *SIZE_NAMES)).items():
            if value != getattr(config, name, None):
                raise UserError(f"In fine-tuning, the parent model fixes {name}. Leave it out.")
        # A parent that trained briefly has no dropout, but fine-tuning may repeat a small corpus many times.
        config = replace(config, dropout=config.dropout or _DROPOUT)
        config = replace(config, **pick(given, RATE_NAMES))

        # Adam moves a weight by about the learning rate, so the rate follows the weights' size.
        kernels = [array for name, array in self._weights.items() if name.endswith(".kernel")]
        rate = _RELATIVE_RATE * statistics.median(float(np.sqrt(np.mean(kernel**2))) for kernel in kernels)
        defaults = {
            **pick(bundle.search, RECIPE_NAMES),
            "peak_rate": float(f"{rate * (_LORA_FACTOR if given.get('lora_rank') else 1):.1g}"),
            "steps": 1000,
            "augment": recipes.AUGMENT,
            "tokens": 8192 if has_gpu else 2048,
            "warmup_steps": 100,
            "decay": "linear",
            "save_every": 250,
            "validate_every": 250,
            "average": 1,
            "parent_share": 0.3,
            "valid_size": 3000 if has_gpu else 200,
        }
        precision = cluster.best_precision(given)
        return recipes.complete(given, defaults, cluster.devices, has_gpu, precision), config

    def plan(
        self, inputs: Inputs, given: Settings, scratch: Path, cluster: Cluster
    ) -> tuple[Plan, CleanedData]:
        """Read the data, and plan a new run with the directions and subwords that the data needs."""
        parent, extension = self.bundle, VocabularyExtension(self.bundle)
        recipe, config = self.settings(given, cluster)
        _freeze(parent.model, recipe)  # this refuses a bad `freeze` before the corpus is read
        tuned = tune_directions(parent.directions, inputs, recipe.both_ways, recipe.prefix, extension)
        if parent.directions.has_choice and not (tuned.directions.languages or "split" in given):
            # T5 reads its task from the start of the text, so later sentences would lose it.
            recipe = replace(recipe, split=False)
        cleaned = read_and_clean(inputs, recipe.holdout, scratch, tuned.corpus_languages, cut=recipe.split)
        sources, targets = zip(*chain(*cleaned.samples.values()), strict=True)
        if recipe.both_ways:
            sources = targets = sources + targets
        extension.add_characters(sources, targets)
        if inputs.reverse:
            extension.add_source_tag(BACK_TRANSLATED_TAG)
        before, (source, target) = (parent.tokenizer, parent.target_tokenizer), extension.tokenizers
        plan = Plan(
            recipe,
            extension.resized(config),
            (source, target),
            recipes.vocabulary_sizes(config),
            inputs.fingerprint,
            list(inputs.weights or ()) or None,
            tuned.directions,
            tuned.corpus_languages,
            self.identity,
            tuned.parent_competes,
            first_new_ids=None if (source, target) == before else [old.vocab_size for old in before],
        )
        return plan, cleaned

    def weights_for(self, plan: Plan) -> artifacts.Arrays:
        """The weights that the run starts from."""
        return with_new_rows(self._weights, self.bundle, plan.tokenizers, plan.config)


def choose_trainable_weights(model: Transformer, plan: Plan) -> None:
    """Leave trainable only what the recipe trains, and the rows of any new subwords."""
    _freeze(model, plan.recipe)
    if plan.first_new_ids:
        weights = named_weights(model)
        for name, side in vocabulary_weights(plan.config).items():
            if not weights[name].trainable and plan.first_new_ids[side] < plan.tokenizers[side].vocab_size:
                freeze_rows(weights[name], plan.first_new_ids[side])


def _freeze(model: Transformer, recipe: Recipe) -> None:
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


class TunedDirections(NamedTuple):
    """The directions of a fine-tuned model, with the fields of `Plan` that follow from them."""

    directions: Directions
    corpus_languages: CorpusLanguages | None = None
    parent_competes: bool = True  # False if the parent would be offered in a direction that it never learnt


def tune_directions(
    parent: Directions, inputs: Inputs, both_ways: bool, prefix: str | None, extension: VocabularyExtension
) -> TunedDirections:
    """Decide which of the parent's directions stay and which are added, and tell the user.

    `prefix` is the user's setting. Tags for new languages are added to `extension`.
    """
    if not parent.has_choice and not parent.languages:
        parent = replace(parent, languages=languages_in(parent.prompt.prefix))
    if prefix is None and _names_its_task(inputs, parent):
        logger.info("The sources begin with their task already, so no prefix is put before them.")
        prefix = ""
    languages = find_corpus_languages(inputs.corpora, inputs.validation, both_ways, parent)
    several = bool(languages and languages.has_several_directions)
    if prefix and several:
        raise UserError("One prefix cannot tell several directions apart. Leave that setting out.")
    if prefix is not None and parent.has_choice and parent.default.prompt.source_mark is not None:
        raise UserError("The parent is told its direction by tags. Leave out the setting prefix.")
    if not languages or not (several or (parent.has_choice and prefix is None)):
        found = languages.trained[0] if languages else None
        return TunedDirections(_one_direction(parent, inputs, found, prefix))

    if parent.has_choice:
        prompts = _Prompts(parent.groups, parent.default.prompt, extension)
    else:
        prompt = parent.prompt if prefix is None else parent.prompt._replace(prefix=prefix)
        if prompt.prefix and not languages_in(prompt.prefix):
            raise _stale_prefix(prompt.prefix, "several directions", "")
        prompts = _Prompts((), prompt, extension)
        if parent.languages in languages.trained:
            prompts.groups.append(Group({parent.languages[0]: TaskPrompt()}, {parent.languages[1]: prompt}))
    offered = set(Directions(groups=tuple(prompts.groups)).pairs())
    added = [pair for pair in languages.trained if pair not in offered]
    for pair in added:
        prompts.add(*pair)
    directions = Directions(
        languages.trained[0], parent.prompt if parent.has_choice else TaskPrompt(), tuple(prompts.groups)
    )
    languages.check_validation(inputs.validation, directions)
    if parent.languages and not parent.has_choice and parent.languages not in languages.trained:
        logger.info(_replaced(parent.languages))
    if added:
        logger.info(f"Adding to the parent's directions: {describe_directions(added)}.")
    # Training wears down what it does not practise, so only a validation set can vouch for another direction.
    directions = directions.only([*languages.trained, *languages.validated])
    kept = set(directions.pairs())
    if parent.has_choice and (lost := [pair for pair in parent.pairs() if pair not in kept]):
        named = describe_directions(lost) if len(lost) <= 5 else f"{len(lost):,} other directions"
        logger.info(
            f"The model will no longer offer {named}, which would get worse. To keep a direction, add a "
            "corpus of it, or a validation set on which it must do no worse than the parent."
        )
    return TunedDirections(directions, languages, not added)


def _names_its_task(inputs: Inputs, parent: Directions) -> bool:
    firsts = (source for corpus in inputs.corpora for source, _ in islice(corpus, _CHECKED_PAIRS))
    tasks = tuple(filter(None, parent.prefixes)) if parent.has_choice else ()
    return bool(tasks) and any(source.startswith(tasks) for source in firsts)


def _one_direction(
    parent: Directions, inputs: Inputs, found: Languages | None, prefix: str | None
) -> Directions:
    """The directions of a model that will have only the corpus's, whose languages are `found` if known."""
    prompt = parent.default.prompt
    languages = inputs.languages or found or parent.languages
    other = found if found != parent.languages else None
    if prefix is not None:
        prompt = prompt._replace(prefix=f"{prefix} " if prefix.endswith(":") else prefix)
    elif other and languages_in(prompt.prefix):
        prompt = prompt._replace(prefix=_t5_prefix(*other))
        logger.info(f"The prefix becomes {prompt.prefix!r}.")
    elif other and prompt.prefix and (parent.languages or _names_another_language(prompt.prefix, other)):
        raise _stale_prefix(prompt.prefix, describe_directions([other]), "TEXT")
    elif prompt.prefix and not (found and parent.languages):
        logger.info(f"Keeping the parent's prefix, {prompt.prefix!r}. The setting prefix gives another.")
    if parent.has_choice:
        logger.info("The model will have only this corpus's task, and no choice of direction.")
    elif other and parent.languages:
        logger.info(_replaced(parent.languages))
    return Directions(languages, prompt)


class _Prompts:
    """Adds directions to `groups`, with prompts like the existing ones. `usual` is the parent's default."""

    def __init__(self, groups: tuple[Group, ...], usual: TaskPrompt, extension: VocabularyExtension) -> None:
        self.groups, self._extension = list(groups), extension
        self._sources = {name: prompt for group in groups for name, prompt in group.sources.items()}
        self._usual_source = next(iter(self._sources.values()), TaskPrompt())
        self._usual_target = next(iter(groups[0].targets.values())) if groups else usual

    def add(self, source: str, target: str) -> None:
        source_prompt, target_prompt = self._source_prompt(source), self._target_prompt(source, target)
        for index, group in enumerate(self.groups):
            if list(group.sources) == [source]:
                self.groups[index] = replace(group, targets={**group.targets, target: target_prompt})
                return
        self.groups.append(Group({source: source_prompt}, {target: target_prompt}))

    @property
    def _marks_both_sides(self) -> bool:
        """Whether sources and targets each start with their language's tag, as NLLB's do."""
        return self._usual_source.source_mark is not None

    def _source_prompt(self, source: str) -> TaskPrompt:
        if source in self._sources or not self._marks_both_sides:
            return self._sources.get(source, self._usual_source)
        return self._usual_source._replace(source_mark=self._extension.tag(source, 0))

    def _target_prompt(self, source: str, target: str) -> TaskPrompt:
        usual = self._usual_target
        if languages_in(usual.prefix):
            return usual._replace(prefix=_t5_prefix(source, target))
        if known := next((group.targets[target] for group in self.groups if target in group.targets), None):
            return known
        if self._marks_both_sides:
            return usual._replace(target_mark=self._extension.tag(target, 1))
        return TaskPrompt("", self._extension.tag(target, 0), usual.target_mark)


def _t5_prefix(source: str, target: str) -> str:
    """The prefix with which T5 is asked for that direction."""
    return f"translate {english_name(source)} to {english_name(target)}: "


def _names_another_language(prefix: str, languages: Languages) -> bool:
    named = {named_language(word) for word in re.findall(r"\w{4,}", prefix)}
    return bool(named - {None, *map(primary, languages)})


def _stale_prefix(prefix: str, wanted: str, example: str) -> UserError:
    option = either(f"prefix={example!r}", f'--set prefix="{example}"')
    return UserError(
        f"The parent puts {prefix!r} before every text, which may not fit {wanted}. "
        f"Say what to put there with {option}."
    )


def _replaced(languages: Languages) -> str:
    return f"The model will no longer offer {' to '.join(languages)}. To keep that, add a corpus of it."
