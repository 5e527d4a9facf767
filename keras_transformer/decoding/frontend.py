"""`translate` and `search` on top of the serving signatures, wherever those run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np

from keras_transformer.decoding.results import Hypothesis, PairScore, Translation
from keras_transformer.decoding.settings import check_option
from keras_transformer.errors import UserError

Arrays = dict[str, np.ndarray]


class Frontend(ABC):
    """What `Translator`, `Client` and a loaded export have in common."""

    _rows_per_call = 256

    @abstractmethod
    def _run(self, signature: str, inputs: Arrays) -> Arrays:
        """Run one signature. Strings go in and come out as object arrays of bytes."""

    def translate(
        self,
        texts: Iterable[str],
        *,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        max_length: int | None = None,
    ) -> list[str]:
        """The best translation of each text. An option left out takes the value stored with the model."""
        found = self.search(texts, beam_size=beam_size, length_penalty=length_penalty, max_length=max_length)
        return [translation.text for translation in found]

    def search(
        self,
        texts: Iterable[str],
        *,
        n_best: int = 1,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        max_length: int | None = None,
    ) -> list[Translation]:
        """Like `translate`, with scores, the `truncated` flag and up to `n_best` alternatives.

        A search finds no more alternatives than its beam is wide.
        """
        options = {"beam_size": beam_size, "length_penalty": length_penalty, "max_length": max_length}
        given = {name: value for name, value in options.items() if value is not None}
        for name, value in {**given, "n_best": n_best}.items():
            check_option(name, value)
        if beam_size is not None and n_best > beam_size:
            raise UserError(f"n_best is {n_best}, more than the beam size {beam_size}. Widen the beam.")
        found: list[Translation] = []
        for chunk in self._chunks(encode_texts(texts)):
            if given or n_best > 1:
                found += self._beam_search(chunk, given, n_best)
            else:
                found += self._serving_default(chunk)
        return found

    def score(self, texts: Iterable[str], targets: Iterable[str]) -> list[PairScore]:
        """How likely the model finds each target as the translation of its text."""
        sources, wanted = encode_texts(texts), encode_texts(targets)
        if len(sources) != len(wanted):
            raise UserError(f"There are {len(sources)} texts and {len(wanted)} targets; give one of each.")
        found: list[PairScore] = []
        for text, target in zip(self._chunks(sources), self._chunks(wanted), strict=True):
            out = self._run("score", {"text": text, "target": target})
            found += map(
                PairScore, *(out[name].tolist() for name in ("log_probability", "length", "truncated"))
            )
        return found

    def _chunks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(rows), self._rows_per_call):
            yield rows[start : start + self._rows_per_call]

    def _serving_default(self, texts: np.ndarray) -> Iterator[Translation]:
        out = self._run("serving_default", {"text": texts})
        for text, score, truncated in zip(out["translation"], out["score"], out["truncated"], strict=True):
            best = Hypothesis(text.decode(), float(score))
            yield Translation(best.text, best.score, bool(truncated), (best,))

    def _beam_search(self, texts: np.ndarray, given: dict[str, float], n_best: int) -> Iterator[Translation]:
        inputs = {"text": texts}
        for name, dtype in (("beam_size", "int32"), ("max_length", "int32"), ("length_penalty", "float32")):
            inputs[name] = np.full(len(texts), given.get(name, -1), dtype)
        out = self._run("beam_search", inputs)
        for row, count in enumerate(np.minimum(out["count"], n_best)):
            ranked = tuple(
                Hypothesis(out["translations"][row, k].decode(), float(out["scores"][row, k]))
                for k in range(count)
            )
            yield Translation(ranked[0].text, ranked[0].score, bool(out["truncated"][row]), ranked)


def encode_texts(texts: Iterable[str]) -> np.ndarray:
    """A string tensor's worth of UTF-8."""
    if isinstance(texts, str | bytes):
        raise UserError("Pass a list of texts, not one string: ['A dog runs.'].")
    rows = list(texts)
    for index, text in enumerate(rows):
        if not isinstance(text, str):
            raise UserError(f"Text {index} is {type(text).__name__}, not str.")
    return np.array([text.encode(errors="replace") for text in rows], dtype=object)
