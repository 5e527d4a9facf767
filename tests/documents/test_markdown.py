"""Markdown files. markdown-it, a parser that the product does not use, says what they mean."""

import random

import pytest
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from keras_transformer.documents.formats.markdown import MarkdownDocument
from keras_transformer.documents.segments import Anchor, Close, Open, Verbatim
from keras_transformer.errors import UserError
from tests.documents.web_pages import body, characters, prose, scrambled, shouted, shown, structure, visible

pytestmark = pytest.mark.quick

QUICK_START = """# Quick start

Install the **latest version** with `pip install acme`, then read the [guide](https://example.com/a_b.html).

```bash
acme sync --delete --source ~/my_files
```

| Option | Meaning |
|---|---|
| `--force` | Overwrite existing files |

- Open the settings.
  - Choose a folder.
"""
PARSER = (
    MarkdownIt("commonmark")
    .enable(["table", "strikethrough"])
    .use(footnote_plugin)
    .use(dollarmath_plugin, allow_space=False)
)


def read(text):
    return MarkdownDocument(text, "notes.md", None)


def page(markdown):
    return body(PARSER.render(markdown).replace("<s>", "<del>").replace("</s>", "</del>"))


def test_only_the_prose_changes():
    wanted = QUICK_START
    for words in [
        *["Quick start", "Install the", "latest version", "with", "then read the", "guide", "Option"],
        *["Meaning", "Overwrite existing files", "Open the settings", "Choose a folder"],
    ]:
        wanted = wanted.replace(words, words.upper())
    document = read(QUICK_START)
    assert shouted(document) == wanted
    assert [segment.line for segment in document.segments] == [1, 3, 9, 9, 11, 13, 14]
    assert shown(document)[1] == "Install the <latest version> with $, then read the <guide>."


@pytest.mark.parametrize(
    ("markdown", "wanted"),
    [
        ("---\ntitle: a\n---\né *b*\n\n---\nc: d\n---\n", "---\ntitle: A\n---\nÉ *B*\n\n---\nC: D\n---\n"),
        ("+++\ntitle = 'a'\n+++\nb", "+++\ntitle = 'A'\n+++\nB"),
        ("> [!NOTE]\n> one\n> two ~~three~~", "> [!NOTE]\n> ONE TWO ~~THREE~~"),
        ("- [x] done[^a]\n\n[^a]: why", "- [x] DONE[^a]\n\n[^a]: WHY"),
        ("a [b], [b][] ![b] [c][b]\n\n[b]: /u 'tip'", "A [B][b], [B][b] ![B][b] [C][b]\n\n[b]: /u 'TIP'"),
        ('[![build](a.svg "tip")](b)', '[![BUILD](a.svg "TIP")](b)'),
        ("at <http://a.b> or https://a.b/_c_/d.", "AT <http://a.b> OR https://a.b/_c_/d."),
        ("so $a_b$ and \\(c^2\\) too\n\n$$\nd\n$$", "SO $a_b$ AND \\(c^2\\) TOO\n\n$$\nd\n$$"),
        ("> one  \n> two\\\n> Three", "> ONE  \n> TWO\\\n> THREE"),
        ("    code\n\n\\*a\\* &lt;b&gt; &copy;", "    code\n\n\\*A\\* &lt;b&gt; ©"),
        ("press <kbd>esc</kbd> or <b title=tip>go</b>", 'PRESS <kbd>esc</kbd> OR <b title="TIP">GO</b>'),
        ("> <div>\n> one *a*\n> two\n> </div>", "> <div>\n> ONE *A* TWO\n> </div>"),
        ("<div translate=no>\n\na *b*\n\n</div>\n\nc", "<div translate=no>\n\na *b*\n\n</div>\n\nC"),
        ('!!! note "read"\n\n    one\n\n        code', '!!! note "READ"\n\n    ONE\n\n        code'),
        ('!!! tip\n    a\n\n    === "b"\n\n        c', '!!! tip\n    A\n\n    === "B"\n\n        C'),
        ('```\n!!! note "a"\n```\n:::tip a title\nb\n:::', '```\n!!! note "a"\n```\n:::tip A TITLE\nB\n:::'),
        ("term\n: its *meaning* :tada:", "TERM\n: ITS *MEANING* :tada:"),
        *[(f"a\n\n{line}\n", f"A\n\n{line}\n") for line in ["import A from '@b/a';", '--8<-- "a b.md"']],
        ("# title {#the-id}\n:::tip\nsome\n:::", "# TITLE {#the-id}\n:::tip\nSOME\n:::"),
        (
            "see {{ a_b | c }} [[a page]]\n{% include a.md %}",
            "SEE {{ a_b | c }} [[a page]]\n{% include a.md %}",
        ),
    ],
)
def test_each_construct(markdown, wanted):
    assert shouted(read(markdown)) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "Es kostet $5 oder $6 (ca. 3 * 2), d. h. a < b & c > d!",
        "Die Datei my_file.txt liegt in ~/docs und C:\\Temp [sic], Nr. #1 - gut.",
        "3.5 Sterne: Anna hat %s",
    ],
)
def test_ordinary_prose_gets_no_backslashes(text):
    assert read("a").render([(text,)]) == text


