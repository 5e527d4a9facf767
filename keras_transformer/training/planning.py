"""A new run makes its plan from the settings and the data. A resumed run is held to its recorded plan."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from keras_transformer.errors import UserError, argument, either
from keras_transformer.languages.choosing import offering
from keras_transformer.languages.directions import Directions, TaskPrompt, groups_of
from keras_transformer.languages.tags import Languages
from keras_transformer.models import store
from keras_transformer.models.config import TransformerConfig
from keras_transformer.progress import logger
from keras_transformer.text.tokenizer import Tokenizer
from keras_transformer.training import checkpoints, sizing
from keras_transformer.training import recipe as recipes
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.corpus_languages import CorpusLanguages, find_corpus_languages
from keras_transformer.training.fine_tuning import Parent
from keras_transformer.training.held_out import Pairs
from keras_transformer.training.inputs import Fingerprint, Inputs, contents, differing_kind, names_encoding
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.preparation import (
    CleanedData,
    PreparedData,
    read_and_clean,
    write_prepared,
)
from keras_transformer.training.recipe import (
    RATE_NAMES,
    RECIPE_NAMES,
    SEARCH_NAMES,
    SIZE_NAMES,
    Recipe,
    Settings,
    pick,
)
from keras_transformer.training.synthetic_pairs import BACK_TRANSLATED_TAG
from keras_transformer.training.vocabulary_extension import with_marks

# These settings shaped the weights or the prepared data. Any other may change when a run resumes.
_FIXED = (
    *("preset", "seed", "init_scale", "max_length", "holdout", "both_ways", "optimizer"),
    *("freeze", "lora_rank", "prefix"),
    *SIZE_NAMES,
)
_MAX_LANGUAGES = 4  # more do not enlarge the default vocabulary, or the output layer would dwarf the rest


def plan_new_run(
    inputs: Inputs, parent: Parent | None, given: Settings, folder: RunFolder, cluster: Cluster
) -> tuple[Plan, PreparedData]:
    """Make the plan and prepare the data, and write both to the folder."""
    make_plan = parent.plan if parent else _plan_from_scratch
    plan, cleaned = make_plan(inputs, given, folder.training, cluster)
    plan = dataclasses.replace(plan, cuts_paragraphs=plan.recipe.split)
    if given.get("augment") and not plan.directions.languages:
        option = argument("languages", "SRC", "TGT")
        raise UserError(f"augment varies text in a human language. Name the corpus's, with {option}.")
    data = write_prepared(cleaned, plan, folder.data)
    plan.write(folder)
    return plan, data


def _plan_from_scratch(
    inputs: Inputs, given: Settings, scratch: Path, cluster: Cluster
) -> tuple[Plan, CleanedData]:
    if any(pick(given, ("parent_share", "prefix", "freeze", "lora_rank")).values()):
        raise UserError(
            "parent_share, prefix, freeze and lora_rank are for fine-tuning. "
            f"Name the model to tune with {either('`parent`', '--from')}."
        )
    both_ways = given.get("both_ways", False)
    languages = find_corpus_languages(inputs.corpora, inputs.validation, both_ways, Directions())
    if languages and languages.has_several_directions:
        languages.check_validation(inputs.validation, offering(languages.trained))
    else:
        languages = None
    holdout, cut = given.get("holdout", Recipe.holdout), given.get("split", Recipe.split)
    cleaned = read_and_clean(inputs, holdout, scratch, languages, cut=cut)
    preset = given.get("preset") or ("student" if inputs.teacher else None)
    chosen, epoch_tokens = ({"preset": preset}, None) if preset else _chosen_settings(cleaned, given, cluster)
    recipe, asked = _from_preset(chosen["preset"], given | chosen, cluster)

    if languages and "vocab_size" not in given:
        # A preset's vocabulary is for two languages. With fewer subwords for each, sentences would grow.
        language_count = min(len(set(chain(*languages.trained))), _MAX_LANGUAGES)
        asked = dataclasses.replace(asked, vocab_size=asked.vocab_size * language_count // 2)
    tags = [BACK_TRANSLATED_TAG] if inputs.reverse else []
    sizes = asked.vocab_size - len(tags), asked.target_vocab_size
    if languages:
        source, target, directions = _multilingual_vocabulary(
            cleaned.samples, languages, *sizes, recipe.temperature
        )
    else:
        source, target = _bilingual_vocabulary(cleaned.samples[None], *sizes)
        directions = Directions(inputs.languages)
        if not inputs.languages and given.get("protect") is None:
            option = either("`languages`", "--languages")
            logger.info(
                f"The model will copy links and placeholders only if you name its languages, with {option}."
            )
    source = with_marks(source, tags)
    config = dataclasses.replace(
        asked, vocab_size=source.vocab_size, target_vocab_size=target.vocab_size if target else None
    )
    tokenizers, weights = (source, target or source), list(inputs.weights or ()) or None
    asked_sizes = recipes.vocabulary_sizes(asked)
    plan = Plan(recipe, config, tokenizers, asked_sizes, inputs.fingerprint, weights, directions, languages)
    return dataclasses.replace(plan, epoch_tokens=epoch_tokens), cleaned


def _chosen_settings(
    cleaned: CleanedData, given: Settings, cluster: Cluster
) -> tuple[Settings, float | None]:
    """The settings that suit the corpus and the run, and the tokens of an epoch if dropout is among them."""
    count = sum(spool.count for spool in cleaned.corpora.values())
    size = sizing.CorpusSize.of(count, list(chain(*cleaned.samples.values())))
    chosen = sizing.choose_settings(size, given, cluster)
    others = ", ".join(f"{name}={value}" for name, value in chosen.items() if name != "preset")
    logger.info(
        f"Chose the preset {chosen['preset']} for {count:,} pairs on {cluster}{others and ', with '}{others}."
    )
    return chosen, size.tokens if "dropout" in chosen else None


def _from_preset(preset: str, given: Settings, cluster: Cluster) -> tuple[Recipe, TransformerConfig]:
    defaults = recipes.preset_defaults(preset, given)
    precision = cluster.best_precision(given)
    recipe = recipes.complete(given, defaults, cluster.devices, cluster.has_gpu, precision)
    return recipe, recipes.model_config(preset, given)


def _bilingual_vocabulary(
    sample: Pairs, size: int, target_size: int | None
) -> tuple[Tokenizer, Tokenizer | None]:
    """The source's tokenizer, and the target's unless the two sides share one."""
    logger.info(f"Learning the vocabulary from {len(sample):,} pairs.")
    if target_size is None:
        return Tokenizer.train(sample, size), None
    sources, targets = zip(*sample, strict=True)
    return Tokenizer.train(sources, size), Tokenizer.train(targets, target_size)


def _multilingual_vocabulary(
    samples: Mapping[Languages | None, Pairs],
    languages: CorpusLanguages,
    size: int,
    target_size: int | None,
    temperature: float,
) -> tuple[Tokenizer, Tokenizer | None, Directions]:
    """As `_bilingual_vocabulary`, with a tag before the source to name the target (Johnson et al. 2017)."""
    # A sentence that is translated into several languages counts once.
    texts: dict[str, dict[str, None]] = defaultdict(dict)
    for direction in dict.fromkeys(languages.training):
        for language, side in zip(direction, zip(*samples[direction], strict=True), strict=True):
            texts[language].update(dict.fromkeys(side))
    count = sum(map(len, texts.values()))
    logger.info(f"Learning the vocabulary from {count:,} texts in {len(texts)} languages.")

    def learn(chosen: Iterable[str], vocab_size: int) -> Tokenizer:
        own = [list(texts[language]) for language in chosen]
        most = max(map(len, own))
        # A small language is repeated as it will be in training, so that it gets its share of the subwords.
        repeated = (one * max(1, round((most / len(one)) ** (1 - 1 / max(temperature, 1)))) for one in own)
        return Tokenizer.train(list(chain(*repeated)), vocab_size)

    sources, targets = (list(dict.fromkeys(side)) for side in zip(*languages.trained, strict=True))
    untagged = learn(sources if target_size else texts, size - len(targets))
    tokenizer = with_marks(untagged, [f">>{language}<<" for language in targets])
    prompts = {
        (source, target): TaskPrompt(source_mark=untagged.vocab_size + targets.index(target))
        for source, target in languages.trained
    }
    directions = Directions(languages.trained[0], groups=groups_of(prompts))
    return tokenizer, learn(targets, target_size) if target_size else None, directions


def recorded_plan(inputs: Inputs, parent: Parent | None, given: Settings, folder: RunFolder) -> Plan | None:
    """The plan of the run to resume, or None for a new run. Raises if the folder holds a different run."""
    data = inputs.fingerprint
    if not folder.record.exists():
        return None
    plan = Plan.read(folder)
    difference = _difference(plan, data, parent, given)
    # A run with no checkpoint and no model has nothing to lose, so another command may replace it. The same
    # command keeps the plan, to use its prepared data again.
    is_empty = not checkpoints.saved(folder.checkpoints) and not folder.has_model
    drops_encoding = not difference and contents(data) != contents(plan.data)
    if is_empty and (difference or drops_encoding or _changes(plan, given)):
        return None
    if difference:
        advice = f"Repeat its {either('call', 'command')} to resume it, or use another folder."
        if _may_be_misread(plan.data, data):
            advice = (
                f"The same files are now read otherwise, and {argument('encoding')} applies to every one, "
                f"even in Unicode. To resume, repeat its {either('call', 'command')} and leave that out."
            )
        raise UserError(f"{folder.root} holds a run with {difference}. {advice}")
    if drops_encoding:
        logger.info(f"The run was started with {argument('encoding')}, and keeps the text that it read then.")
    return plan


def resumed_plan(recorded: Plan, inputs: Inputs, given: Settings, cluster: Cluster) -> Plan:
    """The recorded plan with this command's settings and weights, and the defaults that follow them."""
    recipe, rates = dataclasses.replace(recorded.recipe, **pick(given, RECIPE_NAMES)), pick(given, RATE_NAMES)
    epoch_tokens = None if "dropout" in given else recorded.epoch_tokens
    changes = _changes(recorded, given)
    if changes.get("xla") is False and "precision" not in given and recipe.precision == "bfloat16":
        recipe = dataclasses.replace(recipe, precision=cluster.best_precision(given))
    if epoch_tokens and pick(changes, ("steps", "minutes", "tokens")):
        needed = sizing.choose_dropout(epoch_tokens, dataclasses.asdict(recipe), cluster)
        rates["dropout"] = max(recorded.config.dropout, needed)
    return dataclasses.replace(
        recorded,
        recipe=recipe,
        config=dataclasses.replace(recorded.config, **rates),
        epoch_tokens=epoch_tokens,
        weights=list(inputs.weights) if inputs.weights else recorded.weights,
    )


