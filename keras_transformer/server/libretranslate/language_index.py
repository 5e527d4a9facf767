"""The directions of all served translators together, and which model answers for two language codes."""

from collections.abc import Mapping
from typing import NamedTuple

from babel.core import Locale
from langcodes import Language, LanguageTagError

from keras_transformer.languages.directions import Directions
from keras_transformer.languages.tags import english_name, normal_tag, usual_tag
from keras_transformer.server.core.status import ServingError, invalid

_LIBRETRANSLATE_CODES = {"zt": "zh-hant", "pb": "pt-br"}


class ModelDirection(NamedTuple):
    """A model and one of its directions, in its own spelling."""

    model: str
    source: str
    target: str


class Tag(NamedTuple):
    """The parts of a language code. If the code has no script, `script` is the likely one."""

    language: str
    script: str
    region: str  # This includes any variants.

    @classmethod
    def of(cls, code: str) -> "Tag":
        # Codes match only within a language, because langcodes' distances would offer Norwegian for Danish.
        tag = _parse(usual_tag(code))
        language = tag.language or "und"
        script = tag.update_dict({"language": language}).maximize().script or ""
        region = [*(tag.extlangs or ()), tag.territory, *(tag.variants or ())]
        return cls(language, script, "-".join(filter(None, region)))


class LanguageIndex:
    """The served directions by their normal tags. If two models have a direction, the first answers."""

    def __init__(self, models: Mapping[str, Directions]) -> None:
        self.models = models
        self._by_target: dict[str, dict[str, ModelDirection]] = {}  # The inner keys are the sources.
        for name, directions in models.items():
            for source, target in directions.pairs():
                into = self._by_target.setdefault(normal_tag(target), {})
                into.setdefault(normal_tag(source), ModelDirection(name, source, target))
        self.sources = {source for sources in self._by_target.values() for source in sources}
        self.codes = sorted({*self.sources, *self._by_target})
        self._tags = {code: Tag.of(code) for code in self.codes}

    def languages(self) -> list[dict[str, object]]:
        """The answer to `/languages`. A language that is only a target has no targets of its own."""
        targets = {standard_code(target): sources for target, sources in sorted(self._by_target.items())}
        return [
            {
                "code": standard_code(code),
                "name": _name(code),
                "targets": [target for target, sources in targets.items() if code in sources],
            }
            for code in self._tags
        ]

    def sources_of(self, target: str) -> list[str]:
        """The languages that are translated into `target`."""
        found = (source for one in self._matches(target) for source in self._by_target.get(one, ()))
        return list(dict.fromkeys(found))

    def choose(self, source: str, target: str) -> ModelDirection | None:
        """The direction that answers, or None if the codes are one language. Raises if no model fits."""
        sources, targets = self._matches(source), self._matches(target)
        if sources and sources[:1] == targets[:1]:
            return self._by_target.get(targets[0], {}).get(sources[0])
        # A model may read another script or region of its source, but the target must be as asked.
        for one in self._matches(source, loosely=True):
            for other in targets:
                if direction := self._by_target.get(other, {}).get(one):
                    return direction
        if set(sources) & set(targets):
            return None
        raise self.refusal(f"No model translates from {source} to {target}.")

    def refusal(self, reason: str) -> ServingError:
        """An error that gives `reason`, and lists the directions that are served."""
        if offered := dict.fromkeys(
            str(one) for one in self.models.values() if one.languages or one.has_choice
        ):
            return invalid(f"{reason} On offer: {'; '.join(offered)}.")
        if self.models:
            return invalid(
                f"{reason} Nothing is on offer, since no languages are recorded for "
                f"{', '.join(map(repr, self.models))}. Train or import with --languages, and export again."
            )
        return invalid(f"{reason} Nothing is on offer, since no translator is loaded.")

    def _matches(self, code: str, loosely: bool = False) -> list[str]:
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


def standard_code(code: str) -> str:
    """The code with its usual capitals, as in pt-BR and zh-Hant. Tools compare codes letter by letter."""
    return _parse(code).to_tag()


def _name(code: str) -> str:
    """The English name, such as Portuguese (Brazil) or Chinese (Traditional)."""
    (language, *rest), english = standard_code(code).split("-"), Locale("en")
    parts = ", ".join(english.scripts.get(part) or english.territories.get(part, part) for part in rest)
    name = english_name(language)
    return f"{name} ({parts})" if parts else name


def _parse(code: str) -> Language:
    try:
        return Language.get(_normal(code), normalize=False)
    except LanguageTagError:  # a model may have any names for its languages
        language, *rest = _normal(code).split("-")
        return Language.make(language=language, variants=rest)


def _normal(code: str) -> str:
    tag = normal_tag(code)
    return _LIBRETRANSLATE_CODES.get(tag, tag)
