"""What decoding/constraints.py does, in NumPy and for one sentence at a time.

Constraints forbid tokens, by writing IMPOSSIBLE into the step's log-probabilities.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_transformer.inference.options import IMPOSSIBLE


class TokenFilter:
    """What no output may hold, whatever the model prefers: certain tokens, or nothing but blank ones."""

    def __init__(self, forbidden: np.ndarray, blank: np.ndarray, eos_id: int) -> None:
        """`forbidden` and `blank` are `[V]`. The end mark is forbidden, since ending is weighed apart."""
        self._forbidden_ids, self._blank, self.eos_id = np.flatnonzero(forbidden), blank, eos_id
        self.forbidden, self._blank_ids = np.array(forbidden, bool), np.flatnonzero(blank)

    def forbids_blanks(self, history: np.ndarray, least_limit: int) -> bool:
        """Whether `apply` may forbid more after `history` than it always does, and than ending at once."""
        length = history.shape[2]
        return least_limit < 2 if length == 0 else length == 1 and bool(self._blank[history].any())

    def apply(
        self, history: np.ndarray, log_probs: np.ndarray, endings: np.ndarray, limits: list[int]
    ) -> None:
        """For a whole batch: `history` is `[B, K, t]`, `log_probs` `[B, K, V]` and `endings` `[B, K]`."""
        log_probs[:, :, self._forbidden_ids] = IMPOSSIBLE
        if (length := history.shape[2]) < 2:
            # One blank may come first, as a space does before a rare character. Then text must follow.
            nothing_yet = self._blank[history].all(axis=2)
            endings[nothing_yet] = IMPOSSIBLE
            rows, hypotheses = np.nonzero(nothing_yet & ((length > 0) | (np.array(limits)[:, None] < 2)))
            log_probs[rows[:, None], hypotheses[:, None], self._blank_ids] = IMPOSSIBLE


class Strictness(NamedTuple):
    """What a sentence's second search forbids: the unknown piece, and making a longer word of a stand-in."""

    unknown_id: int
    stand_ins: list[list[int]]
    suffix_ids: np.ndarray  # the tokens that continue a word

    def apply(self, history: np.ndarray, log_probs: np.ndarray) -> None:
        log_probs[:, self.unknown_id] = IMPOSSIBLE
        last_ids = {ids[-1] for ids in self.stand_ins if ids}
        for past, own in zip(history.tolist(), log_probs, strict=True):
            if (
                past
                and past[-1] in last_ids
                and any(past[-len(ids) :] == ids for ids in self.stand_ins if ids)
            ):
                own[self.suffix_ids] = IMPOSSIBLE


class Prefix(NamedTuple):
    """How an output must begin: with `ids`, and then with any of the tokens in `then`."""

    ids: list[int]
    then: list[int]


class Sampling(NamedTuple):
    """How a sentence draws its tokens."""

    temperature: float
    top_k: int  # 0 is off
    top_p: float
    key: str  # each random number is a hash of it and of the step's number

    def draw(self, log_probs: np.ndarray, step: int) -> int:
        odds = np.exp((log_probs - log_probs.max()).astype("float64") / self.temperature)
        if self.top_k > 0 or self.top_p < 1:
            ranked = -np.sort(-odds)[: self.top_k or None]
            needed = (np.cumsum(ranked) - ranked < self.top_p * ranked.sum()) & (ranked > 0)
            odds[odds < ranked[max(needed.sum() - 1, 0)]] = 0
        digest = hashlib.blake2b(f"{self.key} {step}".encode(), digest_size=6).digest()
        cumulative = np.cumsum(odds)
        return int(np.searchsorted(cumulative, (int.from_bytes(digest) + 0.5) / 2**48 * cumulative[-1]))


