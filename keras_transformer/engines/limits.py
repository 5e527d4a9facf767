"""The limits that depend on a model, which both engines keep."""

from keras_transformer.inference.options import LONG_SENTENCE, MAX_OUTPUT_PIECES, MAX_SOURCE_PIECES
from keras_transformer.models.stored import ModelInfo


def target_limit(info: ModelInfo) -> int:
    """The most pieces of a translation. A target's mark takes up one of the model's positions."""
    marks = len(info.directions.default.prompt.target_ids([]))
    return info.config.most_pieces(MAX_OUTPUT_PIECES + marks) - marks


def sentence_limits(info: ModelInfo) -> tuple[int, int]:
    """The pieces above which a sentence is cut into parts, and so many bytes as surely stay below that."""
    longest = min(LONG_SENTENCE, info.config.most_pieces(MAX_SOURCE_PIECES))
    prefixes = info.tokenizer.encode(prefix.rstrip() for prefix in info.directions.prefixes)
    marks = bool(info.directions.groups) or info.directions.prompt.source_mark is not None
    # At worst a byte is a piece, and the prompt and a leading space take some more.
    return longest, max(1, longest - 1 - marks - max(map(len, prefixes)))
