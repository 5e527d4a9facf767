"""The directions that a model translates, how it is told each, and how a user asks for one."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from keras_transformer import artifacts
from keras_transformer.errors import Adapted, UserError, either
from keras_transformer.languages.tags import Languages, compatible, in_another_script, normal_tag, spellings

# As OPUS-MT writes it: >>de<<, or >>fr:de<< with the source. Either language may be left out.
_NAME = "([A-Za-z0-9_\u00c0-\ud7ff-]{0,35})"  # \pL would be too large for RE2
TAG = f"^\ufeff?[ \t]*>> ?(?:{_NAME}:)?{_NAME} ?<< ?"
REGION = r"-(?:[a-z]{2}|\d{3})$", "-*"  # A spelling that is not known is tried again with this replaced.

_TAG = re.compile(TAG)


class TaskPrompt(NamedTuple):
    """What tells a model its task. A mark is the id of a subword that spells nothing."""

    prefix: str = ""  # This goes before the source, as T5's "translate English to German: " does.
    source_mark: int | None = None  # Before that goes our own tag for the target, or NLLB's for the source.
    target_mark: int | None = None  # NLLB's tag for the target follows the decoder's start mark.

    def source_ids(self, ids: list[int]) -> list[int]:
        """`ids`, which are those of the prefix and the text, after the mark."""
        return ids if self.source_mark is None else [self.source_mark, *ids]

    def target_ids(self, ids: list[int]) -> list[int]:
        return ids if self.target_mark is None else [self.target_mark, *ids]

    def as_record(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value not in ("", None)}

    @classmethod
    def from_record(cls, record: Any) -> "TaskPrompt":
        prompt = cls(**record)
        marks = [mark for mark in prompt[1:] if mark is not None]
        if not isinstance(prompt.prefix, str) or not all(type(mark) is int and mark >= 0 for mark in marks):
            raise UserError(f"{record!r:.80} must have a string as its prefix, and ids as its marks")
        return prompt


NO_PROMPT = TaskPrompt()


class Direction(NamedTuple):
    """One task of a model. It has no `languages` if those are not known."""

    languages: Languages | None
    prompt: TaskPrompt

    @property
    def source(self) -> str | None:
        return self.languages[0] if self.languages else None

    @property
    def target(self) -> str | None:
        return self.languages[1] if self.languages else None


@dataclass(frozen=True)
class Group:
    """Every direction from one of `sources` to another of `targets`. NLLB's 40,000 are one group.

    A direction's prompt is its source's and its target's together.
    """

    sources: Mapping[str, TaskPrompt]
    targets: Mapping[str, TaskPrompt]

    def prompt(self, source: str, target: str) -> TaskPrompt | None:
        if source == target or source not in self.sources or target not in self.targets:
            return None
        one, other = self.sources[source], self.targets[target]
        marks = (a if b is None else b for a, b in zip(one[1:], other[1:], strict=True))
        return TaskPrompt(one.prefix + other.prefix, *marks)

    def as_record(self) -> dict[str, Any]:
        return {
            side: {name: prompt.as_record() for name, prompt in of.items()} for side, of in vars(self).items()
        }

    @classmethod
    def from_record(cls, record: Any) -> "Group":
        sides = (dict(record[side]).items() for side in ("sources", "targets"))
        return cls(*({name: TaskPrompt.from_record(prompt) for name, prompt in side} for side in sides))


def groups_of(prompts: Mapping[Languages, TaskPrompt]) -> tuple[Group, ...]:
    """Exactly these directions: a group for each source."""
    return tuple(
        Group({source: NO_PROMPT}, {pair[1]: prompt for pair, prompt in prompts.items() if pair[0] == source})
        for source in dict.fromkeys(pair[0] for pair in prompts)
    )


class LanguageRequest(NamedTuple):
    """The languages that a user names, in any spelling. None leaves one to the model."""

    source: str | None = None
    target: str | None = None

    def over(self, other: "LanguageRequest") -> "LanguageRequest":
        """With `other`'s in place of those that are left out."""
        return LanguageRequest(self.source or other.source, self.target or other.target)


