"""From corpora to token arrays, in two passes: `read_and_clean`, and then `write_prepared`.

Between the two, the run learns or extends its vocabulary from a sample of the cleaned pairs.
"""

import heapq
import itertools
import json
import shutil
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from keras_transformer import artifacts, atomic
from keras_transformer.data.cleaning import Spool, clean, one_line, read_exclusions
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.encoded import EncodedCorpus, encode_corpus
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.documents.corpora.model_text import in_every_form, in_usual_case, training_pairs
from keras_transformer.errors import UserError
from keras_transformer.languages.tags import Languages, describe_direction
from keras_transformer.models.config import TransformerConfig
from keras_transformer.progress import counted, logger, tracked
from keras_transformer.text.bpe import Sample
from keras_transformer.training.corpus_languages import CorpusLanguages
from keras_transformer.training.inputs import (
    PREPARATION,
    Inputs,
    Role,
    TrainingCorpus,
    differing_kind,
    file_hash,
)
from keras_transformer.training.plan import Plan
from keras_transformer.training.synthetic_pairs import SyntheticPairs

Pairs = list[tuple[str, str]]
Read = Callable[[ParallelCorpus, Report], Iterator[Pair]]

_MAX_HELD_OUT = 10_000  # the pairs of each corpus that are kept for scoring
_SAMPLE_SIZE = 500_000  # the most pairs that a vocabulary is learnt from
_IN_VALIDATION = "also in the validation set"


class ValidationSets:
    """Each set's pairs, and its languages if the model has several directions, by the set's name."""

    def __init__(self, both_ways: bool) -> None:
        self._both_ways = both_ways
        self.pairs: dict[str, Pairs] = {}
        self.languages: dict[str, Languages] = {}

    def add(self, name: str, languages: Languages | None, pairs: Pairs) -> None:
        sets = [(languages, pairs)]
        if languages and self._both_ways:
            sets.append((languages[::-1], [pair[::-1] for pair in pairs]))
        for direction, own in sets:
            title = _unique_name(name + describe_direction(direction), self.pairs)
            self.pairs[title] = own
            if direction:
                self.languages[title] = direction

    def all_pairs(self) -> Pairs:
        return list(itertools.chain(*self.pairs.values()))


class CleanedData(NamedTuple):
    """The result of the first pass."""

    corpora: dict[TrainingCorpus, Spool]
    validation: ValidationSets
    samples: dict[Languages | None, Pairs]  # the pairs of each direction that the vocabulary is learnt from
    withheld: Container[str]  # texts that no direction may train on


