"""The model in a run's folder. Only a better one replaces it, and a damaged one is rebuilt on resuming."""

import dataclasses
import statistics
import warnings
from collections.abc import Iterator
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import safetensors.numpy

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays
from keras_transformer.data.batching import Batches
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.encoded import Encoding, encode_temporarily
from keras_transformer.errors import Adapted, UserError, either
from keras_transformer.languages.tags import Languages
from keras_transformer.models import store
from keras_transformer.models.lora import merge_adapters
from keras_transformer.models.stored import STOCK_ATTENTION, ModelInfo, check_shapes, read_folder
from keras_transformer.models.trained_on import length_of_sources
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights
from keras_transformer.optimization.trainer import training_backend
from keras_transformer.progress import logger
from keras_transformer.training import checkpoints
from keras_transformer.training.blending import blended
from keras_transformer.training.checkpoints import Checkpoint, RunState
from keras_transformer.training.held_out import Pairs
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.preparation import PreparedData
from keras_transformer.training.recipe import RATE_NAMES, SEARCH_NAMES, pick
from keras_transformer.training.validation import DivergenceProbe, remedy, validate
from keras_transformer.translator import Translator

Scores = dict[str, dict[str, float]]  # {set: {"loss": ..., "bleu": ..., "chrf": ...}}
# {"step": ..., "validation": scores}. A mean of checkpoints adds "averaged", and a blend "parent_share".
Result = dict[str, Any]
Samples = list[tuple[str, str, str]]  # source, reference, translation
Candidate = tuple[Result, Arrays, str]  # a result without its scores, the weights, and where they are from

_SAMPLES = 4  # translations of each validation set that TensorBoard shows