def record_changes(
    recorded: Plan, plan: Plan, parent: Parent | None, given: Settings, folder: RunFolder, cluster: Cluster
) -> None:
    """Store a resumed run's `plan`. Say which settings changed, and which earlier ones still hold."""
    given = given | _changes(recorded, _settings(plan))  # some changes follow from the user's
    changes = _changes(recorded, given)
    # The folder's model gets new search defaults now, since a better model may never replace it.
    if (search := pick(changes, SEARCH_NAMES)) and folder.has_model:
        bundle = store.load(folder.root)
        store.save(folder.root, dataclasses.replace(bundle, search={**bundle.search, **search}))
    plan.write(folder)

    if parent:
        recipe, config = parent.settings(given, cluster)
    else:
        # The sizes are left out, because one given alone may not fit the preset's others.
        without_sizes = pick(given, RECIPE_NAMES + RATE_NAMES)
        recipe, config = _from_preset(str(plan.recipe.preset), without_sizes, cluster)
    if_new = dataclasses.asdict(recipe) | dataclasses.asdict(config)
    kept = {
        name: value for name, value in _settings(plan).items() if name not in _FIXED and value != if_new[name]
    }
    for title, settings in ("Changed for the rest of the run", changes), ("Kept from an earlier start", kept):
        if settings:
            logger.info(f"{title}: {', '.join(f'{name}={value}' for name, value in settings.items())}.")


