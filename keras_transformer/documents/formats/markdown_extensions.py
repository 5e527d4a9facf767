"""The syntax that site builders add to Markdown, for which pulldown-cmark has no option.

One pass finds it outside code, and makes a view of the same length in which the parser sees plain words.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from keras_transformer.documents.formats import templates
from keras_transformer.documents.formats.prose import looks_like_code
from keras_transformer.documents.formats.sites import Site
from keras_transformer.documents.formats.source_ranges import RangeKind, SourceRange
from keras_transformer.documents.formats.templates import delimited


def _nested_braces(inside: str, depth: int) -> str:
    inner = f"|{_nested_braces(inside, depth - 1)}" if depth else ""
    return rf"\{{(?:{inside}{inner})*+\}}"


# An apostrophe after a letter is text in JSX, and begins no string.
_SCRIPT = (
    r"""/\*(?s:.){0,5000}?\*/|"(?:[^"\\\n]|\\.)*+"|(?<!\w)'(?:[^'\\\n]|\\.)*+'|`(?:[^`\\]|\\[\s\S])*+`"""
)
EXPRESSION = _nested_braces(f"{_SCRIPT}|[^{{}}]", 10)
_BRACES = _nested_braces(r"[^{}`\n]", 3)
_ATTRIBUTES = rf"""(?:\s(?:"[^"]*"|'[^']*'|{EXPRESSION}|[^<>"'{{}}`])*+)?/?>"""
_MODULE = rf"""(?<![\w.,]\n)^(?:
      import[ ]+(?:[\w*{{][^;'"`]{{0,2000}}?\bfrom\s*)?['"]
    | export[ ]+(?=default\s|[{{*]|(?:const|let|var)[ ].*=|(?:async[ ])?function.*\(|class[ ].*\{{)
    )(?:{EXPRESSION}|[^\n]|\n(?![ \t]*$)|\n\s*\n(?=[ \t)\]}}]))*+"""
_CONTAINERS = r"^[ \t>]*+(?:(?:[-*+:]|\d{1,9}[.)])[ \t][ \t>]*+)*+"
_INDENTING = r"(?:!!!|\?\?\?\+?)[ ]*(?=[a-zA-Z])|===[+!]*[ ]+(?=\")"  # MkDocs's admonitions and tabs
# A line that begins with a run of signs that Markdown does not have is some extension's, whichever that is.
_MARKER = rf"""{_INDENTING} | :: | /// | %% | @@ | <<< | \+\+\+ | \^\^\^ | ;*-+8<-+
    | \*\[[^\]\n]+\]: | \[!\w[^\[\]\n]*\](?![(\[]) | \[TOC\][ \t]*$"""
_FORMULA = "|".join(
    [
        r"\$\$(?:(?!\$\$|```)(?s:.))*+\$\$(?=[ \t]*$)",
        r"\\\[(?=[ \t]*$)(?:(?!\\\[[ \t]*$|\\\]|```)(?s:.))*+\\\]",
        r"\\begin\{(?P<environment>[\w*]+)\}(?s:.){0,5000}?\\end\{(?P=environment)\}",
    ]
)
_VALUES = [
    r"\[\[[^\[\]`\n]+\]\](?![(\[:\]])",  # a wiki link
    r"\\[(\[](?:\w|(?=(?:(?!\\[)\]]).){0,200}?(?:[_^=+<>]|\\[a-zA-Z]))[^`\n]{1,500}?)\\[)\]]",  # LaTeX
]
_SHORTCODE = delimited(r"\{\{[<%]", r"[>%]\}\}", "```")
_TITLES = re.compile(
    rf"""(?:{_INDENTING})[\w -]*"(.*)"
    | :::+[ ]?[\w-]+(?:[ ]+"(.*)"|\[(.*)\](?:\{{.*\}})?|[ ]+([^{{\s].*))
    | :::+\{{[\w-]+\}}[ ]+(.+)
    | ///+[ ]?(?!html\b)[\w-]+[ ]*\|[ ]*(.+)
    | \[!\w[^\[\]\n]*\][+-]?[ ]+(.+)""",
    re.VERBOSE,
)
_IS_ATTRIBUTE_LIST = re.compile(r"\\?\{\s*(?::|[.#][^\s.]|[\w-]+=(?!=))")
_FLAG = re.compile(r"\{ +[\w-]+ +\}[ \t]*$", re.MULTILINE)  # an attribute without a value
_SHORTCODE_NAME = re.compile(r"\{\{([<%])\s*(/?)\s*(\w[\w./-]*)")
_CODE_NAME = re.compile(
    r"(?:\A|[-_/])(?:highlight|code(?:block)?|mermaid|[kl]atex|math|chart|plantuml|comment)(?:\Z|[-_])", re.I
)
_OPENS_BODY = re.compile(_INDENTING)


