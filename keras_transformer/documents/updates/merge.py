"""What the merges of all formats have in common."""

from typing import Any, NamedTuple

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.report import Text
from keras_transformer.documents.segments import Segment
from keras_transformer.files.reading import line_end

Key = tuple[str | int, ...]


class Merged(NamedTuple):
    """An output that is up to date."""

    data: bytes
    state: Any  # what the next merge must know of it, as JSON
    kept: list[Text]  # what people wrote in it, and whatever else they should review
    needs_backup: bool = False  # whether the present output may hold edits that `data` lacks


class Merge:
    """One update of one output. A format's constructor takes the source, the present output and its state.

    The output is None on a first run. The state is None if we have no record of the output.
    """

    has_keys = False  # Only such a format can be merged into an output that we have no record of.
    file: DocumentFile  # what is to be translated

    def line(self, line: int) -> int:
        """The source's line for one of `file`."""
        return line

    def is_wanted(self, segment: Segment) -> bool:
        """Whether the merge needs a translation of this segment of `file`."""
        return True

    def finish(self, fresh: bytes) -> Merged:
        """Merge `fresh`, which is the translation of `file`."""
        raise NotImplementedError

    def is_replaced(self, segment: Segment) -> bool:
        """After `finish`, whether the output has a person's text, or none, in place of the translation."""
        return False


def text_of(kind: str, data: bytes, name: object) -> str:
    """A document's text, with its line ends as \\n."""
    return str(DocumentFile.read(kind, [data], name).content)


def saved_like(model: bytes, text: str) -> bytes:
    """`text` in UTF-8, with the byte-order mark and the line ends of `model`."""
    mark = "\ufeff" if model.startswith("\ufeff".encode()) else ""
    return (mark + text.replace("\n", line_end(model.decode(errors="replace")))).encode(errors="replace")
