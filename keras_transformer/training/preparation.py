"""From corpora to token arrays, once: clean, hold out, learn the vocabulary from a sample, tokenise."""

import heapq
import itertools
import json
import shutil
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keras_transformer import artifacts, atomic
from keras_transformer.data.cleaning import clean, one_line, read_excluded_texts, read_exclusions
from keras_transformer.data.encoded import EncodedCorpus, Encoding, chunks, encode_corpus
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.errors import UserError
from keras_transformer.languages.tags import Languages, describe_direction
from keras_transformer.models.config import TransformerConfig
from keras_transformer.progress import counted, logger, tracked
from keras_transformer.text.tokenizer import Sample
from keras_transformer.training.inputs import Inputs, file_hash
from keras_transformer.training.routes import Routes
from keras_transformer.training.spool import Spool
from keras_transformer.training.synthesis import Synthesis

Pairs = list[tuple[str, str]]

_MOST_HELD_OUT = 10_000  # kept for scoring, from each corpus
_SAMPLE = 500_000  # pairs at most, to learn a vocabulary from


class Cleaned(NamedTuple):
    """The cleaned data, which waits to be tokenised until the vocabulary is learnt from `samples`."""

    corpora: list[Spool]
    validation: dict[str, Pairs]
    samples: dict[Languages | None, Pairs]  # of each direction
    validation_routes: dict[str, Languages]
    withheld: Container[str]  # texts that no direction may train on


