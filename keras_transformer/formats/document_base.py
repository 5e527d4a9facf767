"""What every document format provides."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Segment(NamedTuple):
    """Texts that are translated together or not at all, such as a message's singular and plural."""

    line: int
    texts: tuple[str, ...]


class Format(Protocol):
    segments: list[Segment]

    def fits(self, index: int, translations: Sequence[str]) -> bool:
        """Whether the format can hold these translations of segment `index`."""

    def render(self, translations: Sequence[Sequence[str] | None]) -> list[str]:
        """The document's lines, given each segment's translations or None to leave it as it is."""
