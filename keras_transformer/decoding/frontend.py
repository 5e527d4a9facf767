"""`translate`, `search`, `sample` and `score` on top of the serving signatures, wherever those run."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_transformer.checks import as_texts
from keras_transformer.decoding.results import Hypothesis, PairScore, Translation, Word
from keras_transformer.decoding.settings import INPUTS, SIGNATURES, UNSET, check_option, checked_options
from keras_transformer.errors import UserError

Arrays = dict[str, np.ndarray]


class Frontend(ABC):
    """What `Translator`, `Client` and a loaded export have in common."""

    _rows_per_call = 256

    @abstractmethod
    def _run(self, signature: str, inputs: Arrays) -> Arrays:
        """Run one signature. Strings go in and come out as object arrays of bytes."""

    def _run_search(self, inputs: Arrays, n_best: int, align: bool) -> Arrays:
        """The signature gives all alternatives and the alignments. A subclass may do only what is asked."""
        return self._run("beam_search", inputs)

    def translate(self, texts: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each text, with the options of `search`."""
        return [translation.text for translation in self.search(texts, **options)]

    def search(
        self,
        texts: Iterable[str],
        *,
        n_best: int = 1,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        max_length: int | None = None,
        no_repeat_ngram: int | None = None,
        split: bool = True,
        target_prefix: str | Sequence[str] | None = None,
        glossary: Mapping[str, str] | None = None,
        align: bool = False,
    ) -> list[Translation]:
        """Translations with scores. An option left out takes the value stored with the model.

        Args:
            n_best: how many alternatives to give. A search finds no more than its beam is wide.
            no_repeat_ngram: forbids any run of so many pieces to occur twice in a sentence.
            split: whether to translate sentence by sentence, if the model's own setting allows it.
            target_prefix: how the translations begin; one for all texts, or one each.
            glossary: source terms, and the translations that must then appear.
            align: whether to fill `words`, with confidences and alignments.
        """
        check_option("n_best", n_best)
        rows = encode_texts(texts)
        numbers = {"beam_size": beam_size, "length_penalty": length_penalty, "max_length": max_length}
        given = checked_options(**numbers, no_repeat_ngram=no_repeat_ngram)
        if beam_size is not None and n_best > beam_size:
            raise UserError(f"n_best is {n_best}, more than the beam size {beam_size}. Widen the beam.")
        if not (isinstance(split, bool | np.bool_) and isinstance(align, bool | np.bool_)):
            raise UserError(f"split is {split!r} and align is {align!r}; each must be True or False.")
        if target_prefix:
            one_each = [target_prefix] * len(rows) if isinstance(target_prefix, str) else target_prefix
            given["target_prefix"] = _beside(rows, one_each, "target prefixes")
        if glossary:
            given["glossary"] = _glossaries(rows, glossary)
        if not given and n_best == 1 and split and not align:
            return [
                Translation(best.text, best.score, truncated, (best,))
                for best, truncated in self._best_only("serving_default", rows, {})
            ]
        calls = self._calls("beam_search", rows, {**given, "split": bool(split)})
        outputs = (self._run_search(inputs, n_best, align) for inputs in calls)
        return [_translation(out, row, n_best, align) for out in outputs for row in range(len(out["count"]))]

    def sample(
        self,
        texts: Iterable[str],
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> list[Translation]:
        """A random translation of each text, which depends only on that text and these options."""
        given = checked_options(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        found = self._best_only("sample", encode_texts(texts), given)
        return [Translation(best.text, best.score, truncated, (best,)) for best, truncated in found]

    def score(self, texts: Iterable[str], targets: Iterable[str]) -> list[PairScore]:
        """How likely the model finds each target as the translation of its text."""
        rows, found = encode_texts(texts), list[PairScore]()
        for inputs in self._calls("score", rows, {"target": _beside(rows, targets, "targets")}):
            out = self._run("score", inputs)
            found += map(
                PairScore, *(out[name].tolist() for name in ("log_probability", "length", "truncated"))
            )
        return found

    def _calls(self, signature: str, texts: np.ndarray, given: dict[str, Any]) -> Iterator[Arrays]:
        """All of a signature's inputs, a few rows at a time."""
        columns = {}
        for name in SIGNATURES[signature]:
            value = {"text": texts, **given}.get(name, UNSET[INPUTS[name]])
            dtype = object if INPUTS[name] == "string" else INPUTS[name]
            columns[name] = np.full(len(texts), np.array(value, dtype), dtype)
        for start in range(0, len(texts), self._rows_per_call):
            yield {name: column[start : start + self._rows_per_call] for name, column in columns.items()}

    def _best_only(self, signature: str, texts: np.ndarray, given: dict) -> Iterator[tuple[Hypothesis, bool]]:
        for inputs in self._calls(signature, texts, given):
            out = self._run(signature, inputs)
            for text, score, truncated in zip(
                out["translation"], out["score"], out["truncated"], strict=True
            ):
                yield Hypothesis(text.decode(), float(score)), bool(truncated)


def encode_texts(texts: Iterable[str], what: str = "texts") -> np.ndarray:
    """A string tensor's worth of UTF-8."""
    return np.array([text.encode(errors="replace") for text in as_texts(texts, what)], dtype=object)


def _beside(rows: np.ndarray, texts: Iterable[str], what: str) -> np.ndarray:
    others = encode_texts(texts, what)
    if len(others) != len(rows):
        raise UserError(f"There are {len(rows)} texts and {len(others)} {what}; give one of each.")
    return others


def _glossaries(rows: np.ndarray, glossary: Mapping[str, str]) -> np.ndarray:
    """For each row, only the entries that could match, so that a large glossary makes small requests."""
    if not isinstance(glossary, Mapping):
        raise UserError("glossary takes a dict from source terms to their translations: {'dog': 'Hund'}.")
    entries = []
    for pair in glossary.items():
        if not all(isinstance(term, str) and term.strip() for term in pair):
            raise UserError(f"The glossary entry {pair!r} needs text on both sides.")
        source, target = (" ".join(term.split()) for term in pair)
        entries.append((_folded(source), f"{source}\t{target}\n"))
    texts = (_folded(row.decode()) for row in rows)
    return encode_texts("".join(line for term, line in entries if term in text) for text in texts)


def _folded(text: str) -> str:
    return re.sub(r"\s", "", unicodedata.normalize("NFC", text).casefold().replace("’", "'"))


def _translation(out: Arrays, row: int, n_best: int, align: bool) -> Translation:
    texts, scores = out["translations"][row], out["scores"][row].tolist()
    ranked = tuple(Hypothesis(texts[k].decode(), scores[k]) for k in range(min(out["count"][row], n_best)))
    described = (
        zip(out["alignments"][row].tolist(), out["confidences"][row].tolist(), strict=True) if align else ()
    )
    words = tuple(Word(*[*spans, confidence]) for spans, confidence in described if confidence >= 0)
    return Translation(ranked[0].text, ranked[0].score, bool(out["truncated"][row]), ranked, words)
