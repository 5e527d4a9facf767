"""Markdown files. markdown-it, a parser that the product does not use, says what they mean."""

import random
import time
import tomllib

import pytest
import yaml
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from keras_transformer.documents.formats.markdown import MarkdownDocument
from keras_transformer.documents.segments import Anchor, Close, Open, Verbatim
from keras_transformer.errors import UserError
from tests.documents.stand_in_models import contents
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
        ("@anna file", (Verbatim(0), "-Datei"), "@anna Datei"),
        ("www.a.de page", (Verbatim(0), "-Seite"), "www.a.de Seite"),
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


@pytest.mark.parametrize(
    ("markdown", "segments"),
    [
        ("::: garden.tools\n    options:\n      heading: the house\n\nText", ["Text"]),
        ("::: tip Good to know\nText\n:::", ["Good to know", "Text"]),
        ("*[SLA]: Service level\n*[FAQ]: Questions", ["Service level", "Questions"]),
        ("Text\n\n:material-check: Go on :tada: now", ["Text", "Go on $ now"]),
        ("%% some plug-in's line\nText\n@@include(a b)", ["Text"]),
        ("--8<--\nsome file\n--8<--\n\nText", ["Text"]),
        ("$$\na\n= b\n\n- c\n$$\n\nText", ["Text"]),
        ("Get [get-tool.py](a) from [example.org](b) now", ["Get $ from $ now"]),
        ("Call run(), a=b, std::sort or useState, e.g. (twice).", ["Call $, $, $ or $, e.g. (twice)."]),
        ("Ask @anna-smith about garden/tools#4 and/or file(s)", ["Ask $ about $ and/or file(s)"]),
        ("See [the class][garden.Tool] and {name} now", ["See <the class> and $ now"]),
        ("[English](README.md) | [Français](README.fr.md) | [Help](help.md)", ["Help"]),
        (
            "{{< tab >}}\nname: oak\nage: 3\n{{< /tab >}}\n{{< tab >}}\nIt is old.\n{{< /tab >}}",
            ["It is old."],
        ),
        ('{{< card link="a" title="A *big* tree" >}}', ["A <big> tree"]),
        ("Text\n\nimport A from 'a'\n\n<A>\n\n    Indented\n\n</A>", ["Text", "Indented"]),
        ("Term|Meaning\n:--|:--\noak|A tree", ["Term", "Meaning", "oak", "A tree"]),
        ("/// caption\nTerm | Meaning\n--- | ---\noak | A tree\n///", ["Term", "Meaning", "oak", "A tree"]),
        ("a. One\nb. Two\n\nii) Three", ["One", "Two", "Three"]),
        ("> [!warning | inline] Title\n> Text", ["Title", "Text"]),
        ("Use this to\nexport default values", ["Use this to export default values"]),
        ("---\n\nNo settings here.\n\n---\nText", ["No settings here.", "Text"]),
    ],
)
def test_only_what_is_recognisably_prose_is_offered(markdown, segments):
    document = read(markdown)
    assert shown(document) == segments
    assert not document.skipped


def test_what_is_copied_is_counted():
    assert read("Run `ls` in ~/docs.\n\n```\ncode\n```\n\n{% end %}").copied == 4


@pytest.mark.parametrize(
    "text",
    [
        r"\{name\}",
        r"\<button\>",
        r"\:smile\:",
        r"jo\@example.org",
        r"\#12",
        r"5\$ 6\$",
        "&#91;1&#93;",
    ],
)
def test_what_was_escaped_stays_escaped(text):
    assert shouted(read(f"write {text} here")) == f"WRITE {text} HERE"


@pytest.mark.parametrize("new", ["Achtung: kalt", "no", "2024-01-01", '\'s "geht" \\ #1', "[a] & *b", "- x"])
@pytest.mark.parametrize(
    "value", ["A b", "'A ''b'''", '"A \\"b\\" \\u00e9"', ">-\n  A\n  b", "|-\n  A b", "A\n  b # why"]
)
def test_a_title_in_yaml_is_read_back_as_its_translation(value, new):
    document = read(f"---\n\nslug: a-b\ntitle: {value}\ntags: [Trees]\n---\n")
    settings = yaml.safe_load(document.render([(new,)])[4:-4])
    assert settings == {"slug": "a-b", "title": new, "tags": ["Trees"]}


@pytest.mark.parametrize("value", ['"A \\"b\\""', '"A b" # why', '"""\\\n  A \\\n  b"""'])
def test_a_title_in_toml_is_read_back_as_its_translation(value):
    document = read(f"+++\ntitle = {value}\n[menu]\ntitle = 'Key'\n+++\n")
    settings = tomllib.loads(document.render([('Der "Baum" \\ da',)])[4:-4])
    assert settings == {"title": 'Der "Baum" \\ da', "menu": {"title": "Key"}}


def test_front_matter_that_cannot_be_read_is_copied_and_reported():
    document = read("---\ntitle: a: b\n---\nc")
    assert shouted(document) == "---\ntitle: a: b\n---\nC"
    assert document.skipped == [(1, "the front matter cannot be read")]


def in_site(folder, files, page, text):
    for name, content in {**files, page: text}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return MarkdownDocument(text, str(folder / page), None)


ATTRIBUTES = "markdown_extensions: [attr_list]"