@cache
def _pattern(is_mdx: bool, is_mkdocs: bool) -> re.Pattern[str]:
    never = "(?!)"
    # CommonMark reads HTML well enough, but not a component, nor an element that holds Markdown.
    tag = r"</?[A-Za-z][\w.:-]*" if is_mdx else r"</?[A-Z][a-z][\w.]*|<\w+(?=\s[^<>]*\bmarkdown[\s=>])"
    tag += r"|</\w+(?=>[ \t]*$)" if is_mkdocs else ""  # There, Markdown goes on right after a closing tag.
    statements, values = (
        ([never], _VALUES) if is_mdx else (templates.STATEMENTS, [*templates.VALUES, *_VALUES])
    )
    return re.compile(
        rf"""(?P<module>{_MODULE})
        | {_CONTAINERS}(?:
              (?P<fence>`{{3,}}(?=[^`\n]*$)|~{{3,}})
            | (?P<marker>{_MARKER})
            | (?P<formula>{_FORMULA})
            | (?P<colon>:\w[\w-]*+(?!:))  # The parser would take it for a definition.
            | \[(?P<label>[^\[\]\n^]+)\]:[ \t]
        )
        | (?=[`\\<{{\[:$])(?:
              (?P<comment><!--|<(?P<raw>{never if is_mdx else "script|style|pre|textarea"})\b)
            | (?P<code>`+)
            | (?P<tag>(?:{tag}){_ATTRIBUTES}|{"</?>" if is_mdx else never})
            | (?P<shortcode>(?-x:{never if is_mdx else _SHORTCODE}))
            | (?P<statement>(?-x:{"|".join(statements)}))
            | (?P<value>(?-x:{"|".join(values)}))
            | (?P<braces>\\\{{\#[^{{}}\n]*\}}(?=[ \t]*$)|{EXPRESSION if is_mdx else _BRACES})
            | (?P<icon>(?<![\w:])(?::(?:[a-z][\w+-]*|[+-]1|100):)+(?![\w`]))
            | \\[!-~]
        )""",
        re.MULTILINE | re.VERBOSE,
    )


