"""The entries of one direction in a Tantivy index, which finds the few that are worth comparing with a text.

An entry is known by a digest of its content. How new it is stands beside the index, in an array, so that a
changed file needs only its new entries indexed.
"""

import hashlib
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tantivy

from keras_transformer.data.readers.report import Approved
from keras_transformer.memory.forms import NUMBERED_TAG, Form

# A search goes by a text's rarest words and word pairs, until they occur in this many entries together. Its
# time then hardly depends on the size of the memory.
_MOST_POSTINGS = 10_000
_MOST_TERMS = 24
_CANDIDATES = 40
_MOST_VERBATIM = 1000  # Entries with the very same source differ in context or target.
_MOST_ALIKE = 32  # "Page 1" to "Page 5000" have one wording, and the latest few will do.
_MOST_WORDS = 1000  # A longer text can only match exactly.
_SAMPLE_CHARACTERS = 1000
_WRITER_BYTES = 200_000_000

_SENTENCE_END = re.compile(r"(?<=[^\W\d_]{2}[.!?])\s+(?=[^\W\d_a-z]|<[^/])|(?<=[。！？])")
_AGES = np.dtype([("digest", "i8"), ("date", "i8"), ("is_dated", "?"), ("place", "i8")])
_RECORD, _AGES_FILE = "record.json", "ages.npy"


class Entry(NamedTuple):
    """An approved translation, or one sentence of it."""

    source: str
    target: str
    context: str
    words: str  # Those of the source's form, with spaces between.
    digest: int
    pair: int  # The `pair_digest` of the whole source and target.
    is_whole: bool  # Sentences are paired by their order, which is a guess, so they serve only as examples.


class Age(NamedTuple):
    """How new an entry is. One with no date counts as new as the newest before it."""

    date: int
    is_dated: bool
    place: int


def digest_of(*texts: str) -> int:
    data = "\0".join(texts).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big") >> 1


def pair_digest(source: str, target: str) -> int:
    """It is the same for a pair as a corpus gives it, which is without the tags for its inline codes."""
    return digest_of(*("".join(NUMBERED_TAG.sub("", side).split()) for side in (source, target)))


def _schema() -> tantivy.Schema:
    builder = tantivy.SchemaBuilder()
    builder.add_text_field("terms", tokenizer_name="whitespace", index_option="freq")
    builder.add_integer_field("source", indexed=True)
    builder.add_integer_field("wording", indexed=True)
    builder.add_integer_field("digest", indexed=True)
    builder.add_unsigned_field("serial", fast=True)
    builder.add_bytes_field("entry", stored=True)
    return builder.build()


_SCHEMA = _schema()