def split_tag(text: str) -> tuple[LanguageRequest, str]:
    """What a leading tag asks for, and the text after it."""
    found = _TAG.match(text)
    return (
        (LanguageRequest(found[1] or None, found[2] or None), text[found.end() :])
        if found
        else (LanguageRequest(), text)
    )


@dataclass(frozen=True)
class Directions:
    """All that a model translates.

    Attributes:
        languages: the default direction. It is None only if there are no groups, and they are not known.
        prompt: for every text, if there are no groups.
        groups: its directions, if it has several.
    """

    languages: Languages | None = None
    prompt: TaskPrompt = NO_PROMPT
    groups: tuple[Group, ...] = ()

    @property
    def has_choice(self) -> bool:
        """Whether it has several directions, and so reads tags. To any other model, a tag is text."""
        return bool(self.groups)

    @cached_property
    def default(self) -> Direction:
        if not (self.has_choice and self.languages):
            return Direction(self.languages, self.prompt)
        if found := self._exactly(*self.languages):
            return found
        raise UserError(f"The default, {' to '.join(self.languages)}, is none of the directions: {self}.")

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for group in self.groups for name in group.sources))

    @cached_property
    def targets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for group in self.groups for name in group.targets))

    @cached_property
    def prefixes(self) -> frozenset[str]:
        found = {self.default.prompt.prefix}
        for group in self.groups:
            firsts, seconds = ({prompt.prefix for prompt in side.values()} for side in vars(group).values())
            found |= {first + second for first in firsts for second in seconds}
        return frozenset(found)

    def read(self, text: str) -> tuple[Direction | None, str]:
        """A row as a signature reads it: its direction, or None if the model lacks that, and the rest."""
        if not self.has_choice:
            return self.default, text
        asked, rest = split_tag(text)
        return self.find(asked), rest

    def pairs(self) -> list[Languages]:
        """Each source and target, the default first."""
        offered = ((s, t) for group in self.groups for s in group.sources for t in group.targets if s != t)
        return list(dict.fromkeys([*([self.languages] if self.languages else []), *offered]))

    def only(self, pairs: Iterable[Languages]) -> "Directions":
        """Without any direction but these, which must include the default. A tag for another is refused."""
        wanted = set(pairs)
        groups = (
            Group({source: prompt}, targets)
            for group in self.groups
            for source, prompt in group.sources.items()
            if (targets := {name: one for name, one in group.targets.items() if (source, name) in wanted})
        )
        return replace(self, groups=tuple(groups))

    def choose(self, asked: LanguageRequest) -> Direction:
        """The direction that a user means. It is an error if the model has none such."""
        if not any(asked):
            return self.default
        if not self.has_choice:
            both = zip(asked, self.languages or (), strict=False)
            if self.languages and all(name is None or compatible(name, own) for name, own in both):
                return self.default
        elif found := self.find(asked) or self.find(
            LanguageRequest(*(name and normal_tag(name) for name in asked))
        ):
            if asked.target and found.target and in_another_script(asked.target, found.target):
                message = f"This model's {found.target} may not be in the script of {asked.target}."
                warnings.warn(message, Adapted, stacklevel=2)
            return found
        raise self._refusal(asked)

    def find(self, asked: LanguageRequest) -> Direction | None:
        """The direction among the groups, looked up as a signature does for a tag."""
        source, target = _spelled(asked.source, self.sources), _spelled(asked.target, self.targets)
        known = (source or not asked.source) and (target or not asked.target)
        return self.complete(source, target) if known else None

    def complete(self, source: str | None, target: str | None) -> Direction | None:
        """By the model's own names. A side that is None is the default's, or else the only one left."""
        if not (source or target):
            return self.default
        usual = self.languages or (None, None)
        if found := self._exactly(source or usual[0], target or usual[1]):
            return found
        left = list(self._matching(source, target))
        # Where the model is not told the source, any will do.
        return left[0] if len({(one.target, one.prompt) for one in left}) == 1 else None

    def sources_like(self, direction: Direction) -> list[str]:
        """The languages that the model reads in that direction: several, if it is not told the source."""
        if not self.has_choice:
            return [direction.source or ""]
        return [
            one.source or ""
            for one in self._matching(None, direction.target)
            if one.prompt == direction.prompt
        ]

    def tag(self, direction: Direction) -> str:
        return f">>{':'.join(direction.languages or ())}<< " if self.has_choice else ""

    def summary(self) -> dict[str, Any]:
        """What a server tells people and other programs. Pairs are grouped, since NLLB has 40,000."""
        groups = [(list(group.sources), list(group.targets)) for group in self.groups]
        if self.languages and not groups:
            groups = [([self.languages[0]], [self.languages[1]])]
        return {
            "default": list(self.languages) if self.languages else None,
            "reads_tags": self.has_choice,
            "groups": [{"sources": sources, "targets": targets} for sources, targets in groups],
        }

    def as_record(self) -> dict[str, Any]:
        """Its fields in a manifest."""
        return {
            "languages": self.languages,
            "prefix": self.prompt.prefix,
            "marks": self.prompt._replace(prefix="").as_record(),
            "directions": [group.as_record() for group in self.groups],
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Directions":
        return cls(
            tuple(record["languages"]) if record["languages"] else None,
            TaskPrompt.from_record({"prefix": record["prefix"], **record["marks"]}),
            tuple(map(Group.from_record, record["directions"])),
        )

    def check(self, vocab_size: int, output_size: int) -> None:
        """Refuse what no engine could run."""
        sides = [side for group in self.groups for side in (group.sources, group.targets)]
        for prompt in (self.prompt, *(prompt for side in sides for prompt in side.values())):
            if (prompt.source_mark or 0) >= vocab_size or (prompt.target_mark or 0) >= output_size:
                raise UserError(f"A mark of {prompt.as_record()} is outside the vocabulary.")
        marked = self.default.prompt.target_mark is not None
        if any(
            (prompt.target_mark is not None) != marked for g in self.groups for prompt in g.targets.values()
        ):
            raise UserError("Either every direction has a target_mark, the default too, or none has.")
        for name in (*self.sources, *self.targets):
            if split_tag(f">>{name}<<") != (LanguageRequest(None, name), ""):
                raise UserError(f"A language is called {name!r:.40}. Name it by a code, such as de or pt-br.")

    def __str__(self) -> str:
        """As in "en to de, fr; de to en"."""
        if not self.has_choice:
            return " to ".join(self.languages or ())
        return "; ".join(
            f"between any two of {', '.join(group.sources)}"
            if len(group.sources) > 2 and set(group.sources) == set(group.targets)
            else f"{', '.join(group.sources)} to {', '.join(group.targets)}"
            for group in self.groups
        )

    def _exactly(self, source: str | None, target: str | None) -> Direction | None:
        for group in self.groups:
            if source and target and (prompt := group.prompt(source, target)) is not None:
                return Direction((source, target), prompt)
        return None

    def _matching(self, source: str | None, target: str | None) -> Iterator[Direction]:
        sources, targets = [source] if source else self.sources, [target] if target else self.targets
        return filter(None, (self._exactly(one, other) for one in sources for other in targets))

    def _refusal(self, asked: LanguageRequest) -> UserError:
        wish = " ".join(
            f"{word} {name:.40}" for word, name in zip(("from", "to"), asked, strict=True) if name
        )
        if not (self.has_choice or self.languages):
            return UserError(
                f"This model's languages are not recorded, so it cannot be asked to translate {wish}. "
                "Leave the language out, or import the model again to get any directions that it has."
            )
        source, target = _spelled(asked.source, self.sources), _spelled(asked.target, self.targets)
        if not all(asked) and (source or target) and any(self._matching(source, target)):
            side, option = ("target", "--to") if source else ("source", "--from")
            return UserError(
                f"This model has several directions {wish}. "
                f"Name the {side} too, with {either(f'{side}_language', option)}. It has: {self}."
            )
        return UserError(f"This model does not translate {wish}. It has: {self}.")


def stored_directions(folder: Path) -> Directions | None:
    """Those of a model folder or an exported version. None if no manifest tells them."""
    try:
        return Directions.from_record(artifacts.model_manifest_in(folder))
    except artifacts.NO_MANIFEST:
        return None


def _spelled(name: str | None, languages: tuple[str, ...]) -> str | None:
    """Which of `languages` that name stands for."""
    known, name = spellings(languages), (name or "").lower().replace("_", "-")
    return known.get(name) or known.get(re.sub(*REGION, name))
