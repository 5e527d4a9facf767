"""A WordPiece vocabulary, as plain data: it needs no TensorFlow until it tokenises."""

from collections.abc import Iterable
from functools import cached_property
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from keras_transformer.bert.config import BertConfig
from keras_transformer.checks import as_texts
from keras_transformer.errors import UserError

if TYPE_CHECKING:
    from keras_transformer.bert.wordpiece import WordPiece

PAD, UNK, CLS, SEP, MASK = MARKS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


class Vocabulary:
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

    @cached_property
    def wordpiece(self) -> "WordPiece":
        if find_spec("tensorflow") is None or find_spec("tensorflow_text") is None:
            raise UserError(
                "BERT's tokenizer needs TensorFlow and tensorflow-text, which has wheels for Linux and Apple "
                "Silicon only. Install both, on Windows under WSL2, or give the model token ids."
            )
        from keras_transformer.bert.wordpiece import WordPiece

        return WordPiece(self)


def read_pieces(source: Iterable[str] | str | PathLike) -> tuple[str, ...]:
    """The pieces themselves, or a `vocab.txt` with one on each line."""
    if not isinstance(source, str | PathLike):
        return tuple(as_texts(source, "pieces"))
    try:
        text = Path(source).read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise UserError(
            f"The vocabulary {source} cannot be read: {error.strerror}. Name a vocab.txt, or load a "
            "published model with Bert.from_pretrained."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"The vocabulary {source} is not text in UTF-8. Save it in that encoding.") from None
    # Not splitlines: U+2028 and its kin can be pieces.
    return tuple(line.removesuffix("\r") for line in text.removesuffix("\n").split("\n"))
