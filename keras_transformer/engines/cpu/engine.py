"""From requests to translations: split into sentences, protect, search, check, restore and align."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from keras_transformer.engines.cpu.onnx.network import Graphs
from keras_transformer.engines.cpu.runner import Runner
from keras_transformer.engines.cpu.search import SentenceSearch
from keras_transformer.engines.cpu.searcher import Searcher, copied_words, describe_words
from keras_transformer.engines.cpu.workers import Urgency
from keras_transformer.inference.options import MAX_TEXT_BYTES, trusted_length
from keras_transformer.inference.requests import UNHURRIED, Request, RunOptions
from keras_transformer.inference.results import Hypothesis, PairScore, Translation, Word
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text import coverage
from keras_transformer.text.casing import with_stress
from keras_transformer.text.patterns import END, SHIELD, matches, one_line
from keras_transformer.text.protection import UNKNOWN
from keras_transformer.text.sentences import (
    CLAUSES,
    CUTS,
    LEAD,
    clauses,
    gap,
    halves,
    split_sentences,
    with_signs,
)
from keras_transformer.text.stand_ins import Protected
from keras_transformer.text.units import with_kept_units
from keras_transformer.text.wrapping import blank_margins, unwrapped, wrapped_like


@dataclass
class _Sentence:
    """One sentence of a request, on its way through the engine."""

    text: str
    request: Request  # Its `split` is whether the text was split, which the model too must allow.
    protected: Protected
    search: SentenceSearch
    lost: bool  # Whether some of its input had to be left out.
    drafts: list[Hypothesis] = field(default_factory=list)  # The model's own texts, with stand-ins.
    ids: list[int] = field(default_factory=list)  # The best draft's subwords.
    incomplete: bool = False  # Whether that draft was cut at a limit, or leaves something uncovered.
    parts: list["_Sentence"] = field(default_factory=list)  # If it was cut in two, these take its place.
    alternatives: list[Hypothesis] = field(default_factory=list)  # Each text has the gap that follows it.
    words: list[Word] = field(default_factory=list)

    def final_parts(self) -> list["_Sentence"]:
        return [one for part in self.parts for one in part.final_parts()] or [self]

    def better_parts(self) -> list["_Sentence"]:
        """Its parts, unless they are no remedy. A model that fails on them too only invents more."""
        parts = self.final_parts()
        uncovered = sum(len(part.text) for part in parts if part.incomplete)
        return [self] if uncovered > coverage.MOST_UNCOVERED * len(self.text) else parts

    def with_kept_units(self, text: str) -> str:
        direction = self.request.direction
        return with_kept_units(text, self.drafts[0].text, direction.source, direction.target)


class CpuEngine:
    """An `Engine`, which any number of threads may call at once."""

    def __init__(self, info: ModelInfo, graphs: Graphs, threads: int | None = None) -> None:
        self._searcher, self._trusted_length = Searcher(info), trusted_length(info)
        self._source, self._target = self._searcher.source, self._searcher.target
        self.info, self.directions, self.rules = info, info.directions, self._searcher.rules
        self.runner = Runner(graphs, info.config, self._searcher.tokens, threads)
        self.pool = self.runner.pool

    def __reduce__(self) -> tuple:
        return CpuEngine, (self.info, self.pool.graphs, self.pool.asked_threads)

    def translate(self, requests: Sequence[Request], run: RunOptions = UNHURRIED) -> list[Translation]:
        urgency = Urgency(run)
        paragraphs = [list(self._sentences(request, urgency)) for request in requests]
        self._translate([one for paragraph in paragraphs for one in paragraph], coverage.MOST_CUTS, urgency)
        paragraphs = [[part for one in paragraph for part in one.better_parts()] for paragraph in paragraphs]
        sentences = [sentence for paragraph in paragraphs for sentence in paragraph]
        self._restore_stress([sentence for sentence in sentences if sentence.protected.unstressed], urgency)
        for paragraph in paragraphs:
            for sentence in paragraph:
                sentence.alternatives = [
                    Hypothesis(_finished(sentence, draft.text, sentence is paragraph[-1]), draft.score)
                    for draft in sentence.drafts
                ]
        self._align([sentence for sentence in sentences if sentence.request.options.align], urgency)
        return list(map(_joined, requests, paragraphs))

    def score(
        self, requests: Sequence[Request], targets: Sequence[str], run: RunOptions = UNHURRIED
    ) -> list[PairScore]:
        source_ids, target_ids, truncated = [], [], []
        for request, given in zip(requests, targets, strict=True):
            text, translation = _within_limit(request.text), _within_limit(given)
            ids, wanted = (
                self._source.encode(text, request.direction.prompt),
                self._target.encode(translation),
            )
            source_ids.append(ids[: self._source.limit])
            target_ids.append([*wanted[: self._target.limit], self.info.config.eos_id])
            too_many = len(ids) > self._source.limit or len(wanted) > self._target.limit
            truncated.append(too_many or (text, translation) != (request.text, given))
        prompts = [request.direction.prompt for request in requests]
        found = self.runner.read_after_prompts(prompts, source_ids, target_ids, Urgency(run))
        return [
            PairScore(float(log_probs.sum()), len(log_probs), cut)
            for (log_probs, _), cut in zip(found, truncated, strict=True)
        ]

    def _sentences(self, given: Request, urgency: Urgency) -> Iterator[_Sentence]:
        text, prefix = _within_limit(given.text), _within_limit(given.target_prefix)
        # A target prefix belongs to the whole text.
        split = bool(self._searcher.defaults.split and given.options.split and not prefix and one_line(text))
        options = given.options if split == given.options.split else replace(given.options, split=split)
        request = given._replace(text=text, target_prefix=prefix, options=options)
        parts = [text.replace(END, " ").replace(SHIELD, " ")]
        if split:
            parts = split_sentences(parts[0], self._is_too_long, request.direction.source)
        for part in parts:
            urgency.check()
            yield self._sentence(part, request)

    def _is_too_long(self, sentence: str) -> bool:
        return len(self._source.encode(unwrapped(sentence))) > self._trusted_length

    def _sentence(self, text: str, request: Request) -> _Sentence:
        if _is_lead(text, request):
            protected = Protected("", copied=True)
        else:
            protected = self._searcher.protect(unwrapped(text) if request.options.split else text, request)
        return _Sentence(text, request, protected, *self._searcher.prepare(protected, request))

    def _translate(self, sentences: list[_Sentence], cuts_left: int, urgency: Urgency) -> None:
        """Draft them, and try again as text/coverage.py and text/units.py describe."""
        self._draft(sentences, urgency)
        checked = list(filter(self._is_checked, sentences))
        self._check_coverage([(one, "") for one in checked if self._is_suspect(one)], urgency)
        reworded = []
        for one in checked:
            has_clauses = one.incomplete and len(clauses(one.text)) > 1
            if one.incomplete and cuts_left and (has_clauses or self._is_long(one)):
                texts = halves(one.text, CLAUSES if has_clauses else CUTS)
                one.parts = [self._sentence(text, one.request) for text in texts]
                continue
            label = coverage.LABEL if one.incomplete else ""
            text = one.with_kept_units(one.protected.text)
            if label or text != one.protected.text:
                protected = one.protected._replace(text=label + one_line(text))
                prepared = self._searcher.prepare(protected, one.request)
                reworded.append((one, _Sentence(one.text, one.request, protected, *prepared), label))
        if reworded:
            self._try_reworded(reworded, urgency)
        if parts := [part for one in checked for part in one.parts]:
            self._translate(parts, cuts_left - 1, urgency)

    def _try_reworded(self, reworded: list[tuple[_Sentence, _Sentence, str]], urgency: Urgency) -> None:
        """Each sentence takes the drafts of its rewording, if the best of those has no fault."""
        self._draft([new for _, new, _ in reworded], urgency)
        self._check_coverage([(new, label) for _, new, label in reworded], urgency)
        for one, new, label in reworded:
            best, *_ = drafts = [replace(draft, text=draft.text.removeprefix(label)) for draft in new.drafts]
            is_right = not new.incomplete and new.with_kept_units(one.protected.text) == one.protected.text
            if is_right and new.drafts[0].text.startswith(label):
                one.drafts, one.incomplete = drafts, False
                one.ids = self._target.encode(best.text)[: self._target.limit]

    def _is_checked(self, sentence: _Sentence) -> bool:
        """Whoever limits the length, draws a sample or forbids splitting wants the model as it is."""
        options = sentence.request.options
        as_it_is = not options.split or options.max_length or options.sampling
        return bool(sentence.search.source and not as_it_is and self._searcher.protects(sentence.request))

    def _is_long(self, sentence: _Sentence) -> bool:
        prompt_length = self._source.prompt_length(sentence.request.direction.prompt)
        return 2 * (len(sentence.search.source) - prompt_length) > self._trusted_length

    def _is_suspect(self, sentence: _Sentence) -> bool:
        source, best, length = one_line(sentence.protected.text), sentence.drafts[0], len(sentence.ids)
        direction = sentence.request.direction
        usual_ratio = coverage.usual_length(direction.target) / coverage.usual_length(direction.source)
        mean_log_prob = best.score * ((6 + length) / 6) ** sentence.search.alpha / (length + 1)
        return coverage.is_suspect(source, best.text, usual_ratio, mean_log_prob) or self._stops_short(
            sentence
        )

    def _stops_short(self, sentence: _Sentence) -> bool:
        is_unfinished = matches(coverage.UNFINISHED, sentence.drafts[0].text)
        return (
            is_unfinished and matches(coverage.FINISHED, sentence.protected.text) and self._is_long(sentence)
        )

    def _check_coverage(self, sentences: list[tuple[_Sentence, str]], urgency: Urgency) -> None:
        """Set `incomplete` where a span is uncovered. Each sentence comes with its label, or an empty one."""
        owners, sources = [], []
        for one, label in sentences:
            one.incomplete |= self._stops_short(one)
            if not one.incomplete:
                whole, prompt = one.search.source, one.request.direction.prompt
                texts = coverage.without_each_span(one_line(one.protected.text).removeprefix(label))
                versions = [self._source.encode(label + text, prompt) for text in texts]
                for ids in (
                    whole,
                    *(ids for ids in versions if len(whole) - len(ids) >= coverage.LEAST_PIECES),
                ):
                    owners.append(one)
                    sources.append(ids)
        targets = [[*one.ids, self.info.config.eos_id] for one in owners]
        found = self._read(owners, targets, urgency, sources)
        for one, ids, (log_probs, _) in zip(owners, sources, found, strict=True):
            if ids is one.search.source:
                with_all, least_loss = log_probs.sum(), coverage.least_loss(log_probs.mean())
            elif with_all - log_probs.sum() < least_loss * (len(one.search.source) - len(ids)):
                one.incomplete = True

    def _draft(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        """Search, and search again, strictly, where the best translation is faulty."""
        searcher, pending = self._searcher, sentences
        for strict in (False, True):
            self.runner.search([one.search for one in pending if one.search.source], urgency)
            again = []
            for one in pending:
                best, *others = searcher.alternatives(one.search, one.request)
                is_faulty = partial(searcher.is_faulty, one.protected, one.request.direction)
                one.drafts = [best, *(other for other in others if not is_faulty(other.text))]
                _, one.ids, one.incomplete = next(iter(one.search.finished), (0, [], bool(one.search.source)))
                if not strict and is_faulty(best.text):
                    one.search, _ = searcher.prepare(one.protected, one.request, strict=True)
                    again.append(one)
            pending = again
        self._choose_letters(sentences, urgency)

    def _choose_letters(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        """Each unknown piece becomes the capital whose small letter the model finds likeliest there."""
        target, eos_id = self._target, self.info.config.eos_id
        places = [(one, k) for one in sentences for k in range(len(one.drafts))]
        while places := [
            (one, k) for one, k in places if UNKNOWN in one.drafts[k].text and self._letters(one)
        ]:
            tried = [(one, k, small) for one, k in places for small in self._letters(one)]
            texts = (one.drafts[k].text.replace(UNKNOWN, small, 1) for one, k, small in tried)
            targets = [[*target.encode(text)[: target.limit], eos_id] for text in texts]
            found = iter(self._read([one for one, _, _ in tried], targets, urgency))
            for one, k in places:
                totals = {small: next(found)[0].sum() for small in self._letters(one)}
                draft, best = one.drafts[k], max(totals, key=totals.__getitem__)
                one.drafts[k] = Hypothesis(draft.text.replace(UNKNOWN, best.upper(), 1), draft.score)

    def _letters(self, sentence: _Sentence) -> str:
        return self._searcher.letters(sentence.request.direction)

    def _restore_stress(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        """In the best draft, a word that comes from one in capitals gets capitals."""
        sentences = [one for one in sentences if one.ids]
        targets = [self._target.encode(one.drafts[0].text)[: self._target.limit] for one in sentences]
        others = [
            self._source.encode(one.protected.unstressed, one.request.direction.prompt) for one in sentences
        ]
        found = self._read(sentences, targets, urgency), self._read(sentences, targets, urgency, others)
        for one, (with_all, _), (without, _) in zip(sentences, *found, strict=True):
            best = one.drafts[0]
            ends = self._target.tokenizer.piece_ends(best.text)[1][: len(with_all)]
            one.drafts[0] = replace(best, text=with_stress(best.text, ends, with_all - without))

    def _read(
        self,
        sentences: list[_Sentence],
        targets: list[list[int]],
        urgency: Urgency,
        sources: list[list[int]] | None = None,
    ) -> list[tuple[np.ndarray, ...]]:
        """Each target's log-probabilities and attention, by default after its sentence's own source."""
        prompts = [one.request.direction.prompt for one in sentences]
        sources = sources or [one.search.source for one in sentences]
        return self.runner.read_after_prompts(prompts, sources, targets, urgency)

    def _align(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        for sentence in sentences:
            if sentence.protected.copied:
                sentence.words = copied_words(*_without_margins(sentence))
        sentences = [sentence for sentence in sentences if sentence.ids]
        found = self._read(sentences, [sentence.ids for sentence in sentences], urgency)
        sides = self._source.tokenizer, self._target.tokenizer
        for sentence, (log_probs, attention) in zip(sentences, found, strict=True):
            texts = _without_margins(sentence)
            attention = attention[:, : len(sentence.search.source) + 1]
            prompt, protected = sentence.request.direction.prompt, sentence.protected
            outline = protected.restore(sentence.drafts[0].text, outline=True)
            sentence.words = describe_words(
                *sides, prompt, texts, protected, outline, sentence.ids, log_probs, attention
            )


def _within_limit(text: str) -> str:
    """The text, cut as a signature cuts it."""
    return text[:MAX_TEXT_BYTES].encode()[:MAX_TEXT_BYTES].decode(errors="replace")


def _is_lead(text: str, request: Request) -> bool:
    return request.options.split and not text[:1].isalnum() and matches(LEAD, text)


def _without_margins(sentence: _Sentence) -> tuple[str, str]:
    """The sentence and its best translation, with only those words that the model read or wrote."""
    texts = sentence.text, sentence.alternatives[0].text
    return (blank_margins(texts[0]), blank_margins(texts[1])) if sentence.request.options.split else texts


def _finished(sentence: _Sentence, draft: str, is_last: bool) -> str:
    """A draft as the user gets it, with the gap that follows it."""
    source, split = sentence.text, sentence.request.options.split
    if _is_lead(source, sentence.request):
        return source
    if sentence.protected.copied:
        text = one_line(unwrapped(source) if split else source)
    else:
        text = sentence.protected.restore(with_signs(source, draft) if split else draft)
    text = wrapped_like(source, text) if split else text
    return text + gap(source, text, split, is_last)


def _joined(given: Request, sentences: list[_Sentence]) -> Translation:
    """Alternative k joins each sentence's k-th, or its last, and its score is their mean."""
    searched = sum(bool(sentence.search.source) for sentence in sentences)
    alternatives = []
    for k in range(max(len(sentence.alternatives) for sentence in sentences)):
        parts = [sentence.alternatives[: k + 1][-1] for sentence in sentences]
        # Rounding to float32 gives the very score that a client of this engine gets.
        score = float(np.float32(sum(part.score for part in parts) / max(searched, 1)))
        alternatives.append(Hypothesis("".join(part.text for part in parts), score))

    words: list[Word] = []
    offset, source_offset = 0, sentences[0].request.start
    for sentence in sentences:
        words += (word.shifted(offset, source_offset) for word in sentence.words)
        offset += len(sentence.alternatives[0].text)
        source_offset += len(sentence.text)

    read = sentences[0].request
    truncated = (read.text, read.target_prefix) != (given.text, given.target_prefix)
    truncated |= any(sentence.lost or sentence.incomplete for sentence in sentences)
    return Translation(
        alternatives[0].text, alternatives[0].score, truncated, tuple(alternatives), tuple(words)
    )
