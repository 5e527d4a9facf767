"""From a sentence and its request to what the search needs, and from what it found to texts."""

from collections.abc import Sequence
from functools import cache, cached_property

from keras_transformer.engines.cpu.constraints import Constraints, Prefix, Sampling, Strictness, TokenFilter
from keras_transformer.engines.cpu.guidance import Example, chosen, sentence_pairs
from keras_transformer.engines.cpu.search import SentenceSearch
from keras_transformer.engines.guidance import MOST_PIECES
from keras_transformer.engines.weights import whole_blocks
from keras_transformer.hyperparameters import EXTRA_LENGTH
from keras_transformer.inference.options import (
    IMPOSSIBLE,
    LEAST_TEMPERATURE,
    MAX_BEAM_SIZE,
    MAX_SOURCE_PIECES,
    MAX_TERM_PIECES,
    SamplingOptions,
    SearchDefaults,
    natural_length,
    target_limit,
)
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Hypothesis
from keras_transformer.languages.directions import NO_PROMPT, Direction, TaskPrompt
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.casing import recased
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.negation import negations
from keras_transformer.text.patterns import SPACE, UNSPACED, matches, one_line
from keras_transformer.text.protection import (
    HAS_UNKNOWN_SIGN,
    UNKNOWN,
    rules_for,
    small_letters,
    stand_in_ids,
    suffix_ids,
)
from keras_transformer.text.stand_ins import Protected, protect
from keras_transformer.text.terms import FORCED, Attempts
from keras_transformer.text.tokenizer import Tokenizer


class TextEncoder:
    """One side of a model, source or target: from text to ids, of which the model takes `limit`."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self.tokenizer, self.limit = tokenizer, limit
        self.prompt_length = cache(self._prompt_length)

    def encode(self, text: str, prompt: TaskPrompt = NO_PROMPT) -> list[int]:
        """A source follows its direction's `prompt`. A blank text stays blank."""
        line = one_line(text)
        ids = self.tokenizer.encode([line and prompt.prefix + line])[0]
        return ids and prompt.source_ids(ids)

    def _prompt_length(self, prompt: TaskPrompt) -> int:
        return len(prompt.source_ids(self.tokenizer.encode([prompt.prefix.rstrip()])[0]))


