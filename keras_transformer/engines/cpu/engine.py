"""From requests to translations: split into sentences, protect, search, restore and align."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from keras_transformer.engines.cpu.onnx.network import Cache, Graphs, Network
from keras_transformer.engines.cpu.search import SentenceSearch, search
from keras_transformer.engines.cpu.searcher import Searcher, copied_words, describe_words
from keras_transformer.engines.cpu.workers import WIDE, BatchPool, Check, Urgency, in_batches
from keras_transformer.inference.options import MAX_TEXT_BYTES, sentence_limits
from keras_transformer.inference.requests import UNHURRIED, Request, RunOptions
from keras_transformer.inference.results import Hypothesis, PairScore, Translation, Word
from keras_transformer.languages.directions import TaskPrompt
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.protection import UNKNOWN
from keras_transformer.text.sentences import END, SHIELD, gap, one_line, split_sentences
from keras_transformer.text.stand_ins import Protected

_SHARED_HYPOTHESES = 16  # Fewer are not worth splitting among threads, each of which reads all weights.
_CACHED_POSITIONS = 16_384  # The most in a batch's cache, if all its hypotheses reach their limit.
_READ_POSITIONS = 512  # The most in a batch of whole targets, where each has a full row of logits.


@dataclass
class _Sentence:
    """One sentence of a request, on its way through the engine."""

    text: str
    request: Request
    protected: Protected
    search: SentenceSearch
    lost: bool  # Whether some of its input had to be left out.
    drafts: list[Hypothesis] = field(default_factory=list)  # The model's own texts, with stand-ins.
    alternatives: list[Hypothesis] = field(default_factory=list)  # Each text has the gap that follows it.
    words: list[Word] = field(default_factory=list)


class CpuEngine:
    """An `Engine`, which any number of threads may call at once."""

    def __init__(self, info: ModelInfo, graphs: Graphs, threads: int | None = None) -> None:
        self._config, self._searcher = info.config, Searcher(info)
        self.directions, self.rules = info.directions, self._searcher.rules
        self._sentence_limits = sentence_limits(info)
        # A larger batch makes matrix products no faster, and pushes a wide model's cache out of the CPU's.
        self._most_hypotheses = 128 if info.config.d_model < WIDE else 64
        self.pool = BatchPool(graphs, info.config, threads)

    def translate(self, requests: Sequence[Request], run: RunOptions = UNHURRIED) -> list[Translation]:
        urgency = Urgency(run)
        paragraphs = [list(self._sentences(request, urgency)) for request in requests]
        sentences = [sentence for paragraph in paragraphs for sentence in paragraph]
        self._draft(sentences, urgency)
        self._choose_letters(sentences, urgency)
        for paragraph in paragraphs:
            keep_breaks = self._splits(paragraph[0].request)
            for sentence in paragraph:
                for draft in sentence.drafts:
                    copied = sentence.protected.copied
                    text = one_line(sentence.text) if copied else sentence.protected.restore(draft.text)
                    text += gap(sentence.text, text, keep_breaks, sentence is paragraph[-1])
                    sentence.alternatives.append(Hypothesis(text, draft.score))
        self._align([sentence for sentence in sentences if sentence.request.options.align], urgency)
        return list(map(_joined, paragraphs))

    def score(
        self, requests: Sequence[Request], targets: Sequence[str], run: RunOptions = UNHURRIED
    ) -> list[PairScore]:
        source, target = self._searcher.source, self._searcher.target
        source_ids, target_ids, truncated = [], [], []
        for request, given in zip(requests, targets, strict=True):
            text, translation = _within_limit(request.text), _within_limit(given)
            ids, wanted = source.encode(text, request.direction.prompt), target.encode(translation)
            source_ids.append(ids[: source.limit])
            target_ids.append([*wanted[: target.limit], self._config.eos_id])
            too_many = len(ids) > source.limit or len(wanted) > target.limit
            truncated.append(too_many or (text, translation) != (request.text, given))
        prompts = [request.direction.prompt for request in requests]
        found = self._read_after_prompts(prompts, source_ids, target_ids, Urgency(run))
        return [
            PairScore(float(log_probs.sum()), len(log_probs), cut)
            for (log_probs, _), cut in zip(found, truncated, strict=True)
        ]

    def read(
        self, sources: list[list[int]], targets: list[list[int]], output: str, urgency: Urgency | None = None
    ) -> list[tuple[np.ndarray, ...]]:
        """For each pair: its target's log-probabilities `[T]`, and the decoder's `states` or `attention`."""
        found: list[Any] = [None] * len(sources)

        def work(network: Network, rows: list[int], check: Check) -> None:
            log_probs, other = network.read([sources[i] for i in rows], [targets[i] for i in rows], output)
            other = other.mean(axis=1) if output == "attention" else other  # The mean of the heads.
            for row, own_log_probs, own in zip(rows, log_probs, other, strict=True):
                found[row] = own_log_probs[: len(targets[row])], own[: len(targets[row])]

        def size(row: int) -> int:
            return max(len(sources[row]) + 1, len(targets[row]))

        batches = in_batches(
            range(len(sources)), size, 1, lambda rows: len(rows) * size(rows[0]) <= _READ_POSITIONS
        )
        self.pool.run(work, list(batches), urgency or Urgency(UNHURRIED))
        return found

    def _read_after_prompts(
        self, prompts: list[TaskPrompt], sources: list[list[int]], targets: list[list[int]], urgency: Urgency
    ) -> list[tuple[np.ndarray, ...]]:
        """Like `read`, with attention. The targets' marks are read too, and left out of the result."""
        marked = [prompt.target_ids(ids) for prompt, ids in zip(prompts, targets, strict=True)]
        found = zip(self.read(sources, marked, "attention", urgency), marked, targets, strict=True)
        return [tuple(part[len(all_ids) - len(ids) :] for part in parts) for parts, all_ids, ids in found]

    def _splits(self, request: Request) -> bool:
        """Whether its text is translated sentence by sentence. A target prefix belongs to the whole text."""
        allowed = self._searcher.defaults.splits(self.directions.has_choice, request.direction.languages)
        return bool(
            allowed and request.options.split and not request.target_prefix and one_line(request.text)
        )

    def _sentences(self, given: Request, urgency: Urgency) -> Iterator[_Sentence]:
        request = given._replace(
            text=_within_limit(given.text), target_prefix=_within_limit(given.target_prefix)
        )
        source, parts = self._searcher.source, [request.text.replace(END, " ").replace(SHIELD, " ")]
        if self._splits(request):
            (longest, most_bytes), direction = self._sentence_limits, request.direction
            parts = split_sentences(
                parts[0],
                lambda part: len(source.encode(part, direction.prompt)) > longest,
                most_bytes,
                direction.source,
            )
        for part in parts:
            urgency.check()
            protected = self._searcher.protect(part, request)
            prepared, lost = self._searcher.prepare(protected, request)
            yield _Sentence(part, request, protected, prepared, lost or request != given)

    def _draft(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        """Search, and search again, strictly, where the best translation is faulty."""
        searcher = self._searcher
        for strict in (False, True):
            self._search([one.search for one in sentences if one.search.source], urgency)
            again = []
            for one in sentences:
                best, *others = searcher.alternatives(one.search, one.request)
                is_faulty = partial(searcher.is_faulty, one.protected, one.request.direction)
                one.drafts = [best, *(other for other in others if not is_faulty(other.text))]
                if not strict and is_faulty(best.text):
                    one.search, _ = searcher.prepare(one.protected, one.request, strict=True)
                    again.append(one)
            sentences = again

    def _choose_letters(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        """Each unknown piece becomes the capital whose small letter the model finds likeliest there."""
        target = self._searcher.target
        places = [(one, k) for one in sentences for k in range(len(one.drafts))]
        while places := [
            (one, k) for one, k in places if UNKNOWN in one.drafts[k].text and self._letters(one)
        ]:
            tried = [(one, k, small) for one, k in places for small in self._letters(one)]
            texts = (one.drafts[k].text.replace(UNKNOWN, small, 1) for one, k, small in tried)
            targets = [[*target.encode(text)[: target.limit], self._config.eos_id] for text in texts]
            found = iter(self._read_sentences([one for one, _, _ in tried], targets, urgency))
            for one, k in places:
                totals = {small: next(found)[0].sum() for small in self._letters(one)}
                draft, best = one.drafts[k], max(totals, key=totals.__getitem__)
                one.drafts[k] = Hypothesis(draft.text.replace(UNKNOWN, best.upper(), 1), draft.score)

    def _letters(self, sentence: _Sentence) -> str:
        return self._searcher.letters(sentence.request.direction)

    def _read_sentences(
        self, sentences: list[_Sentence], targets: list[list[int]], urgency: Urgency
    ) -> list[tuple[np.ndarray, ...]]:
        prompts = [one.request.direction.prompt for one in sentences]
        return self._read_after_prompts(prompts, [one.search.source for one in sentences], targets, urgency)

    def _search(self, searches: list[SentenceSearch], urgency: Urgency) -> None:
        def work(network: Network, batch: list[SentenceSearch], check: Check) -> None:
            cache = Cache(network, [one.source for one in batch])
            search(cache, batch, self._searcher.tokens, check)

        def kind(one: SentenceSearch) -> tuple[int, bool]:
            return one.beam_size, bool(one.terms)

        def fits(batch: list[SentenceSearch]) -> bool:
            hypotheses = len(batch) * batch[0].beam_size
            longest = max(len(batch[0].source), *(one.max_length for one in batch))
            return hypotheses <= self._most_hypotheses and hypotheses * longest <= _CACHED_POSITIONS

        batches: list[list[SentenceSearch]] = []
        for (beam_size, _), group in groupby(sorted(searches, key=kind), kind):
            alike = list(group)
            count = min(self.pool.threads, -(-len(alike) * beam_size // _SHARED_HYPOTHESES))
            batches += in_batches(alike, lambda one: len(one.source), count, fits)
        self.pool.run(work, batches, urgency)

    def _align(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        for sentence in sentences:
            if sentence.protected.copied:
                sentence.words = copied_words(sentence.text, sentence.alternatives[0].text)
        sentences = [sentence for sentence in sentences if sentence.search.finished]
        targets = [sentence.search.finished[0].ids for sentence in sentences]
        found = self._read_sentences(sentences, targets, urgency)
        sides = self._searcher.source.tokenizer, self._searcher.target.tokenizer
        for sentence, ids, (log_probs, attention) in zip(sentences, targets, found, strict=True):
            texts = sentence.text, sentence.alternatives[0].text
            attention = attention[:, : len(sentence.search.source) + 1]
            prompt, protected = sentence.request.direction.prompt, sentence.protected
            outline = protected.restore(sentence.drafts[0].text, outline=True)
            sentence.words = describe_words(
                *sides, prompt, texts, protected, outline, ids, log_probs, attention
            )


def _within_limit(text: str) -> str:
    """The text, cut as a signature cuts it."""
    return text[:MAX_TEXT_BYTES].encode()[:MAX_TEXT_BYTES].decode(errors="replace")


def _joined(sentences: list[_Sentence]) -> Translation:
    """Alternative k joins each sentence's k-th, or its last, and its score is their mean."""
    searched = [sentence.search for sentence in sentences if sentence.search.source]
    alternatives = []
    for k in range(max(len(sentence.alternatives) for sentence in sentences)):
        parts = [sentence.alternatives[: k + 1][-1] for sentence in sentences]
        # Rounding to float32 gives the very score that a client of this engine gets.
        score = float(np.float32(sum(part.score for part in parts) / max(len(searched), 1)))
        alternatives.append(Hypothesis("".join(part.text for part in parts), score))

    words: list[Word] = []
    offset, source_offset = 0, sentences[0].request.start
    for sentence in sentences:
        words += (word.shifted(offset, source_offset) for word in sentence.words)
        offset += len(sentence.alternatives[0].text)
        source_offset += len(sentence.text)

    cut = any(not one.finished or one.finished[0].cut for one in searched)
    truncated = cut or any(sentence.lost for sentence in sentences)
    return Translation(
        alternatives[0].text, alternatives[0].score, truncated, tuple(alternatives), tuple(words)
    )
