"""TBX, in which terminology tools exchange their terms: version 2 (`martif`) and version 3 (`tbx`)."""

from collections.abc import Iterator

from keras_transformer.data.readers.translation_memory import UnitReader, Variants
from keras_transformer.data.readers.xml_units import read_units
from keras_transformer.files.xml_files import XML_LANG, Element
from keras_transformer.languages.tags import matching

_STATUS_TYPES = ("administrativeStatus", "normativeAuthorization", "usageStatus", "status")
_PREFERRED = ("preferred", "standardized", "legal", "regulated")
_FORBIDDEN = ("deprecated", "superseded", "notrecommended", "obsolete", "forbidden", "rejected")


class Tbx(UnitReader):
    """A concept has terms in any number of languages. Each source term gets the preferred target term."""

    kind = "TBX"

    def units(self) -> Iterator[Variants]:
        for concept in read_units(self._file, self._encoding, ("termEntry", "conceptEntry")):
            terms: dict[str, list[tuple[int, str]]] = {}
            for language in concept.iter("langSet", "langSec"):
                own = terms.setdefault(language.get(XML_LANG) or language.get("lang", ""), [])
                own += [
                    (_rank(term), " ".join("".join(term.itertext()).split()))
                    for term in language.iter("term")
                ]
            tags, declared = tuple(terms), concept.getroottree().getroot().get(XML_LANG)
            best = [min(own, key=lambda term: term[0], default=(2, "")) for own in terms.values()]
            texts = [text if rank < 2 else "" for rank, text in best]
            sources = matching(tags, *self.languages) if self.languages else []
            if not sources:
                yield Variants(tags, tuple(texts), concept.sourceline, declared)
                continue
            # A writer may use a synonym, even a forbidden one, and it still needs the right translation.
            for _, synonym in terms[tags[sources[0]]]:
                texts[sources[0]] = synonym
                yield Variants(tags, tuple(texts), concept.sourceline, declared)


def _rank(term: Element) -> int:
    """0 for a preferred term, 2 for one that must not be used, and otherwise 1."""
    notes = (note for note in term.getparent() if note.get("type", note.tag) in _STATUS_TYPES)
    status = "".join("".join(note.text or "" for note in notes).lower().split())
    return 2 if status.startswith(_FORBIDDEN) else 0 if status.startswith(_PREFERRED) else 1
