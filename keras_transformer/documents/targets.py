"""The target language as a document names it, which may say more than the model does: pt-BR, or sr-Latn."""

from contextlib import suppress

from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions, LanguageRequest
from keras_transformer.languages.tags import compatible, normal_tag, primary, usual_script


def is_latin_serbian(tag: str | None) -> bool:
    return normal_tag(tag or "").split("-")[:2] == ["sr", "latn"]


def for_model(wanted: LanguageRequest, directions: Directions) -> LanguageRequest:
    """What to ask the model for. Any Serbian serves for Latin Serbian, since the letters can be changed."""
    if not is_latin_serbian(wanted.target):
        return wanted
    with suppress(UserError):
        directions.choose(wanted)
        return wanted
    return wanted._replace(target="sr")


def target_tag(asked: str | None, own: str) -> str:
    """The model's `own` tag, or the user's if that adds a region or a script. It is spelt as pt-BR is."""
    code, *rest = normal_tag(asked or own).split("-")
    adds = rest not in ([], [usual_script(code)]) and compatible(code, primary(own))
    if not adds:
        code, *rest = normal_tag(own).split("-")
    return "-".join([code, *(part.title() if len(part) == 4 else part.upper() for part in rest)])