class PreparedData:
    """The tokenised corpora and the validation sets, from a folder that `write_prepared` finished."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "summary.json").read_bytes())
        self.key: str = summary["key"]
        self.checksums: dict[str, str] | None = summary.get("sha256")  # release 0.1.0 stored none
        self.corpora = [EncodedCorpus(folder / f"corpus-{index}") for index in range(summary["corpora"])]
        # A validation set has languages only if the model has several directions.
        self.languages = {name: (two[0], two[1]) for name, two in summary.get("routes", {}).items()}
        self.validation: dict[str, Pairs] = {}
        for name, file in summary["validation"].items():
            rows = map(json.loads, (folder / file).read_bytes().splitlines())
            self.validation[name] = [(row["source"], row["target"]) for row in rows]

    def all_validation(self, languages: Languages | None) -> Pairs:
        """The validation pairs in that direction, or all of them if the model has only one."""
        names = (name for name in self.validation if self.languages.get(name) in (None, languages))
        return [pair for name in names for pair in self.validation[name]]

    def holds_only_text(self, config: TransformerConfig) -> bool:
        """Whether every id is a subword. This finds zeroed or random bytes in data without checksums."""
        return all(
            side.ids_within(size, specials=(config.pad_id, config.eos_id))
            for corpus in self.corpora
            for side, size in ((corpus.source, config.vocab_size), (corpus.target, config.output_size))
        )

    @classmethod
    def find(cls, folder: Path, key: str | None = None) -> "PreparedData | None":
        """The data in `folder`, or None if it is missing, damaged, or was prepared for another `key`."""
        try:
            prepared = cls(folder)
            if key not in (None, prepared.key):
                return None
            whole = prepared.checksums is None or prepared.checksums == _checksums(folder)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return prepared if whole else None


def read_and_clean(
    inputs: Inputs,
    holdout: float,
    scratch: Path,
    languages: CorpusLanguages | None = None,
    version: int = PREPARATION,
) -> CleanedData:
    """Read each corpus once, and make any synthetic ones. `holdout` is the share of pairs to validate on."""
    read = training_pairs if version > 1 else ParallelCorpus.read
    corpora = inputs.training_corpora(languages)
    synthetic = SyntheticPairs(inputs, corpora, scratch)
    validation = _read_validation(inputs, languages, read)
    several = bool(languages and languages.has_several_directions)
    exclude: dict[str, Iterable[tuple[str, str]]] = {_IN_VALIDATION: validation.all_pairs()}
    if version > 1:  # A set may keep markup that a corpus loses, since each is judged by itself.
        as_given = (pair for corpus in inputs.validation for pair in corpus if all(pair))
        exclude[_IN_VALIDATION] = [*validation.all_pairs(), *in_every_form(as_given)]
    for path in inputs.exclude:
        reason = _unique_name(f"excluded by {path.name}", exclude)
        exclude[reason] = read_exclusions(path, inputs.languages, inputs.encoding, each_text=several)
        if version > 1:
            exclude[reason] = in_every_form(exclude[reason])

    given = [corpus for corpus in corpora if corpus.role is Role.GIVEN]
    directions = {corpus.languages for corpus in given}
    unvalidated = directions - set(validation.languages.values()) if several else set()
    # Held-out sources are removed from every corpus, even one with its own validation set. Otherwise a pair
    # that is in two corpora would be both validated and trained on.
    share = holdout if inputs.hold_out_of or unvalidated else 0.0
    spools = {}
    samples: dict[Languages | None, Sample[tuple[str, str]]] = {}
    for corpus in given:
        sample = samples.setdefault(corpus.languages, Sample(_SAMPLE_SIZE // len(directions)))
        report = Report()
        held: list[tuple[int, str, str]] = []
        pairs = clean(tracked(read(corpus.origin, report), f"Reading {corpus.name}"), report, exclude)
        spools[corpus] = Spool(corpus.name, scratch, _hold_out(pairs, share, held, report), report, sample)
        if held and (corpus.origin in inputs.hold_out_of or corpus.languages in unvalidated):
            held_pairs = [entry[1:] for entry in sorted(held, reverse=True)]
            validation.add(f"{corpus.origin.name} (held out)", corpus.languages, held_pairs)
    for corpus in corpora:
        if corpus.role is Role.REVERSED:
            swapped = (Pair(target, source, line) for source, target, line in spools[corpus.origin])
            spools[corpus] = Spool(corpus.name, scratch, swapped, Report())
    spools |= synthetic.make(spools, samples, exclude | {_IN_VALIDATION: validation.all_pairs()})

    # With several directions, a validated sentence may return on the other side, or beside a third language.
    withheld = {one_line(text) for pair in validation.all_pairs() for text in pair} if several else set()
    sampled = {direction: sample.items for direction, sample in samples.items()}
    return CleanedData({corpus: spools[corpus] for corpus in corpora}, validation, sampled, withheld)


def _read_validation(inputs: Inputs, languages: CorpusLanguages | None, read: Read) -> ValidationSets:
    sets = ValidationSets(bool(languages and languages.both_ways))
    for index, corpus in enumerate(inputs.validation):
        pairs = [pair[:2] for pair in read(corpus, Report()) if all(pair[:2])]
        if not pairs:
            raise UserError(f"The validation set {corpus.name} has no pairs.")
        sets.add(corpus.name, languages.validation[index] if languages else None, pairs)
    return sets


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
        keep = heapq.heappush if len(held) < _MAX_HELD_OUT else heapq.heappushpop
        keep(held, (-rank, pair.source, pair.target))


def write_prepared(cleaned: CleanedData, plan: Plan, folder: Path) -> PreparedData:
    """Tokenise the corpora into `folder`, and store the validation sets beside them."""
    shutil.rmtree(folder, ignore_errors=True)
    with atomic.writing(folder) as scratch:
        for index, (corpus, spool) in enumerate(cleaned.corpora.items()):
            pairs = tracked(spool.drain(), f"Tokenising {spool.name}", spool.count)
            encoding, path = plan.encoding_of(corpus), scratch / f"corpus-{index}"
            if spool.report.has_markup and plan.recipe.protect is not False and plan.directions.languages:
                pairs = in_usual_case(pairs, encoding.source, cleaned.withheld)
            if not (kept := len(encode_corpus(pairs, encoding, path, spool.report, cleaned.withheld))):
                raise spool.nothing_left()
            headline = f"{spool.name}: {counted(kept, 'pair')} to train on."
            logger.info("\n  ".join([headline, *spool.report.lines()]))
        files = {name: f"validation-{index}.jsonl" for index, name in enumerate(cleaned.validation.pairs)}
        for name, file in files.items():
            rows = ({"source": source, "target": target} for source, target in cleaned.validation.pairs[name])
            (scratch / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        summary = {"key": plan.data_key, "corpora": len(cleaned.corpora), "validation": files}
        summary |= {"routes": cleaned.validation.languages, "sha256": _checksums(scratch)}
        (scratch / "summary.json").write_bytes(artifacts.to_json(summary))
    return PreparedData(folder)


def find_or_prepare(inputs: Inputs, plan: Plan, folder: Path, fallback: Path) -> PreparedData:
    """Use the data in `folder` if it is this plan's and is undamaged. Otherwise prepare it in `fallback`."""
    if differing_kind(plan.data, inputs.fingerprint):
        raise UserError("This worker's data differs from the chief's. Give all workers the same files.")
    prepared = PreparedData.find(folder, plan.data_key)
    if prepared and (prepared.checksums or prepared.holds_only_text(plan.config)):
        return prepared
    if folder == fallback and folder.exists():
        logger.info(f"The tokenised corpus in {folder} is damaged or out of date, and is prepared again.")
    cleaned = read_and_clean(
        inputs, plan.recipe.holdout, fallback.parent, plan.corpus_languages, plan.preparation
    )
    return write_prepared(cleaned, plan, fallback)


def _checksums(folder: Path) -> dict[str, str]:
    patterns = "corpus-*/*.ids", "corpus-*/*.lengths", "validation-*.jsonl"
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in paths}


def _unique_name(name: str, taken: Container[str]) -> str:
    candidates = (name if number == 1 else f"{name} #{number}" for number in itertools.count(1))
    return next(candidate for candidate in candidates if candidate not in taken)
