"""BERT's sizes, heads, text settings and vocabulary. They are plain data, and need no TensorFlow."""

import dataclasses
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from keras_transformer.checks import as_texts, check_flag, check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import LayerOptions, without_default_base

PAD, UNK, CLS, SEP, MASK = MARKS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig(LayerOptions):
    """The fields of `LayerOptions`, and those below. The defaults are uncased BERT-base."""

    vocab_size: int
    num_layers: int = 12
    d_model: int = 768
    d_ff: int = 3072
    num_heads: int = 12
    activation: str = "gelu"
    attention_dropout: float = 0.1
    norm_epsilon: float = 1e-12
    max_positions: int = 512
    num_segments: int = 2

    labels: tuple[str, ...] = ()  # the classes' names; with any, the model is a classifier
    masked_words: bool = True
    next_sentence: bool = True
    pooler: bool = True

    lower_case: bool = True
    strip_accents: bool | None = None  # as lower_case if not given
    split_chinese: bool = True  # each Chinese character is a word

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("vocab_size", "num_layers", "d_model", "num_segments"):
            check_size(name, getattr(self, name))
        check_size("max_positions", self.max_positions, smallest=5)
        switches = ["masked_words", "next_sentence", "pooler", "lower_case", "split_chinese"]
        for name in switches if self.strip_accents is None else [*switches, "strip_accents"]:
            check_flag(name, getattr(self, name))
        object.__setattr__(self, "labels", _names(self.labels))
        if self.labels:  # a classifier has no other head
            for name, value in {"masked_words": False, "next_sentence": False, "pooler": True}.items():
                object.__setattr__(self, name, value)
        if self.next_sentence and not (self.pooler and self.num_segments > 1):
            raise UserError(
                "The next-sentence head needs the pooler and two segments: set next_sentence=False."
            )

    def as_record(self) -> dict[str, Any]:
        """The fields as they are stored."""
        return without_default_base(dataclasses.asdict(self))


# BERT's positions are learned, so it has no rotary base to set.
SETTINGS = tuple(field.name for field in dataclasses.fields(BertConfig) if field.name != "rotary_base")


def _names(labels: object) -> tuple[str, ...]:
    # A set has no order, so its classes would get other numbers in another process.
    if isinstance(labels, Iterable) and not isinstance(labels, str | set | frozenset):
        names = tuple(map(str, labels))
        if len(set(names)) == len(names) != 1:
            return names
    raise UserError(
        f'labels is {labels!r:.80}; it must list two or more different names, as ["bad", "good"].'
    )


class Vocabulary:
    """The WordPiece pieces in the order of their ids, checked against the model's config."""

    def __init__(self, pieces: tuple[str, ...], config: BertConfig) -> None:
        self.pieces = pieces
        self.config = config
        self.ids = {piece: index for index, piece in enumerate(pieces)}  # of duplicates, the last counts
        if missing := [mark for mark in MARKS if mark not in self.ids]:
            raise UserError(f"The vocabulary lacks {', '.join(missing)}, so it is not one for BERT.")
        if len(pieces) > config.vocab_size:
            raise UserError(
                f"The vocabulary has {len(pieces):,} pieces, but the model has embeddings for only "
                f"{config.vocab_size:,}. They do not belong together."
            )


def read_pieces(source: Iterable[str] | str | PathLike) -> tuple[str, ...]:
    """The pieces themselves, or a `vocab.txt` with one on each line."""
    if not isinstance(source, str | PathLike):
        return tuple(as_texts(source, "pieces"))
    try:  # `read_text` would end a line at a CR inside a piece, and so shift all later ids
        text = Path(source).read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise UserError(
            f"The vocabulary {source} cannot be read: {error.strerror}. Name a vocab.txt, or load a "
            "published model with Bert.from_pretrained."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"The vocabulary {source} is not text in UTF-8. Save it in that encoding.") from None
    # `splitlines` would also split at characters such as U+2028, which can be pieces.
    return tuple(line.removesuffix("\r") for line in text.removesuffix("\n").split("\n"))