class Extensions:
    """What a page has beyond CommonMark and GitHub's extensions."""

    def __init__(self, text: str, site: Site) -> None:
        self.hidden: list[SourceRange] = []  # what stands among the parser's text
        self.blocks: list[SourceRange] = []  # lines that end a paragraph, which the view leaves blank
        self.labels: set[str] = set()  # those of link definitions, even where CommonMark allows none
        self.title_ends: list[int] = []  # A title ends with its line.
        self.has_shortcodes = self.has_mdx = False
        self._text, self._is_mdx, self._is_mkdocs = text, site.is_mdx, site.builder == "mkdocs"
        self._partners = {} if site.is_mdx else dict(_paired_shortcodes(text))
        self._closers = {closer for closer, _ in self._partners.values()}
        self._unclosed: dict[str, int] = {}  # for an ending that was searched in vain, up to where
        self._scan(0, len(text))
        self.view = self._masked()

    def _scan(self, at: int, end: int) -> None:
        while match := _pattern(self._is_mdx, self._is_mkdocs).search(self._text, at, end):
            at = self._read(match, end)

    def _hide(self, kind: RangeKind, start: int, end: int, name: str = "template") -> int:
        if start < end:
            self.hidden.append(SourceRange(kind, start, end, name))
        return end

    def _read(self, match: re.Match[str], limit: int) -> int:
        """Deal with one match. Returns where to go on."""
        group, end = match.lastgroup or "", match.end()
        start = match.start(group or 0)
        if group == "fence":
            ending = rf"(?m)^[ \t>]{{0,{start - match.start() + 3}}}{match[group]}+[ \t]*$"
            closed = self._find(ending, end, limit)
            # The parser finds most fences itself, but not those that only a builder allows at that indent.
            return self._hide("barrier", start, closed, "fence") if closed else end
        if group == "code":
            return self._find(f"(?<!`){match[group]}(?!`)", end, limit, within_paragraph=True) or end
        if group == "comment":
            closed = self._find(f"</{match['raw']}" if match["raw"] else "-->", end, limit)
            # Only in CommonMark does a comment that begins a line make HTML of the rest of that line.
            if closed and not match["raw"] and (self._is_mdx or self._is_mkdocs) and self._opens_line(start):
                self._hide("barrier", start, closed)
            return closed or end
        if group == "marker":
            return self._read_line(match.start(), start)
        if group == "shortcode":
            return self._read_shortcode(start, end)
        if group == "braces":
            return self._read_braces(start, end)
        if group == "label":
            self.labels.add(match[group])
        elif group == "tag":
            self.has_mdx |= match[0][1].isupper() and self._is_alone(start, end, indent=0)
            self._hide("verbatim", start, end, "tag")
        elif group in ("module", "statement", "formula"):
            self.has_mdx |= group == "module"
            self._hide("barrier", start, end)
        elif group:
            self._hide("verbatim", start, end, "icon" if group == "icon" else "template")
        return end

    def _find(self, ending: str, start: int, limit: int, within_paragraph: bool = False) -> int | None:
        """The end of the next match of `ending`. Searches that fail are not repeated, to stay linear."""
        if start < self._unclosed.get(ending, 0):
            return None
        pattern = rf"{ending}|(?P<gap>\n[ \t>]*(?:\n|```))" if within_paragraph else ending
        match = re.compile(pattern).search(self._text, start, limit)
        if match and not match.lastgroup:
            return match.end()
        self._unclosed[ending] = match.start() if match else limit
        return None

    def _read_line(self, line_start: int, start: int) -> int:
        """Hide a line such as `:::tip[Title]`, but for its title, and with any settings under it."""
        text = self._text
        line_end = len(text) if (found := text.find("\n", start)) < 0 else found
        end = start + len(text[start:line_end].rstrip())
        line = text[start:end]
        if (title := _TITLES.fullmatch(text, start, end)) and title[title.lastindex or 0]:
            self._hide("barrier", start, title.start(title.lastindex or 0))
            self._scan(*title.span(title.lastindex or 0))
            self.title_ends.append(end)
            start = title.end(title.lastindex or 0)
        if code := re.fullmatch(r"(///+) ?html *\| *(?:pre|code|script|style|textarea)\b.*", line):
            end = self._find(rf"(?m)^[ \t>]*{code[1]}[ \t]*$", end, len(text)) or end
        elif line.startswith((":::", "///")) and line.strip(":/"):
            deeper = rf"(?:[ \t]*\n)+[ \t]{{{text.index(line[0], line_start) - line_start + 1},}}"
            settings = re.compile(rf"{deeper}[a-z_][\w-]*:(?![^ \n]).*(?:{deeper}\S.*)*").match(text, end)
            end = settings.end() if settings else end
        elif re.fullmatch("-+8<-+", line):  # The names of files to include follow, up to another such line.
            end = self._find(rf"(?m)^[ \t>]*{line}[ \t]*$", end, len(text)) or end
        if line.startswith((":::", "///")) and not title:
            self.blocks.append(SourceRange("barrier", start, end, "template"))
            return end
        return self._hide("barrier", start, end)

    def _read_shortcode(self, start: int, end: int) -> int:
        self.has_shortcodes = True
        if start in self._partners:
            closer, closer_end = self._partners[start]
            if closer >= end and self._holds_code(start, end, closer):
                end = closer_end
                return self._hide("barrier" if self._is_alone(start, end) else "verbatim", start, end)
        is_block = start in self._partners or start in self._closers or self._is_alone(start, end)
        return self._hide("barrier" if is_block else "verbatim", start, end)

    def _holds_code(self, start: int, end: int, closer: int) -> bool:
        name = _SHORTCODE_NAME.match(self._text, start)
        assert name
        if _CODE_NAME.search(name[3]) or re.search(r"\s(?:code)?lang(?:uage)?=", self._text[start:end]):
            return True
        # Between `{{% %}}` is Markdown. Between `{{< >}}` is whatever the shortcode makes of it.
        has_markup = re.compile(r"```|\{\{[<%]|^[ \t]*<", re.MULTILINE).search(self._text, end, closer)
        return name[1] == "<" and not has_markup and looks_like_code(self._text[end:closer])

    def _read_braces(self, start: int, end: int) -> int:
        is_flag = not self._is_mdx and _FLAG.match(self._text, start)
        if is_flag or _IS_ATTRIBUTE_LIST.match(self._text, start):
            return self._hide("barrier", start, end, "attributes")
        if self._is_alone(start, end):
            return self._hide("barrier", start, end)
        return self._hide("anchor" if self._text.startswith("{/*", start) else "verbatim", start, end)

    def _opens_line(self, start: int) -> bool:
        before = self._text[max(start - 80, 0) : start].rpartition("\n")[2]
        return bool(re.fullmatch(_CONTAINERS, before))

    def _is_alone(self, start: int, end: int, indent: int = 80) -> bool:
        """Whether nothing else is on its lines."""
        before = ("\n" + self._text[max(start - indent - 1, 0) : start]).rpartition("\n")[2]
        is_first = len(before) <= indent and not before.strip(" \t>")
        return is_first and bool(re.compile(r"[ \t]*(?:\n|\Z)").match(self._text, end))

    def _masked(self) -> str:
        if self._is_mdx:
            self._set_blocks_apart()
        self.blocks.sort(key=lambda span: span.start)
        blank = {span.start for span in self.blocks}
        parts, done = [], 0
        for span in sorted([*self.hidden, *self.blocks], key=lambda span: span.start):
            if span.name == "fence":
                continue
            mask = templates.mask(span.end - span.start)
            if span.start in blank:
                mask = " " * len(mask)
            elif span.kind == "barrier" and _OPENS_BODY.match(self._text, span.start):
                mask = (
                    "-   " + mask[4:]
                )  # As a list item, it keeps its indented body from being read as code.
            parts += [self._text[done : span.start], mask]
            done = span.end
        return "".join([*parts, self._text[done:]])

    def _set_blocks_apart(self) -> None:
        """In MDX, a line that has only tags ends a paragraph, as a blank line does."""
        row: list[SourceRange] = []
        for span in self.hidden:
            if span.name == "tag":
                is_next = row and not self._text[row[-1].end : span.start].strip(" \t")
                row = row if is_next else []
                row.append(span)
                if self._is_alone(row[0].start, span.end):
                    self.blocks += row
        for span in self.blocks:
            span.kind = "barrier"
        self.hidden = [span for span in self.hidden if (span.name, span.kind) != ("tag", "barrier")]


def _paired_shortcodes(text: str) -> Iterator[tuple[int, tuple[int, int]]]:
    """The start of each shortcode that has a closing one, with the start and end of that."""
    opened: dict[str, list[int]] = defaultdict(list)
    for match in re.finditer(_SHORTCODE, text):
        if not (name := _SHORTCODE_NAME.match(match[0])):
            continue
        if name[2] and opened[name[3]]:
            yield opened[name[3]].pop(), match.span()
        elif not name[2] and not re.search(r"/\s*[>%]\}\}\Z", match[0]):
            opened[name[3]].append(match.start())
