"""Scoring weights on the validation sets, and keeping the best as the folder's model."""

import dataclasses
import statistics
import warnings
from pathlib import Path
from typing import Any

from keras_transformer import store
from keras_transformer.data.batching import Batches, batches_of
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.errors import Adapted, UserError
from keras_transformer.evaluation.scores import bleu_metric, score, translate_all
from keras_transformer.models.lora import merge_adapters
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import Arrays, assign_weights, named_weights
from keras_transformer.progress import say
from keras_transformer.runtime import decoding_obstacle
from keras_transformer.training.plan import Plan
from keras_transformer.training.preparation import Pairs
from keras_transformer.translator import Translator

Result = dict[str, Any]  # {"step": ..., "validation": {set: {"loss": ..., "bleu": ..., "chrf": ...}}}
Samples = list[tuple[str, str, str]]  # source, reference, translation

_SAMPLES = 4


class Validator:
    """Works on a float32 copy on one device, traced once, and the same however training is spread."""

    def __init__(self, plan: Plan, sets: dict[str, Pairs], folder: Path) -> None:
        recipe = plan.recipe
        self._plan, self._folder = plan, folder
        self._model = Transformer(plan.config, dtype="float32")
        self._model.compile("sgd")  # never used, and has no state to allocate
        search = {
            "beam_size": recipe.beam_size,
            "length_penalty": recipe.length_penalty,
            "split": recipe.split,
        }
        self.bundle = store.Bundle(self._model, *plan.tokenizers, search, plan.languages, plan.prefix)
        self._translator = Translator.from_bundle(self.bundle) if decoding_obstacle() is None else None
        self._sets = {name: pairs[: recipe.valid_size] for name, pairs in sets.items()}
        self._batches = {name: self._batches_of(name, pairs) for name, pairs in self._sets.items()}
        self.samples: Samples = []
        if not sets:
            say("There are no validation pairs, so the last weights will be the model.")
        elif self._translator is None:
            say("BLEU needs TensorFlow and tensorflow-text, so the best model is chosen by validation loss.")

    def _batches_of(self, name: str, pairs: Pairs) -> Batches:
        encoding = self._plan.encoding
        with warnings.catch_warnings(action="ignore", category=Adapted):  # BLEU still counts over-long pairs
            try:
                return batches_of(
                    ParallelCorpus.from_pairs(pairs), encoding, max(2048, encoding.max_length), 0
                )
            except UserError:
                raise UserError(
                    f"Every pair of {name} is longer than max_length. Raise that setting."
                ) from None

    def validate(self, weights: Arrays, step: int) -> Result:
        assign_weights(named_weights(self._model), merge_adapters(weights))
        self.samples = []
        return {"step": step, "validation": {name: self._scores(name) for name in self._sets}}

    def _scores(self, name: str) -> dict[str, float]:
        scores = self._model.evaluate(self._batches[name], verbose=0, return_dict=True)
        if self._translator is not None:
            sources, references = zip(*self._sets[name], strict=True)
            translations = translate_all(self._translator, sources, "Validating")
            language = self._plan.languages[1] if self._plan.languages else None
            found = score(translations, references, bleu_metric(language, references))
            scores.update(bleu=found.bleu, chrf=found.chrf)
            self.samples += zip(sources[:_SAMPLES], references, translations, strict=False)
        return {measure: round(float(value), 4) for measure, value in scores.items()}

    def keep(self, result: Result) -> None:
        """Save the weights that `validate` saw last, as the folder's model."""
        plan = self._plan
        self.bundle.history = {
            "parent": plan.parent,
            "settings": dataclasses.asdict(plan.recipe),
            "data": {**plan.data, "weights": plan.weights},
            "scores": result,
        }
        store.save(self._folder, self.bundle)


def is_better(result: Result, best: Result | None) -> bool:
    """By mean BLEU, and where that is missing or level, as it is early on, by mean loss."""
    if best is None or not result["validation"]:
        return True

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

    return "; ".join(f"{figures(scores)} on {name}" for name, scores in result["validation"].items())
