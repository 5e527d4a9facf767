"""Adding language tags and missing characters to a vocabulary, and the embedding rows they start with.

New subwords go at the end, so every id keeps its meaning.
"""

import base64
import json
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from sentencepiece import sentencepiece_model_pb2

from keras_transformer.artifacts import Arrays
from keras_transformer.errors import Adapted, listing
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.store import Bundle
from keras_transformer.progress import logger
from keras_transformer.text.tokenizer import PublishedTokenizer, Tokenizer, load_tokenizer

_SIDES = ("source", "target")
_MODEL = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_MIN_USES = 5  # a rarer character would not be learnt, and protection copies only unknown ones
_MAX_UNKNOWN = 0.01  # the share of a corpus's subwords that may be unknown without a warning


class VocabularyExtension:
    """A parent's two tokenizers, as fine-tuning extends them. Side 0 is the source, and 1 the target."""

    def __init__(self, parent: Bundle) -> None:
        self.tokenizers = [parent.tokenizer, parent.target_tokenizer]
        self._config = parent.model.config
        self._tags: dict[tuple[str, int], int] = {}

    def tag(self, language: str, side: int) -> int:
        """The id of that language's new tag, which is added on first use."""
        if (language, side) not in self._tags:
            self._extend(side, with_marks, [f">>{language}<<"])
            for own in self._sharing(side):
                self._tags[language, own] = self.tokenizers[own].vocab_size - 1
        return self._tags[language, side]

    def add_source_tag(self, name: str) -> None:
        if name not in self.tokenizers[0].piece_names:
            self._extend(0, with_marks, [name])

    def add_characters(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        """Add the characters of these texts that have no subword, and say which."""
        counts = list(map(_unknown_characters, self.tokenizers, (sources, targets)))
        for side, texts in enumerate((sources, targets)):
            _warn_of_another_script(self.tokenizers[side], texts, _SIDES[side])
        if self._config.target_vocab_size is None:
            counts = [counts[0] + counts[1], Counter()]
        added = [sorted(one for one, uses in side.items() if uses >= _MIN_USES) for side in counts]
        for side, characters in enumerate(added):
            if characters:
                self._extend(side, _with_characters, characters)
        if every := sorted({*added[0], *added[1]}):
            logger.info(f"Adding subwords for characters that the parent cannot spell: {listing(every)}.")

    def resized(self, config: TransformerConfig) -> TransformerConfig:
        """`config` with room for every subword. T5 has spare rows, which are used first."""
        source, target = (tokenizer.vocab_size for tokenizer in self.tokenizers)
        if config.target_vocab_size is None:
            return replace(config, vocab_size=max(config.vocab_size, source, target))
        sizes = max(config.vocab_size, source), max(config.target_vocab_size, target)
        return replace(config, vocab_size=sizes[0], target_vocab_size=sizes[1])

    def _sharing(self, side: int) -> list[int]:
        """The sides that have the same ids as this one."""
        return [side] if self._config.target_vocab_size else [0, 1]

    def _extend(
        self, side: int, with_added: Callable[[Tokenizer, list[str]], Tokenizer], names: list[str]
    ) -> None:
        config, sides = self._config, self._sharing(side)
        specials = config.pad_id, config.bos_id, config.eos_id  # these may lie beyond the tokenizer's ids
        size = max(max(specials) + 1, *(self.tokenizers[own].vocab_size for own in sides))
        after = {}
        for old in {self.tokenizers[own] for own in sides}:
            # Unused ids fill any gap, so that a new subword gets the same id on every side that shares ids.
            fillers = [f"<unused {index}>" for index in range(old.vocab_size, size)]
            after[old] = with_added(with_marks(old, fillers), names)
        for own in sides:
            self.tokenizers[own] = after[self.tokenizers[own]]


def with_marks(tokenizer: Tokenizer, names: Sequence[str]) -> Tokenizer:
    """Add a control token for each name. No text encodes to such a token, and it decodes to nothing."""
    taken, fresh = set(tokenizer.piece_names), []
    for name in names:
        while name in taken:  # an ordinary subword may have this name, and names must be unique
            name = f"<{name}>"
        taken.add(name)
        fresh.append(name)
    if not fresh:
        return tokenizer
    if isinstance(tokenizer, PublishedTokenizer):
        stored = json.loads(tokenizer.serialized)
        stored["marks"] += range(tokenizer.vocab_size, tokenizer.vocab_size + len(fresh))
        stored["vocabulary"] += fresh
        return load_tokenizer(json.dumps(stored).encode())
    model = _MODEL.FromString(tokenizer.serialized)
    for name in fresh:
        model.pieces.add(piece=name, type=model.SentencePiece.CONTROL)
    return load_tokenizer(model.SerializeToString())


def _with_characters(tokenizer: Tokenizer, characters: Sequence[str]) -> Tokenizer:
    """Add a subword for each character. A text with none of them is split as before."""
    if tokenizer.spells_in_bytes:
        return tokenizer
    stored, model = json.loads(tokenizer.serialized), _MODEL.FromString(tokenizer.sentencepiece_model)
    lowest = min(piece.score for piece in model.pieces)
    known, numbered = {piece.piece for piece in model.pieces}, set(tokenizer.piece_names)
    for character in characters:
        if character not in known:
            model.pieces.add(piece=character, score=lowest)
        if character not in numbered:
            stored["vocabulary"].append(character)
    stored["sentencepiece"] = base64.b64encode(model.SerializeToString()).decode()
    return load_tokenizer(json.dumps(stored).encode())


def _unknown_characters(tokenizer: Tokenizer, texts: Iterable[str]) -> Counter[str]:
    """How often `texts`, as the tokenizer normalises them, hold each character that has no subword."""
    if tokenizer.spells_in_bytes:
        return Counter()
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(tokenizer.normalize(text))
    # An unknown character may have an id all the same: OPUS-MT's two sides share their ids.
    lacking = [one for one in counts if one.isprintable() and not one.isspace()]
    twice = zip(lacking, tokenizer.encode([2 * one for one in lacking]), strict=True)
    return Counter({one: counts[one] for one, ids in twice if tokenizer.unknown_id in ids})


def _warn_of_another_script(tokenizer: Tokenizer, texts: Sequence[str], side: str) -> None:
    some = tokenizer.encode(texts[:: len(texts) // 2000 + 1])
    unknown = [not tokenizer.pieces[piece] for ids in some for piece in ids]
    if unknown and (share := float(np.mean(unknown))) > _MAX_UNKNOWN:
        message = f"The parent's vocabulary cannot spell {share:.0%} of the {side}'s pieces."
        warnings.warn(f"{message} A model of these languages is a better start.", Adapted, stacklevel=2)


def vocabulary_weights(config: TransformerConfig) -> dict[str, int]:
    """The names of the weights that have a row for each subword, each with its side."""
    present = {
        "target_embedding.table": config.target_vocab_size,
        "output_layer.table": not config.tie_embeddings,
        "output_bias": config.output_bias,
    }
    return {"embedding.table": 0} | {name: 1 for name, is_there in present.items() if is_there}


def with_new_rows(
    weights: Arrays, parent: Bundle, tokenizers: Sequence[Tokenizer], config: TransformerConfig
) -> Arrays:
    """The parent's `weights` for a model of `config`, whose `tokenizers` may have more subwords."""
    before, grown = (parent.tokenizer, parent.target_tokenizer), dict(weights)
    prompts = [prompt for group in parent.directions.groups for prompt in group.targets.values()]
    tags = sorted({mark for prompt in prompts for mark in prompt[1:] if mark is not None})
    for name, side in vocabulary_weights(config).items():
        old, new, table = before[side], tokenizers[side], weights[name]
        if old == new:
            continue
        size = (config.vocab_size, config.output_size)[side]
        rows = grown[name] = np.concatenate(
            [table, np.zeros((size - len(table), *table.shape[1:]), table.dtype)]
        )
        mean, spread = table[: old.vocab_size].mean(axis=0), table[: old.vocab_size].std(axis=0)
        like_tags = table[[tag for tag in tags if tag < old.vocab_size]]
        for index in range(old.vocab_size, new.vocab_size):
            if index in (config.pad_id, config.bos_id, config.eos_id):
                continue
            noise = spread * np.random.default_rng(index).standard_normal(table.shape[1:])
            if not new.pieces[index]:
                # A new tag starts near the parent's tags, with enough noise to be told apart from them.
                rows[index] = like_tags.mean(axis=0) + noise / 2 if len(like_tags) else mean + noise
                continue
            # The parent predicts the unknown token where this character belongs. A row halfway between that
            # token and similar characters cannot outscore all of them, so outputs change only with training.
            relatives = _relatives(new.piece_names[index], old)
            rows[index] = (table[old.unknown_id] + (table[relatives].mean(axis=0) if relatives else mean)) / 2
    return grown


def _relatives(character: str, tokenizer: Tokenizer) -> list[int]:
    """The ids of similar characters that the tokenizer has: for Ä, those of ä and A."""
    related = {character.swapcase(), unicodedata.normalize("NFD", character)[0]} & tokenizer.characters
    return sorted(tokenizer.piece_names.index(one) for one in related)
