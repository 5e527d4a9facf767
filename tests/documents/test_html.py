"""HTML pages and fragments. html5lib, another reader of the standard, says what a browser would see."""

import random

import pytest

from keras_transformer.documents.formats.html import HtmlDocument
from keras_transformer.documents.segments import Anchor, Close, Open, Verbatim
from keras_transformer.errors import UserError
from tests.documents.web_pages import body, characters, prose, scrambled, shouted, shown, structure, visible

pytestmark = pytest.mark.quick

HELP = """<!DOCTYPE html>
<html lang="en">
<head><title>Getting started</title>
<style>body { color: red; }</style></head>
<body>
<p>Click <b>Save</b> to keep it, or read the <a href="https://example.com/?id=42&amp;lang=en">guide</a>.</p>
<p>Your password must have at least
<strong>12 characters</strong> and one number.</p>
<img src="img/save.png" alt="The save button">
<script>var message = "Hello world";</script>
</body>
</html>
"""


def read(text, languages=None):
    return HtmlDocument(text, "page.html", languages)


def test_only_the_prose_and_the_language_of_a_page_change():
    page = read(HELP, ("en", "de"))
    assert [segment.line for segment in page.segments] == [3, 6, 7, 9]
    assert shown(page)[2] == "Your password must have at least <12 characters> and one number."
    guide = ("Lies die ", Open(1), "Hilfe", Close(1), " & ", Open(0), "sichere", Close(0), ".")
    assert page.render([("Los geht's",), guide, None, ('Der Knopf "Sichern"',)]) == (
        HELP.replace('"en"', '"de"')
        .replace("Getting started", "Los geht's")
        .replace("Click <b>Save</b> to keep it, or read the ", "Lies die ")
        .replace("guide</a>.", "Hilfe</a> &amp; <b>sichere</b>.")
        .replace("The save button", "Der Knopf &quot;Sichern&quot;")
    )


@pytest.mark.parametrize(
    ("html", "segments"),
    [
        ("Fish &amp; chips&nbsp;&#8364;5 &lt 6", ["Fish & chips\xa0€5 < 6"]),
        ("<ul><li>One<li>Two <i>more</i></ul><p>Three<p>Four", ["One", "Two <more>", "Three", "Four"]),
        ("Run <code>ls <b>-l</b></code> or <kbd>F1</kbd>", ["Run $ or $"]),
        ("<pre>a b</pre><textarea placeholder=Name>a <b>c</textarea><!-- a note -->", ["Name"]),
        ("Be <svg><title/><text>x</text></svg> or <math><mi>x</mi></math> now", ["Be ^ or $ now"]),
        ("Try <span translate=no>Acme</span> and <b class='x notranslate'>Go</b>", ["Try $ and $"]),
        ("<div translate=no>No <i translate=yes>yes</i><img alt=No><p>No</div>Yes", ["yes", "Yes"]),
        ("<button><i class=material-icons>search</i> Find</button>", ["Find"]),
        ("Hi [[ user ]] [% user.name %][% IF a %]there[% END %]", ["Hi $ $", "there"]),
        ("<p translate=no>No<p>Yes", ["Yes"]),
        ("<tr><td translate=no>No<td>Yes", ["Yes"]),
        ("<p>Run <code>this<p>and this", ["Run"]),  # a browser opens <code> again in the next paragraph
        ("<script translate=yes>go()</script>", []),
        ("<nav><a href=a>Home</a> | <a href=b>About us</a></nav>", ["Home", "About us"]),
        ("<b>Very</b> <i>good</i>", ["<Very> <good>"]),
        ("Main Street<br>London, which is<br>\nfar", ["Main Street", "London, which is ^ far"]),
        ("<i class=icon></i> It is true<sup>1</sup> here", ["It is true^ here"]),
        ("<noscript><p>Turn <b>it</b> on</p></noscript>", ["Turn <it> on"]),
        ("<template><p>Later</p></template>", ["Later"]),
        ("a <b>b <i>c</b> d</i> e", ["a ^b ^c^ d^ e"]),
        ("<input type=submit value=Go><input value=raw><option label=One value=one>", ["Go", "One"]),
        ("<meta name=description content='A shop'><meta name=viewport content=wide>", ["A shop"]),
        ("<a title='See ?a=1&copy=2 &amp; R&copyD' aria-label=Close></a>", ["See $ & R&copyD", "Close"]),
        ("Hi {{ a < b }} ${c}{% if x > 1 %}one{% else %}two{% endif %}", ["Hi $ $", "one", "two"]),
        ("<p>Hi <?= $a->b ?><?php echo_all('<p>x</p>'); ?><% if a %>you", ["Hi $", "you"]),
        ("<p><mat-icon>delete</mat-icon> Remove it</p><b class=icon>New here</b>", ["Remove it", "New here"]),
        ('Hi {{ names|join("</b>, <b>") }} too', ["Hi $ too"]),
        ("@if (a < b) { Come in. } @else { Go away. }", ["Come in.", "Go away."]),
        ("<a hreflang=fr lang=fr>Français</a> <a hreflang=en>English</a> <a hreflang=de>Help</a>", ["Help"]),
        ("<select><option value=zh-CN>简体中文<option value=de>German</select>", ["German"]),
        ('<img alt="Of {{ _("me") }}" {% if a %}hidden{% endif %}>', ["Of $"]),
    ],
)
def test_what_is_offered(html, segments):
    assert shown(read(html)) == segments


