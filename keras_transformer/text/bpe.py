"""Making the SentencePiece model of a byte-pair vocabulary: by learning it, or from GPT-2's list of merges.

GPT-2's byte-level BPE (Radford et al. 2019), which BART uses, cuts a text into words, writes each byte as a
letter, and merges neighbouring subwords in the list's order. SentencePiece does that merging for us, because
it also runs inside a TensorFlow graph.
"""

import io
import tempfile
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Generic, TypeVar

import re2
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from keras_transformer.errors import Adapted, UserError
from keras_transformer.text.patterns import UNSPACED

SPACE_MARK = "\u2581"  # how SentencePiece writes a space

_RESERVED = 4 + 256  # padding, unknown, start and end; then one piece for each byte
_SMALLEST = _RESERVED + 4
_LONGEST_WORD = 1000  # characters; the trainer's time is quadratic in a word's length

# GPT-2's letter for each byte. A printable Latin-1 byte is itself, and the others are numbered from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
ALPHABET = "".join(chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in range(256))
_BYTES = {ord(letter): byte for byte, letter in enumerate(ALPHABET)}

# GPT-2's pattern looks ahead, to leave the last of a run of spaces to the next word. RE2 cannot, so a text is
# first cut around each SPACED, and the parts are cut into WORDs.
_SPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
SPACED = f"[{_SPACE}][^{_SPACE}]+"
WORD = rf"'(?:s|t|re|ve|m|ll|d)| ?\p{{L}}+| ?\p{{N}}+| ?[^{_SPACE}\p{{L}}\p{{N}}]+|[{_SPACE}]+"
FOLLOWS_SPACE = f"(?s)[^{UNSPACED}].*"  # a term that follows a space, as one in Chinese or Thai does not
_SPACED, _WORD = re2.compile(f"({SPACED})".encode()), re2.compile(WORD.encode())

Item = TypeVar("Item")
Merge = tuple[str, str]  # two neighbouring subwords that become one


class Sample(Generic[Item]):
    """An evenly spaced sample of a stream of unknown length: every item, or half of `limit` to `limit`."""

    def __init__(self, limit: int = 500_000) -> None:
        self.items: list[Item] = []
        self._limit = limit
        self._stride = 1
        self._seen = 0

    def extend(self, stream: Iterable[Item]) -> None:
        for item in stream:
            if self._seen % self._stride == 0:
                self.items.append(item)
                if len(self.items) > self._limit:
                    del self.items[1::2]
                    self._stride *= 2
            self._seen += 1


def learn_vocabulary(texts: list[str], vocab_size: int) -> bytes:
    """Learn byte-pair subwords (section 5.1). No character is changed, and rare ones are spelled in bytes."""
    if not isinstance(vocab_size, int) or vocab_size < _SMALLEST:
        raise UserError(f"vocab_size is {vocab_size!r}; it must be at least {_SMALLEST}: bytes take 256.")
    texts = [text[:_LONGEST_WORD] for text in texts if text.strip()]
    if not texts:
        raise UserError("There is no text to learn a vocabulary from.")
    model = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        # With no rule at all, tensorflow-text logs a line at every load. This one never applies, as
        # U+2581 is escaped first.
        rules = Path(folder, "identity.tsv")
        rules.write_text("2581\t20\n")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_without_rare_characters(texts, vocab_size)),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_tsv=str(rules),
            remove_extra_whitespaces=False,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            minloglevel=2,
        )
    # The model records that temporary name, and the same texts must give the same bytes.
    proto = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())  # type: ignore[attr-defined]
    proto.normalizer_spec.ClearField("normalization_rule_tsv")
    learned = len(proto.pieces)
    if learned < vocab_size:
        message = f"The corpus is too small for {vocab_size:,} pieces; the vocabulary has {learned:,}."
        warnings.warn(message, Adapted, stacklevel=3)
    return proto.SerializeToString()


