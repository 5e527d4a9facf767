"""Each translated word's confidence and source, from a pass of the model over the whole translation."""

from itertools import accumulate

import numpy as np

from keras_transformer.inference.results import Word
from keras_transformer.languages.directions import TaskPrompt
from keras_transformer.text.splitting import one_line, word_spans
from keras_transformer.text.stand_ins import Protected, model_words
from keras_transformer.text.tokenizer import Tokenizer


def describe_words(
    source: Tokenizer,
    target: Tokenizer,
    prompt: TaskPrompt,
    texts: tuple[str, str],
    protected: Protected,
    target_outline: str,
    ids: list[int],
    log_probs: np.ndarray,
    attention: np.ndarray,
) -> list[Word]:
    """A word comes from the source word that its pieces attended to most.

    Args:
        texts: the user's sentence, and its translation as the user gets it.
        protected: that sentence as the model got it. All words of a span count as their stand-in.
        ids: the translation's pieces. `log_probs` `[T]` are theirs, as is `attention` `[T, S]`.
    """
    source_spans, target_spans = word_spans(texts[0]) or [(0, 0)], word_spans(texts[1])
    prepared, ends = source.piece_ends(prompt.prefix + one_line(protected.text))
    ends = ends if prompt.source_mark is None else [0, *ends]  # a mark overlaps no word
    ends = ends[: attention.shape[1] - 1]  # the last column is the end mark's
    in_source = _overlap(prepared, ends)[:, len(word_spans(prompt.prefix)) :]
    spelled = [target.pieces[one] for one in ids]
    in_target = _overlap(b"".join(spelled).decode(errors="replace"), list(accumulate(map(len, spelled))))

    in_source = _columns(in_source, model_words(protected.outline, len(source_spans)))
    in_target = _columns(in_target, model_words(target_outline, len(target_spans)))
    confidences = np.exp(log_probs @ in_target).tolist()
    strongest: list[int] = (in_target.T @ attention[:, : len(ends)] @ in_source).argmax(axis=1).tolist()
    return [
        Word(start, end, *source_spans[best], confidence)
        for (start, end), best, confidence in zip(target_spans, strongest, confidences, strict=True)
    ]


def _overlap(text: str, ends: list[int]) -> np.ndarray:
    """1.0 where a piece overlaps a word, `[pieces, words]`. The pieces' `ends` are offsets in bytes."""
    bytes_before = list(accumulate((len(character.encode()) for character in text), initial=0))
    # A word takes in the space before it, which may be a piece of its own.
    pieces, words = np.array([0, *ends]), np.array([0, *(bytes_before[end] for _, end in word_spans(text))])
    return ((pieces[:-1, None] < words[1:]) & (pieces[1:, None] > words[:-1])).astype("float32")


def copied_words(sentence: str, copy: str) -> list[Word]:
    pairs = zip(word_spans(copy), word_spans(sentence), strict=False)
    return [Word(*span, *source_span, 1.0) for span, source_span in pairs]


def _columns(overlap: np.ndarray, words: list[int]) -> np.ndarray:
    """Normalising a text may, rarely, change its number of words."""
    return np.pad(overlap, ((0, 0), (0, len(words))))[:, words]
