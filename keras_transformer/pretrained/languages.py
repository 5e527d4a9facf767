"""Our names for a published model's languages, and its default direction."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions, Group, LanguageRequest, TaskPrompt
from keras_transformer.languages.tags import Languages, normal_tag, primary

UNKNOWN_SOURCE = "mul"  # ISO 639's code for several languages


def language_names(codes: Iterable[str]) -> dict[str, str]:
    """The shortest tag for each of a model's codes by which the code itself is still understood.

    deu_Latn and de_DE are de. zho_Hans is zh, and zho_Hant is zh-hant.
    """
    codes, related = list(codes), defaultdict(list)
    for code in codes:
        related[primary(code)].append(code)
    names: dict[str, str] = {}
    for language, own in related.items():
        normal = {code: normal_tag(code) for code in own}
        usual = [code for code in own if normal[code] == language]
        usual = usual or [code for code in own if _understood({code: language})]
        short = normal | (dict.fromkeys(usual, language) if len(usual) == 1 else {})
        as_written = {code: code.lower().replace("_", "-") for code in own}
        names |= next((one for one in (short, normal) if _understood(one)), as_written)
    return {code: names[code] for code in codes}


def _understood(names: dict[str, str]) -> bool:
    """Whether each code, in a tag, asks for its own name and no other's."""
    offered = Directions(groups=(Group({"und": TaskPrompt()}, dict.fromkeys(names.values(), TaskPrompt())),))
    found = (offered.find(LanguageRequest("und", code)) for code in names)
    distinct = len(set(names.values())) == len(names)
    return distinct and [one and one.target for one in found] == list(names.values())


def usual_direction(group: Group, declared: LanguageRequest) -> Languages:
    """The languages that the checkpoint declares, or else English to German, or else the first there are."""
    offered = Directions(groups=(group,))
    sources = [declared.source, "en", *group.sources]
    targets = [declared.target, "de", "en", *group.targets]
    # A checkpoint that is made for one target must keep it, even if that is also its usual source.
    for target, source in product(filter(None, targets), filter(None, sources)):
        if (found := offered.find(LanguageRequest(source, target))) and found.languages:
            return found.languages
    raise UserError("This model has no two languages to translate between.")


def describe(directions: Directions) -> str:
    """In one line, however many there are."""
    sides = [
        f"{len(names)} languages" if len(names) > 12 else ", ".join(names)
        for names in (directions.sources, directions.targets)
    ]
    if not directions.groups:
        return str(directions)
    same = set(directions.sources) == set(directions.targets)
    return f"between any two of {sides[0]}" if same else " to ".join(sides)
