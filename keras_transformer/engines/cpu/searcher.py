"""A sentence and its options to a task for the search, and what the search found to texts."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from keras_transformer.engines.cpu.constraints import Constraints, Prefix, Sampling, Strictness, TokenFilter
from keras_transformer.engines.cpu.onnx.network import BLOCK
from keras_transformer.engines.cpu.search import Task
from keras_transformer.engines.limits import target_limit
from keras_transformer.hyperparameters import EXTRA_LENGTH
from keras_transformer.inference.options import (
    IMPOSSIBLE,
    MAX_BEAM_SIZE,
    MAX_SOURCE_PIECES,
    MAX_TERM_PIECES,
    MAX_TERMS,
    natural_length,
)
from keras_transformer.inference.results import Hypothesis
from keras_transformer.languages.directions import NO_PROMPT, Direction, TaskPrompt
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.protection import (
    HAS_UNKNOWN_SIGN,
    UNKNOWN,
    is_english,
    rules_for,
    small_letters,
    stand_in_ids,
    suffix_ids,
)
from keras_transformer.text.sentences import SPACE, UNSPACED
from keras_transformer.text.splitting import matches, one_line
from keras_transformer.text.stand_ins import Protected, protect
from keras_transformer.text.tokenizer import Tokenizer


class RowOptions(NamedTuple):
    """One row of a signature's inputs, within range."""

    beam_size: int
    n_best: int
    length_penalty: float
    max_length: int  # 0 stands for the paper's limit
    no_repeat_ngram: int
    temperature: float  # 0 is off
    top_k: int
    top_p: float
    seed: int
    split: bool
    protect: bool
    direction: Direction
    text: str  # without its tag
    target_prefix: str
    glossary: str


class TextEncoder:
    """One side of a model, source or target: from text to ids, of which the model takes `limit`."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self.tokenizer, self.limit = tokenizer, limit

    def encode(self, text: str, prompt: TaskPrompt = NO_PROMPT) -> list[int]:
        """A source follows its direction's `prompt`. A blank text stays blank."""
        line = one_line(text)
        ids = self.tokenizer.encode([line and prompt.prefix + line])[0]
        return ids and prompt.source_ids(ids)

    def prompt_length(self, prompt: TaskPrompt) -> int:
        return len(prompt.source_ids(self.tokenizer.encode([prompt.prefix.rstrip()])[0]))


class Searcher:
    """What engines/tensorflow/searcher.py does, for one sentence at a time."""

    def __init__(self, info: ModelInfo) -> None:
        self.source = TextEncoder(info.tokenizer, info.config.most_pieces(MAX_SOURCE_PIECES))
        self.target = TextEncoder(info.target_tokenizer, target_limit(info))
        self.rules, self._bos_id = rules_for(info.tokenizer, info.target_tokenizer), info.config.bos_id
        tokenizer, size = info.target_tokenizer, -(-info.config.output_size // BLOCK) * BLOCK
        self._pieces, self._never_written = tokenizer.pieces, tokenizer.never_written(size)
        self.tokens = TokenFilter(tokenizer.never_chosen(size), tokenizer.blank(size), info.config.eos_id)

    def protect(self, sentence: str, options: RowOptions, glossary: Glossary) -> Protected:
        rules = self.rules if options.protect and one_line(sentence) else None
        english = is_english(options.direction.source)
        return protect(sentence, rules, glossary, self.rules.writable, not options.target_prefix, english)

    def task(self, sentence: Protected, options: RowOptions, strict: bool = False) -> tuple[Task, bool]:
        """Also says whether some of the sentence, its prefix or its terms had to be left out.

        A `strict` search must place the stand-ins, and may not write the unknown piece.
        """
        prompt = options.direction.prompt
        ids = self.source.encode(sentence.text, prompt)
        source = ids[: self.source.limit]
        prefix, prefix_lost = self._prefix(sentence.with_stand_ins(options.target_prefix, self.rules))
        term_ids, term_lost = self._terms(sentence.terms)
        if strict:
            term_ids += filter(None, self._strictness.stand_ins[: len(sentence.originals)])
        in_terms = sum(map(len, term_ids))
        limit = options.max_length or len(source) + EXTRA_LENGTH + in_terms + (
            len(prefix.ids) if prefix else 0
        )
        limit = min(limit, self.target.limit)
        natural = (
            natural_length(len(source) - self.source.prompt_length(prompt), in_terms) if term_ids else limit
        )

        sampling = None
        if options.temperature > 0 and not strict:
            key = f"{options.seed} {one_line(sentence.text)}"
            sampling = Sampling(options.temperature, options.top_k, options.top_p, key)
        constraints = Constraints(
            options.no_repeat_ngram, prefix, sampling, self._strictness if strict else None
        )
        task = Task(
            source,
            starts=[self._bos_id, *prompt.target_ids([])],
            # Each degree of progress through the terms needs its share of the beam, so take the widest.
            beam_size=MAX_BEAM_SIZE if term_ids else options.beam_size,
            n_best=min(options.n_best, options.beam_size),
            max_length=limit,
            alpha=options.length_penalty,
            penalty_length_cap=min(natural, limit),
            constraints=constraints if any(constraints) else None,
            terms=term_ids,
        )
        return task, len(ids) > len(source) or prefix_lost or term_lost or sentence.crowded

    def alternatives(self, task: Task, protected: bool) -> list[Hypothesis]:
        """At least one. Different pieces can spell the same text, which then counts once."""
        scores: dict[str, float] = {}
        for score, ids, _ in task.finished:
            scores.setdefault(one_line(self._decode(ids, protected)), score)
            if len(scores) == task.n_best:
                break
        return [Hypothesis(*pair) for pair in scores.items()] or [
            Hypothesis("", IMPOSSIBLE if task.source else 0)
        ]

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

    def _terms(self, terms: Sequence[str]) -> tuple[list[list[int]], bool]:
        kept = []
        for term in terms:
            [ids] = self.target.tokenizer.encode_words([one_line(term)])
            if ids and self._pieces[ids[0]] == b" " and matches(rf"(?s)[{UNSPACED}].*", term):
                del ids[0]  # in a script without spaces, a term need not follow one
            if len(ids) <= MAX_TERM_PIECES:
                kept.append(ids)
        return [ids for ids in kept[:MAX_TERMS] if ids], len(kept[:MAX_TERMS]) < len(terms)

    def _writable(self, ids: list[int]) -> list[int]:
        return [one for one in ids if not self._never_written[one]]