class BestModel:
    """Scores weights, and makes the best of them the folder's model.

    It scores with a float32 model of its own on one device, which gives the same scores however training is
    distributed. `initial` has the parent's weights, if there is a parent, and `parents_length` is then its
    `trusted_length`.
    """

    def __init__(
        self, plan: Plan, folder: RunFolder, data: PreparedData, initial: Arrays, parents_length: int = 0
    ) -> None:
        self._plan, self._folder, self.initial = plan, folder, initial
        self._model = Transformer(plan.config, dtype="float32")
        # `evaluate` needs an optimizer, and SGD has no state to allocate. On TensorFlow, tracing would take
        # longer than it saves in a short run's few validations.
        self._model.compile("sgd", run_eagerly=training_backend() == "tensorflow")
        settings = dataclasses.asdict(plan.recipe)
        sources = [(corpus.source.ids, corpus.source.lengths) for corpus in data.corpora]
        length = length_of_sources(sources, plan.tokenizers[0], plan.directions.prefixes)
        search = {**pick(settings, SEARCH_NAMES), "trusted_length": max(length, parents_length)}
        history = {
            "parent": plan.parent,
            "settings": settings,
            "data": {**plan.data, "weights": plan.weights},
        }
        bundle = store.Bundle(self._model, *plan.tokenizers, search, plan.directions, history)
        self._translator = Translator.from_bundle(bundle)
        self.sets = {name: pairs[: plan.recipe.valid_size] for name, pairs in data.validation.items()}
        self._languages = data.languages
        self._batches = {
            name: _batches(name, pairs, plan.encoding(data.languages.get(name)))
            for name, pairs in self.sets.items()
        }
        if initial:
            self._load(initial)
        self._probe = DivergenceProbe(self._model, data.corpora, plan.marked)
        self.result: Result | None = None  # the result of the folder's model, once that is known
        self.before: Result | None = None  # the parent's result

    def has_diverged(self, weights: Arrays) -> bool:
        self._load(weights)
        return self._probe.has_diverged()

    def score(self, weights: Arrays) -> tuple[Scores, Samples]:
        """The figures for each validation set, and its first few translations."""
        self._load(weights)
        scores: Scores = {}
        samples: Samples = []
        for name, pairs in self.sets.items():
            figures = self._model.evaluate(self._batches[name], verbose=0, return_dict=True)
            languages = self._languages.get(name, self._plan.directions.languages)
            found, translations = validate(self._translator, pairs, languages)
            figures.update(bleu=found.bleu, chrf=found.chrf)
            scores[name] = {measure: round(float(value), 4) for measure, value in figures.items()}
            samples += ((*pair, text) for pair, text in zip(pairs[:_SAMPLES], translations, strict=False))
        return scores, samples

    def offer(self, weights: Arrays, result: Result, wins_ties: bool) -> bool:
        """Save `weights` if their `result` beats the folder's model, and return whether it did."""
        if self.result is None and self._folder.has_model:
            self.result = self._score_stored(result["step"])
        tied = self.result is not None and not is_better(self.result, result)
        if replaces := is_better(result, self.result) or (wins_ties and tied):
            self.save(weights, result)
        return replaces

    def save(self, weights: Arrays, result: Result) -> None:
        self._load(weights)
        bundle = self._translator.bundle
        bundle.history["scores"] = result
        if worse := self.worse_than_parent(result):
            directions = bundle.directions.only(set(bundle.directions.pairs()) - set(worse))
            bundle = dataclasses.replace(bundle, directions=directions)
        store.save(self._folder.root, bundle)
        self.result = result

    def worse_than_parent(self, result: Result) -> list[Languages]:
        """The directions that are validated but not trained, and score lower. They are not offered."""
        if not (self.before and self._plan.corpus_languages):
            return []
        now, then = result["validation"], self.before["validation"]
        measures = "bleu", "chrf"  # BLEU alone is 0 for any translation of very short texts
        worse = (self._languages[name] for name in now if any(now[name][m] < then[name][m] for m in measures))
        return [one for one in dict.fromkeys(worse) if one not in self._plan.corpus_languages.trained]

    def _score_stored(self, step: int) -> Result | None:
        """Score the model that an earlier command left.

        Its recorded scores cannot be trusted: the model may be newer than the checkpoint, or have been
        scored with other settings, or have been trained further by the user.
        """
        info, weights = read_best_model(self._folder.root)
        if self.has_diverged(weights):
            return None
        return {"step": step, **(recorded_result(info.history) or {}), "validation": self.score(weights)[0]}

    def _load(self, weights: Arrays) -> None:
        assign_weights(named_weights(self._model), merge_adapters(weights))


def read_best_model(root: Path) -> tuple[ModelInfo, Arrays]:
    """Read the folder's model during a run, which can rebuild it if it is damaged."""
    try:
        return read_folder(root)
    except UserError:
        again = f"The same {either('call', 'command')} rebuilds it from the checkpoints."
        raise UserError(f"The model in {root} was damaged or deleted during the run. {again}") from None


def recorded_result(history: artifacts.Record) -> Result | None:
    """The validation result in a manifest's history, or None if `train` did not write one."""

    def are_figures(scores: object) -> bool:
        if not isinstance(scores, dict) or not {"loss", "bleu", "chrf"} <= scores.keys():
            return False
        return all(isinstance(value, Real) for value in scores.values())

    match history.get("scores"):
        case {"step": int(), "validation": dict(sets)} if all(map(are_figures, sets.values())):
            return history["scores"]
    return None


def _batches(name: str, pairs: Pairs, encoding: Encoding) -> Batches:
    with warnings.catch_warnings(action="ignore", category=Adapted):  # BLEU still counts over-long pairs
        try:
            encoded = encode_temporarily(ParallelCorpus.from_pairs(pairs), encoding)
        except UserError:
            raise UserError(f"Every pair of {name} is longer than max_length. Raise that setting.") from None
    return Batches([encoded], max(2048, encoding.max_length), marked=encoding.prompt.target_mark is not None)


