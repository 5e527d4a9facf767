"""Training pairs that another model makes: a teacher's translations, and back-translations."""

import gzip
import hashlib
import json
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import regex

from keras_transformer import artifacts, atomic
from keras_transformer.data.cleaning import Spool, clean
from keras_transformer.data.corpus import closest_direction
from keras_transformer.data.encoded import chunks
from keras_transformer.data.readers.corpora import is_plain_text
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.errors import Adapted, UserError, argument, excerpt
from keras_transformer.evaluation.scores import asking_for, bleu_metric, score, timed_translations
from keras_transformer.files.reading import InputFile, read_lines
from keras_transformer.languages.directions import Directions
from keras_transformer.languages.tags import Languages, compatible
from keras_transformer.models.stored import STOCK_ATTENTION
from keras_transformer.progress import Progress, clock, counted, logger, tracked
from keras_transformer.text.bpe import Sample
from keras_transformer.training.inputs import Inputs, Role, TrainingCorpus
from keras_transformer.translator import Translator

# The tag before each back-translated source, so that the model can tell those from real sources (Caswell
# et al. 2019). A resumed run finds the tag in its vocabulary by this name.
BACK_TRANSLATED_TAG = "<back-translated>"

_CHUNK_LINES = 500  # the lines in one file of the cache, which is the most that an interruption loses
_CHECKED_LINES = 300  # this many lines show which language a text is in
_FLAWS = {
    "cut": "its translation is cut short",
    "characters": "its translation lacks some characters",
    "number": "its translation lacks a number",
    "untranslated": "it came back untranslated",
}
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\w+")
_LOOP = regex.compile(r"(?<!\S)((?:\S+ ){1,6}?)\1\1")  # the same words three times in a row


class Measurement(NamedTuple):
    """A model's quality, speed and size."""

    beam_size: int
    bleu: float
    sentences_a_second: float
    megabytes: float


class Teacher:
    """A model whose translations are trained on: distillation's teacher, or back-translation's reverse."""

    def __init__(self, folder: Path, quantization: str = "int8") -> None:
        manifest = artifacts.read_manifest(folder)
        self.folder, self.directions = folder, Directions.from_record(manifest)
        # Only TensorFlow runs a user's own attention, and it has no int8.
        self.quantization = quantization if manifest["attention"] == STOCK_ATTENTION else "float32"
        hashes = [file["sha256"] for file in manifest["files"].values()]
        self.fingerprint = {"name": str(folder), "read_as": self.quantization, "sha256": hashes}
        self._settings = [hashes, self.quantization, manifest["search"], self.directions.as_record()]

    def open(self) -> Translator:
        return Translator.load(self.folder, engine="auto", quantization=self.quantization)

    def search_options(self, languages: Languages | None) -> dict[str, Any]:
        """The options that make `search` translate in that direction. Raises if the model lacks it."""
        own = self.directions
        if not languages:
            if own.has_choice and not own.languages:
                option = argument("languages", "SRC", "TGT")
                raise UserError(f"{self.folder} translates {own}. Say which the corpus is, with {option}.")
            return {}
        if own.has_choice:
            with suppress(UserError):
                return asking_for(closest_direction(languages, own, str(self.folder)).languages)
        elif not own.languages or all(map(compatible, own.languages, languages)):
            return {}
        raise UserError(
            f"{self.folder} must translate {' to '.join(languages)} here, and it has: {own}. "
            "Give another model, or check which directions you train."
        )

    def translate(
        self, lines: Iterable[Pair], total: int, languages: Languages | None, cache_in: Path, report: Report
    ) -> Iterator[Pair]:
        """Pair each source with its translation, and drop the poor ones. Translations are cached on disk."""
        options, model = self.search_options(languages), cache(self.open)
        done, timed, seconds = 0, 0, 0.0
        with Progress(f"Translating with {self.folder}", total) as shown:
            for chunk in chunks(lines, _CHUNK_LINES):
                texts = [pair.source for pair in chunk]
                key = hashlib.sha256(json.dumps([self._settings, options, texts]).encode()).hexdigest()
                path = cache_in / f"{key[:32]}.json.gz"
                if (outputs := _cached(path)) is None:
                    if done and not timed:
                        logger.info(f"Going on after {counted(done, 'line')} translated earlier.")
                    search, began = model().search, time.monotonic()
                    outputs = [[one.text, one.warnings] for one in search(texts, **options)]
                    atomic.write_bytes(path, gzip.compress(json.dumps(outputs).encode()))
                    timed, seconds = timed + len(chunk), seconds + time.monotonic() - began
                done += len(chunk)
                left = f"{clock((total - done) * seconds / timed)} left" if timed else ""
                shown.update(done, left)
                for (source, _, line), (text, codes) in zip(chunk, outputs, strict=True):
                    pair = Pair(source, normalize("NFC", text).strip(), line)
                    if flaw := _flaw(pair, codes):
                        report.skip(flaw, pair)
                    else:
                        yield pair

    def measure(self, pairs: Sequence[tuple[str, str]], languages: Languages | None) -> Measurement:
        """Translate and score `pairs`, with the model's own search settings."""
        sources, references = zip(*pairs, strict=True)
        title, options = f"Measuring {self.folder}", self.search_options(languages)
        translations, seconds = timed_translations(self.open(), sources, title, **options)
        metric = bleu_metric(languages[1] if languages else None, references)
        bleu, manifest = score(translations, references, metric).bleu, artifacts.read_manifest(self.folder)
        size = (self.folder / manifest["files"]["weights"]["name"]).stat().st_size
        return Measurement(manifest["search"]["beam_size"], bleu, len(pairs) / seconds, size / 1e6)


