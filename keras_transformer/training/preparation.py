"""From corpora to token arrays, once: clean, hold out, learn the vocabulary from a sample, tokenise."""

import hashlib
import heapq
import json
import marshal
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keras_transformer import artifacts, atomic
from keras_transformer.data.cleaning import clean, read_exclusions
from keras_transformer.data.corpus import ParallelCorpus, declared_languages
from keras_transformer.data.encoded import EncodedCorpus, Encoding, chunks, encode_corpus
from keras_transformer.errors import UserError
from keras_transformer.formats.languages import short_tags
from keras_transformer.formats.report import Pair, Report
from keras_transformer.progress import counted, say, tracked
from keras_transformer.text.vocabulary import Sample

Pairs = list[tuple[str, str]]

_MOST_HELD_OUT = 10_000  # kept for scoring, from each corpus


@dataclass(frozen=True)
class Inputs:
    """The data of a run."""

    corpora: Sequence[ParallelCorpus]
    weights: Sequence[float] | None = None
    validation: Sequence[ParallelCorpus] = ()
    hold_out_of: Sequence[ParallelCorpus] = ()  # those of `corpora` that have no validation set
    exclude: Sequence[Path] = ()
    encoding: str | None = None  # of the excluded files
    parent: Path | None = None  # the model folder to start from

    @property
    def languages(self) -> tuple[str, str] | None:
        declared = declared_languages(self.corpora)
        return short_tags(*declared) if declared else None

    def fingerprint(self) -> dict[str, list[dict[str, Any]]]:
        """Each input's name and content hashes, by role. It has no paths, so the files may move."""
        return {
            "training": [_fingerprint(corpus) for corpus in self.corpora],
            "validation": [_fingerprint(corpus) for corpus in self.validation],
            "excluded": [{"name": path.name, "sha256": [_file_hash(path)]} for path in self.exclude],
        }


@dataclass
class Cleaned:
    """The cleaned corpora, kept in `folder` until the vocabulary is learnt from `sample`."""

    folder: Path
    counts: list[int] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    validation: dict[str, Pairs] = field(default_factory=dict)
    sample: Sample[tuple[str, str]] = field(default_factory=Sample)

    def pairs(self, index: int) -> Iterator[Pair]:
        with (self.folder / str(index)).open("rb") as spool:
            while spool.peek(1):
                size = int.from_bytes(spool.read(8))
                yield from map(Pair._make, marshal.loads(spool.read(size)))


