"""The first command chooses a run's plan and records it. One that resumes is checked against the record."""

import dataclasses
from pathlib import Path

from keras_transformer.data.corpus import offering
from keras_transformer.errors import UserError, argument, either
from keras_transformer.languages.directions import Directions
from keras_transformer.models import store
from keras_transformer.models.config import TransformerConfig
from keras_transformer.progress import logger
from keras_transformer.text.growth import with_marks
from keras_transformer.training import checkpoints, vocabulary
from keras_transformer.training import recipe as recipes
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.plan import Parent, Plan, contents
from keras_transformer.training.preparation import Cleaned, Prepared, read_and_clean, write_prepared
from keras_transformer.training.recipe import (
    RATE_NAMES,
    RECIPE_NAMES,
    SEARCH_NAMES,
    SIZE_NAMES,
    Recipe,
    Settings,
    pick,
)
from keras_transformer.training.routes import find_routes
from keras_transformer.training.synthesizer import BACK_TRANSLATED

# These shaped the weights or the prepared data. Any other setting may change when a run resumes.
_FIXED = (
    *("preset", "seed", "max_length", "holdout", "both_ways", "optimizer", "freeze", "lora_rank", "prefix"),
    *SIZE_NAMES,
)


def settle(inputs: Inputs, parent: Parent | None, given: Settings, out: RunFolder, cluster: Cluster) -> Plan:
    """The plan of a new run, which is written to the folder, or of a resumed one, which `adopt` writes."""
    data = inputs.fingerprint
    plan = Plan.read(out) if out.record.exists() else None
    # A run with no checkpoint and no model has nothing to lose, so another command may replace it. The same
    # command keeps the plan, to use its prepared data again.
    empty = not checkpoints.saved(out.checkpoints) and not out.has_model
    if plan is not None and empty and (_difference(plan, data, parent, given) or _changes(plan, given)):
        plan = None
    weights = list(inputs.weights) if inputs.weights else plan.weights if plan else None

    if plan is None:
        if parent:
            plan, cleaned = parent.prepare(inputs, given, parent.plan(given, data, cluster), out.training)
        else:
            plan, cleaned = _from_scratch(inputs, given, out.training, cluster)
        plan = dataclasses.replace(plan, weights=weights)
        if given.get("augment") and not plan.directions.languages:
            option = argument("languages", "SRC", "TGT")
            raise UserError(f"augment varies text in a human language. Name the corpus's, with {option}.")
        write_prepared(cleaned, plan.encodings, out.data, plan.data_key)
        plan.write(out)
        return plan
    if difference := _difference(plan, data, parent, given):
        advice = f"Repeat its {either('call', 'command')} to resume it, or use another folder."
        raise UserError(f"{out.root} holds a run with {difference}. {advice}")
    recipe = dataclasses.replace(plan.recipe, **pick(given, RECIPE_NAMES))
    config = dataclasses.replace(plan.config, **pick(given, RATE_NAMES))
    return dataclasses.replace(plan, recipe=recipe, config=config, weights=weights)


def adopt(plan: Plan, parent: Parent | None, given: Settings, out: RunFolder, cluster: Cluster) -> None:
    """Record a resumed run's settings, once it is sure that the run can go on, and say what is new or old."""
    changes = _changes(Plan.read(out), given)
    if (search := pick(changes, SEARCH_NAMES)) and out.has_model:  # which no better one may ever replace
        bundle = store.load(out.root)
        store.save(out.root, dataclasses.replace(bundle, search={**bundle.search, **search}))
    plan.write(out)

    if parent:
        afresh = _settings(parent.plan(given, plan.data, cluster))
    else:
        without_sizes = pick(given, RECIPE_NAMES + RATE_NAMES)  # some alone may not fit the preset's others
        recipe, config = _from_preset(str(plan.recipe.preset), without_sizes, cluster)
        afresh = dataclasses.asdict(recipe) | dataclasses.asdict(config)
    kept = {name: value for name, value in _settings(plan).items() if value != afresh[name]}
    kept = {name: value for name, value in kept.items() if name not in _FIXED}
    for title, settings in ("Changed for the rest of the run", changes), ("Kept from an earlier start", kept):
        if settings:
            logger.info(f"{title}: {', '.join(f'{name}={value}' for name, value in settings.items())}.")