def test_an_attribute_inside_a_moved_tag_is_translated():
    page = read("See <img alt=cat> and <b translate=no>x <i translate=yes title='it'>y</i></b> now")
    translations = [(Verbatim(1), " & ", Anchor(0)), ("die Katze",), ("geht's",), ("z",)]
    assert page.render(translations) == (
        "<b translate=no>x <i translate=yes title='geht&#39;s'>z</i></b> &amp; <img alt=\"die Katze\">"
    )


@pytest.mark.parametrize(
    ("html", "target", "wanted"),
    [
        ("<html><meta charset=ISO-8859-1>", "de", '<html lang="de"><meta charset=utf-8>'),
        ("<HTML LANG='en-GB'><p lang=en>", "ar", "<HTML dir=\"rtl\" LANG='ar'><p lang=ar>"),
        *[("<html>", tag, f'<html lang="{tag}" dir="rtl">') for tag in ("pbt", "arz", "acm", "pa-PK")],
        ("<html dir=rtl>", "kas-Deva", '<html lang="kas-Deva" dir=ltr>'),
        ('<html lang="{{ lang }}"><meta charset="UTF-8">', "de", None),
        (
            "<?xml encoding='cp1252'?><meta http-equiv=Content-Type content='text/html; charset=cp1252'>",
            "de",
            "<?xml encoding='utf-8'?><meta http-equiv=Content-Type content='text/html; charset=utf-8'>",
        ),
    ],
)
def test_the_language_and_charset_are_declared(html, target, wanted):
    assert read(html, ("en", target)).render([]) == (wanted or html)


def test_a_passage_in_another_language_is_left_and_reported():
    page = read("<p>Say\n<q lang=fr>bonjour</q> now", ("en", "de"))
    assert shouted(page) == "<p>SAY <q lang=fr>bonjour</q> NOW"
    assert page.skipped == [(2, 'it is marked as lang="fr"')]


def test_misnested_tags_must_keep_their_order():
    page = read("a <b>b <i>c</b> d</i> e")
    assert page.fits(0, ("x", Anchor(0), Anchor(1), "y", Anchor(2), Anchor(3), "z"))
    assert not page.fits(0, ("x", Anchor(2), Anchor(1), "y", Anchor(0), Anchor(3), "z"))


def test_a_translation_opens_no_template():
    written = read("Hi {{ a }}").render([("{{ b }} {% c %} ${d} {name} {", Verbatim(0))])
    assert (
        written == "[[ b ]] [% c %] $[d] [name] [".replace("[", "&#123;").replace("]", "&#125;") + "{{ a }}"
    )