class Searcher:
    """What engines/tensorflow/searcher.py does, for one sentence at a time."""

    def __init__(self, info: ModelInfo) -> None:
        self.defaults = SearchDefaults(**info.search)
        self.source = TextEncoder(info.tokenizer, info.config.most_pieces(MAX_SOURCE_PIECES))
        self.target = TextEncoder(info.target_tokenizer, target_limit(info))
        self.rules, self._config = rules_for(info.tokenizer, info.target_tokenizer), info.config
        tokenizer, size = info.target_tokenizer, whole_blocks(info.config.output_size)
        self._pieces, self._never_written = tokenizer.pieces, tokenizer.never_written(size)
        self.tokens = TokenFilter(tokenizer.never_chosen(size), tokenizer.blank(size), info.config.eos_id)

    def protects(self, request: Request) -> bool:
        asked = request.options.protect
        return self.defaults.protects(request.direction.languages) if asked is None else asked

    def protect(self, sentence: str, request: Request, attempts: Attempts) -> Protected:
        rules = self.rules if self.protects(request) and one_line(sentence) else None
        recase, language = not request.target_prefix, request.direction.source
        found = protect(sentence, rules, request.glossary, self.rules.writable, recase, language, attempts)
        if not (rules and recase) or found.capitals:
            return found
        text, unstressed = recased(found.text, self.source.tokenizer, bool(request.direction.prompt.prefix))
        return found._replace(text=text, unstressed=unstressed)

    def examples(self, request: Request) -> list[Example]:
        """The request's examples as the model reads them. One in capitals would teach it to write those."""
        if not request.examples or request.options.sampling:
            return []
        found, prompt, plain = [], request.direction.prompt, request._replace(glossary=Glossary())
        for text, translation in sentence_pairs(request):
            protected = self.protect(text, plain, {})
            source = self.source.encode(protected.text, prompt)
            target = self.target.encode(protected.with_stand_ins(translation, self.rules))
            fits = 0 < len(source) <= min(self.source.limit, MOST_PIECES)
            if fits and 0 < len(target) <= min(self.target.limit, MOST_PIECES) and not protected.capitals:
                whole = (*prompt.target_ids(target), self._config.eos_id)
                found.append(Example(tuple(source), whole, negations(protected.text)))
        return found

    def prepare(
        self,
        text: str,
        sentence: Protected,
        request: Request,
        examples: Sequence[Example],
        strict: bool = False,
    ) -> tuple[SentenceSearch, bool]:
        """The search for `text`, which stands for `sentence`, and whether some of the input was left out.

        A `strict` search must place the stand-ins, and may not write the unknown subword.
        """
        options, prompt = request.options, request.direction.prompt
        ids = self.source.encode(text, prompt)
        source, prompt_length = ids[: self.source.limit], self.source.prompt_length(prompt)
        prefix, prefix_lost = self._prefix(sentence.with_stand_ins(request.target_prefix, self.rules))
        term_ids = self._terms([one.written for one in sentence.terms if one.attempt.force == FORCED])
        if strict:
            term_ids += filter(None, self._strictness.stand_ins[: len(sentence.originals)])
        in_terms, in_prefix = sum(map(len, term_ids)), len(prefix.ids) if prefix else 0
        limit = min(
            options.max_length or len(source) + EXTRA_LENGTH + in_terms + in_prefix, self.target.limit
        )
        natural = natural_length(len(source) - prompt_length, in_terms) if term_ids else limit

        beam_size = 1 if options.sampling else options.beam_size or self.defaults.beam_size
        sampling = _sampling(options.sampling, text) if options.sampling and not strict else None
        constraints = Constraints(
            options.no_repeat_ngram or 0, prefix, sampling, self._strictness if strict else None
        )
        search = SentenceSearch(
            source,
            starts=[self._config.bos_id, *prompt.target_ids([])],
            # Each degree of progress through the terms needs its share of the beam, so take the widest.
            beam_size=MAX_BEAM_SIZE if term_ids else beam_size,
            n_best=min(options.n_best, beam_size),
            max_length=limit,
            alpha=self.defaults.length_penalty if options.length_penalty is None else options.length_penalty,
            penalty_length_cap=min(natural, limit),
            constraints=constraints if any(constraints) else None,
            terms=term_ids,
            examples=chosen(text, source[prompt_length:], examples, prompt_length),
        )
        return search, len(ids) > len(source) or prefix_lost or sentence.crowded

    def alternatives(self, search: SentenceSearch, request: Request) -> list[Hypothesis]:
        """At least one. Different subwords can spell the same text, which then counts once."""
        scores: dict[str, float] = {}
        for score, ids, _ in search.finished:
            scores.setdefault(one_line(self._decode(ids, show_unknown=self.protects(request))), score)
            if len(scores) == search.n_best:
                break
        nothing = Hypothesis("", IMPOSSIBLE if search.source else 0)
        return [Hypothesis(*pair) for pair in scores.items()] or [nothing]

    def is_faulty(self, sentence: Protected, direction: Direction, translation: str) -> bool:
        """Whether it lacks a stand-in, or has an unknown piece for which no letter can be chosen."""
        if UNKNOWN in translation and (not self.letters(direction) or matches(HAS_UNKNOWN_SIGN, translation)):
            return True
        return sentence.lacks_stand_ins(translation)

    def letters(self, direction: Direction) -> str:
        return small_letters(self.target.tokenizer, direction.target)

    def _decode(self, ids: list[int], show_unknown: bool) -> str:
        tokenizer = self.target.tokenizer
        if not show_unknown or tokenizer.unknown_id not in ids:
            return tokenizer.decode([ids])[0]
        spelled = (UNKNOWN.encode() if one == tokenizer.unknown_id else self._pieces[one] for one in ids)
        return b"".join(spelled).decode(errors="replace")

    @cached_property
    def _strictness(self) -> Strictness:
        tokenizer = self.target.tokenizer
        return Strictness(tokenizer.unknown_id, stand_in_ids(tokenizer), suffix_ids(tokenizer))

    def _prefix(self, text: str) -> tuple[Prefix | None, bool]:
        """The user may have stopped typing inside a piece, so the last one is only a stem."""
        if not text:
            return None, False
        typed = self.target.encode(text)
        ids = self._writable(typed)[: self.target.limit]
        if not ids:
            return None, bool(typed)
        # After a space the last piece is whole, and the next one must begin a word.
        whole, stem = (ids, b" ") if matches(rf"(?s).*[{SPACE}]", text) else (ids[:-1], self._pieces[ids[-1]])
        then = [index for index, piece in enumerate(self._pieces) if piece.startswith(stem)]
        return Prefix(whole, then), len(ids) < len(typed)

    def _terms(self, terms: Sequence[str]) -> list[list[int]]:
        """One that is too long to be forced is left out. It is then missed, and gets a stand-in."""
        kept = []
        for term in terms:
            [ids] = self.target.tokenizer.encode_words([one_line(term)])
            if ids and self._pieces[ids[0]] == b" " and matches(rf"(?s)[{UNSPACED}].*", term):
                del ids[0]  # In a script without spaces, a term need not follow one.
            if 0 < len(ids) <= MAX_TERM_PIECES:
                kept.append(ids)
        return kept

    def _writable(self, ids: list[int]) -> list[int]:
        return [one for one in ids if not self._never_written[one]]


def _sampling(options: SamplingOptions, sentence: str) -> Sampling:
    temperature, top_p = (1.0 if one is None else one for one in (options.temperature, options.top_p))
    key = f"{options.seed or 0} {one_line(sentence)}"
    return Sampling(max(temperature, LEAST_TEMPERATURE), options.top_k or 0, top_p, key)