class Prepared:
    """The tokenised corpora and the validation sets, from a folder that `write_prepared` finished."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "summary.json").read_bytes())
        self.key: str = summary["key"]
        self.checksums: dict[str, str] | None = summary.get("sha256")  # the first release wrote none
        self.corpora = [EncodedCorpus(folder / f"corpus-{index}") for index in range(summary["corpora"])]
        routes = summary.get("routes", {}).items()
        self.routes: dict[str, Languages] = {name: tuple(route) for name, route in routes}  # of `validation`
        self.validation: dict[str, Pairs] = {}
        for name, file in summary["validation"].items():
            rows = map(json.loads, (folder / file).read_bytes().splitlines())
            self.validation[name] = [(row["source"], row["target"]) for row in rows]

    def all_validation(self, languages: Languages | None) -> Pairs:
        """The pairs in that direction, or all if the model has only one."""
        own = (pairs for name, pairs in self.validation.items() if self.routes.get(name) in (None, languages))
        return list(itertools.chain(*own))

    def holds_only_text(self, config: TransformerConfig) -> bool:
        """Whether all ids are pieces of text. Without checksums, this shows zeroed and random bytes."""
        return all(
            side.ids_within(size, specials=(config.pad_id, config.eos_id))
            for corpus in self.corpora
            for side, size in ((corpus.source, config.vocab_size), (corpus.target, config.output_size))
        )

    @classmethod
    def find(cls, folder: Path, key: str | None = None) -> "Prepared | None":
        """The data in `folder`, or None if it is missing, damaged, or was prepared for another `key`."""
        try:
            prepared = cls(folder)
            if key not in (None, prepared.key):
                return None
            whole = prepared.checksums is None or prepared.checksums == _checksums(folder)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return prepared if whole else None


def read_and_clean(inputs: Inputs, holdout: float, scratch: Path, routes: Routes | None = None) -> Cleaned:
    """Read each corpus once. `holdout` is the share of pairs that is set aside for validation.

    `routes` are given if the model has several directions.
    """
    several = bool(routes and len(routes.trained) > 1)
    synthesis = Synthesis(inputs, routes, scratch)
    sets = _ValidationSets(bool(routes and routes.both_ways))
    for index, corpus in enumerate(inputs.validation):
        pairs = [pair for pair in corpus if all(pair)]
        if not pairs:
            raise UserError(f"The validation set {corpus.name} has no pairs.")
        sets.add(corpus.name, routes.validation[index] if routes else None, pairs)
    validated = set(sets.routes.values())
    exclude: dict[str, Any] = {"also in the validation set": list(itertools.chain(*sets.pairs.values()))}
    for path in inputs.exclude:
        reason = _unique_name(f"excluded by {path.name}", exclude)
        if several:
            exclude[reason] = read_excluded_texts(path, inputs.encoding)
        else:
            exclude[reason] = read_exclusions(path, inputs.languages, inputs.encoding)

    # Held-out sources are removed from every corpus, even one with its own validation set. Otherwise a pair
    # that is in two corpora would be both validated and trained on.
    unvalidated = set(routes.training) - validated if routes and several else set()
    share = holdout if inputs.hold_out_of or unvalidated else 0.0
    spools: list[Spool] = []
    reverses: list[Spool] = []
    samples: dict[Languages | None, Sample[tuple[str, str]]] = {}
    for index, corpus in enumerate(inputs.corpora):
        route = routes.training[index] if routes else None
        spools.append(spool := Spool(corpus.name + describe_direction(route), scratch, route))
        if route and routes and routes.both_ways:
            back = route[1], route[0]
            reverses.append(Spool(corpus.name + describe_direction(back), scratch, back))
        sample = samples.setdefault(route, Sample(_SAMPLE // (len(set(routes.training)) if routes else 1)))
        held: list[tuple[int, str, str]] = []
        cleaned = clean(tracked(corpus.read(spool.report), f"Reading {spool.name}"), spool.report, exclude)
        for chunk in chunks(_hold_out(cleaned, share, held, spool.report), 10_000):
            spool.append(chunk)
            sample.extend(pair[:2] for pair in chunk)
            if reverses:
                reverses[-1].append([Pair(target, source, line) for source, target, line in chunk])
        if not spool.count:
            raise spool.nothing_left()
        if held and (corpus in inputs.hold_out_of or route in unvalidated):
            sets.add(f"{corpus.name} (held out)", route, [pair[1:] for pair in sorted(held, reverse=True)])

    exclude["also in the validation set"] = list(
        itertools.chain(*sets.pairs.values())
    )  # now with the held out
    corpora = synthesis.applied_to(spools + reverses, samples, exclude)
    # With several directions, a sentence comes back on the other side, or beside a third language.
    texts = (text for pairs in sets.pairs.values() for pair in pairs for text in pair)
    withheld = set(map(one_line, texts)) if several else set()
    sampled = {route: sample.items for route, sample in samples.items()}
    return Cleaned(corpora, sets.pairs, sampled, sets.routes, withheld)


class _ValidationSets:
    """Under the name that reports each: its pairs, and its direction if the model has several."""

    def __init__(self, both_ways: bool) -> None:
        self._both_ways = both_ways
        self.pairs: dict[str, Pairs] = {}
        self.routes: dict[str, Languages] = {}

    def add(self, name: str, route: Languages | None, pairs: Pairs) -> None:
        ways = [(route, pairs)]
        if route and self._both_ways:
            ways.append(((route[1], route[0]), [(target, source) for source, target in pairs]))
        for way, own in ways:
            title = _unique_name(name + describe_direction(way), self.pairs)
            self.pairs[title] = own
            if way:
                self.routes[title] = way


def write_prepared(cleaned: Cleaned, encodings: Sequence[Encoding], folder: Path, key: str) -> Prepared:
    """`encodings` has one for each corpus."""
    shutil.rmtree(folder, ignore_errors=True)
    with atomic.writing(folder) as scratch:
        for index, spool in enumerate(cleaned.corpora):
            pairs = tracked(spool.drain(), f"Tokenising {spool.name}", spool.count)
            allowed = _without(pairs, cleaned.withheld, spool.report)
            encode_corpus(allowed, encodings[index], scratch / f"corpus-{index}", spool.report)
            if not (kept := len(EncodedCorpus(scratch / f"corpus-{index}"))):
                raise spool.nothing_left()
            logger.info(
                "\n  ".join([f"{spool.name}: {counted(kept, 'pair')} to train on.", *spool.report.lines()])
            )
        files = {name: f"validation-{index}.jsonl" for index, name in enumerate(cleaned.validation)}
        for name, file in files.items():
            rows = ({"source": source, "target": target} for source, target in cleaned.validation[name])
            (scratch / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        summary = {"key": key, "corpora": len(cleaned.corpora), "validation": files}
        summary |= {"routes": cleaned.validation_routes, "sha256": _checksums(scratch)}
        (scratch / "summary.json").write_bytes(artifacts.to_json(summary))
    return Prepared(folder)


def _without(pairs: Iterable[Pair], withheld: Container[str], report: Report) -> Iterator[Pair]:
    for pair in pairs:
        if pair.source in withheld or pair.target in withheld:
            report.skip("one side is in a validation set", pair)
        else:
            yield pair


def _checksums(folder: Path) -> dict[str, str]:
    patterns = "corpus-*/*.ids", "corpus-*/*.lengths", "validation-*.jsonl"
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in paths}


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


def _unique_name(name: str, taken: Container[str]) -> str:
    candidates = (name if number == 1 else f"{name} #{number}" for number in itertools.count(1))
    return next(candidate for candidate in candidates if candidate not in taken)