def _settings(plan: Plan) -> Settings:
    return {**dataclasses.asdict(plan.recipe), **dataclasses.asdict(plan.config), **plan.asked_sizes}


def _changes(plan: Plan, given: Settings) -> Settings:
    """The given settings that differ from the recorded ones."""
    return {name: value for name, value in given.items() if value != _settings(plan)[name]}


def _difference(plan: Plan, data: Fingerprint, parent: Parent | None, given: Settings) -> str | None:
    """Why this command cannot resume the recorded run, as the end of a message; None if it can."""
    if (plan.parent and plan.parent["sha256"]) != (parent and parent.identity["sha256"]):
        option = either("parent", "--from")
        return f"{option} {plan.parent['name']}, as it was then" if plan.parent else f"no {option}"
    if kind := differing_kind(plan.data, data):
        return _other_data(kind, plan.data.get(kind, []), data.get(kind, []))
    for name, value in pick(_changes(plan, given), _FIXED).items():
        return f"{name}={_settings(plan)[name]}, not {value}"
    return None


def _may_be_misread(recorded: Fingerprint, data: Fingerprint) -> bool:
    """Whether `data` has the run's own files, and differs where they are read in a named encoding."""
    kind = differing_kind(recorded, data)
    if kind is None:
        return False
    then, now = recorded.get(kind, []), data.get(kind, [])
    are_same_files = [entry["sha256"] for entry in then] == [entry["sha256"] for entry in now]
    return are_same_files and names_encoding(kind, now)


def _other_data(kind: str, then: list[dict], now: list[dict]) -> str:
    names = ", ".join(entry["name"] for entry in then) or "none"
    if kind in ("teacher", "reverse"):
        if not (then and now):
            return f"the {kind} model {names}, which is now left out" if then else f"no {kind} model"
        if then[0]["sha256"] == now[0]["sha256"]:
            return f"the {kind} model in {then[0]['read_as']}, not {now[0]['read_as']}"
        return f"another {kind} model ({names}, as it was then)"
    return f"other {kind} data ({names}, {'as it was then' if now else 'which is now left out'})"
