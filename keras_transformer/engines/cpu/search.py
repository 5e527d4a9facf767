"""Beam search in NumPy. It is decoding/beam_search.py, which explains the rules, with its loop in Python.

The first step has one hypothesis in each row, and later steps have K.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.engines.cpu.constraints import Constraints, TokenFilter, select_with_terms
from keras_transformer.engines.cpu.guidance import Example, Guide
from keras_transformer.engines.cpu.network import Cache, Check, Chooser
from keras_transformer.engines.weights import BLOCK
from keras_transformer.inference.options import HORIZON, IMPOSSIBLE


class Finished(NamedTuple):
    """A hypothesis that has ended."""

    score: float
    ids: list[int]
    cut: bool  # Whether the length limit ended it, against the model's choice.


@dataclass
class SentenceSearch:
    """One sentence to translate, and what the search has found for it."""

    source: list[int]
    starts: list[int]  # The decoder reads these before it writes: the start mark, and any target's mark.
    beam_size: int
    n_best: int
    max_length: int
    alpha: float
    penalty_length_cap: int  # Past this length, the length penalty favours no further tokens.
    constraints: Constraints | None
    terms: list[list[int]]  # The translation must hold these.
    examples: dict[Example, float]  # These guide it. Each has its base for a log vote.
    finished: list[Finished] = field(default_factory=list)  # The K best, best first.
    score_ceiling: float = np.inf  # Only lower scores may still join those.
    done: bool = False

    def penalty(self, length: int) -> float:
        return ((6 + min(length, self.penalty_length_cap)) / 6) ** self.alpha

    def finish(self, ids: list[int], log_prob: float, cut: bool) -> None:
        score = log_prob / self.penalty(len(ids))
        if log_prob > IMPOSSIBLE / 2 and score < self.score_ceiling and not self.done:
            self.finished.append(Finished(score, ids, cut))
            self.finished.sort(key=lambda one: -one.score)
            del self.finished[self.beam_size :]

    def settle(self, length: int, best_live: float) -> None:
        """Mark it done once `n_best` finished hypotheses beat the best score that a live one can reach."""
        best_possible = best_live / self.penalty(length + 1 + HORIZON)
        settled = sum(self.beam_size == 1 or one.score >= best_possible for one in self.finished)
        if settled:
            self.score_ceiling = min(self.score_ceiling, self.finished[0].score)
        self.done = self.done or settled >= self.n_best or length >= self.max_length


class _Step(NamedTuple):
    """What may become of a batch's hypotheses: ending here, or going on."""

    history: np.ndarray  # [B, K, t], without the start mark
    endings: np.ndarray  # [B, K]: their log-probabilities with the end mark.
    may_end: np.ndarray
    best: np.ndarray  # [B, beam]: the next beam's log-probabilities.
    parents: np.ndarray  # They count across rows.
    ids: np.ndarray
    # Which hypotheses would rather end than go on. It is needed only where a sentence is at its limit.
    prefers_end: Callable[[int], np.ndarray] | None = None


def search(
    cache: Cache,
    sentences: list[SentenceSearch],
    tokens: TokenFilter,
    guide: Guide | None,
    check: Check,
) -> None:
    """Fill in each sentence's `finished`. They share a beam size, and all have terms or none has.

    `check` is called before each step, and stops the search by raising.
    """
    is_plain = not (guide or sentences[0].terms or any(sentence.constraints for sentence in sentences))
    chooser = cache if isinstance(cache, Chooser) else None
    history = np.zeros((len(sentences), 1, 0), "int64")
    so_far = np.zeros((len(sentences), 1), "float32")
    *earlier, newest = np.array([sentence.starts for sentence in sentences]).T[:, :, None]
    for ids in earlier:
        cache.step(ids)
    while sentences:
        check()
        limit = min(sentence.max_length for sentence in sentences)
        if chooser and is_plain and history.shape[2] < limit and not tokens.forbids_blanks(history, limit):
            step = _plain_step(chooser, sentences, tokens, history, so_far, newest, limit)
        else:
            log_probs = cache.step(newest, partial(guide.mix, history) if guide else None)
            step = _constrained_step(log_probs, sentences, tokens, history, so_far)
        _finish(sentences, step)

        # The others grow by a token.
        batch, width, length = step.history.shape
        pasts = step.history.reshape(batch * width, length).take(step.parents, axis=0)
        history = np.concatenate([pasts, step.ids[:, :, None]], axis=2)
        so_far, newest, rows = step.best, step.ids, None
        # On ONNX Runtime, removing rows copies the whole cache, so wait until 1/8 of the batch is done.
        done = sum(sentence.done for sentence in sentences)
        if done == batch:
            return
        if done and (chooser or 8 * done >= batch):
            rows = np.array([row for row, sentence in enumerate(sentences) if not sentence.done])
            sentences = [sentence for sentence in sentences if not sentence.done]
            history, so_far, newest = (part.take(rows, axis=0) for part in (history, so_far, newest))
            if guide:
                guide.keep(rows)
        cache.reorder(step.parents, rows)


