"""A document's direction, from what it states and what the user asks."""

from collections.abc import Callable
from contextlib import suppress

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.segments import Document
from keras_transformer.errors import UserError, either
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest
from keras_transformer.languages.tags import compatible

Warn = Callable[[str], None]

_BILINGUAL = ("PO", "XLIFF")  # their languages stay in the output, so no flag may contradict them
_DOUBTFUL = ("DOCX", "JSON")  # Word marks text with the keyboard's language, and `locale` may be a message


def open_document(
    saved: DocumentFile, directions: Directions, asked: LanguageRequest, warn: Warn
) -> tuple[Direction, Document]:
    """Choose its direction, and parse it for that. A model with one direction has nothing to choose."""
    if not directions.groups:
        direction = directions.choose(asked)
        return direction, saved.open(direction.languages)
    stated = LanguageRequest(*saved.stated())
    if saved.kind in _BILINGUAL:
        direction = _for_bilingual(saved, directions, asked, stated)
    else:
        direction = _for_monolingual(saved, directions, asked, stated.source, warn)
    if not direction.languages:
        return direction, saved.open()
    # The document keeps its own spelling: zh_TW, where the model says zh-hant.
    source, target = direction.languages[0], stated.target or direction.languages[1]
    document = saved.open((source, target))
    if declare := getattr(document, "declare", None):
        declare(target)
    return direction, document


def _for_bilingual(
    saved: DocumentFile, directions: Directions, asked: LanguageRequest, stated: LanguageRequest
) -> Direction:
    wanted = stated.over(asked)
    direction = None
    if saved.kind == "PO" and wanted.target and not wanted.source:
        direction = _offered(directions, LanguageRequest("en", wanted.target))  # as gettext assumes
    direction = direction or _chosen(saved, directions, wanted, stated)
    for side, own, given in zip(LanguageRequest._fields, stated, asked, strict=True):
        if own and given and not _is_side(directions, direction, side, given):
            raise UserError(
                f"{saved.name} states {own:.40} as its {side} language, but {_option(side)} is {given:.40}. "
                "Drop that, or correct the file."
            )
    return direction


def _for_monolingual(
    saved: DocumentFile, directions: Directions, asked: LanguageRequest, stated: str | None, warn: Warn
) -> Direction:
    """The user may overrule such a document, since templates leave their own language in many."""
    if stated and not asked.source:
        if found := _offered(directions, LanguageRequest(stated, asked.target)):
            return found
        if saved.kind not in _DOUBTFUL:
            is_source = any(directions.find(LanguageRequest(stated, target)) for target in directions.targets)
            remedy = f" If it is in another language, give that as {_option('source')}."
            remedy = "" if is_source and not asked.target else remedy
            return _chosen(
                saved, directions, LanguageRequest(stated, asked.target), LanguageRequest(stated), remedy
            )
    direction = _chosen(saved, directions, asked, LanguageRequest())
    if stated and direction.source and not _is_side(directions, direction, "source", stated):
        warn(f"{saved.name} states {stated:.40} as its language, but is translated from {direction.source}.")
    return direction


def _chosen(
    saved: DocumentFile,
    directions: Directions,
    wanted: LanguageRequest,
    stated: LanguageRequest,
    remedy: str = "",
) -> Direction:
    try:
        return directions.choose(wanted)
    except UserError as error:
        sides = [f"{own:.40} as its {side} language" for side, own in stated._asdict().items() if own]
        states = f" states {' and '.join(sides)}." if sides else ":"
        raise UserError(f"{saved.name}{states} {error}{remedy}") from None


def _offered(directions: Directions, asked: LanguageRequest) -> Direction | None:
    with suppress(UserError):
        return directions.choose(asked)
    return None


def _is_side(directions: Directions, direction: Direction, side: str, name: str) -> bool:
    """Whether `name` is a way to write that side's language."""
    own = LanguageRequest(*direction.languages or ())
    found = _offered(directions, own._replace(**{side: name}))
    return found == direction if found else compatible(name, getattr(own, side))


def _option(side: str) -> str:
    return either(f"{side}_language", "--from" if side == "source" else "--to")
