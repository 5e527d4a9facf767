"""From corpora to token arrays, in two passes: `read_and_clean`, and then `write_prepared`.

Between the two, the run learns or extends its vocabulary from a sample of the cleaned pairs.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from keras_transformer import artifacts, atomic
from keras_transformer.data.cleaning import Spool, clean, exclusion_test, one_line, read_exclusions
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.encoded import EncodedCorpus, encode_corpus
from keras_transformer.data.mistakes import Screen, check_two_sides
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.documents.corpora.model_text import in_every_form, in_usual_case, training_pairs
from keras_transformer.errors import UserError, listing
from keras_transformer.files.folders import short_name
from keras_transformer.languages.tags import Languages
from keras_transformer.models.config import TransformerConfig
from keras_transformer.progress import counted, logger, tracked
from keras_transformer.text.bpe import Sample
from keras_transformer.training.corpus_languages import CorpusLanguages
from keras_transformer.training.held_out import HeldOut, Pairs, ValidationSets, unique_name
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

Exclusions = dict[str, Iterable[tuple[str, str]]]

_MOST_SETS = 3  # More corpora of one direction than this share a validation set.
_SAMPLE_SIZE = 500_000  # the most pairs that a vocabulary is learnt from
_IN_VALIDATION = "also in the validation set"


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
    cut: bool = True,
) -> CleanedData:
    """Read each corpus once, and make any synthetic ones. `holdout` is the share of pairs to validate on.

    `version` is that of the rules: see `PREPARATION`. Without `cut`, paragraphs stay whole.
    """
    corpora = inputs.training_corpora(languages)
    synthetic = SyntheticPairs(inputs, corpora, scratch)
    validation = _read_validation(inputs, languages, version, cut)
    several = bool(languages and languages.has_several_directions)
    exclude = _exclusions(inputs, validation, several, version)

    given = [corpus for corpus in corpora if corpus.role is Role.GIVEN]
    directions = {corpus.languages for corpus in given}
    unvalidated = directions - set(validation.languages.values()) if several else set()
    # Held-out sources are removed from every corpus, even one with its own validation set. Otherwise a pair
    # that is in two corpora would be both validated and trained on.
    share = holdout if inputs.hold_out_of or unvalidated else 0.0
    validated = [one for one in given if one.origin in inputs.hold_out_of or one.languages in unvalidated]
    spools = {}
    samples: dict[Languages | None, Sample[tuple[str, str]]] = {}
    # A held-out set is known by its name, its owner and its direction.
    held: dict[tuple[str, object, Languages | None], HeldOut] = defaultdict(HeldOut)
    for corpus in given:
        sample = samples.setdefault(corpus.languages, Sample(_SAMPLE_SIZE // len(directions)))
        reading = _Reading(corpus, inputs.languages, sample.items, exclude, version, cut)
        alike = sum(one.languages == corpus.languages for one in validated)
        is_shared = version > 1 and alike > _MOST_SETS
        name, owner = (f"{alike} corpora", None) if is_shared else (corpus.origin.name, corpus)
        own = held[f"{name} (held out)", owner, corpus.languages] if corpus in validated else HeldOut()
        split = corpus.origin.split_files() if version > 1 and share and corpus in validated else None
        most, few = split or (corpus.origin, None)
        pairs = own.take(reading.pairs(most), share, reading.report)
        spools[corpus] = Spool(corpus.name, scratch, pairs, reading.report, sample)
        if few:
            reading.hold_out(few, held[f"{name} (whole files held out)", owner, corpus.languages])
    if version > 1:
        validation.turn_like({direction: sample.items for direction, sample in samples.items()})
    for (name, _, direction), own in held.items():
        if held_pairs := own.pairs:
            validation.add(name, direction, held_pairs)
    for corpus in corpora:
        if corpus.role is Role.REVERSED:
            swapped = (Pair(target, source, line) for source, target, line in spools[corpus.origin])
            spools[corpus] = Spool(corpus.name, scratch, swapped, Report())
            spools[corpus].report.has_markup = spools[corpus.origin].report.has_markup
    spools |= synthetic.make(spools, samples, exclude | {_IN_VALIDATION: validation.all_pairs()})

    # With several directions, a validated sentence may return on the other side, or beside a third language.
    withheld = {one_line(text) for pair in validation.all_pairs() for text in pair} if several else set()
    sampled = {direction: sample.items for direction, sample in samples.items()}
    return CleanedData({corpus: spools[corpus] for corpus in corpora}, validation, sampled, withheld)


class _Reading:
    """One of the user's corpora on its way to training. `earlier` are pairs of other corpora like it."""

    def __init__(
        self,
        corpus: TrainingCorpus,
        default: Languages | None,
        earlier: Pairs,
        exclude: Exclusions,
        version: int,
        cut: bool,
    ) -> None:
        self._name, self._exclude, self._cut = corpus.name, exclude, cut
        self.report = Report()
        languages = corpus.origin.languages or corpus.languages or default
        self._screen = Screen(corpus.origin, languages, earlier, self.report) if version > 1 else None
        self._seen: set[int] = set()

    def pairs(self, files: ParallelCorpus) -> Iterator[Pair]:
        report, screen = self.report, self._screen
        is_excluded = exclusion_test(self._exclude)
        found = (
            training_pairs(files, report, screen, is_excluded, self._cut) if screen else files.read(report)
        )
        yield from clean(tracked(found, f"Reading {self._name}"), report, self._exclude, self._seen)
        if screen:
            screen.finish()

    def hold_out(self, files: ParallelCorpus, held: HeldOut) -> None:
        """Give `held` those pairs of `files` that the others lack, such as a program's own messages."""
        before = len(self._seen)
        held.take_all(self.pairs(files))
        names = files.file_names
        self.report.note(
            f"Held out {counted(len(self._seen) - before, 'pair')} in {counted(len(names), 'whole file')}, "
            f"to show how new files fare: {listing(names, most=5)}"
        )