def is_better(result: Result, best: Result | None) -> bool:
    """Compare by mean BLEU. Use mean loss where BLEU is missing, equal, or still below 1.

    With no validation set, the later result wins.
    """
    if best is None:
        return True
    if not result["validation"]:
        return result["step"] > best["step"]

    def mean(of: Result, measure: str) -> float:
        return statistics.fmean(scores[measure] for scores in of["validation"].values())

    both = [*result["validation"].values(), *best["validation"].values()]
    if all("bleu" in scores for scores in both) and max(mean(result, "bleu"), mean(best, "bleu")) >= 1:
        return (mean(result, "bleu"), -mean(result, "loss")) > (mean(best, "bleu"), -mean(best, "loss"))
    return mean(result, "loss") < mean(best, "loss")


def summary(result: Result) -> str:
    def figures(scores: dict[str, float]) -> str:
        bleu = f", BLEU {scores['bleu']:.2f}, chrF {scores['chrf']:.2f}" if "bleu" in scores else ""
        return f"validation loss {scores['loss']:.3f}{bleu}"

    separator = ";\n  " if len(result["validation"]) > 2 else "; "
    return separator.join(f"{figures(scores)} on {name}" for name, scores in result["validation"].items())


def starting_point(plan: Plan, folder: RunFolder, best_model: BestModel, initial: Arrays) -> Checkpoint:
    """The newest good checkpoint, or step 0. Also checks the folder's model, and rebuilds a damaged one."""
    if checkpoints.saved(folder.checkpoints):
        folder.checkpointed.touch()  # release 0.1.0 did not write this file
    start = checkpoints.newest_good(folder.checkpoints)
    state = start.state if start else RunState()
    best_model.before = state.before
    if plan.finished and plan.finished["step"] == state.step:
        state.best = plan.finished["best"]  # the best may be an average, made after the checkpoint
    if start and best_model.has_diverged(start.weights):
        raise UserError(
            f"The run in {folder.root} diverged before its checkpoint of step {state.step:,}. "
            f"Train into another folder, with {remedy(plan.recipe)}."
        )
    if not (folder.has_model or state.best):
        if start is None:
            folder.checkpointed.unlink(missing_ok=True)
        return start or Checkpoint.initial(initial)

    try:
        info, _ = read_folder(folder.root)
    except UserError:  # `RunFolder.claimed` has refused another program's manifest, and a newer one
        _rebuild(plan, folder, best_model, state, initial)
        info, _ = read_folder(folder.root)
    if difference := _difference(info, plan):
        raise _not_this_runs(folder, difference)
    if not (best_model.sets or recorded_result(info.history)):
        raise _not_this_runs(folder, "its history has no step")
    if start is None and _had_checkpoint(plan, folder, info):
        raise UserError(
            f"{folder.root} holds a model but no run to resume: its checkpoints are deleted or damaged. "
            f"The model stays. Restore {folder.checkpoints} from a copy if you have one. {folder.elsewhere}"
        )
    return start or Checkpoint.initial(initial)


def _difference(info: ModelInfo, plan: Plan) -> str | None:
    """How the folder's model differs from the run's, as the end of a message; None if it does not."""
    found = {**dataclasses.asdict(info.config), "attention": info.attention}
    for name, wanted in {**dataclasses.asdict(plan.config), "attention": STOCK_ATTENTION}.items():
        if name not in RATE_NAMES and found[name] != wanted:
            return f"its {name} is {found[name]}, not {wanted}"
    return None if (info.tokenizer, info.target_tokenizer) == plan.tokenizers else "its vocabulary differs"


def _not_this_runs(folder: RunFolder, difference: str) -> UserError:
    return UserError(
        f"{folder.root} holds a model that its run did not write: {difference}. To resume the run, move "
        f"{artifacts.MANIFEST} and the weights and tokenizer files to another folder."
    )


