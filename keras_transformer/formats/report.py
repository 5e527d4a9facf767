"""What reading and cleaning a corpus left out, and why."""

from collections import Counter
from typing import NamedTuple

_EXAMPLE_WIDTH = 60


class Pair(NamedTuple):
    source: str
    target: str
    line: int


class Report:
    """Notes, and for each reason to skip a pair its count and first example."""

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._notes: list[str] = []

    def skip(self, reason: str, example: Pair | tuple[str, str] | str) -> None:
        if reason not in self._examples:
            self._examples[reason] = _describe(example)
        self.skipped[reason] += 1

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def lines(self) -> list[str]:
        return self._notes + [
            f"Skipped {count:,}: {reason}. For example, {self._examples[reason]}"
            for reason, count in self.skipped.items()
        ]


def _describe(example: Pair | tuple[str, str] | str) -> str:
    if isinstance(example, str):
        return example
    sides = f"{excerpt(example[0])} -> {excerpt(example[1])}"
    return f"line {example.line}: {sides}" if isinstance(example, Pair) else sides


def excerpt(text: str) -> str:
    """The start of `text`, quoted, with control characters escaped."""
    return repr(text if len(text) <= _EXAMPLE_WIDTH else text[:_EXAMPLE_WIDTH] + "...")
