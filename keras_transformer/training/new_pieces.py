"""The pieces that fine-tuning adds to a parent's vocabulary, and the rows that they start with."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.errors import Adapted, listing
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.store import Bundle
from keras_transformer.progress import logger
from keras_transformer.text.growth import padded, unspelled, with_characters, with_marks
from keras_transformer.text.tokenizer import Tokenizer

_SIDES = ("source", "target")
_LEAST_USES = 5  # a rarer character would not be learnt, and with a piece protection no longer copies it
_MOST_UNKNOWN = 0.01  # the share of pieces that the parent's vocabulary may lack without a warning


class Vocabularies:
    """A parent's two tokenizers as they grow. Side 0 is the source, and 1 the target."""

    def __init__(self, parent: Bundle) -> None:
        self.tokenizers = [parent.tokenizer, parent.target_tokenizer]
        self._config = parent.model.config
        self._tags: dict[tuple[str, int], int] = {}

    def tag(self, language: str, side: int) -> int:
        """The id of a new mark for that language."""
        if (language, side) not in self._tags:
            self._grow(side, lambda tokenizer: with_marks(tokenizer, [f">>{language}<<"]))
            for own in self._sharing(side):
                self._tags[language, own] = self.tokenizers[own].vocab_size - 1
        return self._tags[language, side]

    def add_source_mark(self, name: str) -> None:
        """Unless the parent has it."""
        if name not in self.tokenizers[0].piece_names:
            self._grow(0, lambda tokenizer: with_marks(tokenizer, [name]))

    def spell(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        """Add the characters of these texts that have no piece, and say which."""
        counts = list(map(unspelled, self.tokenizers, (sources, targets)))
        for side, texts in enumerate((sources, targets)):
            _warn_of_another_script(self.tokenizers[side], texts, _SIDES[side])
        if self._config.target_vocab_size is None:
            counts = [counts[0] + counts[1], Counter()]
        added = [sorted(one for one, uses in side.items() if uses >= _LEAST_USES) for side in counts]
        for side, characters in enumerate(added):
            if characters:
                self._grow(side, lambda tokenizer, new=characters: with_characters(tokenizer, new))  # type: ignore[misc]
        if every := sorted({*added[0], *added[1]}):
            logger.info(f"Adding subwords for characters that the parent cannot spell: {listing(every)}.")

    def fit(self, config: TransformerConfig) -> TransformerConfig:
        """`config` with room for every piece. T5 has spare rows, which are used first."""
        source, target = (tokenizer.vocab_size for tokenizer in self.tokenizers)
        if config.target_vocab_size is None:
            return replace(config, vocab_size=max(config.vocab_size, source, target))
        sizes = max(config.vocab_size, source), max(config.target_vocab_size, target)
        return replace(config, vocab_size=sizes[0], target_vocab_size=sizes[1])

    def _sharing(self, side: int) -> list[int]:
        """The sides that have the same ids as this one."""
        return [side] if self._config.target_vocab_size else [0, 1]

    def _grow(self, side: int, grown: Callable[[Tokenizer], Tokenizer]) -> None:
        config, sides = self._config, self._sharing(side)
        specials = config.pad_id, config.bos_id, config.eos_id  # which may lie beyond the tokenizer's ids
        size = max(max(specials) + 1, *(self.tokenizers[own].vocab_size for own in sides))
        after = {old: grown(padded(old, size)) for old in {self.tokenizers[own] for own in sides}}
        for own in sides:
            self.tokenizers[own] = after[self.tokenizers[own]]


def _warn_of_another_script(tokenizer: Tokenizer, texts: Sequence[str], side: str) -> None:
    some = tokenizer.encode(texts[:: len(texts) // 2000 + 1])
    unknown = [not tokenizer.pieces[piece] for ids in some for piece in ids]
    if unknown and (share := float(np.mean(unknown))) > _MOST_UNKNOWN:
        message = f"The parent's vocabulary cannot spell {share:.0%} of the {side}'s pieces."
        warnings.warn(f"{message} A model of these languages is a better start.", Adapted, stacklevel=2)


def tables(config: TransformerConfig) -> dict[str, int]:
    """The weights that have a row for each piece, and the side whose pieces those are."""
    present = {
        "target_embedding.table": config.target_vocab_size,
        "output_layer.table": not config.tie_embeddings,
        "output_bias": config.output_bias,
    }
    return {"embedding.table": 0} | {name: 1 for name, is_there in present.items() if is_there}


def with_new_rows(
    weights: Arrays, parent: Bundle, tokenizers: Sequence[Tokenizer], config: TransformerConfig
) -> Arrays:
    """The parent's `weights` for a model of `config`, whose `tokenizers` may have more pieces."""
    before, grown = (parent.tokenizer, parent.target_tokenizer), dict(weights)
    prompts = [prompt for group in parent.directions.groups for prompt in group.targets.values()]
    tags = sorted({mark for prompt in prompts for mark in prompt[1:] if mark is not None})
    for name, side in tables(config).items():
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
            if not new.pieces[index]:  # a tag: like the parent's, but far enough from each to be told apart
                rows[index] = like_tags.mean(axis=0) + noise / 2 if len(like_tags) else mean + noise
                continue
            # The parent wrote its unknown piece where the character belongs. Halfway from there to its
            # relatives, the new piece is never preferred to them all until training makes it so.
            relatives = _relatives(new.piece_names[index], old)
            rows[index] = (table[old.unknown_id] + (table[relatives].mean(axis=0) if relatives else mean)) / 2
    return grown


def _relatives(character: str, tokenizer: Tokenizer) -> list[int]:
    """For Ä, the ids of ä and A, as far as it has them."""
    related = {character.swapcase(), unicodedata.normalize("NFD", character)[0]} & tokenizer.characters
    return sorted(tokenizer.piece_names.index(one) for one in related)
