"""One run: train, then score on the validation set. Keras is imported only in the run's own process."""

import hashlib
import json
import math
import random
import sys
import time
from dataclasses import dataclass
from typing import Any

import sacrebleu

import keras_transformer as kt
from pipelines.experiments.ablations.variants import Settings

_REPORT_EVERY = 100  # steps


@dataclass(frozen=True)
class Data:
    train: list[tuple[str, str]]
    validation: list[tuple[str, str]]
    tokenizer: "kt.Tokenizer"

    @property
    def digest(self) -> str:
        """Tells whether another machine has the same pairs, and cuts them into the same pieces."""
        pieces = self.tokenizer.encode(text for pair in self.train + self.validation for text in pair)
        return hashlib.sha256(json.dumps([self.validation, pieces]).encode()).hexdigest()[:12]


def prepare(dataset: str, vocab_size: int) -> Data:
    if dataset == "toy":
        pairs = _reversed_words(520)
        train, validation = pairs[20:], pairs[:20]
    else:
        train, validation = (
            list(kt.ParallelCorpus.from_dataset(dataset, s)) for s in ("train", "validation")
        )
    return Data(train, validation, kt.Tokenizer.train(train, vocab_size))


def _reversed_words(count: int) -> list[tuple[str, str]]:
    rng, words = random.Random(0), ["north", "south", "east", "west", "up", "down", "left", "right", "back"]
    rows = [rng.choices(words, k=rng.randint(4, 6)) for _ in range(count)]
    return [(" ".join(row), " ".join(reversed(row))) for row in rows]


def compiled_model(settings: Settings, vocab_size: int) -> "kt.Transformer":
    import keras

    class Unscaled(kt.layers.MultiHeadAttention):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options, scale=False)

    keras.utils.set_random_seed(settings["seed"])
    config = kt.TransformerConfig(vocab_size=vocab_size, **settings["model"])
    model = kt.Transformer(config, attention=None if settings["scale"] else Unscaled, seed=settings["seed"])
    schedule = kt.WarmupSchedule(
        config.d_model, settings["warmup_steps"], settings["peak_rate"], total_steps=settings["steps"]
    )
    adam = keras.optimizers.Adam(schedule, beta_1=0.9, beta_2=0.98, epsilon=1e-9)
    model.compile(adam, metrics=[], jit_compile=settings["dataset"] != "toy")
    return model


def run(name: str, settings: Settings, data: Data) -> dict[str, Any]:
    """A run that diverged has no perplexity and no BLEU."""
    started = time.monotonic()
    model = compiled_model(settings, data.tokenizer.vocab_size)
    scores = _validate(model, settings, data) if _train(name, model, settings, data) else None
    return {
        **(scores or {"perplexity": None, "bleu": None}),
        "parameters": model.count_params(),
        "seconds": round(time.monotonic() - started),
        "data": data.digest,
        "settings": settings,
    }


def _train(name: str, model: "kt.Transformer", settings: Settings, data: Data) -> bool:
    corpus, steps = kt.ParallelCorpus.from_pairs(data.train), settings["steps"]
    batches = corpus.batches(data.tokenizer, settings["tokens"], seed=settings["seed"])
    for done in range(0, steps, _REPORT_EVERY):
        more, skipped = min(_REPORT_EVERY, steps - done), model.skipped_updates
        loss = model.fit(batches, steps_per_epoch=more, verbose=0).history["loss"][0]
        if model.skipped_updates - skipped == more:
            return False
        print(f"{name}: step {done + more}/{steps}, loss {loss:.3f}", file=sys.stderr, flush=True)
    return True


def _validate(model: "kt.Transformer", settings: Settings, data: Data) -> dict[str, float] | None:
    """Perplexity is per piece and without smoothing, whatever the model was trained with."""
    search = {name: settings[name] for name in ("beam_size", "length_penalty")}
    translator = kt.Translator(model, data.tokenizer, split=False, **search)
    sources, references = zip(*data.validation, strict=True)
    pairs = translator.score(sources, references)
    surprise = -sum(pair.log_probability for pair in pairs) / sum(pair.length for pair in pairs)
    if not surprise < math.log(data.tokenizer.vocab_size):  # no better than an even guess, or NaN
        return None
    bleu = sacrebleu.corpus_bleu(translator.translate(sources), [references], force=True).score
    return {"perplexity": round(math.exp(surprise), 3), "bleu": round(bleu, 2)}
