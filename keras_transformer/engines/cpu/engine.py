"""The four signatures, text in and text out. engines/tensorflow/graph.py is the reference for all of it."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.cpu.alignment import copied_words, describe_words
from keras_transformer.engines.cpu.onnx.network import Cache, Graphs, Network
from keras_transformer.engines.cpu.search import Task, search
from keras_transformer.engines.cpu.searcher import RowOptions, Searcher
from keras_transformer.engines.cpu.workers import WIDE, Check, Urgency, Workers, in_batches
from keras_transformer.engines.limits import sentence_limits
from keras_transformer.inference.base import RunOptions
from keras_transformer.inference.options import (
    IMPOSSIBLE,
    LEAST_TEMPERATURE,
    MAX_ALIGNED_WORDS,
    MAX_BEAM_SIZE,
    MAX_TEXT_BYTES,
    PROTECT_LINES,
    RANGES,
    SearchDefaults,
)
from keras_transformer.inference.results import Hypothesis, Word
from keras_transformer.languages.directions import Direction, TaskPrompt
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.glossary import parse_glossary
from keras_transformer.text.protection import UNKNOWN
from keras_transformer.text.sentences import END, SHIELD
from keras_transformer.text.splitting import gap, one_line, split_sentences
from keras_transformer.text.stand_ins import Protected

_STRINGS = ("text", "target_prefix", "glossary")
_SHARED_HYPOTHESES = 16  # fewer are not worth splitting among threads, each of which reads all weights
_CACHED_POSITIONS = 16_384  # in a batch, if all its hypotheses reach their limit
_READ_POSITIONS = 512  # in a batch of whole targets, each with a full row of logits


class _Tagged(NamedTuple):
    """A row whose tag has been read."""

    text: str  # after the tag; empty if the row is refused
    direction: Direction
    start: int  # the tag's length
    refused: bool  # whether the model lacks the direction


@dataclass
class _Sentence:
    """One sentence of a row, on its way through the engine."""

    text: str
    options: RowOptions
    protected: Protected
    task: Task
    lost: bool  # whether some of its input had to be left out
    drafts: list[Hypothesis] = field(default_factory=list)  # as the model wrote them, with stand-ins
    alternatives: list[Hypothesis] = field(default_factory=list)  # each text with the gap that follows it
    words: list[Word] = field(default_factory=list)


class OnnxEngine:
    """A `Runner`, which any number of threads may call at once."""

    def __init__(self, info: ModelInfo, graphs: Graphs, threads: int | None = None) -> None:
        self._config, self._searcher = info.config, Searcher(info)
        self._stored, self._directions = SearchDefaults(**info.search), info.directions
        self._defaults = {**vars(self._stored), "top_p": 1.0}
        self._sentence_limits = sentence_limits(info)
        # In a batch. More make matrix products no faster, and push a wide model's cache out of the CPU's.
        self._most_hypotheses = 128 if info.config.d_model < WIDE else 64
        self.workers = Workers(graphs, info.config, threads)

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        urgency = Urgency(options)
        if signature == "score":
            return self._score(inputs["text"].tolist(), inputs["target"].tolist(), urgency)
        columns = {name: column.tolist() for name, column in inputs.items()}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if signature == "beam_search":
            return self._translate(
                [{**row, "n_best": options.n_best} for row in rows], options.align, urgency
            )
        if signature == "sample":
            for row in rows:
                temperature = _clamp("temperature", row["temperature"], 1.0)
                row.update(temperature=max(temperature, LEAST_TEMPERATURE), beam_size=1)
        found = self._translate(rows, False, urgency)
        best = {"translation": found["translations"][:, 0], "score": found["scores"][:, 0]}
        return {**best, "truncated": found["truncated"]}

    def read(
        self, sources: list[list[int]], targets: list[list[int]], output: str, urgency: Urgency | None = None
    ) -> list[tuple[np.ndarray, ...]]:
        """For each pair: its target's log-probabilities `[T]`, and the decoder's `states` or `attention`."""
        found: list[Any] = [None] * len(sources)

        def work(network: Network, rows: list[int], check: Check) -> None:
            log_probs, other = network.read([sources[i] for i in rows], [targets[i] for i in rows], output)
            other = other.mean(axis=1) if output == "attention" else other  # over the heads
            for row, own_log_probs, own in zip(rows, log_probs, other, strict=True):
                found[row] = own_log_probs[: len(targets[row])], own[: len(targets[row])]

        def size(row: int) -> int:
            return max(len(sources[row]) + 1, len(targets[row]))

        batches = in_batches(
            range(len(sources)), size, 1, lambda rows: len(rows) * size(rows[0]) <= _READ_POSITIONS
        )
        self.workers.run(work, list(batches), urgency or Urgency(RunOptions()))
        return found

    def _read_after_prompts(
        self, prompts: list[TaskPrompt], sources: list[list[int]], targets: list[list[int]], urgency: Urgency
    ) -> list[tuple[np.ndarray, ...]]:
        """Like `read`, with attention. The targets' marks are read too, and left out of the result."""
        marked = [prompt.target_ids(ids) for prompt, ids in zip(prompts, targets, strict=True)]
        found = zip(self.read(sources, marked, "attention", urgency), marked, targets, strict=True)
        return [tuple(part[len(all_ids) - len(ids) :] for part in parts) for parts, all_ids, ids in found]

    def _score(self, texts: list[bytes], targets: list[bytes], urgency: Urgency) -> Arrays:
        source, target = self._searcher.source, self._searcher.target
        tagged = [self._read_tag(text) for text in texts]
        sources = [source.encode(row.text, row.direction.prompt) for row in tagged]
        wanted = [target.encode(_bounded(text)) for text in targets]
        refused = np.array([row.refused for row in tagged], bool)
        truncated = refused.copy()
        for side, encoded, strings in (source, sources, texts), (target, wanted, targets):
            truncated |= np.array([len(ids) > side.limit for ids in encoded], bool)
            truncated |= np.array([len(string) > MAX_TEXT_BYTES for string in strings], bool)
        ended = [[*ids[: target.limit], self._config.eos_id] for ids in wanted]
        prompts, sources = [row.direction.prompt for row in tagged], [ids[: source.limit] for ids in sources]
        totals = [
            log_probs.sum() for log_probs, _ in self._read_after_prompts(prompts, sources, ended, urgency)
        ]
        return {
            "log_probability": np.where(refused, IMPOSSIBLE, totals).astype("float32"),
            "length": np.array([len(ids) for ids in ended], "int32"),
            "truncated": truncated,
        }

    def _read_tag(self, given: bytes) -> _Tagged:
        text, default = _bounded(given), self._directions.default
        found, rest = self._directions.read(text)
        return _Tagged(rest if found else "", found or default, len(text) - len(rest), refused=not found)

    def _translate(self, rows: list[dict[str, Any]], align: bool, urgency: Urgency) -> Arrays:
        """The outputs of the `beam_search` signature. Inputs that are left out take their defaults."""
        tagged = [self._read_tag(row["text"]) for row in rows]
        paragraphs = [list(self._sentences(one, urgency)) for one in map(self._within_range, rows, tagged)]
        sentences = [sentence for paragraph in paragraphs for sentence in paragraph]
        self._draft(sentences, urgency)
        self._choose_letters(sentences, urgency)
        for paragraph in paragraphs:
            for sentence in paragraph:
                for draft in sentence.drafts:
                    copied = sentence.protected.copied
                    text = one_line(sentence.text) if copied else sentence.protected.restore(draft.text)
                    text += gap(sentence.text, text, sentence.options.split, sentence is paragraph[-1])
                    sentence.alternatives.append(Hypothesis(text, draft.score))
        outputs = _joined(paragraphs)
        for index, row in enumerate(rows):
            outputs["truncated"][index] |= any(len(row.get(name, b"")) > MAX_TEXT_BYTES for name in _STRINGS)
            if tagged[index].refused:
                outputs["scores"][index], outputs["truncated"][index] = IMPOSSIBLE, True
        if align:
            self._align(sentences, urgency)
            outputs.update(_word_tables(paragraphs, [row.start for row in tagged]))
        return outputs

    def _within_range(self, row: dict[str, Any], tagged: _Tagged) -> RowOptions:
        """Clamp each number, and replace a negative one by its default."""
        values: dict[str, Any] = {name: _bounded(row.get(name, b"")) for name in _STRINGS}
        values |= {"text": tagged.text, "direction": tagged.direction}
        values |= {name: _clamp(name, row.get(name, -1), self._defaults.get(name, 0)) for name in RANGES}
        if row.get("max_length", -1) < 0:
            values["max_length"] = 0
        languages, several = tagged.direction.languages, bool(self._directions.groups)
        split = row.get("split", True) and self._stored.splits(several, languages) and one_line(tagged.text)
        asked = [on for on, line in PROTECT_LINES.items() if line in values["glossary"].split("\n")]
        values["protect"] = all(asked) if asked else self._stored.protects(languages)
        # A prefix belongs to the text as a whole.
        return RowOptions(**values, split=bool(split) and not values["target_prefix"])

    def _sentences(self, options: RowOptions, urgency: Urgency) -> Iterator[_Sentence]:
        source, parts = self._searcher.source, [options.text.replace(END, " ").replace(SHIELD, " ")]
        if options.split:
            (longest, most_bytes), direction = self._sentence_limits, options.direction
            parts = split_sentences(
                parts[0],
                lambda part: len(source.encode(part, direction.prompt)) > longest,
                most_bytes,
                direction.source,
            )
        glossary = parse_glossary(options.glossary)
        for part in parts:
            urgency.check()
            protected = self._searcher.protect(part, options, glossary)
            yield _Sentence(part, options, protected, *self._searcher.task(protected, options))

    def _draft(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        """Search, and search again, strictly, where the best translation is faulty."""
        searcher = self._searcher
        for strict in (False, True):
            self._search([one.task for one in sentences if one.task.source], urgency)
            again = []
            for one in sentences:
                best, *others = searcher.alternatives(one.task, one.options.protect)
                is_faulty = partial(searcher.is_faulty, one.protected, one.options.direction)
                one.drafts = [best, *(other for other in others if not is_faulty(other.text))]
                if not strict and is_faulty(best.text):
                    one.task, _ = searcher.task(one.protected, one.options, strict=True)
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
        return self._searcher.letters(sentence.options.direction)

    def _read_sentences(
        self, sentences: list[_Sentence], targets: list[list[int]], urgency: Urgency
    ) -> list[tuple[np.ndarray, ...]]:
        prompts = [one.options.direction.prompt for one in sentences]
        return self._read_after_prompts(prompts, [one.task.source for one in sentences], targets, urgency)

    def _search(self, tasks: list[Task], urgency: Urgency) -> None:
        def work(network: Network, batch: list[Task], check: Check) -> None:
            cache = Cache(network, [task.source for task in batch])
            search(cache, batch, self._searcher.tokens, check)

        def kind(task: Task) -> tuple[int, bool]:
            return task.beam_size, bool(task.terms)

        def fits(batch: list[Task]) -> bool:
            hypotheses = len(batch) * batch[0].beam_size
            longest = max(len(batch[0].source), *(task.max_length for task in batch))
            return hypotheses <= self._most_hypotheses and hypotheses * longest <= _CACHED_POSITIONS

        batches: list[list[Task]] = []
        for (beam_size, _), group in groupby(sorted(tasks, key=kind), kind):
            alike = list(group)
            count = min(self.workers.threads, -(-len(alike) * beam_size // _SHARED_HYPOTHESES))
            batches += in_batches(alike, lambda task: len(task.source), count, fits)
        self.workers.run(work, batches, urgency)

    def _align(self, sentences: list[_Sentence], urgency: Urgency) -> None:
        for sentence in sentences:
            if sentence.protected.copied:
                sentence.words = copied_words(sentence.text, sentence.alternatives[0].text)
        sentences = [sentence for sentence in sentences if sentence.task.finished]
        targets = [sentence.task.finished[0].ids for sentence in sentences]
        found = self._read_sentences(sentences, targets, urgency)
        sides = self._searcher.source.tokenizer, self._searcher.target.tokenizer
        for sentence, ids, (log_probs, attention) in zip(sentences, targets, found, strict=True):
            texts = sentence.text, sentence.alternatives[0].text
            attention = attention[:, : len(sentence.task.source) + 1]
            prompt, protected = sentence.options.direction.prompt, sentence.protected
            outline = protected.restore(sentence.drafts[0].text, outline=True)
            sentence.words = describe_words(
                *sides, prompt, texts, protected, outline, ids, log_probs, attention
            )


def _bounded(text: bytes) -> str:
    """A signature's string, within its limit. Bytes that are no UTF-8 become U+FFFD."""
    return text[:MAX_TEXT_BYTES].decode(errors="replace")


def _clamp(name: str, value: float, default: float) -> float:
    """A negative number, or NaN, means the default."""
    low, high = RANGES[name]
    return min(max(value if value >= 0 else default, low), high)


def _joined(paragraphs: list[list[_Sentence]]) -> Arrays:
    """Alternative k of a row joins each sentence's k-th, or its last, and its score is their mean."""
    shape = len(paragraphs), MAX_BEAM_SIZE
    translations, scores = np.full(shape, b"", object), np.full(shape, IMPOSSIBLE, "float32")
    counts, truncated = np.zeros(shape[0], "int32"), np.zeros(shape[0], bool)
    for row, sentences in enumerate(paragraphs):
        searched = [sentence.task for sentence in sentences if sentence.task.source]
        counts[row] = max(len(sentence.alternatives) for sentence in sentences)
        for k in range(counts[row]):
            parts = [sentence.alternatives[: k + 1][-1] for sentence in sentences]
            translations[row, k] = "".join(part.text for part in parts).encode()
            scores[row, k] = sum(part.score for part in parts) / max(len(searched), 1)
        cut = any(not task.finished or task.finished[0].cut for task in searched)
        truncated[row] = cut or any(sentence.lost for sentence in sentences)
    return {"translations": translations, "scores": scores, "count": counts, "truncated": truncated}


def _word_tables(paragraphs: list[list[_Sentence]], starts: list[int]) -> Arrays:
    """Each row's words, with offsets counted from the start of its tag, padded with -1."""
    rows = []
    for sentences, start in zip(paragraphs, starts, strict=True):
        words, before = [], np.array([0.0, 0, start, start, 0])
        for sentence in sentences:
            words += [before + astuple(word) for word in sentence.words]
            before[:2] += len(sentence.alternatives[0].text)
            before[2:4] += len(sentence.text)
        rows.append(words[:MAX_ALIGNED_WORDS])
    table = np.full((len(rows), max(map(len, rows), default=0), 5), -1, "float32")
    for padded, words in zip(table, rows, strict=True):
        padded[: len(words)] = np.reshape(words, (-1, 5))
    return {"alignments": table[:, :, :4].astype("int32"), "confidences": table[:, :, 4]}
