"""The model in a run's folder, which only a better one replaces."""

import dataclasses
import statistics
import warnings
from numbers import Real
from pathlib import Path
from typing import Any

from keras_transformer import artifacts
from keras_transformer.data.batching import Batches
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.encoded import Encoding, encode_temporarily
from keras_transformer.errors import Adapted, UserError, either
from keras_transformer.models import store
from keras_transformer.models.lora import merge_adapters
from keras_transformer.models.stored import ModelInfo, read_folder
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import Arrays, assign_weights, named_weights
from keras_transformer.training.divergence import Probe
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.plan import Plan
from keras_transformer.training.preparation import Pairs, Prepared
from keras_transformer.training.recipe import SEARCH_NAMES, pick
from keras_transformer.training.validation import validate
from keras_transformer.translator import Translator

Scores = dict[str, dict[str, float]]  # {set: {"loss": ..., "bleu": ..., "chrf": ...}}
Result = dict[str, Any]  # {"step": ..., "validation": scores}
Samples = list[tuple[str, str, str]]  # source, reference, translation

_SAMPLES = 4


class ModelKeeper:
    """Scores weights, and makes the best of them the folder's model.

    It scores in a float32 model of its own, on one device. That is traced only once, and gives the same
    scores however training is distributed. `initial` are the parent's weights, if there is one.
    """

    def __init__(self, plan: Plan, folder: RunFolder, data: Prepared, initial: Arrays) -> None:
        self._plan, self._folder = plan, folder
        self._model = Transformer(plan.config, dtype="float32")
        self._model.compile("sgd")  # `evaluate` needs an optimizer, and this one has no state to allocate
        settings = dataclasses.asdict(plan.recipe)
        search = pick(settings, SEARCH_NAMES)
        history = {
            "parent": plan.parent,
            "settings": settings,
            "data": {**plan.data, "weights": plan.weights},
        }
        bundle = store.Bundle(self._model, *plan.tokenizers, search, plan.directions, history)
        self._translator = Translator.from_bundle(bundle)
        self.sets = {name: pairs[: plan.recipe.valid_size] for name, pairs in data.validation.items()}
        self._routes = data.routes
        self._batches = {
            name: _batches(name, pairs, plan.encoding(data.routes.get(name)))
            for name, pairs in self.sets.items()
        }
        if initial:
            self._load(initial)
        self._probe = Probe(self._model, data.corpora, plan.marked)
        self.kept: Result | None = None  # the result of the folder's model, once that is known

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
            languages = self._routes.get(name, self._plan.directions.languages)
            found, translations = validate(self._translator, pairs, languages)
            figures.update(bleu=found.bleu, chrf=found.chrf)
            scores[name] = {measure: round(float(value), 4) for measure, value in figures.items()}
            samples += ((*pair, text) for pair, text in zip(pairs[:_SAMPLES], translations, strict=False))
        return scores, samples

    def offer(self, weights: Arrays, result: Result, wins_ties: bool) -> bool:
        """Save `weights` if their `result` beats the folder's model, and return whether it did."""
        if self.kept is None and self._folder.has_model:
            self.kept = self._score_kept(result["step"])
        tied = self.kept is not None and not is_better(self.kept, result)
        if replaces := is_better(result, self.kept) or (wins_ties and tied):
            self.save(weights, result)
        return replaces

    def save(self, weights: Arrays, result: Result) -> None:
        self._load(weights)
        self._translator.bundle.history["scores"] = result
        self._translator.save(self._folder.root)
        self.kept = result

    def _score_kept(self, step: int) -> Result | None:
        """Score the model that an earlier command left.

        No record will do: the model may be newer than the checkpoint, or scored with other settings, or
        have been trained further by the user.
        """
        info, weights = read_kept(self._folder.root)
        if self.has_diverged(weights):
            return None
        return {"step": step, **(recorded_result(info.history) or {}), "validation": self.score(weights)[0]}

    def _load(self, weights: Arrays) -> None:
        assign_weights(named_weights(self._model), merge_adapters(weights))


def read_kept(root: Path) -> tuple[ModelInfo, Arrays]:
    """The model of a run that is under way."""
    try:
        return read_folder(root)
    except UserError:
        again = f"The same {either('call', 'command')} rebuilds it from the checkpoints."
        raise UserError(f"The model in {root} was damaged or deleted during the run. {again}") from None


def recorded_result(history: artifacts.Record) -> Result | None:
    """What a manifest's history says of its model's scores, if `train` wrote that."""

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

    With no validation set, the later is the better.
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
