"""A run's validation sets: those that the user gave, and what is held out of the corpora."""

import heapq
import itertools
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping

from keras_transformer.data.mistakes import reads_reversed
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.languages.tags import Languages, describe_direction
from keras_transformer.progress import logger

Pairs = list[tuple[str, str]]

_MAX_HELD_OUT = 10_000  # the pairs of each set that are kept for scoring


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
            title = unique_name(name + describe_direction(direction), self.pairs)
            self.pairs[title] = own
            if direction:
                self.languages[title] = direction

    def all_pairs(self) -> Pairs:
        return list(itertools.chain(*self.pairs.values()))

    def turn_like(self, samples: Mapping[Languages | None, Pairs]) -> None:
        """Turn round each set whose sides are the reverse of the training pairs in its direction."""
        known = dict(samples)
        for two, own in samples.items():
            if two and self._both_ways:
                known.setdefault(two[::-1], [pair[::-1] for pair in own])
        for name, pairs in self.pairs.items():
            if reads_reversed(pairs, known.get(self.languages.get(name), [])):
                self.pairs[name] = [pair[::-1] for pair in pairs]
                logger.warning(f"The sides of the validation set {name} are swapped, so it is turned round.")


class HeldOut:
    """Pairs that are kept from training. A hash of the source orders them, so the first few are typical."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, str, str]] = []

    @property
    def pairs(self) -> Pairs:
        return [entry[1:] for entry in sorted(self._heap, reverse=True)]

    def take(self, pairs: Iterable[Pair], share: float, report: Report) -> Iterator[Pair]:
        """Keep that share of `pairs`, and yield the rest. A pair stays held out as the corpus grows."""
        threshold = share * 2**32
        for pair in pairs:
            # Similar sentences have related CRC-32s. Multiplying by a large odd number scatters them.
            rank = zlib.crc32(pair.source.encode(errors="replace")) * 0x9E3779B1 % 2**32
            if rank >= threshold:
                yield pair
                continue
            report.skip("held out for validation", pair)
            keep = heapq.heappush if len(self._heap) < _MAX_HELD_OUT else heapq.heappushpop
            keep(self._heap, (-rank, pair.source, pair.target))

    def take_all(self, pairs: Iterable[Pair]) -> None:
        list(self.take(pairs, 1.0, Report()))


def unique_name(name: str, taken: Container[str]) -> str:
    candidates = (name if number == 1 else f"{name} #{number}" for number in itertools.count(1))
    return next(candidate for candidate in candidates if candidate not in taken)