@pytest.mark.parametrize(
    ("files", "page", "ending"),
    [
        ({}, "a.md", '<a id="tea--cake"></a><a id="tea-cake"></a>'),
        ({}, "a.mdx", '<a id="tea--cake"></a>'),
        ({"mkdocs.yml": "site_name: a"}, "docs/a.md", '<a id="tea-cake"></a>'),
        ({"mkdocs.yml": "]"}, "docs/a.md", '<a id="tea-cake"></a>'),
        ({"mkdocs.yml": ATTRIBUTES}, "README.md", '<a id="tea--cake"></a><a id="tea-cake"></a>'),
        ({"mkdocs.yml": "INHERIT: b.yml\ndocs_dir: en", "b.yml": ATTRIBUTES}, "en/a.md", " { #tea-cake }"),
        (
            {"mkdocs.yml": "markdown_extensions: {extra: , toc: {separator: _}}"},
            "docs/a.md",
            " { #tea_cake }",
        ),
        ({"hugo.toml": ""}, "content/a.md", " {#tea--cake}"),
        (
            {"config/_default/hugo.yaml": "markup: {goldmark: {parser: {autoIDType: blackfriday}}}"},
            "content/a.md",
            " {#tea-cake}",
        ),
        ({"website/docusaurus.config.ts": ""}, "docs/a.md", " \\{#tea--cake}"),
    ],
)
def test_a_heading_keeps_its_id_in_the_syntax_of_its_site(tmp_path, files, page, ending):
    document = in_site(tmp_path, files, page, "## Tea & cake")
    assert document.render([("Kaffee",)]) == f"## Kaffee{ending}"
    assert document.render([None]) == "## Tea & cake"


def test_words_that_a_snippet_may_define_as_a_link_are_copied(tmp_path):
    files = {"mkdocs.yml": "markdown_extensions: [pymdownx.snippets]"}
    assert shouted(in_site(tmp_path, files, "docs/a.md", "see [the shed] now")) == "SEE [the shed] NOW"


def test_a_rule_under_an_admonition_makes_no_heading(tmp_path):
    document = in_site(tmp_path, {}, "a.mdx", ":::tip\nOne\n:::\n---\n")
    assert document.render([("Eins",)]) == ":::tip\nEins\n:::\n---\n"


def test_an_issue_that_moves_to_the_front_begins_no_heading(tmp_path):
    document = in_site(tmp_path, {"mkdocs.yml": ""}, "docs/a.md", "- Fixed #12")
    assert document.render([(Verbatim(0), " behoben")]) == "- &#32;#12 behoben"


@pytest.mark.parametrize("own", ["{#a}", "{: #\\6.0 }", '{ .wide id="a" }'])
def test_a_heading_with_its_own_id_gets_no_other(tmp_path, own):
    document = in_site(tmp_path, {"mkdocs.yml": ATTRIBUTES}, "docs/a.md", f"# One {own}")
    assert document.render([("Eins",)]) == f"# Eins {own}"


def test_a_string_gets_only_the_ids_that_it_links_to():
    written = read("# One\n\n# Two\n\n[1](#two)").render([("Eins",), ("Zwei",)])
    assert written == '# Eins\n\n# Zwei<a id="two"></a>\n\n[1](#two)'


@pytest.mark.parametrize(
    ("files", "page", "text", "is_left"),
    [
        ({"hugo.toml": "permalinks.posts = '/:title/'"}, "content/posts/a.md", "title: Old\nslug: a", True),
        ({"hugo.toml": "permalinks.page.posts = '/:slug/'"}, "content/posts/a.md", "title: Old", True),
        ({"hugo.toml": "permalinks.posts = '/:slug/'"}, "content/posts/a.md", "title: Old\nslug: a", False),
        ({"hugo.toml": "permalinks.posts = '/:title/'"}, "content/docs/a.md", "title: Old", False),
        ({"mkdocs.yml": "plugins: [blog]"}, "docs/blog/posts/a.md", "title: Old", True),
        ({"mkdocs.yml": "plugins: [blog]"}, "docs/blog/posts/a.md", "date: 1\n---\n# Old\n", True),
    ],
)
def test_a_title_that_gives_the_page_its_address_is_left(tmp_path, files, page, text, is_left):
    document = in_site(tmp_path, files, page, f"---\n{text}\n---\n")
    assert ("Old" in shouted(document)) == bool(document.skipped) == is_left


def test_a_translation_that_changes_the_structure_is_found_among_the_others():
    document = read("Zero\n\nSee www.example.org now\n\nTwo")
    translations = [("Null",), ("Siehe", Verbatim(0)), ("Zwei",)]
    assert document.fits(1, translations[1])
    assert document.misfits(translations) == {1}


UNCLOSED = [
    "{ ",
    "{{< a >}} ",
    "{{ ' ",
    "<A b=' ",
    "<!-- ",
    "` `` ",
    "```a\n",
    "$$a\n",
    "\\[\n",
    "\\( ",
    "[a] [",
]


@pytest.mark.parametrize("name", ["a.md", "a.mdx"])
@pytest.mark.parametrize("piece", UNCLOSED)
def test_syntax_that_is_never_closed_takes_linear_time(name, piece):
    def seconds(count):
        start = time.process_time()
        MarkdownDocument(f"Text\n\n{piece * count}", name, None)
        return time.process_time() - start

    assert seconds(4000) < 20 * seconds(500) + 0.3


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


@pytest.mark.parametrize(
    ("page", "prose"),
    [
        (
            "Use [intelfx/pure](https://example.com/intelfx/pure) and/or this.\n",
            ["Use [V] and/or this."],
        ),
        ("/// html | pre\nSome words.\n\nMore words.\n///\n\nThe end.\n", ["The end."]),
    ],
)
def test_a_name_in_a_link_and_a_block_of_preformatted_text_are_copied(page, prose):
    assert contents("Markdown", page) == prose
