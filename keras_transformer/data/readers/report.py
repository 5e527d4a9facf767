"""The interface of a corpus reader: its options, its pairs, and its report of what it skipped."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from keras_transformer.errors import UserError, excerpt
from keras_transformer.languages.tags import Languages
from keras_transformer.progress import counted

RawPair = tuple[str, str, int]  # source and target exactly as the file has them, and their line

# What a file's pairs are: a program's messages with their markup, the prose of documents as a model gets it,
# or text of which nothing is known.
Holds = Literal["messages", "pages", "text"]


class NoPairs(UserError):
    """A file may have both of two languages, but has no translation from the one into the other."""


class Pair(NamedTuple):
    """A text, its translation, and the line of the file that they are from."""

    source: str
    target: str
    line: int


class PluralPair(Pair):
    """One form of a message with a plural. It unpacks and compares like any other pair."""

    sources: tuple[str, ...] = ()  # the singular and the plural
    numbers: tuple[str, ...] = ()  # those that take this form

    @classmethod
    def of(cls, pair: RawPair, sources: tuple[str, ...], numbers: tuple[str, ...]) -> "PluralPair":
        form = cls(*pair)
        form.sources, form.numbers = sources, numbers
        return form


class Approved(NamedTuple):
    """A pair as a translation memory takes it. Its inline codes are numbered tags: <1>words</1>, <2/>."""

    source: str
    target: str
    context: str = ""  # what tells it from others with the same source, as gettext's msgctxt does
    date: int = 0  # when it was last changed, in seconds since 1970, if the file says


@dataclass(frozen=True)
class ReadOptions:
    """What the user said about a corpus. None leaves the choice to the file."""

    languages: Languages | None = None
    encoding: str | None = None
    columns: tuple[str, str] | None = None


class Reader(Protocol):
    """One corpus in one format. Its constructor reads the start of the file, to refuse mistakes at once."""

    kind: str  # runs store it as part of `ParallelCorpus.identity`, so it must not change
    languages: Languages | None

    def rows(self, report: "Report") -> Iterator[RawPair]:
        """Read the file afresh, and count what is skipped in `report`."""


@runtime_checkable
class ReviewedReader(Protocol):
    """A reader of a format that knows more of a pair than its texts."""

    def approved(self, report: "Report") -> Iterator[Approved]:
        """Like `rows`, but without what still awaits review."""


def holds(reader: Reader) -> Holds:
    return getattr(reader, "holds", "text")


def row_languages(reader: Reader) -> Languages | None:
    """The languages that a table's rows name."""
    return getattr(getattr(reader, "by_row", None), "stated", None)


def approved_pairs(reader: Reader, report: "Report") -> Iterator[Approved]:
    """The pairs that a translation memory takes, exactly as the file has them."""
    if isinstance(reader, ReviewedReader):
        return reader.approved(report)
    return (Approved(source, target) for source, target, _ in reader.rows(report))


class Report:
    """Notes for the user, and how many pairs were skipped for each reason, with the first as an example."""

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()
        self.file = ""  # which of several files is being read
        self.has_markup = False  # whether some pairs were read as a document's messages or pages
        self._examples: dict[str, str] = {}
        self._notes: list[str] = []
        self._tallies: Counter[str] = Counter()

    def skip(self, reason: str, example: Pair | tuple[str, str] | str) -> None:
        if reason not in self._examples:
            self._examples[reason] = (f"{self.file}, " if self.file else "") + _describe(example)
        self.skipped[reason] += 1

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def tally(self, note: str) -> None:
        """Count a pair towards a note, in which {} stands for how many there were."""
        self._tallies[note] += 1

    def lines(self) -> list[str]:
        tallies = [note.format(counted(count, "pair")) for note, count in self._tallies.items()]
        return (
            self._notes
            + tallies
            + [
                f"Skipped {count:,}: {reason}. For example, {self._examples[reason]}"
                for reason, count in self.skipped.items()
            ]
        )


def _describe(example: Pair | tuple[str, str] | str) -> str:
    if isinstance(example, str):
        return example
    sides = f"{excerpt(example[0])} -> {excerpt(example[1])}"
    return f"line {example.line}: {sides}" if isinstance(example, Pair) else sides
