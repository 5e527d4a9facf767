"""From requests to translations: split into sentences, protect, search, check, restore and align."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from keras_transformer.engines.cpu import alignment
from keras_transformer.engines.cpu.guidance import Example
from keras_transformer.engines.cpu.network import CpuModel
from keras_transformer.engines.cpu.runner import Runner
from keras_transformer.engines.cpu.searcher import Searcher
from keras_transformer.engines.cpu.sentence import Sentence, finished, is_lead, joined, without_margins
from keras_transformer.engines.cpu.workers import Urgency
from keras_transformer.inference.options import MAX_TEXT_BYTES, trusted_length
from keras_transformer.inference.requests import UNHURRIED, Request, RunOptions
from keras_transformer.inference.results import Hypothesis, PairScore, Translation
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text import coverage
from keras_transformer.text.casing import with_stress
from keras_transformer.text.inflection import inflected_forms
from keras_transformer.text.patterns import END, SHIELD, matches, one_line
from keras_transformer.text.protection import UNKNOWN
from keras_transformer.text.sentences import (
    CLAUSES,
    CUTS,
    clauses,
    halves,
    split_sentences,
)
from keras_transformer.text.stand_ins import Protected
from keras_transformer.text.terms import PLAIN, Attempt, Attempts, Wanted, unused, with_terms_shown
from keras_transformer.text.wrapping import unwrapped


class CpuEngine:
    """An `Engine`, which any number of threads may call at once."""

    def __init__(self, info: ModelInfo, model: CpuModel, threads: int | None = None) -> None:
        self._searcher, self._trusted_length = Searcher(info), trusted_length(info)
        self._source, self._target = self._searcher.source, self._searcher.target
        self.info, self.directions, self.rules = info, info.directions, self._searcher.rules
        self.runner = Runner(model, info.config, self._searcher.tokens, threads)
        self.pool = self.runner.pool

    def __reduce__(self) -> tuple:
        return CpuEngine, (self.info, self.pool.model, self.pool.asked_threads)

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
                    Hypothesis(finished(sentence, draft.text, sentence is paragraph[-1]), draft.score)
                    for draft in sentence.drafts
                ]
        self._align([sentence for sentence in sentences if sentence.request.options.align], urgency)
        return list(map(joined, requests, paragraphs))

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
        found = self.runner.log_probs(prompts, source_ids, target_ids, Urgency(run))
        return [
            PairScore(float(log_probs.sum()), len(log_probs), cut)
            for log_probs, cut in zip(found, truncated, strict=True)
        ]

    def _sentences(self, given: Request, urgency: Urgency) -> Iterator[Sentence]:
        text, prefix = _within_limit(given.text), _within_limit(given.target_prefix)
        # A target prefix belongs to the whole text.
        split = bool(self._searcher.defaults.split and given.options.split and not prefix and one_line(text))
        options = given.options if split == given.options.split else replace(given.options, split=split)
        request = given._replace(text=text, target_prefix=prefix, options=options)
        parts = [text.replace(END, " ").replace(SHIELD, " ")]
        if split:
            parts = split_sentences(parts[0], self._is_too_long, request.direction.source)
        examples = self._searcher.examples(request)
        for part in parts:
            urgency.check()
            yield self._sentence(part, request, examples, {})

    def _is_too_long(self, sentence: str) -> bool:
        return len(self._source.encode(unwrapped(sentence))) > self._trusted_length

    def _sentence(self, text: str, request: Request, examples: list[Example], attempts: Attempts) -> Sentence:
        if is_lead(text, request):
            protected = Protected("", copied=True)
        else:
            for_model = unwrapped(text) if request.options.split else text
            protected = self._searcher.protect(for_model, request, attempts)
        given = with_terms_shown(protected.text, protected.terms)
        prepared = self._searcher.prepare(given, protected, request, examples)
        return Sentence(text, request, examples, protected, given, *prepared)

    def _translate(self, sentences: list[Sentence], cuts_left: int, urgency: Urgency) -> None:
        """Draft them, and try again as text/coverage.py and text/units.py describe."""
        self._draft_with_terms(sentences, urgency)
        checked = list(filter(self._is_checked, sentences))
        self._check_coverage([(one, "") for one in checked if self._is_suspect(one)], urgency)
        reworded = []
        for one in checked:
            has_clauses = one.incomplete and len(clauses(one.text)) > 1
            if one.incomplete and cuts_left and (has_clauses or self._is_long(one)):
                texts = halves(one.text, CLAUSES if has_clauses else CUTS)
                one.parts = [self._sentence(text, one.request, one.examples, {}) for text in texts]
                continue
            label = coverage.LABEL if one.incomplete else ""
            text = one.with_kept_units(one.given)
            if label or text != one.given:
                given = label + one_line(text)
                search, lost = self._searcher.prepare(given, one.protected, one.request, one.examples)
                reworded.append((one, replace(one, given=given, search=search, lost=lost), label))
        if reworded:
            self._try_reworded(reworded, urgency)
        if parts := [part for one in checked for part in one.parts]:
            self._translate(parts, cuts_left - 1, urgency)

    def _try_reworded(self, reworded: list[tuple[Sentence, Sentence, str]], urgency: Urgency) -> None:
        """Each sentence takes the drafts of its rewording, if the best of those has no fault."""
        self._draft([new for _, new, _ in reworded], urgency)
        self._check_coverage([(new, label) for _, new, label in reworded], urgency)
        missed = self._unused_terms([new for _, new, _ in reworded], urgency)
        for (one, new, label), terms in zip(reworded, missed, strict=True):
            is_right = not (new.incomplete or terms) and new.with_kept_units(one.given) == one.given
            if is_right and new.drafts[0].text.startswith(label):
                one.drafts = [replace(draft, text=draft.text.removeprefix(label)) for draft in new.drafts]
                one.ids, one.incomplete = self._target.encode(one.drafts[0].text)[: self._target.limit], False

    def _is_checked(self, sentence: Sentence) -> bool:
        """Whoever limits the length, draws a sample or forbids splitting wants the model as it is."""
        options = sentence.request.options
        as_it_is = not options.split or options.max_length or options.sampling
        return bool(sentence.search.source and not as_it_is and self._searcher.protects(sentence.request))

    def _is_long(self, sentence: Sentence) -> bool:
        prompt_length = self._source.prompt_length(sentence.request.direction.prompt)
        return 2 * (len(sentence.search.source) - prompt_length) > self._trusted_length

    def _is_suspect(self, sentence: Sentence) -> bool:
        source, best, length = one_line(sentence.given), sentence.drafts[0], len(sentence.ids)
        direction = sentence.request.direction
        usual_ratio = coverage.usual_length(direction.target) / coverage.usual_length(direction.source)
        mean_log_prob = best.score * ((6 + length) / 6) ** sentence.search.alpha / (length + 1)
        return coverage.is_suspect(source, best.text, usual_ratio, mean_log_prob) or self._stops_short(
            sentence
        )

    def _stops_short(self, sentence: Sentence) -> bool:
        is_unfinished = matches(coverage.UNFINISHED, sentence.drafts[0].text)
        return is_unfinished and matches(coverage.FINISHED, sentence.given) and self._is_long(sentence)

    def _check_coverage(self, sentences: list[tuple[Sentence, str]], urgency: Urgency) -> None:
        """Set `incomplete` where a span is uncovered. Each sentence comes with its label, or an empty one."""
        owners, sources = [], []
        for one, label in sentences:
            one.incomplete |= self._stops_short(one)
            if not one.incomplete:
                whole, prompt = one.search.source, one.request.direction.prompt
                texts = coverage.without_each_span(one_line(one.given).removeprefix(label))
                versions = [self._source.encode(label + text, prompt) for text in texts]
                for ids in (
                    whole,
                    *(ids for ids in versions if len(whole) - len(ids) >= coverage.LEAST_PIECES),
                ):
                    owners.append(one)
                    sources.append(ids)
        targets = [[*one.ids, self.info.config.eos_id] for one in owners]
        found = self._read(owners, targets, urgency, sources)
        for one, ids, log_probs in zip(owners, sources, found, strict=True):
            if ids is one.search.source:
                with_all, least_loss = log_probs.sum(), coverage.least_loss(log_probs.mean())
            elif with_all - log_probs.sum() < least_loss * (len(one.search.source) - len(ids)):
                one.incomplete = True

    def _draft_with_terms(self, sentences: list[Sentence], urgency: Urgency) -> None:
        """Draft them, and again with more force for each term that is not used, as in text/terms.py."""
        pending: list[tuple[Sentence, dict[int, Attempt]]] = [(one, {}) for one in sentences]
        while own := [one for one, _ in pending]:
            self._draft(own, urgency)
            missed = zip(pending, self._unused_terms(own, urgency), strict=True)
            pending = [
                (one, attempts | {term.number: self._next_attempt(one, term, urgency) for term in terms})
                for (one, attempts), terms in missed
                if terms
            ]
            for one, attempts in pending:
                vars(one).update(vars(self._sentence(one.text, one.request, one.examples, attempts)))

    def _next_attempt(self, sentence: Sentence, wanted: Wanted, urgency: Urgency) -> Attempt:
        force, form = wanted.attempt
        if force == PLAIN and wanted.is_inflected:
            forms = inflected_forms(wanted.term.target, sentence.request.direction.target)
            source = self._source_ids(sentence, sentence.protected.text[slice(*wanted.span)])
            targets = [
                [*self._target.encode(one)[: self._target.limit], self.info.config.eos_id] for one in forms
            ]
            found = self._read([sentence] * len(forms), targets, urgency, [source] * len(forms))
            form = forms[np.argmax([log_probs.sum() for log_probs in found])]
        return Attempt(force + 1, form)

    def _unused_terms(self, sentences: list[Sentence], urgency: Urgency) -> list[list[Wanted]]:
        found = iter(self._links([one for one in sentences if one.protected.terms], urgency))

        def missing(one: Sentence) -> list[Wanted]:
            (_, links, in_source, in_target), source, best = (
                next(found),
                one.protected.text,
                one.drafts[0].text,
            )
            between_words = (
                alignment.by_word(in_target, best).T @ links @ alignment.by_word(in_source, source)
            )
            return unused(one.protected.terms, source, best, one.request.direction.target, between_words)

        return [missing(one) if one.protected.terms else [] for one in sentences]

    def _draft(self, sentences: list[Sentence], urgency: Urgency) -> None:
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
                if not strict and one.search.source and is_faulty(best.text):
                    one.search, _ = searcher.prepare(
                        one.given, one.protected, one.request, one.examples, True
                    )
                    again.append(one)
            pending = again
        self._choose_letters(sentences, urgency)

    def _choose_letters(self, sentences: list[Sentence], urgency: Urgency) -> None:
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
                totals = {small: next(found).sum() for small in self._letters(one)}
                draft, best = one.drafts[k], max(totals, key=totals.__getitem__)
                one.drafts[k] = Hypothesis(draft.text.replace(UNKNOWN, best.upper(), 1), draft.score)

    def _letters(self, sentence: Sentence) -> str:
        return self._searcher.letters(sentence.request.direction)

    def _restore_stress(self, sentences: list[Sentence], urgency: Urgency) -> None:
        """In the best draft, a word that comes from one in capitals gets capitals."""
        if not (sentences := [one for one in sentences if one.ids]):
            return
        targets = [self._target.encode(one.drafts[0].text)[: self._target.limit] for one in sentences]
        found = (
            self._read(sentences, targets, urgency, list(map(self._source_ids, sentences, texts)))
            for texts in (
                [one.protected.text for one in sentences],
                [one.protected.unstressed for one in sentences],
            )
        )
        for one, with_all, without in zip(sentences, *found, strict=True):
            best = one.drafts[0]
            ends = self._target.tokenizer.piece_ends(best.text)[1][: len(with_all)]
            one.drafts[0] = replace(best, text=with_stress(best.text, ends, with_all - without))

    def _read(
        self,
        sentences: list[Sentence],
        targets: list[list[int]],
        urgency: Urgency,
        sources: list[list[int]] | None = None,
    ) -> list[np.ndarray]:
        """Each target's log-probabilities, by default after the source that its sentence's search had."""
        prompts = [one.request.direction.prompt for one in sentences]
        sources = sources or [one.search.source for one in sentences]
        return self.runner.log_probs(prompts, sources, targets, urgency)

    def _source_ids(self, sentence: Sentence, text: str) -> list[int]:
        return self._source.encode(text, sentence.request.direction.prompt)[: self._source.limit]

    def _links(self, sentences: list[Sentence], urgency: Urgency) -> list[tuple[np.ndarray, ...]]:
        """Each best draft's log-probabilities and links, and which words either side's subwords overlap.

        The source is the protected text, without the terms that the search was shown.
        """
        if not sentences:
            return []
        prompts = [one.request.direction.prompt for one in sentences]
        searches = [
            replace(one.search, source=self._source_ids(one, one.protected.text)) for one in sentences
        ]
        lengths = list(map(self._source.prompt_length, prompts))
        found = self.runner.align(searches, lengths, [one.ids for one in sentences], urgency)
        return [
            (
                log_probs,
                links,
                alignment.source_overlap(self._source.tokenizer, prompt, one.protected.text, links.shape[1]),
                alignment.target_overlap(self._target.tokenizer, one.ids),
            )
            for one, prompt, (log_probs, links) in zip(sentences, prompts, found, strict=True)
        ]

    def _align(self, sentences: list[Sentence], urgency: Urgency) -> None:
        for sentence in sentences:
            if sentence.protected.copied:
                sentence.words = alignment.copied_words(*without_margins(sentence))
        sentences = [sentence for sentence in sentences if sentence.ids]
        for one, found in zip(sentences, self._links(sentences, urgency), strict=True):
            (log_probs, links, in_source, in_target), texts = found, without_margins(one)
            in_source = alignment.by_word(in_source, texts[0], one.protected.outline)
            outline = one.protected.restore(one.drafts[0].text, outline=True)
            in_target = alignment.by_word(in_target, texts[1], outline)
            one.words = alignment.describe_words(texts, in_source, in_target, log_probs, links)


def _within_limit(text: str) -> str:
    """The text, cut as a signature cuts it."""
    return text[:MAX_TEXT_BYTES].encode()[:MAX_TEXT_BYTES].decode(errors="replace")