def _had_checkpoint(plan: Plan, folder: RunFolder, info: ModelInfo) -> bool:
    """Whether the run ever saved a checkpoint. One that had only saved a model may start again."""
    match info.history:
        case {"scores": {"step": int(step)}, "settings": {"save_every": int(every)}} if step > every:
            return True  # runs of release 0.1.0 have no `checkpointed` file to go by
    return folder.checkpointed.exists() or bool(plan.finished)


def _rebuild(plan: Plan, folder: RunFolder, best_model: BestModel, state: RunState, initial: Arrays) -> None:
    """Write the model again, from its own weights if they survive, or else from the best that do."""
    reported, manifest = state.best, None
    with suppress(UserError):
        manifest = artifacts.read_manifest(folder.root)
        reported = recorded_result(manifest["history"]) or reported

    def was_reported(result: Result | None) -> bool:
        if result is None or reported is None:
            return False
        return all(result.get(key) == reported.get(key) for key in ("step", "averaged", "parent_share"))

    best: Result | None = None
    candidates = _intact_weights(plan, folder, reported, state) or _other_candidates(
        plan, folder, reported, initial
    )
    for label, weights, origin in candidates:
        if (was_reported(best) and not was_reported(label)) or best_model.has_diverged(weights):
            continue
        result = {**label, "validation": best_model.score(weights)[0]}
        if is_better(result, best) or (was_reported(result) and not was_reported(best)):
            best, chosen, source = result, weights, origin
    if best is None:
        raise UserError(
            f"The model in {folder.root} is damaged or incomplete, and no checkpoint is left to rebuild it "
            "from. Restore the folder from a copy, or train into another."
        )
    if manifest is None:
        (folder.root / artifacts.MANIFEST).unlink(missing_ok=True)  # saving refuses one that does not parse
    best_model.save(chosen, best)
    logger.info(f"The model in {folder.root} was damaged or incomplete, and is rebuilt from {source}.")
    if reported and not was_reported(best):
        scores = f" ({summary(reported)})" if reported["validation"] else ""
        logger.info(
            f"It is not the best model that was reported. That of step {reported['step']:,}{scores} is lost."
        )


def _intact_weights(
    plan: Plan, folder: RunFolder, reported: Result | None, state: RunState
) -> list[Candidate]:
    found = []
    for path in artifacts.weights_files(folder.root):
        if content := artifacts.read_if_whole(path):
            weights = safetensors.numpy.load(content)
            try:
                check_shapes(plan.config, weights)
            except UserError:
                raise _not_this_runs(folder, "its weights have other shapes") from None
            found.append((reported or {"step": state.step}, weights, "its weights file"))
    return found


def _other_candidates(
    plan: Plan, folder: RunFolder, reported: Result | None, initial: Arrays
) -> Iterator[Candidate]:
    """The parent, each checkpoint, and the means of the last few. Only one is in memory at a time."""
    files = checkpoints.saved(folder.checkpoints)
    if initial and plan.parent_competes and (files or not (plan.finished or folder.checkpointed.exists())):
        yield {"step": 0}, initial, "the parent model"
    for step, path in files.items():
        if checkpoint := Checkpoint.read(path):
            label: Result = {"step": step}
            weights = checkpoint.weights
            if initial and reported and reported["step"] == step and (share := reported.get("parent_share")):
                weights = blended(merge_adapters(weights), initial, share, plan)
                label |= {"parent_share": share}
            yield label, weights, f"the checkpoint of step {step:,}"
    last = checkpoints.to_average(folder.checkpoints, plan.recipe.save_every, plan.recipe.average)
    averaged = (reported or {}).get("averaged")
    earlier = [path for step, path in files.items() if isinstance(averaged, list) and step in averaged]
    for paths in dict.fromkeys([tuple(earlier), tuple(last)]):
        weights, steps = checkpoints.average(paths)
        if len(steps) > 1:
            yield {"step": steps[-1], "averaged": steps}, weights, f"the mean of {len(steps)} checkpoints"
