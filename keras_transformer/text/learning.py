"""Learning a SentencePiece vocabulary from a sample of a corpus."""

import io
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, TypeVar

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from keras_transformer.errors import Adapted, UserError

_RESERVED = 4 + 256  # padding, unknown, start and end; then one piece for each byte
_SMALLEST = _RESERVED + 4
_LONGEST_WORD = 1000  # characters; the trainer's time is quadratic in a word's length

Item = TypeVar("Item")


class Sample(Generic[Item]):
    """Evenly spaced items from a stream of unknown length: all, or from half of `limit` to `limit`."""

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
    """Byte-pair pieces (section 5.1) that change no character, and spell in bytes what has no piece."""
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
    """Every character that the trainer sees takes a piece, so hide those that there is no room for."""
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
