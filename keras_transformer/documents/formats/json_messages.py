"""One message of a JSON file as prose, without the placeholders, tags and plural syntax of its framework."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

from keras_transformer.documents.formats import icu
from keras_transformer.documents.formats.message_markup import ICON, MessageText, is_block_tag
from keras_transformer.documents.formats.plurals import Numbers
from keras_transformer.documents.markup.placeholders import copied_spans
from keras_transformer.documents.segments import (
    OBJECT,
    Anchor,
    Close,
    Inline,
    Marked,
    Open,
    Sample,
    Verbatim,
    has_letters,
    is_count,
    joined,
    paired_tags,
    visible,
)
from keras_transformer.languages.tags import Languages

_MARK = re.compile(
    r"""
      (?P<word> <(?P<code>code|kbd|samp|var|style|script|ICON)\b[^<>]*>[^<]*</(?P=code)>
        | '[{}][^'\s]*'                                 # quoted in ICU, and a placeholder elsewhere
        | \{\{[^{}]*\}\} | [$%]?\{[^{}]*\} | [{}] | \$t\((?:[^()]|\([^()]*\))*\)
        | %<\w+>[-+\#0]*\d*(?:\.\d+)?[a-zA-Z]\b         # Ruby
        | (?<!\d)\$\w+\$ | (?<!\d)\$\d+\b(?![.,]\d) | \$\$            # Chrome
        | @(?:\.\w+)?:(?:\([\w.-]+\)|[\w.-]*\w)         # vue-i18n
        | (?<![\w:]):[a-z_]\w+\b:?                      # Laravel, and an emoji's name
        | &\#?\w+; | \ufffc )
    | </?(?P<tag>[A-Za-z][\w:-]*|\d+)(?:[\s=][^<>]*)?/?>
    """.replace("ICON", ICON.pattern),
    re.VERBOSE,
)
# vue-i18n and Laravel have a bar between plural forms. Laravel's may begin with their range: `[2,*]`.
_BAR = re.compile(r"\|\s*(?:\{\d+\}|\[\d+, ?(?:\d+|\*)\])?|\A\{\d+\}(?=[^|]*\|\s*[{\[]\d)|\A\[\d+, ?\d+\]")
_OPENS_SYNTAX = re.compile(r"<(?:[A-Za-z/!?]|\Z)|\$t\(")
_DOUBLED_APOSTROPHE = re.compile(r"(?<=\w)''(?=\w)")  # ICU's and Java's apostrophe


class JsonMessage:
    """A string, and its `branches` to translate: the whole, or each plural form or choice that it holds.

    `numbers` are those of its plural form, if that has a key of its own. Raises ValueError, with the cause,
    if it has a plural or select but is not a valid ICU message.
    """

    def __init__(
        self, text: str, languages: Languages | None, markers: Collection[str], numbers: Numbers = ()
    ) -> None:
        self.text = text
        self.icu = icu.parse(text, languages)
        if self.icu is None:
            runs: list[icu.Message] = [(form,) for form in _forms(_DOUBLED_APOSTROPHE.sub("'", text))]
        else:
            runs = list(icu.text_runs(self.icu))
        self._all = [Branch(run, self.icu is not None, markers, numbers) for run in runs]
        self.branches = [branch for branch in self._all if has_letters(visible(branch.content))]

    def render(self, translations: Sequence[Marked | None]) -> str:
        """The message with a translation for each of `branches`. One that is None or does not fit is left."""
        pairs = zip(self.branches, translations, strict=True)
        given = {branch: new for branch, new in pairs if new and branch.fits(new)}
        changed = {branch: new for branch, new in given.items() if new != branch.content}
        has_forms = given and any(branch.samples for branch in self.branches)
        if not changed and not (self.icu and has_forms):
            return self.text
        if self.icu is not None:
            runs = (branch.unmarked(changed.get(branch)) for branch in self._all)
            return icu.write(self.icu, runs, "''" in self.text)
        doubles = bool(_DOUBLED_APOSTROPHE.search(self.text))
        return "".join(branch.written(changed.get(branch), doubles) for branch in self._all)


class Branch:
    """A message, or one branch or plural form of it, whose `content` is the marked prose to translate."""

    def __init__(self, run: icu.Message, in_icu: bool, markers: Collection[str], numbers: Numbers) -> None:
        self._in_icu = in_icu
        self._sources: dict[Inline, icu.Message] = {}
        self._ordered: set[Inline] = set()  # the marks that must not change places with each other
        self._given = self._marked(run)
        blocks = {mark for mark, own in self._sources.items() if own[0] == "<" and is_block_tag(_spelt(own))}
        self._markup = MessageText(self._given, blocks, markers)
        self.content = self._markup.content
        self.samples = tuple(
            Sample(mark, 0, own[0].numbers)
            for mark, own in self._sources.items()
            if isinstance(mark, Verbatim) and isinstance(own[0], icu.Argument) and own[0].numbers
        )
        if numbers and (count := self.count()):
            self.samples += (Sample(count, 0, numbers),)

    def count(self) -> str | Verbatim | None:
        """The placeholder for a number of things. i18next and Rails call the one for plurals `count`."""
        found = [one for _, _, one in copied_spans(self.content)]
        spelt = {one: one if isinstance(one, str) else _spelt(self._sources.get(one, ())) for one in found}
        counts = [one for one in found if is_count(spelt[one]) or spelt[one] == ":count"]
        return max(counts, key=lambda one: bool(re.search(r"\bcount\b", spelt[one])), default=None)

    def fits(self, translation: Marked) -> bool:
        if translation == self.content:
            return True
        old, new = ([part for part in one if part in self._ordered] for one in (self.content, translation))
        if old != new or not self._markup.fits(translation):
            return False
        # Only ICU can escape a brace, and no escape for a tag or a reference works in every framework.
        prose = [re.sub("[{}|]", "_", p) if self._in_icu else p for p in translation if isinstance(p, str)]
        return not any("|" in part or _MARK.search(part) or _OPENS_SYNTAX.search(part) for part in prose)

    def unmarked(self, translation: Marked | None) -> icu.Message:
        """A translation, or else the source, as a run of an ICU message."""
        sources = [
            (part,) if isinstance(part, str) else self._sources[part] for part in self._own(translation)
        ]
        return tuple(item for source in sources for item in source)

    def written(self, translation: Marked | None, doubles: bool) -> str:
        """The same for a message with no plural or select. It `doubles` apostrophes if its source does."""
        content, texts = self._own(translation), []
        for part, following in zip(content, [*content[1:], None], strict=False):
            if not isinstance(part, str):
                part = _spelt(self._sources[part])
            elif doubles:
                part = part.replace("'", "''")
            elif part.endswith("'") and isinstance(following, Verbatim) and translation:
                part = part[:-1] + "’"  # ICU would read `l'{name}` as a quotation
            texts.append(part)
        return "".join(texts)

    def _own(self, translation: Marked | None) -> Marked:
        return self._markup.restored(translation) if translation else self._given

    def _marked(self, run: icu.Message) -> Marked:
        # A tag may have an argument inside it, so each argument is one character of the searched text.
        items = [item for part in run for item in (part if isinstance(part, str) else [part])]
        text = "".join(item if isinstance(item, str) else OBJECT for item in items)
        matches = [*_MARK.finditer(text)]
        tags = {number: one[0] for number, one in enumerate(matches) if one["tag"] and not _is_empty_tag(one)}
        partners = dict(paired_tags(tags))
        closing = {last: first for first, last in partners.items()}
        parts: list[Inline] = []
        at = 0
        for number, match in enumerate(matches):
            mark: Inline
            source = tuple(items[match.start() : match.end()])
            if match["word"]:
                mark = Verbatim(number, is_count(_spelt(source)))
            elif number in partners or number in closing:
                mark = Open(number) if number in partners else Close(closing[number])
            else:
                mark = Anchor(number)
            if match[0] in ("{}", "{", "}") or (isinstance(mark, Anchor) and not _is_empty_tag(match)):
                self._ordered.add(mark)
            parts += [text[at : match.start()], mark]
            self._sources[mark], at = source, match.end()
        return joined([*parts, text[at:]])


def references(text: str) -> list[str]:
    """What a framework replaces in a message with no plural or select, and the bars between forms, sorted."""
    words = [match[0] for match in _MARK.finditer(text) if match["word"] and match[0][0] not in "&<"]
    words = [word.strip("'") for word in words]  # A translator writes '{name}' with other quotes.
    return sorted([*words, *"|" * (len(_forms(text)) // 2)])


def _spelt(source: icu.Message) -> str:
    return "".join(part.source if isinstance(part, icu.Argument) else str(part) for part in source)


def _forms(text: str) -> list[str]:
    """The plural forms of a message, and the bars between them. A bar inside a mark is ignored."""
    masked = _MARK.sub(lambda mark: mark[0].replace("|", " "), text)
    edges = [0, *(edge for bar in _BAR.finditer(masked) for edge in bar.span()), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


def _is_empty_tag(match: re.Match[str]) -> bool:
    return match[0].endswith("/>") or match["tag"].lower() in ("br", "hr", "img", "wbr")