def _plain_step(
    cache: Chooser,
    sentences: list[SentenceSearch],
    tokens: TokenFilter,
    history: np.ndarray,
    so_far: np.ndarray,
    newest: np.ndarray,
    limit: int,
) -> _Step:
    """If no rule needs the log-probabilities, the network chooses, and passes over steps with no ending."""
    batch, width, length = history.shape
    # A sentence that has a finished hypothesis may be settled at any step.
    is_watched = length == 0 or any(sentence.finished for sentence in sentences)
    most_unseen = 0 if is_watched else limit - 1 - length
    unseen, endings, best, parents, ids = cache.advance(
        newest, so_far, sentences[0].beam_size, tokens.forbidden, most_unseen
    )
    if unseen:
        history = cache.history(length + unseen).reshape(batch, width, -1)
    if length == 0:
        endings[:] = IMPOSSIBLE
    return _Step(history, endings, endings >= best[:, -1:], best, parents, ids)


def _constrained_step(
    log_probs: np.ndarray,
    sentences: list[SentenceSearch],
    tokens: TokenFilter,
    history: np.ndarray,
    so_far: np.ndarray,
) -> _Step:
    endings = so_far + log_probs[:, :, tokens.eos_id]
    tokens.apply(history, log_probs, endings, [sentence.max_length for sentence in sentences])
    free: Any = True  # Whether the constraints let a row end.
    if any(sentence.constraints for sentence in sentences):
        rows_of = zip(sentences, history, log_probs, endings - so_far, strict=True)
        free = np.array(
            [[not sentence.constraints or sentence.constraints.apply(*own)] for sentence, *own in rows_of]
        )
    if sentences[0].terms:
        best, parents, ids, may_end = _select_with_terms(sentences, history, so_far, log_probs, endings)
    else:
        best, parents, ids = likeliest(so_far, log_probs, sentences[0].beam_size)
        may_end = endings >= best[:, -1:]

    def prefers_end(row: int) -> np.ndarray:
        return endings[row] >= so_far[row] + log_probs[row].max(axis=1)

    parents = parents + np.arange(0, so_far.size, so_far.shape[1])[:, None]
    return _Step(history, endings, may_end & free, best, parents, ids, prefers_end)


def _finish(sentences: list[SentenceSearch], step: _Step) -> None:
    """Hypotheses that end at this step compete with those that finished earlier."""
    length = step.history.shape[2]
    for row, (sentence, ends) in enumerate(zip(sentences, step.may_end.tolist(), strict=True)):
        at_limit = length >= sentence.max_length
        if at_limit or True in ends:
            by_choice = step.may_end[row] & step.prefers_end(row) if at_limit and step.prefers_end else ends
            for k, log_prob in enumerate(step.endings[row].tolist()):
                if at_limit or ends[k]:
                    sentence.finish(step.history[row, k].tolist(), log_prob, cut=not by_choice[k])
        if sentence.finished or at_limit:
            sentence.settle(length, step.best.item(row, 0))


def likeliest(so_far: np.ndarray, log_probs: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Each row's `count` likeliest continuations, best first: their log-probabilities, parents and ids.

    They must lie in the `count` blocks of the vocabulary with the largest maxima, and a maximum is far
    cheaper than a ranking. A block's ids are evenly spaced, so that NumPy takes all maxima side by side.
    """
    batch, width, size = log_probs.shape
    rows = np.arange(batch)[:, None]
    if count == width == 1:
        ids = log_probs.argmax(axis=2)
        return so_far + log_probs[rows, 0, ids], np.zeros_like(ids), ids
    blocks = log_probs.reshape(batch, width, BLOCK, size // BLOCK)
    maxima = (blocks.max(axis=2) + so_far[:, :, None]).reshape(batch, -1)
    chosen = maxima.argpartition(-min(count, maxima.shape[1]), axis=1)[:, -count:]
    parents, block = np.divmod(chosen, size // BLOCK)
    members = (blocks[rows, parents, :, block] + so_far[rows, parents, None]).reshape(batch, -1)
    best = members.argsort(axis=1)[:, : -count - 1 : -1]
    place, member = np.divmod(best, BLOCK)
    return members[rows, best], parents[rows, place], member * (size // BLOCK) + block[rows, place]


def _select_with_terms(
    sentences: list[SentenceSearch],
    history: np.ndarray,
    so_far: np.ndarray,
    log_probs: np.ndarray,
    endings: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Like `likeliest`, and which hypotheses hold all their terms. Changes the `endings` of the others."""
    found = []
    for row, sentence in enumerate(sentences):
        # Each hypothesis as a row of its own, to get its own likeliest tokens.
        _, _, ids = likeliest(so_far[row, :, None], log_probs[row, :, None], sentence.beam_size)
        *beam, complete = select_with_terms(history[row], so_far[row], log_probs[row], ids, sentence.terms)
        # The length limit ends every hypothesis, but one that lacks a term counts only if there is no other.
        if sentence.finished or np.any(complete & (endings[row] > IMPOSSIBLE / 2)):
            endings[row, ~complete] = IMPOSSIBLE
        found.append((*beam, complete))
    return tuple(np.stack(part) for part in zip(*found, strict=True))