def prepared_data(inputs: Inputs, plan: Plan, folder: Path, fallback: Path) -> Prepared:
    """The data in `folder` if it is this plan's, else the same prepared anew in `fallback`."""
    if contents(inputs.fingerprint) != contents(plan.data):
        raise UserError("This worker's data differs from the chief's. Give all workers the same files.")
    prepared = Prepared.find(folder, plan.data_key)
    if prepared and (prepared.checksums or prepared.holds_only_text(plan.config)):
        return prepared
    if folder == fallback and folder.exists():
        logger.info(f"The tokenised corpus in {folder} is damaged or out of date, and is prepared again.")
    cleaned = read_and_clean(inputs, plan.recipe.holdout, fallback.parent, plan.routes)
    return write_prepared(cleaned, plan.encodings, fallback, plan.data_key)


def _from_scratch(inputs: Inputs, given: Settings, scratch: Path, cluster: Cluster) -> tuple[Plan, Cleaned]:
    if given.get("freeze") or given.get("lora_rank") or given.get("prefix"):
        option = either("`parent`", "--from")
        raise UserError(
            f"prefix, freeze and lora_rank are for fine-tuning. Name the model to tune with {option}."
        )
    routes = find_routes(inputs.corpora, inputs.validation, given.get("both_ways", False), Directions())
    if routes and len(routes.trained) > 1:
        routes.check_validation(inputs.validation, offering(routes.trained))
    else:
        routes = None
    cleaned = read_and_clean(inputs, given.get("holdout", Recipe.holdout), scratch, routes)
    count = sum(spool.count for spool in cleaned.corpora)
    preset = given.get("preset") or ("student" if inputs.teacher else None)
    if not preset:
        preset = recipes.choose_preset(count, cluster.has_gpu)
        logger.info(f"Chose the preset {preset} for {count:,} pairs on {cluster}.")
    recipe, asked = _from_preset(preset, given, cluster)

    if routes and "vocab_size" not in given:
        asked = dataclasses.replace(asked, vocab_size=vocabulary.default_size(asked, routes))
    marks = [BACK_TRANSLATED] if inputs.reverse else []
    learnt = dataclasses.replace(asked, vocab_size=asked.vocab_size - len(marks))
    if routes:
        source, target, directions = vocabulary.for_directions(
            cleaned.samples, routes, learnt, recipe.temperature
        )
    else:
        source, target = vocabulary.for_one_direction(cleaned.samples[None], learnt)
        directions = Directions(inputs.languages)
    source = with_marks(source, marks)
    target = target if asked.target_vocab_size else source
    target_size = target.vocab_size if asked.target_vocab_size else None
    config = dataclasses.replace(asked, vocab_size=source.vocab_size, target_vocab_size=target_size)
    sizes = {"vocab_size": asked.vocab_size, "target_vocab_size": asked.target_vocab_size}
    return Plan(
        recipe, config, (source, target), sizes, inputs.fingerprint, None, directions, routes
    ), cleaned


def _from_preset(preset: str, given: Settings, cluster: Cluster) -> tuple[Recipe, TransformerConfig]:
    defaults = {"preset": preset, **pick(recipes.RECIPES[preset], RECIPE_NAMES)}
    recipe = recipes.complete(given, defaults, cluster.devices, cluster.has_gpu, cluster.best_precision)
    return recipe, recipes.model_config(preset, given)


def _settings(plan: Plan) -> Settings:
    return {**dataclasses.asdict(plan.recipe), **dataclasses.asdict(plan.config), **plan.asked_sizes}


def _changes(plan: Plan, given: Settings) -> Settings:
    """The given settings that differ from the recorded ones."""
    return {name: value for name, value in given.items() if value != _settings(plan)[name]}


def _difference(plan: Plan, data: dict, parent: Parent | None, given: Settings) -> str | None:
    """Why this command cannot resume the recorded run, as the end of a message; None if it can."""
    if (plan.parent and plan.parent["sha256"]) != (parent and parent.identity["sha256"]):
        option = either("parent", "--from")
        return f"{option} {plan.parent['name']}, as it was then" if plan.parent else f"no {option}"
    for role in plan.data | data:
        if contents(data).get(role) != contents(plan.data).get(role):
            return _other_data(role, plan.data.get(role, []), data.get(role, []))
    for name, value in pick(_changes(plan, given), _FIXED).items():
        return f"{name}={_settings(plan)[name]}, not {value}"
    return None


def _other_data(role: str, then: list[dict], now: list[dict]) -> str:
    names = ", ".join(entry["name"] for entry in then) or "none"
    if role in ("teacher", "reverse"):
        if not (then and now):
            return f"the {role} model {names}, which is now left out" if then else f"no {role} model"
        if then[0]["sha256"] == now[0]["sha256"]:
            return f"the {role} model in {then[0]['read_as']}, not {now[0]['read_as']}"
        return f"another {role} model ({names}, as it was then)"
    return f"other {role} data ({names}, {'as it was then' if now else 'which is now left out'})"
