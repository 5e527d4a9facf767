"""What `train` picks if no preset is named: size, vocabulary and regularisation, by corpus and time.

docs/benchmarks.md has the trials behind these rules.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from keras_transformer.engines.cpu.workers import usable_cores
from keras_transformer.models.config import VOCAB_SIZES
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.recipe import RECIPES, Settings

# The speeds are rough on purpose. Timing a step would cost a compilation, and make the choice irreproducible.
_CORE_SPEED = 4500  # `tiny` trains on this many tokens a second, on one core
_BFLOAT16_CORE_SPEED = 12_500  # and on this many, on one that multiplies bfloat16 in hardware
_GPU_SPEED = 150_000  # this is for any preset, since building the batches limits a small model
_CORES_EXPONENT = 0.8  # small matrices do not keep many cores busy
_COST = {"tiny": 1, "small": 3.5, "base": 30}  # the time that a token takes, relative to `tiny`'s

_FEWEST_PAIRS = {"base": 1_000_000, "small": 20_000}  # a smaller corpus cannot fill the model
_FEWEST_TOKENS = {"base": 1e9, "small": 4e6}  # with fewer, a smaller model would get further in the time
_LARGE_FOR_A_CPU = 200_000  # with no time given, only this many pairs justify the hours that `small` takes
_FEWEST_STEPS = 2000  # a run that would have fewer steps gets smaller batches
_BATCH_OF_A_SHORT_RUN = 4096  # with fewer tokens, Muon's update would take much of `small`'s step

_BYTES_PER_TOKEN = 4
_USES_OF_A_SUBWORD = 100  # a rarer subword is learnt badly
_RESERVED = 270  # a vocabulary's entries for bytes, special tokens and tags
_FEWEST_MERGES = 500
_EPOCHS_WITHOUT_DROPOUT = 4


class CorpusSize(NamedTuple):
    """How much text there is, as far as can be told before there is a vocabulary."""

    pairs: int
    tokens: float  # those of one epoch, on the longer side of each pair
    characters: int  # the distinct ones

    @classmethod
    def of(cls, pairs: int, sample: Sequence[tuple[str, str]]) -> "CorpusSize":
        longer = sum(max(len(text.encode(errors="replace")) for text in pair) for pair in sample)
        characters = set(chain.from_iterable(chain.from_iterable(sample)))
        return cls(pairs, pairs * (1 + longer / len(sample) / _BYTES_PER_TOKEN), len(characters))


def choose_settings(corpus: CorpusSize, given: Settings, cluster: Cluster) -> Settings:
    """The preset, and those of its settings that should differ for this run. The user's are left out."""
    preset = _preset(corpus, given, cluster)
    if preset == "base":  # it stays the paper's
        return {"preset": preset}
    chosen: Settings = {"preset": preset}
    settings = RECIPES[preset] | given | chosen
    batch, tokens = settings["tokens"], _tokens_of_run(settings, cluster)
    is_short = settings.get("minutes") and tokens / batch < _FEWEST_STEPS
    if is_short and "tokens" not in given and batch > _BATCH_OF_A_SHORT_RUN:
        batch = chosen["tokens"] = _BATCH_OF_A_SHORT_RUN
    steps = tokens / batch
    chosen["vocab_size"] = min(VOCAB_SIZES[preset], _largest_vocabulary(corpus))
    chosen["dropout"] = choose_dropout(corpus.tokens, settings, cluster)
    # Decay acts over about 1 / (rate * weight_decay) steps, which should be a small part of the run.
    chosen["weight_decay"] = round(min(0.4, max(0.1, 300 / steps)), 2)
    return {name: value for name, value in chosen.items() if name not in given}


def _preset(corpus: CorpusSize, given: Settings, cluster: Cluster) -> str:
    """The largest model that the corpus can fill and the time can train."""
    for preset, fewest_pairs in _FEWEST_PAIRS.items():
        if given.get("minutes"):
            has_time = _tokens_of_run(given | {"preset": preset}, cluster) >= _FEWEST_TOKENS[preset]
        else:
            has_time = cluster.has_gpu or (preset == "small" and corpus.pairs >= _LARGE_FOR_A_CPU)
        if has_time and corpus.pairs >= fewest_pairs:
            return preset
    return "tiny"


def _tokens_of_run(settings: Settings, cluster: Cluster) -> float:
    if not settings.get("minutes"):
        return settings["steps"] * settings["tokens"]
    seconds = 60 * settings["minutes"]
    if cluster.has_gpu:
        return seconds * _GPU_SPEED * cluster.devices
    best = cluster.best_precision(settings)
    in_bfloat16 = settings.get("precision", best) == best == "bfloat16"
    speed = (_BFLOAT16_CORE_SPEED if in_bfloat16 else _CORE_SPEED) * usable_cores() ** _CORES_EXPONENT
    return seconds * speed * cluster.workers / _COST[settings["preset"]]


def _largest_vocabulary(corpus: CorpusSize) -> int:
    # `learn_vocabulary` gives characters at most three quarters of the room.
    merges = max(_FEWEST_MERGES, corpus.characters / 3, 2 * corpus.tokens / _USES_OF_A_SUBWORD)
    return 100 * math.ceil((_RESERVED + corpus.characters + merges) / 100)


def choose_dropout(epoch_tokens: float, settings: Settings, cluster: Cluster) -> float:
    """Dropout slows learning, and pays once pairs repeat: 0.1 at 12 epochs, 0.2 at 36, and at most 0.3."""
    epochs = _tokens_of_run(settings, cluster) / epoch_tokens
    tenths = math.log(max(1, epochs / _EPOCHS_WITHOUT_DROPOUT), 3)
    return min(0.3, round(2 * tenths) / 20)
