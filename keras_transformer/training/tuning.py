"""The directions of a fine-tuned model: which of the parent's stay, and how it is told a new one."""

import re
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from keras_transformer.errors import UserError, either
from keras_transformer.languages.directions import Directions, Group, TaskPrompt
from keras_transformer.languages.tags import Languages, english_name, named_language, primary
from keras_transformer.pretrained.t5 import languages_in
from keras_transformer.progress import logger
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.new_pieces import Vocabularies
from keras_transformer.training.routes import Routes, describe, find_routes

_LOOKED_AT = 100  # pairs of each corpus


class Tuning(NamedTuple):
    """What the run makes of the parent's directions, and the `notes` that tell the user so."""

    directions: Directions
    routes: Routes | None
    parent_competes: bool
    notes: list[str]


def tune(
    parent: Directions, inputs: Inputs, both_ways: bool, prefix: str | None, vocabularies: Vocabularies
) -> Tuning:
    """`prefix` is the user's, if any. A tag for a new language is added to `vocabularies`."""
    if not parent.groups and not parent.languages:
        parent = replace(parent, languages=languages_in(parent.prompt.prefix))
    if prefix is None and _names_its_task(inputs, parent):
        logger.info("The sources begin with their task already, so no prefix is put before them.")
        prefix = ""
    routes = find_routes(inputs.corpora, inputs.validation, both_ways, parent)
    several = bool(routes and len(routes.trained) > 1)
    if prefix and several:
        raise UserError("One prefix cannot tell several directions apart. Leave that setting out.")
    if prefix is not None and parent.groups and parent.default.prompt.source_mark is not None:
        raise UserError("The parent is told its direction by tags. Leave out the setting prefix.")
    if not routes or not (several or (parent.groups and prefix is None)):
        return _one_direction(parent, inputs, routes.trained[0] if routes else None, prefix)

    notes = []
    if parent.groups:
        prompts = _Prompts(parent.groups, parent.default.prompt, vocabularies)
    else:
        prompt = parent.prompt if prefix is None else parent.prompt._replace(prefix=prefix)
        if prompt.prefix and not languages_in(prompt.prefix):
            raise _stale_prefix(prompt.prefix, "several directions", "")
        prompts = _Prompts((), prompt, vocabularies)
        if parent.languages in routes.trained:
            prompts.groups.append(Group({parent.languages[0]: TaskPrompt()}, {parent.languages[1]: prompt}))
        elif parent.languages:
            notes.append(_replaced(parent.languages))
    offered = set(Directions(groups=tuple(prompts.groups)).pairs())
    added = [route for route in routes.trained if route not in offered]
    for route in added:
        prompts.add(*route)
    directions = Directions(
        routes.trained[0], parent.prompt if parent.groups else TaskPrompt(), tuple(prompts.groups)
    )
    routes.check_validation(inputs.validation, directions)
    if added:
        notes.append(f"Adding to the parent's directions: {describe(added)}.")
    if others := [route for route in parent.pairs() if parent.groups and route not in routes.trained]:
        named = describe(others) if len(others) <= 5 else f"{len(others):,} other directions"
        notes.append(
            f"The default becomes {describe(routes.trained[:1])}. Still on offer, but with no corpus and so "
            f"likely to get worse: {named}."
        )
    if parent.groups and not parent.languages:
        notes.append("A text that asks for no direction now gets the default, and can name no other task.")
    return Tuning(directions, routes, not added, notes)


def _names_its_task(inputs: Inputs, parent: Directions) -> bool:
    firsts = (source for corpus in inputs.corpora for source, _ in islice(corpus, _LOOKED_AT))
    return bool(parent.tasks) and any(source.startswith(tuple(parent.tasks)) for source in firsts)


def _one_direction(parent: Directions, inputs: Inputs, route: Languages | None, prefix: str | None) -> Tuning:
    """The model will have no choice, so the parent's prompt must fit the corpus."""
    prompt, notes = parent.default.prompt, []
    languages = inputs.languages or route or parent.languages
    other = route if route and route != parent.languages else None
    if prefix is not None:
        prompt = prompt._replace(prefix=f"{prefix} " if prefix.endswith(":") else prefix)
    elif other and languages_in(prompt.prefix):
        prompt = prompt._replace(prefix=_task(*other))
        notes.append(f"The prefix becomes {prompt.prefix!r}.")
    elif other and prompt.prefix and (parent.languages or _names_another_language(prompt.prefix, other)):
        raise _stale_prefix(prompt.prefix, describe([other]), "TEXT")
    elif prompt.prefix and not (route and parent.languages):
        notes.append(f"Keeping the parent's prefix, {prompt.prefix!r}. The setting prefix gives another.")
    if parent.groups:
        notes.append("The model will have only this corpus's task, and no choice of direction.")
    elif other and parent.languages:
        notes.append(_replaced(parent.languages))
    return Tuning(Directions(languages, prompt), None, True, notes)


class _Prompts:
    """Adds directions to `groups`, with prompts like the existing ones. `usual` is the parent's."""

    def __init__(self, groups: tuple[Group, ...], usual: TaskPrompt, vocabularies: Vocabularies) -> None:
        self.groups, self._vocabularies = list(groups), vocabularies
        self._sources = {name: prompt for group in groups for name, prompt in group.sources.items()}
        self._usual_source = next(iter(self._sources.values()), TaskPrompt())
        self._usual_target = next(iter(groups[0].targets.values())) if groups else usual

    def add(self, source: str, target: str) -> None:
        source_prompt, target_prompt = self._source_prompt(source), self._target_prompt(source, target)
        for index, group in enumerate(self.groups):
            if list(group.sources) == [source]:
                self.groups[index] = replace(group, targets={**group.targets, target: target_prompt})
                return
        self.groups.append(Group({source: source_prompt}, {target: target_prompt}))

    @property
    def _marks_both_sides(self) -> bool:
        """As NLLB does. Other models are told only the target, before the source."""
        return self._usual_source.source_mark is not None

    def _source_prompt(self, source: str) -> TaskPrompt:
        if source in self._sources or not self._marks_both_sides:
            return self._sources.get(source, self._usual_source)
        return self._usual_source._replace(source_mark=self._vocabularies.tag(source, 0))

    def _target_prompt(self, source: str, target: str) -> TaskPrompt:
        usual = self._usual_target
        if languages_in(usual.prefix):
            return usual._replace(prefix=_task(source, target))
        if known := next((group.targets[target] for group in self.groups if target in group.targets), None):
            return known
        if self._marks_both_sides:
            return usual._replace(target_mark=self._vocabularies.tag(target, 1))
        return TaskPrompt("", self._vocabularies.tag(target, 0), usual.target_mark)


def _task(source: str, target: str) -> str:
    """In T5's words."""
    return f"translate {english_name(source)} to {english_name(target)}: "


def _names_another_language(prefix: str, route: Languages) -> bool:
    named = {named_language(word) for word in re.findall(r"\w{4,}", prefix)}
    return bool(named - {None, *map(primary, route)})


def _stale_prefix(prefix: str, wanted: str, example: str) -> UserError:
    option = either(f"prefix={example!r}", f'--set prefix="{example}"')
    return UserError(
        f"The parent puts {prefix!r} before every text, which may not fit {wanted}. "
        f"Say what to put there with {option}."
    )


def _replaced(languages: Languages) -> str:
    return f"The model will no longer offer {describe([languages])}. To keep that, add a corpus of it."
