"""Adding pieces to a vocabulary: tags for languages, and characters that it cannot spell.

New pieces go at the end, so every id keeps its meaning.
"""

import base64
import json
from collections import Counter
from collections.abc import Iterable, Sequence

from sentencepiece import sentencepiece_model_pb2

from keras_transformer.text.tokenizer import PublishedTokenizer, Tokenizer, load_tokenizer

_MODEL = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]


def with_marks(tokenizer: Tokenizer, names: Sequence[str]) -> Tokenizer:
    """With a silent piece for each name, which no text encodes to."""
    taken, fresh = set(tokenizer.piece_names), []
    for name in names:
        while name in taken:  # text may hold it, and a piece is found by its name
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


def padded(tokenizer: Tokenizer, size: int) -> Tokenizer:
    """With silent pieces up to that size, so that the next piece has that id."""
    return with_marks(tokenizer, [f"<unused {index}>" for index in range(tokenizer.vocab_size, size)])


def unspelled(tokenizer: Tokenizer, texts: Iterable[str]) -> Counter[str]:
    """How often `texts`, as the tokenizer normalises them, hold each character that it has no piece for."""
    if tokenizer.spells_in_bytes:
        return Counter()
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(tokenizer.normalize(text))
    # An unknown character may have an id all the same: OPUS-MT's two sides share their ids.
    lacking = [one for one in counts if one.isprintable() and not one.isspace()]
    twice = zip(lacking, tokenizer.encode([2 * one for one in lacking]), strict=True)
    return Counter({one: counts[one] for one, ids in twice if tokenizer.unknown_id in ids})


def with_characters(tokenizer: Tokenizer, characters: Sequence[str]) -> Tokenizer:
    """With a piece for each character. A text that had none of them is split as before."""
    if not characters or tokenizer.spells_in_bytes:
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
