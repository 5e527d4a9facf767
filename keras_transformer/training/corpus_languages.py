"""The languages of each corpus of a run, spelled as the model spells them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_transformer.data.corpus import ParallelCorpus, likely_languages
from keras_transformer.errors import UserError, argument, either, listing
from keras_transformer.languages.choosing import offering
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
class CorpusLanguages:
    """The languages of each training corpus and of each validation set, in the order of `Inputs`."""

    training: tuple[Languages, ...]
    validation: tuple[Languages, ...]
    both_ways: bool = False

    @property
    def trained(self) -> list[Languages]:
        """The directions that the run learns, the first corpus's first."""
        return list(dict.fromkeys(self._with_reverses(self.training)))

    @property
    def validated(self) -> list[Languages]:
        return list(dict.fromkeys(self._with_reverses(self.validation)))

    @property
    def has_several_directions(self) -> bool:
        return len(self.trained) > 1

    def _with_reverses(self, pairs: Sequence[Languages]) -> list[Languages]:
        return [*pairs, *((target, source) for source, target in pairs if self.both_ways)]

    def check_validation(self, sets: Sequence[ParallelCorpus], directions: Directions) -> None:
        """Refuse a validation set in a direction that the model will not have."""
        offered = directions.pairs()
        for corpus, languages in zip(sets, self.validation, strict=True):
            for source, target in self._with_reverses([languages]):
                if (source, target) not in offered:
                    raise UserError(
                        f"The validation set {corpus.name} is {source} to {target}, which the model will "
                        f"not translate. It will have: {directions}."
                    )

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "CorpusLanguages":
        training, validation = (tuple(map(tuple, record[role])) for role in ("training", "validation"))
        return cls(training, validation, record["both_ways"])


def find_corpus_languages(
    corpora: Sequence[ParallelCorpus], sets: Sequence[ParallelCorpus], both_ways: bool, parent: Directions
) -> CorpusLanguages | None:
    """Name the languages of the training `corpora` and of the validation `sets`.

    Returns None if the run has one direction whose languages are unknown, or the same on both sides.
    """
    stated = _stated_languages(corpora, parent)
    names = _model_names([whole_tags(languages) for languages in stated if languages], parent)
    found = [languages and _renamed(languages, names, parent) for languages in stated]
    several = both_ways or len(set(filter(None, found))) > 1 or bool(parent.has_choice and parent.languages)
    for corpus, languages in zip(corpora, found, strict=True):
        if several and not languages:
            raise _unknown_languages(corpus)
        if languages and languages[0] == languages[1]:
            if not several:
                return None
            raise UserError(
                f"{corpus.name} is {languages[0]} on both sides, which a model of several directions cannot "
                "be asked for. Give the sides different tags, such as en and en-simple."
            )
    first = next(filter(None, found), None)
    if first is None:
        return None
    validation = []
    for corpus in sets:
        languages = likely_languages(corpus) if several else corpus.languages
        if not languages and several and len(set(found)) > 1:
            raise _unknown_languages(corpus)
        has_choice = several or parent.has_choice
        validation.append(_renamed(languages, names, parent) if languages and has_choice else first)
    result = CorpusLanguages(tuple(languages or first for languages in found), tuple(validation), both_ways)
    if several:
        offering(result.trained).check(1, 1)  # this refuses a name that no tag could hold
    return result


def _stated_languages(corpora: Sequence[ParallelCorpus], parent: Directions) -> list[Languages | None]:
    """The languages that each corpus declares. File names count only if the run mixes language pairs."""
    likely = list(map(likely_languages, corpora))
    mix = {frozenset(map(primary, languages)) for languages in (*likely, parent.languages) if languages}
    if len(mix) < 2 and not parent.has_choice:
        return [corpus.languages for corpus in corpora]
    for corpus, languages in zip(corpora, likely, strict=True):
        if languages and not corpus.languages:
            logger.info(f"Going by its name, {corpus.name} is {languages[0]} to {languages[1]}.")
    return likely


def _model_names(pairs: Sequence[Languages], parent: Directions) -> dict[str, str]:
    """The model's name for each tag. The parent's name is used, unless that would merge two languages."""
    names = distinct_tags(pairs)
    own = {tag: _parents_name(tag, parent) for tag in names}
    meanings = Counter(name for name, _ in {(own[tag], names[tag]) for tag in names})
    return {tag: name if (name := own[tag]) and meanings[name] == 1 else names[tag] for tag in names}


def _parents_name(tag: str, parent: Directions) -> str | None:
    known = spellings(tuple(dict.fromkeys([*parent.sources, *parent.targets, *(parent.languages or ())])))
    return known.get(tag) or known.get(re.sub(*REGION, tag))


def _renamed(languages: Languages, names: dict[str, str], parent: Directions) -> Languages:
    def name(tag: str) -> str:
        known = names.get(tag) or _parents_name(tag, parent)
        return known or (tag if tag in names.values() else primary(tag))

    source, target = whole_tags(languages)
    return name(normal_tag(source)), name(normal_tag(target))


def _unknown_languages(corpus: ParallelCorpus) -> UserError:
    option = argument("languages", "SRC", "TGT")
    remedy = either(
        f"Open it with {option}",
        f"Give it a header such as `en` and `de`, or a name such as en-de.tsv. {option} names those of all",
    )
    return UserError(
        f"The languages of {corpus.name} are not known, and the model has several directions. {remedy}."
    )


def describe_directions(pairs: Sequence[Languages]) -> str:
    return listing(f"{source} to {target}" for source, target in pairs)