class Prepared:
    """The tokenised corpora and the validation sets, from a folder that `write_prepared` finished."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "summary.json").read_bytes())
        self.key: str = summary["key"]
        self.corpora = [EncodedCorpus(folder / f"corpus-{index}") for index in range(summary["corpora"])]
        self.validation: dict[str, Pairs] = {
            name: [(row["source"], row["target"]) for row in map(json.loads, _lines(folder / file))]
            for name, file in summary["validation"].items()
        }

    def all_validation(self) -> Pairs:
        return [pair for pairs in self.validation.values() for pair in pairs]

    @classmethod
    def find(cls, folder: Path, key: str | None = None) -> "Prepared | None":
        """The data in `folder`, or None if it is missing, damaged, or was prepared for another `key`."""
        try:
            prepared = cls(folder)
        except (OSError, ValueError, KeyError):
            return None
        return prepared if key in (None, prepared.key) else None


def read_and_clean(inputs: Inputs, holdout: float, scratch: Path) -> Cleaned:
    """Read each corpus once. `holdout` is the share of pairs that is set aside for validation."""
    cleaned = Cleaned(scratch)
    for corpus in inputs.validation:
        pairs = [pair for pair in corpus if all(pair)]
        if not pairs:
            raise UserError(f"The validation set {corpus.name} has no pairs.")
        cleaned.validation[_unique_name(corpus.name, cleaned.validation)] = pairs
    exclude: dict[str, Iterable[tuple[str, str]]] = {
        "also in the validation set": [pair for pairs in cleaned.validation.values() for pair in pairs]
    }
    for path in inputs.exclude:
        exclude[_unique_name(f"excluded by {path.name}", exclude)] = read_exclusions(
            path, inputs.languages, inputs.encoding
        )

    # Held-out sources are removed from every corpus, even one with its own validation set. Otherwise a pair
    # that is in two corpora would be both validated and trained on.
    share = holdout if inputs.hold_out_of else 0.0
    for index, corpus in enumerate(inputs.corpora):
        report, count = Report(), 0
        held: list[tuple[int, str, str]] = []
        pairs_in = clean(tracked(corpus.read(report), f"Reading {corpus.name}"), report, exclude)
        with (cleaned.folder / str(index)).open("wb") as spool:
            for chunk in chunks(_hold_out(pairs_in, share, held, report), 10_000):
                packed = marshal.dumps(list(map(tuple, chunk)))
                spool.write(len(packed).to_bytes(8) + packed)
                cleaned.sample.extend(pair[:2] for pair in chunk)
                count += len(chunk)
        if not count:
            raise _nothing_left(corpus, report)
        if held and corpus in inputs.hold_out_of:
            name = _unique_name(f"{corpus.name} (held out)", cleaned.validation)
            cleaned.validation[name] = [pair[1:] for pair in sorted(held, reverse=True)]
        cleaned.counts.append(count)
        cleaned.reports.append(report)
    return cleaned


def write_prepared(inputs: Inputs, cleaned: Cleaned, encoding: Encoding, folder: Path, key: str) -> Prepared:
    shutil.rmtree(folder, ignore_errors=True)
    with atomic.writing(folder) as scratch:
        for index, (corpus, report) in enumerate(zip(inputs.corpora, cleaned.reports, strict=True)):
            pairs = tracked(cleaned.pairs(index), f"Tokenising {corpus.name}", cleaned.counts[index])
            encode_corpus(pairs, encoding, scratch / f"corpus-{index}", report)
            kept = len(EncodedCorpus(scratch / f"corpus-{index}"))
            if not kept:
                raise _nothing_left(corpus, report)
            say("\n  ".join([f"{corpus.name}: {counted(kept, 'pair')} to train on.", *report.lines()]))
        files = {name: f"validation-{index}.jsonl" for index, name in enumerate(cleaned.validation)}
        for name, file in files.items():
            rows = ({"source": source, "target": target} for source, target in cleaned.validation[name])
            (scratch / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        summary = {"key": key, "corpora": len(inputs.corpora), "validation": files}
        (scratch / "summary.json").write_bytes(artifacts.to_json(summary))
    return Prepared(folder)


def _hold_out(
    pairs: Iterable[Pair], share: float, held: list[tuple[int, str, str]], report: Report
) -> Iterator[Pair]:
    """Yield the pairs to train on, and push those that are held out onto the heap `held`.

    A hash of the source text decides, so a pair stays held out as the corpus grows.
    """
    threshold = share * 2**32
    for pair in pairs:
        # Similar sentences have related CRC-32s. Multiplying by a large odd number scatters them.
        rank = zlib.crc32(pair.source.encode(errors="replace")) * 0x9E3779B1 % 2**32
        if rank >= threshold:
            yield pair
            continue
        report.skip("held out for validation", pair)
        keep = heapq.heappush if len(held) < _MOST_HELD_OUT else heapq.heappushpop
        keep(held, (-rank, pair.source, pair.target))


def _nothing_left(corpus: ParallelCorpus, report: Report) -> UserError:
    return UserError("\n  ".join([f"{corpus.name} has no pair to train on.", *report.lines()]))


def _unique_name(name: str, taken: Iterable[str]) -> str:
    taken, number = set(taken), 1
    while (candidate := name if number == 1 else f"{name} #{number}") in taken:
        number += 1
    return candidate


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines()


def _fingerprint(corpus: ParallelCorpus) -> dict[str, Any]:
    hashes = [_file_hash(path) for path in corpus.files]
    return {"name": corpus.name, "read_as": corpus.identity, "sha256": hashes}


def _file_hash(path: Path) -> str:
    if not path.is_file():
        raise UserError(
            f"{path} is not a file. Training reads its data again on a resume, so save it to one."
        )
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