@pytest.mark.parametrize(
    "text",
    [
        "&#123;&#123; user.name &#125;&#125;",
        "&#91;% INCLUDE a %&#93;",
        "&#91;&#91;a&#93;&#93;",
        "jo&#64;a.org",
    ],
)
def test_what_was_escaped_stays_escaped(text):
    assert shouted(read(f"<p title='a {text}'>write {text} here")) == f"<p title='A {text}'>WRITE {text} HERE"


def test_translations_that_make_a_template_together_are_found():
    page = read("<p>One<p>Two<p>Three<p>Four")
    translations = [("Eins",), ("Zwei [%",), ("Drei %]",), ("Vier",)]
    assert all(page.fits(index, one) for index, one in enumerate(translations))
    assert page.misfits(translations) == {1}


def test_a_language_in_a_menu_is_not_reported_but_a_plural_is():
    assert read("<a lang=fr href=/fr/>Français</a>", ("en", "de")).skipped == []
    page = read("You have {n, plural, =0 {no mail} other {{{n}} mails}} now")
    assert (shown(page), page.skipped) == (["You have $ now"], [(1, "a plural or select in ICU's syntax")])


def test_deep_nesting_is_refused():
    with pytest.raises(UserError, match=r"page\.html, line 2: .* nested more than 100 deep"):
        read("<p>\n" + "<b>x" * 101)
    assert len(read("<div>x" * 2000).segments) == 2000


WORDS = ["one", "two\n three", "é😀", "&amp;", " &lt; ", "5", " A < b", "'"]
ATOMS = ["<br>", "<img src=a alt='a &quot;cat'>", "<!-- c -->", "<code>x</code>", "<u translate=no>No</u>"]


def random_inline(rng, sloppy, tags=("b", "i", "span", "a")):
    parts = []
    for _ in range(rng.randint(1, 5)):
        if tags and rng.random() < 0.3:
            tag = rng.choice(tags)
            inside = random_inline(rng, sloppy, [other for other in tags if other != tag])
            end = rng.choice(["", "</b>", "</span>"]) if rng.random() < sloppy else f"</{tag}>"
            parts.append(f"<{tag}{rng.choice(['', ' title=Tip', ' class=k'])}>{inside}{end}")
        else:
            parts.append(rng.choice(rng.choice([WORDS, WORDS, ATOMS])))
    return rng.choice([" ", "\n", ""]).join(parts)


def random_page(rng, sloppy):
    blocks = ["<p>{}", "<h2>{}</h2>\n", "<ul><li>{}<li>{}</ul>", "<table><tr><td>{}<td>{}</table>"]
    blocks += ["<div>{}<p>{}</p></div>", "<script>a < b</script>", "<div translate=no>{}</div>"]
    return "".join(
        block.format(random_inline(rng, sloppy), random_inline(rng, sloppy))
        for block in rng.choices(blocks, k=3)
    )


def test_any_translation_of_a_random_page_keeps_its_structure_and_stays_text():
    for seed in range(300):
        rng = random.Random(seed)
        html = random_page(rng, sloppy=0)
        page = read(html)
        contents = [segment.content for segment in page.segments]
        assert page.render(contents) == html
        translations = [scrambled(content, rng) for content in contents]
        translations = [new if page.fits(index, new) else None for index, new in enumerate(translations)]
        old, new = body(html), body(page.render(translations))
        assert structure(new) == structure(old), seed
        written = [one or content for one, content in zip(translations, contents, strict=True)]
        assert characters([*visible(new), *prose(contents)]) == characters([*visible(old), *prose(written)])


def test_a_sloppy_page_looks_the_same_to_a_browser_but_for_its_prose():
    for seed in range(300):
        html = random_page(random.Random(seed), sloppy=0.4)
        old, new = body(html), body(shouted(read(html)))
        assert structure(new) == structure(old), seed
        assert characters(new.itertext()) == characters(upper_prose(old)), seed


def upper_prose(element):
    if element.get("translate") == "no" or element.tag in ("code", "script") or callable(element.tag):
        yield from element.itertext() if isinstance(element.tag, str) else [element.text]
        return
    yield (element.text or "").upper()
    for child in element:
        yield from upper_prose(child)
        yield (child.tail or "").upper()