class SyntheticPairs:
    """Makes the corpora that come from a run's teacher or reverse model. Their work is kept in `scratch`."""

    def __init__(self, inputs: Inputs, corpora: Sequence[TrainingCorpus], scratch: Path) -> None:
        """Check the models and the text files now, so that an error does not wait for the corpus."""
        self._inputs, self._scratch, self._cache = inputs, scratch, scratch / "translations"
        models = {
            Role.DISTILLED: inputs.teacher,
            Role.MONOLINGUAL: inputs.teacher,
            Role.BACK_TRANSLATED: inputs.reverse,
        }
        self._teachers = {corpus: teacher for corpus in corpora if (teacher := models.get(corpus.role))}
        self._texts = [corpus for corpus in self._teachers if corpus.role is not Role.DISTILLED]
        for corpus, teacher in self._teachers.items():
            teacher.search_options(self._teachers_direction(corpus))
        for corpus in self._texts:
            if not any(_read_monolingual(corpus.origin, inputs.encoding)):
                raise UserError(f"{corpus.origin} is empty. Check that it was saved in full.")

    def make(
        self,
        real: Mapping[TrainingCorpus, Spool],
        samples: Mapping[Languages | None, Sample],
        exclude: Mapping[str, Iterable[tuple[str, str]]],
    ) -> dict[TrainingCorpus, Spool]:
        """The cleaned pairs of each synthetic corpus. Those from text files also join the `samples`."""
        if not self._teachers:
            return {}
        self._cache.mkdir(exist_ok=True)
        atomic.remove_leftovers(self._cache)
        # A synthetic pair never equals an excluded pair, so each side is excluded by itself.
        self._exclude = {why: [(text, "") for pair in own for text in pair] for why, own in exclude.items()}
        self._real_pairs = {languages: list(sample.items) for languages, sample in samples.items()}
        texts = {corpus: self._read_text(corpus) for corpus in self._texts}
        made = {}
        for number, corpus in enumerate(self._teachers, 1):
            if text := texts.get(corpus):
                report, sample = text.report, samples[corpus.languages]
                pairs = self._translate(corpus, text.drain(), text.count, report)
            else:
                report, sample = Report(), None
                pairs = self._translate(corpus, real[corpus.origin], real[corpus.origin].count, report)
            made[corpus] = Spool(corpus.name, self._scratch, pairs, report, sample)
            _write_for_the_user(made[corpus], self._cache / f"pairs-{number}.jsonl")
        return made

    def _read_text(self, corpus: TrainingCorpus) -> Spool:
        path, report = corpus.origin, _LineReport()
        lines = tracked(_read_monolingual(path, self._inputs.encoding), f"Reading {path.name}")
        lines = clean(lines, report, self._exclude)
        side = 1 if corpus.role is Role.BACK_TRANSLATED else 0
        checked = _check_language(lines, side, self._real_pairs[corpus.languages], str(path))
        return Spool(corpus.name, self._scratch, checked, report)

    def _translate(
        self, corpus: TrainingCorpus, lines: Iterable[Pair], count: int, report: Report
    ) -> Iterator[Pair]:
        """Translate the sources of `lines`, and clean the resulting pairs."""
        teacher, is_backward = self._teachers[corpus], corpus.role is Role.BACK_TRANSLATED
        logger.info(
            f"{teacher.folder} translates {counted(count, 'line')} of {corpus.name}. "
            "If you stop it, its work so far is kept."
        )
        pairs = teacher.translate(lines, count, self._teachers_direction(corpus), self._cache, report)
        if is_backward:
            pairs = (Pair(translation, text, line) for text, translation, line in pairs)
        pairs, real = clean(pairs, report, self._exclude), self._real_pairs.get(corpus.languages, [])
        return _check_language(pairs, 0 if is_backward else 1, real, f"What {teacher.folder} writes")

    def _teachers_direction(self, corpus: TrainingCorpus) -> Languages | None:
        languages = corpus.languages or self._inputs.languages
        return languages[::-1] if languages and corpus.role is Role.BACK_TRANSLATED else languages


