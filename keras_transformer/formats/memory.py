"""Pairs that do not come from the user's files."""

from collections.abc import Callable, Iterable, Iterator

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Languages, Row
from keras_transformer.formats.report import Report


class GivenPairs:
    def __init__(
        self, kind: str, pairs: Callable[[], Iterable[tuple[str, str]]], languages: Languages | None
    ) -> None:
        self.kind = kind
        self.languages = languages
        self._pairs = pairs

    def rows(self, report: Report) -> Iterator[Row]:
        for number, pair in enumerate(self._pairs(), 1):
            match pair:
                case (str(source), str(target)):
                    yield source, target, number
                case _:
                    raise UserError(
                        f"Pair {number} is {pair!r:.80}. Each must be two strings: (source, target)."
                    )