def _without_rare_characters(texts: list[str], vocab_size: int) -> list[str]:
    """Hide the rarest characters if there is no room for all: the trainer gives each one a subword."""
    counts = Counter("".join(texts))
    room = (vocab_size - _RESERVED) * 3 // 4  # the rest is for longer pieces
    rare = [character for character, _ in counts.most_common()[room:] if character != " "]
    if rare:
        warnings.warn(
            f"The corpus has {len(counts):,} distinct characters, too many for {vocab_size:,} pieces; "
            f"the {len(rare):,} rarest are spelled in bytes.",
            Adapted,
            stacklevel=4,
        )
    # The trainer drops every sentence that holds U+2585, and has no pieces for NUL and tab.
    hidden = {ord(character): " " for character in [*rare, "\u2585", "\0", "\t"] if character in counts}
    return [text.translate(hidden) for text in texts] if hidden else texts


def ordered_subwords(
    vocabulary: Mapping[str, int], merges: Sequence[Merge], special: Collection[int]
) -> tuple[list[str], list[int]]:
    """Check a vocab.json. Returns its subwords by id, and the ids that are `special` or unused."""
    names = {index: piece for piece, index in vocabulary.items()}
    if len(names) < len(vocabulary) or not all(type(index) is int and index >= 0 for index in names):
        raise UserError("A vocabulary must give each piece an id of its own, from 0 up.")
    size = max([*special, *names]) + 1
    silent = {*special, *(index for index in range(size) if index not in names)}
    written = {piece for piece, index in vocabulary.items() if index not in silent}
    for piece in (*ALPHABET, *map("".join, merges)):
        if piece not in written:
            raise UserError(f"The vocabulary lacks {piece!r:.40}. It needs every byte and every merge.")
    return [names.get(index, f"<unused {index}>") for index in range(size)], sorted(silent)


def model_from_merges(names: Sequence[str], merges: Sequence[Merge], unknown_id: int) -> bytes:
    """A SentencePiece model of the subwords `names`. It merges by score, so earlier merges score higher."""
    scores = dict.fromkeys(ALPHABET, 0) | {"".join(pair): -rank for rank, pair in enumerate(merges)}
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type = model.trainer_spec.BPE
    # With no rule at all, tensorflow-text logs a line at every load. This one never applies.
    sentencepiece.set_min_log_level(2)
    rule = sentencepiece.SentencePieceNormalizer(norm_map=[(SPACE_MARK, " ")])
    model.normalizer_spec.ParseFromString(rule.serialized_normalizer_spec())
    model.normalizer_spec.add_dummy_prefix = False
    kinds = model.SentencePiece
    for index, piece in enumerate(names):
        if piece in scores:
            model.pieces.add(piece=piece, score=scores[piece])
        else:
            model.pieces.add(piece=piece, type=kinds.UNKNOWN if index == unknown_id else kinds.CONTROL)
    return model.SerializeToString()


def subword_bytes(piece: str) -> bytes:
    """The bytes that a byte-level subword stands for."""
    if not _BYTES.keys() >= set(map(ord, piece)):  # an added token is stored as plain text
        return piece.encode()
    return piece.translate(_BYTES).encode("latin-1")


def byte_level_words(text: str) -> list[str]:
    """GPT-2's words of `text`, with each byte written as its letter in `ALPHABET`."""
    words = (word for part in _SPACED.split(text.encode()) if part for word in _WORD.findall(part))
    return [word.decode("latin-1").translate(ALPHABET) for word in words]


def usable_merges(merges: Sequence[Merge]) -> list[Merge]:
    """The merges that can ever happen. No two of them make the same subword.

    The letters of a piece merge in the same order wherever it arises. So a merge happens only if it is the
    last step for those letters alone, and to rank pieces, as SentencePiece does, is to rank pairs.
    """
    ranks = {(left, right): rank for rank, (left, right) in enumerate(merges)}

    def is_last_step(pair: Merge) -> bool:
        pieces = list("".join(pair))
        while len(pieces) > 2:
            rank, at = min((ranks.get(one, len(merges)), at) for at, one in enumerate(pairwise(pieces)))
            if rank == len(merges):
                return False
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return tuple(pieces) == pair

    return sorted(filter(is_last_step, ranks), key=ranks.__getitem__)
