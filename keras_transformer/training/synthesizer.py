"""Training pairs that another model makes: a teacher's translations, and back-translations."""

import gzip
import hashlib
import json
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from unicodedata import normalize

import regex

from keras_transformer import artifacts, atomic
from keras_transformer.data.corpus import find_direction
from keras_transformer.data.encoded import chunks
from keras_transformer.data.readers.corpora import is_plain_text
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.errors import Adapted, UserError, argument, excerpt
from keras_transformer.evaluation.opening import open_model
from keras_transformer.evaluation.scores import asking_for
from keras_transformer.files.reading import InputFile, read_lines
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.languages.directions import Directions, LanguageRequest
from keras_transformer.languages.tags import Languages, compatible
from keras_transformer.models.stored import STOCK_ATTENTION
from keras_transformer.progress import Progress, clock, counted, logger

# A silent piece before each back-translated source, so that the model can tell those from real ones
# (Caswell et al. 2019). Runs find it by this name.
BACK_TRANSLATED = "<back-translated>"

_AT_ONCE = 500  # lines in a file of the cache, and so the most that an interruption loses
_FLAWS = {
    "cut": "its translation is cut short",
    "characters": "its translation lacks some characters",
    "number": "its translation lacks a number",
    "untranslated": "it came back untranslated",
}
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\w+")
_LOOP = regex.compile(r"(?<!\S)((?:\S+ ){1,6}?)\1\1")  # the same words three times in a row


class Synthesizer:
    """A model folder whose translations are trained on."""

    def __init__(self, folder: Path, quantization: str = "int8") -> None:
        manifest = artifacts.read_manifest(folder)
        self.folder, self.directions = folder, Directions.from_record(manifest)
        # Only TensorFlow runs a user's own attention, and it has no int8.
        self.quantization = quantization if manifest["attention"] == STOCK_ATTENTION else "float32"
        hashes = [file["sha256"] for file in manifest["files"].values()]
        self.fingerprint = {"name": str(folder), "read_as": self.quantization, "sha256": hashes}
        self._settings = [hashes, self.quantization, manifest["search"], self.directions.as_record()]

    def open(self) -> BaseTranslator:
        return open_model(str(self.folder), quantization=self.quantization)

    def asking(self, languages: Languages | None) -> dict[str, Any]:
        """The options of `search` for that direction. It is an error if the model lacks it."""
        own = self.directions
        if not languages:
            if own.groups and not own.languages:
                option = argument("languages", "SRC", "TGT")
                raise UserError(f"{self.folder} translates {own}. Say which the corpus is, with {option}.")
            return {}
        if own.groups:
            with suppress(UserError):
                return asking_for(
                    (find_direction(languages, own) or own.choose(LanguageRequest(*languages))).languages
                )
        elif not own.languages or all(map(compatible, own.languages, languages)):
            return {}
        raise UserError(
            f"{self.folder} must translate {' to '.join(languages)} here, and it has: {own}. "
            "Give another model, or check which directions you train."
        )

    def translated(
        self, lines: Iterable[Pair], total: int, languages: Languages | None, cache_in: Path, report: Report
    ) -> Iterator[Pair]:
        """Each source with the model's translation, unless that is poor. No chunk is translated twice."""
        options, model = self.asking(languages), cache(self.open)
        done, timed, seconds = 0, 0, 0.0
        with Progress(f"Translating with {self.folder}", total) as shown:
            for chunk in chunks(lines, _AT_ONCE):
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


def _cached(path: Path) -> list | None:
    """None if the file is missing, or fails gzip's checksum."""
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error):
        return None


def _flaw(pair: Pair, codes: Sequence[str]) -> str | None:
    if _LOOP.search(pair.target + " ") and not _LOOP.search(pair.source + " "):
        return "its translation repeats itself"
    return next((_FLAWS[code] for code in codes if code in _FLAWS), None)


def read_monolingual(path: Path, encoding: str | None) -> Iterator[Pair]:
    """Each line that is not blank, on both sides of a pair, so that it can be cleaned like one."""
    file = InputFile.at(path)
    if not is_plain_text(file, encoding):
        raise UserError(f"{path} is a corpus or a table. Give plain text in one language, a sentence a line.")
    lines = (normalize("NFC", line).strip() for line in read_lines(file.unzipped(), encoding))
    return (Pair(text, text, number) for number, text in enumerate(lines, 1) if text)


class LineReport(Report):
    """Shows a pair from `read_monolingual` as the one line that it is."""

    def skip(self, reason: str, example: Pair | tuple[str, str] | str) -> None:
        is_line = isinstance(example, Pair) and example.source == example.target
        super().skip(reason, f"line {example[2]}: {excerpt(example[0])}" if is_line else example)  # type: ignore[misc]


def warn_of_other_side(texts: Sequence[str], side: int, real: Sequence[tuple[str, str]], name: str) -> None:
    """`texts` should be in the language of that side of the `real` pairs. Their words tell."""
    some = real[:: len(real) // 2000 + 1]
    own, other = ({w for pair in some for w in _WORD.findall(pair[at].lower())} for at in (side, 1 - side))
    words = [word for text in texts for word in _WORD.findall(text.lower())]
    right, wrong = (sum(word in only for word in words) for only in (own - other, other - own))
    if wrong > 3 * right + 10:
        wanted, found = ("source", "target")[side], ("target", "source")[side]
        message = f"{name} should be in the corpus's {wanted} language, but reads like its {found}s."
        warnings.warn(f"{message} Check the files and the direction.", Adapted, stacklevel=2)