class Index:
    """An index in `folder`, which is empty or holds one that `store` left, or else in memory.

    Threads may search it at once, also while one of them calls `read`.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._ages, self._written = np.zeros(0, _AGES), 0
        self.sample = ""  # Some of the targets, from which their language can be told.
        self.newest = 0
        self.notes: list[str] = []  # What reading the files had to report.
        if folder and any(folder.iterdir()):
            record = json.loads((folder / _RECORD).read_bytes())
            self._written, self.sample, self.newest, self.notes = record
            self._ages = np.load(folder / _AGES_FILE)
            self._index = tantivy.Index.open(str(folder))
        else:
            self._index = tantivy.Index(_SCHEMA, str(folder) if folder else None)
        self._index.config_reader("manual")  # Any other policy has a thread, which a fork would lose.
        self._publish()

    def __len__(self) -> int:
        return len(self._ages)

    @property
    def is_worn(self) -> bool:
        """Whether so many entries were removed that it is better to begin afresh."""
        return self._written > 1.5 * len(self)

    def read(self, entries: Iterable[Approved], *, keep: bool = False) -> None:
        """Hold these entries, the oldest first: after those that it has, or without `keep` in their place."""
        known = set(self._ages["digest"].tolist())
        digests, dates, sample = array("q"), array("q"), ""
        writer = self._index.writer(_WRITER_BYTES, 1)
        try:
            for source, target, context, date in entries:
                digests.append(digest := digest_of(source, target, context))
                dates.append(date)
                sample += f"{target[:200]} " if len(sample) < _SAMPLE_CHARACTERS else ""
                if digest not in known:
                    known.add(digest)
                    self._written += 1
                    for document in _documents(source, target, context, digest, self._written):
                        writer.add_document(document)
            ages = self._with_ages(np.array(digests), np.array(dates), keep)
            for digest in np.setdiff1d(self._ages["digest"], ages["digest"], assume_unique=True).tolist():
                writer.delete_documents_by_term("digest", digest)
            writer.commit()
        finally:
            writer.wait_merging_threads()
        self._ages, self.sample = ages, sample
        self.newest = int(ages["date"].max(initial=0))
        self._index.reload()
        self._publish()

    def store(self) -> None:
        """Write what the index itself does not hold into its folder."""
        assert self._folder
        np.save(self._folder / _AGES_FILE, self._ages)
        (self._folder / _RECORD).write_text(json.dumps([self._written, self.sample, self.newest, self.notes]))

    def age(self, entry: Entry) -> Age:
        ages, digests = self._by_digest
        return Age(*ages[digests.searchsorted(entry.digest)].tolist()[1:])

    def alike(self, form: Form) -> list[Entry]:
        """The entries whose source is that text, and the latest of those with its wording."""
        searcher, term = self._searcher, tantivy.Query.term_query
        hits = searcher.search(term(_SCHEMA, "source", digest_of(form.whole)), _MOST_VERBATIM, False).hits
        wording = term(_SCHEMA, "wording", digest_of(form.wording))
        hits += searcher.search(wording, _MOST_ALIKE, False, order_by_field="serial").hits
        return list(dict.fromkeys(_entries(searcher, hits)))

    def near(self, form: Form, count: int) -> list[Entry]:
        """At least `count` of the entries that share most with the text, if so many share anything."""
        searcher = self._searcher
        counted = sorted((searcher.doc_freq("terms", term), term) for term in set(terms_of(form.words)))
        chosen: list[tuple[tantivy.Occur, tantivy.Query]] = []
        postings = 0
        for entries, term in counted:
            postings += entries
            if chosen and (postings > _MOST_POSTINGS or len(chosen) == _MOST_TERMS):
                break
            if entries:
                chosen.append(
                    (tantivy.Occur.Should, tantivy.Query.term_query(_SCHEMA, "terms", term, "freq"))
                )
        if not chosen:
            return []
        limit = min(max(_CANDIDATES, 2 * count), searcher.num_docs + 1)
        return list(
            _entries(searcher, searcher.search(tantivy.Query.boolean_query(chosen), limit, False).hits)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the entries, since the cache may have dropped the folder by the time it is read."""
        hits = self._searcher.search(tantivy.Query.all_query(), self._searcher.num_docs + 1, False).hits
        aged = [(self.age(one), one) for one in _entries(self._searcher, hits) if one.is_whole]
        aged.sort(key=lambda pair: pair[0].place)
        return in_memory, ([Approved(*one[:3], age.date if age.is_dated else 0) for age, one in aged],)

    def _publish(self) -> None:
        self._by_digest = self._ages, np.ascontiguousarray(self._ages["digest"])
        self._searcher = self._index.searcher()

    def _with_ages(self, digests: np.ndarray, dates: np.ndarray, keep: bool) -> np.ndarray:
        """Each digest once, in ascending order, with the age of its newest occurrence."""
        kept = self._ages if keep else self._ages[:0]
        ages = np.zeros(len(digests), _AGES)
        ages["digest"], ages["is_dated"] = digests, dates > 0
        ages["date"] = np.where(dates > 0, dates, np.maximum.accumulate(dates))
        ages["place"] = np.arange(len(ages)) + kept["place"].max(initial=-1) + 1
        ages = np.concatenate([kept, ages])
        ages = ages[np.lexsort([ages["place"], ages["date"], ages["digest"]])]
        return ages[np.diff(ages["digest"], append=-1) != 0]


def in_memory(entries: Iterable[Approved]) -> Index:
    index = Index()
    index.read(entries)
    return index


def terms_of(words: list[str]) -> list[str]:
    """The words, and each two in a row. The first and the last make a pair with the text's edge too."""
    if len(words) > _MOST_WORDS:
        return []
    return words + [f"{first}\x01{second}" for first, second in pairwise(["", *words, ""])]


def _documents(
    source: str, target: str, context: str, digest: int, serial: int
) -> Iterator[tantivy.Document]:
    pair = pair_digest(source, target)
    for index, sides in enumerate([(source, target), *_sentence_pairs(source, target)]):
        form, document = Form.of_source(*sides), tantivy.Document()
        entry = Entry(*sides, context, " ".join(form.words), digest, pair, index == 0)
        document.add_text("terms", " ".join(terms_of(form.words)))
        if entry.is_whole:
            document.add_integer("source", digest_of(source))
            document.add_integer("wording", digest_of(form.wording))
        document.add_integer("digest", digest)
        document.add_unsigned("serial", serial)
        document.add_bytes("entry", json.dumps(entry, ensure_ascii=False).encode())
        yield document


def _sentence_pairs(source: str, target: str) -> list[tuple[str, str]]:
    """A paragraph's sentences with their translations, if the two sides agree in their number and lengths.

    The rules of text/sentences.py would take longer than all the rest. A missed end only costs an example.
    """
    if len(source) < 40 or len(sources := list(filter(None, _SENTENCE_END.split(source)))) < 2:
        return []
    pairs = list(zip(sources, targets := list(filter(None, _SENTENCE_END.split(target))), strict=False))
    ratios = (len(other) * len(source) / (len(one) * len(target)) for one, other in pairs)
    return pairs if len(sources) == len(targets) and all(0.5 < ratio < 2 for ratio in ratios) else []


def _entries(searcher: tantivy.Searcher, hits: list[tuple[Any, tantivy.DocAddress]]) -> Iterator[Entry]:
    return (Entry(*json.loads(searcher.doc(address)["entry"][0].decode())) for _, address in hits)