class Constraints(NamedTuple):
    """What a request may ask of every step."""

    no_repeat_ngram: int  # no run of so many tokens may occur twice; 0 is off
    prefix: Prefix | None
    sampling: Sampling | None
    strictness: Strictness | None

    def apply(self, history: np.ndarray, log_probs: np.ndarray, end_log_probs: np.ndarray) -> bool:
        """Narrow `log_probs` `[K, V]` after `history` `[K, t]`. Returns whether a hypothesis may end here."""
        length = history.shape[1]
        if self.strictness:
            self.strictness.apply(history, log_probs)
        if self.prefix and length <= len(self.prefix.ids):  # it is kept even where it repeats itself
            _allow_only(log_probs, self.prefix.ids[length : length + 1] or self.prefix.then)
            return False
        if 0 < self.no_repeat_ngram <= length:
            # Forbid each earlier token that followed the same n - 1 tokens as the next one will.
            ngrams = sliding_window_view(history, self.no_repeat_ngram, axis=1)
            same = (ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(axis=2)
            log_probs[np.nonzero(same)[0], ngrams[:, :, -1][same]] = IMPOSSIBLE
        if self.sampling:
            # The end mark is one more column, after the vocabulary.
            drawn = self.sampling.draw(np.append(log_probs[0], end_log_probs[0]), length)
            ends = drawn == log_probs.shape[1]
            _allow_only(log_probs, [] if ends else [drawn])
            return ends
        return True


def _allow_only(log_probs: np.ndarray, ids: list[int]) -> None:
    kept = log_probs[:, ids]
    log_probs[:] = IMPOSSIBLE
    log_probs[:, ids] = kept


def select_with_terms(
    history: np.ndarray,
    so_far: np.ndarray,
    log_probs: np.ndarray,
    likeliest: np.ndarray,
    terms: list[list[int]],
) -> tuple[np.ndarray, ...]:
    """One sentence's next beam, by dynamic beam allocation.

    `likeliest` `[hypotheses, K]` holds each one's likeliest tokens. Returns the new beam's log-probabilities,
    parents and ids, and whether each old hypothesis holds all `terms`.
    """
    candidates: list[tuple[float, int, int, int]] = []
    complete = []
    for parent, (past, tokens) in enumerate(zip(history.tolist(), likeliest.tolist(), strict=True)):
        # A term that is listed twice must occur twice. Only its next occurrence can be under way.
        shortfall = [terms[: c + 1].count(term) - _occurrences(past, term) for c, term in enumerate(terms)]
        missing = [term for term, short in zip(terms, shortfall, strict=True) if short == 1]
        complete.append(not missing)
        placed = sum(len(term) for term, short in zip(terms, shortfall, strict=True) if short < 1)
        # For each missing term: the tokens that continue it, and how many of its tokens are then in place.
        depths = [
            {
                term[j]: j + 1
                for j in range(min(len(term), len(past) + 1))
                if past[len(past) - j :] == term[:j]
            }
            for term in missing
        ]
        forced = [max(depth, key=depth.__getitem__) for depth in depths]
        tried = list(dict.fromkeys(tokens + forced))
        banks = {}
        for token in set().union(*depths):
            # Its bank counts the tokens of its whole terms, and of the one that it is furthest into.
            reached = [(depth.get(token, 0), len(term)) for depth, term in zip(depths, missing, strict=True)]
            whole = sum(size for depth, size in reached if depth == size)
            banks[token] = placed + whole + max((depth for depth, size in reached if depth < size), default=0)
        totals = (so_far[parent] + log_probs[parent, tried]).tolist()
        candidates += [
            (total, parent, token, banks.get(token, placed))
            for total, token in zip(totals, tried, strict=True)
        ]

    # The likeliest stays. Then come each bank's best, the fuller bank first, then each one's second.
    candidates.sort(key=lambda candidate: -candidate[0])
    taken: dict[int, int] = {}
    turns = []
    for index, (log_prob, _, _, bank) in enumerate(candidates):
        taken[bank] = taken.get(bank, 0) + 1
        turns.append((index > 0, log_prob <= IMPOSSIBLE / 2, taken[bank], -bank, index))
    beam = [candidates[turn[-1]] for turn in sorted(turns)[: likeliest.shape[1]]]
    best, parents, ids, _ = zip(*beam, strict=True)
    return np.array(best, "float32"), np.array(parents), np.array(ids), np.array(complete)


def _occurrences(ids: list[int], term: list[int]) -> int:
    return sum(ids[start : start + len(term)] == term for start, first in enumerate(ids) if first == term[0])