def _read_validation(
    inputs: Inputs, languages: CorpusLanguages | None, version: int, cut: bool
) -> ValidationSets:
    sets = ValidationSets(bool(languages and languages.both_ways))
    for index, corpus in enumerate(inputs.validation):
        if version > 1:
            check_two_sides(corpus)
        found = training_pairs(corpus, Report(), cut=cut) if version > 1 else corpus.read(Report())
        if not (pairs := [(source, target) for source, target, _ in found if source and target]):
            raise UserError(f"The validation set {corpus.name} has no pairs.")
        sets.add(corpus.name, languages.validation[index] if languages else None, pairs)
    return sets


def _exclusions(inputs: Inputs, validation: ValidationSets, each_text: bool, version: int) -> Exclusions:
    """The pairs that no corpus may train on, by the reason to report."""
    exclude: Exclusions = {_IN_VALIDATION: (pair for one in inputs.validation for pair in one if all(pair))}
    for path in inputs.exclude:
        reason = unique_name(f"excluded by {short_name(path)}", exclude)
        exclude[reason] = read_exclusions(path, inputs.languages, inputs.encoding, each_text)
    if version == 1:
        return exclude | {_IN_VALIDATION: validation.all_pairs()}
    # A file may keep markup that a corpus loses, since each is judged by itself.
    forms = {reason: in_every_form(pairs) for reason, pairs in exclude.items()}
    return {**forms, _IN_VALIDATION: forms[_IN_VALIDATION] + validation.all_pairs()}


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
        inputs,
        plan.recipe.holdout,
        fallback.parent,
        plan.corpus_languages,
        plan.preparation,
        plan.cuts_paragraphs,
    )
    return write_prepared(cleaned, plan, fallback)


def _checksums(folder: Path) -> dict[str, str]:
    patterns = "corpus-*/*.ids", "corpus-*/*.lengths", "validation-*.jsonl"
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in paths}
