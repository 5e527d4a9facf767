"""Which source word each word of a translation comes from. engines/tensorflow/alignment.py does the same.

A head of cross-attention can show a subword's origin at two steps. Upper layers look at it as they *write*
the subword, but with an eye on the words that follow. Some heads look at it one step later, as they *read*
the subword, and those are far more exact (Chen et al. 2020). Which heads they are differs from model to
model, and a small one may have none.

No gold links are needed to find them. The upper half of the layers gives a first alignment at the writing
step. Each head's attention at the reading step is added to that, weighted by how much better the head agrees
with the first alignment when it reads than when it writes. One sentence is enough to tell, so nothing is
stored with a model.
"""

from itertools import accumulate

import numpy as np

from keras_transformer.inference.results import Word
from keras_transformer.languages.directions import TaskPrompt
from keras_transformer.text.patterns import one_line, word_spans
from keras_transformer.text.stand_ins import model_words
from keras_transformer.text.tokenizer import Tokenizer


def piece_links(attention: np.ndarray) -> np.ndarray:
    """How strongly each of T subwords is linked to each of S, from `attention` `[T + 1, layers, H, S]`.

    The last step reads the last subword. The source's prompt and end mark must have no attention.
    """
    upper = attention[:-1, attention.shape[1] // 2 :].mean(axis=2)
    first = (upper / (upper.sum(axis=2, keepdims=True) + 1e-9)).mean(axis=1)
    # A head gains nothing by looking at the same place at every step.
    telling = first - first.mean(axis=0)
    gains = np.einsum("tlhs,ts->lh", attention[1:] - attention[:-1], telling)
    weights = np.maximum(gains, 0) / ((first * telling).sum() + 1e-4)
    return first + np.einsum("tlhs,lh->ts", attention[1:], weights)


def source_overlap(tokenizer: Tokenizer, prompt: TaskPrompt, text: str, width: int) -> np.ndarray:
    """1.0 where one of the source's `width` subwords overlaps a word of `text`, `[width, words]`."""
    prepared, ends = tokenizer.piece_ends(prompt.prefix + one_line(text))
    ends = ends if prompt.source_mark is None else [0, *ends]  # A mark overlaps no word.
    return _overlap(prepared, [*ends, *[0] * width][:width])[:, len(word_spans(prompt.prefix)) :]


def target_overlap(tokenizer: Tokenizer, ids: list[int]) -> np.ndarray:
    """The same for a translation's `ids`."""
    spelled = [tokenizer.pieces[one] for one in ids]
    return _overlap(b"".join(spelled).decode(errors="replace"), list(accumulate(map(len, spelled))))


def by_word(overlap: np.ndarray, text: str, outline: str = "") -> np.ndarray:
    """`overlap` with a column for each word of `text`. By an `outline`, a span's words share one."""
    words = model_words(outline, len(word_spans(text)))
    return np.pad(overlap, ((0, 0), (0, len(words))))[:, words]  # Normalising may, rarely, lose a word.


def describe_words(
    texts: tuple[str, str],
    in_source: np.ndarray,
    in_target: np.ndarray,
    log_probs: np.ndarray,
    links: np.ndarray,
) -> list[Word]:
    """Each translated word's confidence, and the source word that its subwords are linked to most.

    Args:
        texts: the user's sentence, and its translation as the user gets it.
        in_source: the overlap of the subwords with that sentence's words, and `in_target` likewise.
    """
    source_spans, target_spans = word_spans(texts[0]) or [(0, 0)], word_spans(texts[1])
    confidences = np.exp(log_probs @ in_target).tolist()
    between_words = np.pad(in_target.T @ links @ in_source, ((0, 0), (0, 1)))
    return [
        Word(start, end, source_spans[best][0], source_spans[best][1], confidence)
        for (start, end), best, confidence in zip(
            target_spans, between_words.argmax(axis=1).tolist(), confidences, strict=True
        )
    ]


def copied_words(sentence: str, copy: str) -> list[Word]:
    """Each word comes from the one in its place. A term's translation may have more than the sentence."""
    sources = word_spans(sentence) or [(0, 0)]
    return [
        Word(*span, *sources[min(place, len(sources) - 1)], 1.0)
        for place, span in enumerate(word_spans(copy))
    ]


def _overlap(text: str, ends: list[int]) -> np.ndarray:
    """1.0 where a piece overlaps a word, `[pieces, words]`. The pieces' `ends` are offsets in bytes."""
    bytes_before = list(accumulate((len(character.encode()) for character in text), initial=0))
    # A word takes in the space before it, which may be a piece of its own.
    pieces, words = np.array([0, *ends]), np.array([0, *(bytes_before[end] for _, end in word_spans(text))])
    return ((pieces[:-1, None] < words[1:]) & (pieces[1:, None] > words[:-1])).astype("float32")
