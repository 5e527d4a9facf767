"""Which direction each corpus of a run is in, under the names that the model has for the languages."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_transformer.data.corpus import ParallelCorpus, likely_languages, offering
from keras_transformer.errors import UserError, argument, either, listing
from keras_transformer.languages.directions import REGION, Directions
from keras_transformer.languages.tags import (
    Languages,
    distinct_tags,
    normal_tag,
    primary,
    spellings,
    whole_tags,
)
from keras_transformer.progress import logger


@dataclass(frozen=True)
class Routes:
    """The languages of each training corpus and of each validation set, in the order of `Inputs`."""

    training: tuple[Languages, ...]
    validation: tuple[Languages, ...]
    both_ways: bool = False

    @property
    def trained(self) -> list[Languages]:
        """The directions that the run learns, the first corpus's first."""
        return list(dict.fromkeys(self.with_reverses(self.training)))

    def with_reverses(self, routes: Sequence[Languages]) -> list[Languages]:
        return [*routes, *((target, source) for source, target in routes if self.both_ways)]

    def check_validation(self, sets: Sequence[ParallelCorpus], directions: Directions) -> None:
        offered = directions.pairs()
        for corpus, route in zip(sets, self.validation, strict=True):
            for source, target in self.with_reverses([route]):
                if (source, target) not in offered:
                    raise UserError(
                        f"The validation set {corpus.name} is {source} to {target}, which the model will "
                        f"not translate. It will have: {directions}."
                    )

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Routes":
        training, validation = (tuple(map(tuple, record[role])) for role in ("training", "validation"))
        return cls(training, validation, record["both_ways"])


def find_routes(
    corpora: Sequence[ParallelCorpus], sets: Sequence[ParallelCorpus], both_ways: bool, parent: Directions
) -> Routes | None:
    """None if the run has one direction, and its languages are not known or are the same on both sides."""
    found = _languages(corpora, parent)
    known = [whole_tags(languages) for languages in found if languages]
    names = _names(known, parent)
    routes = [languages and _renamed(whole_tags(languages), names, parent) for languages in found]
    several = both_ways or len(set(filter(None, routes))) > 1 or bool(parent.groups and parent.languages)
    for corpus, route in zip(corpora, routes, strict=True):
        if several and not route:
            raise _unknown_languages(corpus)
        if route and route[0] == route[1]:
            if not several:
                return None
            raise UserError(
                f"{corpus.name} is {route[0]} on both sides, which a model of several directions cannot be "
                "asked for. Give the sides different tags, such as en and en-simple."
            )
    first = next(filter(None, routes), None)
    if first is None:
        return None
    validation = []
    for corpus in sets:
        languages = likely_languages(corpus) if several else corpus.languages
        if not languages and (len(set(routes)) > 1 and several):
            raise _unknown_languages(corpus)
        own = languages and (several or parent.groups)
        validation.append(_renamed(whole_tags(languages), names, parent) if languages and own else first)
    result = Routes(tuple(route or first for route in routes), tuple(validation), both_ways)
    if several:
        offering(result.trained).check(1, 1)  # refuses a name that no tag could hold
    return result


def _languages(corpora: Sequence[ParallelCorpus], parent: Directions) -> list[Languages | None]:
    """Those that each corpus states. Its file's name counts only where it shows a mix of languages."""
    likely = list(map(likely_languages, corpora))
    mix = {frozenset(map(primary, languages)) for languages in (*likely, parent.languages) if languages}
    if len(mix) < 2 and not parent.groups:
        return [corpus.languages for corpus in corpora]
    for corpus, languages in zip(corpora, likely, strict=True):
        if languages and not corpus.languages:
            logger.info(f"Going by its name, {corpus.name} is {languages[0]} to {languages[1]}.")
    return likely


def _names(routes: Sequence[Languages], parent: Directions) -> dict[str, str]:
    """The name for each of the corpora's tags: the parent's, unless that would merge two languages."""
    names = distinct_tags(routes)
    own = {tag: _own_name(tag, parent) for tag in names}
    meanings = Counter(name for name, _ in {(own[tag], names[tag]) for tag in names})
    return {tag: name if (name := own[tag]) and meanings[name] == 1 else names[tag] for tag in names}


def _own_name(tag: str, parent: Directions) -> str | None:
    known = spellings(tuple(dict.fromkeys([*parent.sources, *parent.targets, *(parent.languages or ())])))
    return known.get(tag) or known.get(re.sub(*REGION, tag))


def _renamed(languages: Languages, names: dict[str, str], parent: Directions) -> Languages:
    def name(tag: str) -> str:
        return names.get(tag) or _own_name(tag, parent) or (tag if tag in names.values() else primary(tag))

    return name(normal_tag(languages[0])), name(normal_tag(languages[1]))


def _unknown_languages(corpus: ParallelCorpus) -> UserError:
    option = argument("languages", "SRC", "TGT")
    remedy = either(
        f"Open it with {option}",
        f"Give it a header such as `en` and `de`, or a name such as en-de.tsv. {option} names those of all",
    )
    return UserError(
        f"The languages of {corpus.name} are not known, and the model has several directions. {remedy}."
    )


def describe(routes: Sequence[Languages]) -> str:
    return listing(f"{source} to {target}" for source, target in routes)
