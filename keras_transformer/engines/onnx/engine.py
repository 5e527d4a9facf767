"""The four signatures, text in and text out. engines/tensorflow/graph.py is the reference for all of it."""

import math
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.onnx.alignment import copied_words, describe_words
from keras_transformer.engines.onnx.network import Cache, Graphs, Network
from keras_transformer.engines.onnx.search import Task, search
from keras_transformer.engines.onnx.searcher import RowOptions, Searcher
from keras_transformer.engines.onnx.workers import WIDE, Check, Workers, in_batches
from keras_transformer.inference.base import RunOptions
from keras_transformer.inference.options import (
    IMPOSSIBLE,
    LEAST_TEMPERATURE,
    LONG_SENTENCE,
    MAX_ALIGNED_WORDS,
    MAX_BEAM_SIZE,
    MAX_TEXT_BYTES,
    PROTECT_LINES,
    RANGES,
    SearchDefaults,
)
from keras_transformer.inference.results import Hypothesis, Word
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
        stored = SearchDefaults(**info.search)
        self._defaults = {**vars(stored), "protect": stored.protects(info.languages), "top_p": 1.0}
        self._language = info.languages and info.languages[0]
        # In a batch. More make matrix products no faster, and push a wide model's cache out of the CPU's.
        self._most_hypotheses = 128 if info.config.d_model < WIDE else 64
        self.workers = Workers(graphs, info.config, threads)

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        deadline = math.inf if options.timeout is None else time.monotonic() + options.timeout
        if signature == "score":
            return self._score(inputs["text"].tolist(), inputs["target"].tolist(), deadline)
        columns = {name: column.tolist() for name, column in inputs.items()}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if signature == "beam_search":
            return self._translate(
                [{**row, "n_best": options.n_best} for row in rows], options.align, deadline
            )
        if signature == "sample":
            for row in rows:
                temperature = _clamp("temperature", row["temperature"], 1.0)
                row.update(temperature=max(temperature, LEAST_TEMPERATURE), beam_size=1)
        found = self._translate(rows, False, deadline)
        best = {"translation": found["translations"][:, 0], "score": found["scores"][:, 0]}
        return {**best, "truncated": found["truncated"]}

    def read(
        self, sources: list[list[int]], targets: list[list[int]], output: str, deadline: float = math.inf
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
        self.workers.run(work, list(batches), deadline)
        return found

    def _score(self, texts: list[bytes], targets: list[bytes], deadline: float) -> Arrays:
        truncated = np.zeros(len(texts), bool)
        sides = []
        for side, strings in (self._searcher.source, texts), (self._searcher.target, targets):
            encoded = [side.encode(_bounded(string)) for string in strings]
            truncated |= np.array([len(ids) > side.limit for ids in encoded], bool)
            truncated |= np.array([len(string) > MAX_TEXT_BYTES for string in strings], bool)
            sides.append([ids[: side.limit] for ids in encoded])
        ended = [[*ids, self._config.eos_id] for ids in sides[1]]
        totals = [log_probs.sum() for log_probs, _ in self.read(sides[0], ended, "attention", deadline)]
        lengths = np.array([len(ids) for ids in ended], "int32")
        return {"log_probability": np.array(totals, "float32"), "length": lengths, "truncated": truncated}

    def _translate(self, rows: list[dict[str, Any]], align: bool, deadline: float) -> Arrays:
        """The outputs of the `beam_search` signature. Inputs that are left out take their defaults."""
        paragraphs = [list(self._sentences(self._within_range(row))) for row in rows]
        sentences = [sentence for paragraph in paragraphs for sentence in paragraph]
        self._draft(sentences, deadline)
        self._choose_letters(sentences, deadline)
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
        if align:
            self._align(sentences, deadline)
            outputs.update(_word_tables(paragraphs))
        return outputs

    def _within_range(self, row: dict[str, Any]) -> RowOptions:
        """Clamp each number, and replace a negative one by its default."""
        values: dict[str, Any] = {name: _bounded(row.get(name, b"")) for name in _STRINGS}
        values |= {name: _clamp(name, row.get(name, -1), self._defaults.get(name, 0)) for name in RANGES}
        if row.get("max_length", -1) < 0:
            values["max_length"] = 0
        split = row.get("split", True) and self._defaults["split"] and one_line(values["text"])
        asked = [on for on, line in PROTECT_LINES.items() if line in values["glossary"].split("\n")]
        values["protect"] = all(asked) if asked else self._defaults["protect"]
        # A prefix belongs to the text as a whole.
        return RowOptions(**values, split=bool(split) and not values["target_prefix"])

    def _sentences(self, options: RowOptions) -> Iterator[_Sentence]:
        source, parts = self._searcher.source, [options.text.replace(END, " ").replace(SHIELD, " ")]
        if options.split:
            longest = min(LONG_SENTENCE, source.limit)
            # At worst a byte is a piece, and the prefix and a leading space take some more.
            most_bytes = max(1, longest - 1 - source.prefix_length)
            parts = split_sentences(
                parts[0], lambda part: len(source.encode(part)) > longest, most_bytes, self._language
            )
        glossary = parse_glossary(options.glossary)
        for part in parts:
            protected = self._searcher.protect(part, options, glossary)
            yield _Sentence(part, options, protected, *self._searcher.task(protected, options))

    def _draft(self, sentences: list[_Sentence], deadline: float) -> None:
        """Search, and search again, strictly, where the best translation is faulty."""
        searcher = self._searcher
        for strict in (False, True):
            self._search([one.task for one in sentences if one.task.source], deadline)
            again = []
            for one in sentences:
                best, *others = searcher.alternatives(one.task, one.options.protect)
                one.drafts = [best, *(d for d in others if not searcher.is_faulty(one.protected, d.text))]
                if not strict and searcher.is_faulty(one.protected, best.text):
                    one.task, _ = searcher.task(one.protected, one.options, strict=True)
                    again.append(one)
            sentences = again

    def _choose_letters(self, sentences: list[_Sentence], deadline: float) -> None:
        """Each unknown piece becomes the capital whose small letter the model finds likeliest there."""
        letters, target = self._searcher.rules.small_letters, self._searcher.target
        places = [(one, k) for one in sentences for k in range(len(one.drafts))] if letters else []
        while places := [(one, k) for one, k in places if UNKNOWN in one.drafts[k].text]:
            texts = (one.drafts[k].text.replace(UNKNOWN, small, 1) for one, k in places for small in letters)
            targets = [[*target.encode(text)[: target.limit], self._config.eos_id] for text in texts]
            sources = [one.task.source for one, _ in places for _ in letters]
            totals = [log_probs.sum() for log_probs, _ in self.read(sources, targets, "attention", deadline)]
            for (one, k), best in zip(places, np.reshape(totals, (len(places), -1)).argmax(1), strict=True):
                draft = one.drafts[k]
                one.drafts[k] = Hypothesis(draft.text.replace(UNKNOWN, letters[best].upper(), 1), draft.score)

    def _search(self, tasks: list[Task], deadline: float) -> None:
        def work(network: Network, batch: list[Task], check: Check) -> None:
            cache = Cache(network, [task.source for task in batch])
            search(cache, batch, self._searcher.tokens, self._config.bos_id, check)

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
        self.workers.run(work, batches, deadline)

    def _align(self, sentences: list[_Sentence], deadline: float) -> None:
        for sentence in sentences:
            if sentence.protected.copied:
                sentence.words = copied_words(sentence.text, sentence.alternatives[0].text)
        sentences = [sentence for sentence in sentences if sentence.task.finished]
        targets = [sentence.task.finished[0].ids for sentence in sentences]
        found = self.read([sentence.task.source for sentence in sentences], targets, "attention", deadline)
        for sentence, ids, (log_probs, attention) in zip(sentences, targets, found, strict=True):
            texts = sentence.text, sentence.alternatives[0].text
            attention = attention[:, : len(sentence.task.source) + 1]
            sides, protected = (self._searcher.source, self._searcher.target.tokenizer), sentence.protected
            outline = protected.restore(sentence.drafts[0].text, outline=True)
            sentence.words = describe_words(*sides, texts, protected, outline, ids, log_probs, attention)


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


def _word_tables(paragraphs: list[list[_Sentence]]) -> Arrays:
    """Each row's words, with offsets counted from the start of the row, padded with -1."""
    rows = []
    for sentences in paragraphs:
        words, before = [], np.zeros(5)
        for sentence in sentences:
            words += [before + astuple(word) for word in sentence.words]
            before[:2] += len(sentence.alternatives[0].text)
            before[2:4] += len(sentence.text)
        rows.append(words[:MAX_ALIGNED_WORDS])
    table = np.full((len(rows), max(map(len, rows), default=0), 5), -1, "float32")
    for padded, words in zip(table, rows, strict=True):
        padded[: len(words)] = np.reshape(words, (-1, 5))
    return {"alignments": table[:, :, :4].astype("int32"), "confidences": table[:, :, 4]}