def _write_for_the_user(pairs: Iterable[Pair], path: Path) -> None:
    with atomic.writing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        rows = ({"source": pair.source, "target": pair.target} for pair in pairs)
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _cached(path: Path) -> list | None:
    """A chunk's stored translations, or None if the file is missing or fails gzip's checksum."""
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error):
        return None


def _flaw(pair: Pair, codes: Sequence[str]) -> str | None:
    if _LOOP.search(pair.target + " ") and not _LOOP.search(pair.source + " "):
        return "its translation repeats itself"
    return next((_FLAWS[code] for code in codes if code in _FLAWS), None)


def _read_monolingual(path: Path, encoding: str | None) -> Iterator[Pair]:
    """Each line that is not blank, on both sides of a pair, so that it can be cleaned like one."""
    file = InputFile.at(path)
    if not is_plain_text(file, encoding):
        raise UserError(f"{path} is a corpus or a table. Give plain text in one language, a sentence a line.")
    lines = (normalize("NFC", line).strip() for line in read_lines(file.unzipped(), encoding))
    return (Pair(text, text, number) for number, text in enumerate(lines, 1) if text)


class _LineReport(Report):
    """Shows a pair from `_read_monolingual` as the one line that it is."""

    def skip(self, reason: str, example: Pair | tuple[str, str] | str) -> None:
        is_line = isinstance(example, Pair) and example.source == example.target
        super().skip(reason, f"line {example[2]}: {excerpt(example[0])}" if is_line else example)  # type: ignore[misc]


def _check_language(
    pairs: Iterator[Pair], side: int, real: list[tuple[str, str]], name: str
) -> Iterator[Pair]:
    """Pass `pairs` on. Warn if `side` (0 for the source) begins with the words of `real`'s other side."""
    first = list(islice(pairs, _CHECKED_LINES))
    some = real[:: len(real) // 2000 + 1]
    own, other = ({w for pair in some for w in _WORD.findall(pair[at].lower())} for at in (side, 1 - side))
    words = [word for pair in first for word in _WORD.findall(pair[:2][side].lower())]
    right, wrong = (sum(word in only for word in words) for only in (own - other, other - own))
    if wrong > 3 * right + 10:
        wanted, found = ("source", "target")[side], ("target", "source")[side]
        message = f"{name} should be in the corpus's {wanted} language, but reads like its {found}s."
        warnings.warn(f"{message} Check the files and the direction.", Adapted, stacklevel=2)
    return chain(first, pairs)