@pytest.mark.parametrize(
    ("markdown", "translation", "wanted"),
    [
        ("a", ("1. Mai",), "1\\. Mai"),
        ("# a", ("1. Mai #",), "# 1. Mai \\#"),
        ("a", ("www.a.de, http://a.de",), "www\\.a.de, http&#58;//a.de"),
        ("a _b_", ("Haupt", Open(0), "datei", Close(0)), "Haupt*datei*"),
        ("a **b**", ("x", Open(0), " y ", Close(0), "z"), "x **y** z"),
        ("a **b**", ("x", Open(0), "„y“", Close(0), "z"), "x<strong>„y“</strong>z"),
        ("a [b](c)", ("Los!", Open(0), "y", Close(0)), "Los\\![y](c)"),
        ("a[^1] b\n\n[^1]: 2", (Anchor(0), ": x"), "[^1]&#58; x\n\n[^1]: 2"),
        ("a\\\nb", ("x", Anchor(0), " - y"), "x\\\n\\- y"),
    ],
)
def test_a_translation_is_written_so_that_it_parses(markdown, translation, wanted):
    assert read(markdown).render([translation]) == wanted


def test_what_cannot_be_written_does_not_fit():
    document = read("a `b` and `c`")
    touching = ("x ", Verbatim(0), Verbatim(1))
    assert document.fits(0, ("x ", Verbatim(1), " ", Verbatim(0)))
    assert not document.fits(0, touching)
    assert document.render([touching]) == "a `b` and `c`"


def test_deep_nesting_is_refused():
    with pytest.raises(UserError, match=r"notes\.md, line 1: .* nested more than 100 deep"):
        read("*a " * 101 + "b* " * 101)


WORDS = ["one", "two three", "é😀", "&amp;", "\\*", "5", "a_b", "Four.", "(five)"]
ATOMS = ["`x`", "![a cat](c.png)", "<http://a.b>", "$y$", "<kbd>F1</kbd>", "<img src=a alt=cat>"]
LINKS = ["[{}](/u)", '[{}](/u "tip")', "[{}][ref]", "[ref]", "[ref][]"]
STYLES = ["*{}*", "**{}**", "_{}_", "~~{}~~", "<b>{}</b>"]


def random_inline(rng, breaks, wrappers=(*STYLES, *LINKS)):
    text = rng.choice(WORDS[:2])
    for _ in range(rng.randint(0, 4)):
        text += rng.choice([" ", " ", *breaks])
        if wrappers and rng.random() < 0.4:
            wrapper = rng.choice(wrappers)
            rest = [one for one in wrappers if one[0] != wrapper[0]]
            text += wrapper.format(random_inline(rng, breaks, rest) + " end") + " and"
        else:
            text += rng.choice(WORDS) + rng.choice(
                ["", " " + rng.choice(ATOMS).replace("<http://a.b>", "`z`")]
            )
    return text


def random_document(rng):
    def lines(indent):
        return random_inline(rng, ["\n" + indent, "\\\n" + indent])

    def line():
        return random_inline(rng, [])

    blocks = [
        lambda: lines("") + " <http://a.b> too",
        lambda: f"## {line()}",
        lambda: f"{line()}\n===",
        lambda: f"> {lines('> ')}",
        lambda: f"- {lines('  ')}\n  1. {lines('     ')}",
        lambda: f"| {line()} | b |\n|---|---|\n| c | {line()} |",
        lambda: "```\n*code*\n```",
        lambda: "<div>\nsome <i>html</i>\nhere\n</div>",
    ]
    chosen = [block() for block in rng.sample(blocks, 3)]
    return "\n\n".join([*chosen, "a note[^1] here", f"[^1]: {line()}", "[ref]: /r\n"])


def test_any_translation_of_a_random_document_keeps_its_structure_and_stays_text():
    fitting = []
    for seed in range(300):
        rng = random.Random(seed)
        markdown = random_document(rng)
        document = read(markdown)
        contents = [segment.content for segment in document.segments]
        assert document.render(contents) == markdown
        translations = [scrambled(content, rng) for content in contents]
        fits = [document.fits(index, new) for index, new in enumerate(translations)]
        fitting += fits
        old, new = page(markdown), page(document.render(translations))
        assert structure(new) == structure(old), seed
        written = [one if ok else own for one, ok, own in zip(translations, fits, contents, strict=True)]
        assert characters([*visible(new), *prose(contents)]) == characters([*visible(old), *prose(written)])
    assert sum(fitting) > 0.95 * len(fitting)
