"""The directions of all served translators together, and which model answers for two language codes."""

from collections.abc import Mapping
from typing import NamedTuple

from babel.core import Locale, get_global

from keras_transformer.languages.directions import Directions
from keras_transformer.languages.tags import english_name, normal_tag
from keras_transformer.server.status import ServingError, invalid

_OWN_CODES = {"zt": "zh-hant", "pb": "pt-br"}  # LibreTranslate's
_SAME_LANGUAGE = {"nb": "no", "fil": "tl", "pbt": "ps", "quy": "qu"}  # the last two are NLLB's


class Choice(NamedTuple):
    """A model and one of its directions, in its own spelling."""

    model: str
    source: str
    target: str


class Tag(NamedTuple):
    """A language code taken apart. A script that it leaves out is the usual one."""

    language: str
    script: str
    region: str

    @classmethod
    def of(cls, code: str) -> "Tag":
        language, *rest = _normal(code).split("-")
        script = next((part for part in rest if len(part) == 4), "")
        region = "-".join(part for part in rest if part != script)
        language, likely = _SAME_LANGUAGE.get(language, language), get_global("likely_subtags")
        usual = likely.get(f"{language}_{region.upper()}") or likely.get(language) or "_"
        return cls(language, script or usual.split("_")[1].lower(), region)


class Offer:
    """Languages go by their normal tags. Of two models with the same direction, the first has it."""

    def __init__(self, models: Mapping[str, Directions]) -> None:
        self.models = models
        self._choices: dict[str, dict[str, Choice]] = {}  # by target, then by source
        for name, directions in models.items():
            for source, target in directions.pairs():
                into = self._choices.setdefault(normal_tag(target), {})
                into.setdefault(normal_tag(source), Choice(name, source, target))
        self.sources = {source for sources in self._choices.values() for source in sources}
        self._tags = {code: Tag.of(code) for code in sorted({*self.sources, *self._choices})}

    def languages(self) -> list[dict[str, object]]:
        """As `/languages` lists them. One that is only a target has no targets of its own."""
        targets = {written(target): sources for target, sources in sorted(self._choices.items())}
        return [
            {
                "code": written(code),
                "name": _name(code),
                "targets": [target for target, sources in targets.items() if code in sources],
            }
            for code in self._tags
        ]

    def sources_of(self, target: str) -> list[str]:
        """The languages that are translated into `target`."""
        found = (source for one in self._meant(target) for source in self._choices.get(one, ()))
        return list(dict.fromkeys(found))

    def choose(self, source: str, target: str) -> Choice | None:
        """None if the two are one language, so that there is nothing to do. It is an error if none fits."""
        sources, targets = self._meant(source), self._meant(target)
        if sources and sources[:1] == targets[:1]:
            return self._choices.get(targets[0], {}).get(sources[0])
        # A model may well read another script or region of its language. An answer in one is wrong.
        for one in self._meant(source, loosely=True):
            for other in targets:
                if choice := self._choices.get(other, {}).get(one):
                    return choice
        if set(sources) & set(targets):
            return None
        raise self.refusal(f"No model translates from {source} to {target}.")

    def refusal(self, reason: str) -> ServingError:
        """`reason`, and what there is instead."""
        if offered := dict.fromkeys(str(one) for one in self.models.values() if one.languages or one.groups):
            return invalid(f"{reason} On offer: {'; '.join(offered)}.")
        if self.models:
            return invalid(
                f"{reason} Nothing is on offer, since no languages are recorded for "
                f"{', '.join(map(repr, self.models))}. Train or import with --languages, and export again."
            )
        return invalid(f"{reason} Nothing is on offer, since no translator is loaded.")

    def _meant(self, code: str, loosely: bool = False) -> list[str]:
        """The languages on offer that `code` can stand for, the closest first."""
        asked = Tag.of(code)
        distances = {
            name: (tag.script != asked.script, tag.region != asked.region, name != _normal(code))
            for name, tag in self._tags.items()
            if tag.language == asked.language
            and (loosely or tag.script == asked.script)
            and (loosely or tag.region == asked.region or not (tag.region and asked.region))
        }
        return sorted(distances, key=distances.__getitem__)


def written(code: str) -> str:
    """In the usual capitals, as in pt-BR and zh-Hant. Tools compare codes letter by letter."""
    language, *rest = _normal(code).split("-")
    return "-".join([language, *(part.title() if len(part) == 4 else part.upper() for part in rest)])


def _name(code: str) -> str:
    """Such as Portuguese (Brazil), or Chinese (Traditional)."""
    (language, *rest), english = written(code).split("-"), Locale("en")
    parts = ", ".join(english.scripts.get(part) or english.territories.get(part, part) for part in rest)
    name = english_name(language)
    return f"{name} ({parts})" if parts else name


def _normal(code: str) -> str:
    tag = normal_tag(code)
    return _OWN_CODES.get(tag, tag)
