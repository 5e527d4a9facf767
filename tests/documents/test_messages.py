"""Messages in JSON. `json` and another parser of ICU's messages say what a file means."""

import json
import random

import pytest
from pyicumessageformat import Parser

from keras_transformer.documents.formats.messages import JsonDocument
from keras_transformer.documents.segments import Close, Open, Verbatim
from keras_transformer.errors import UserError
from tests.documents.web_pages import scrambled, shouted, shown

pytestmark = pytest.mark.quick

ENGLISH = """{
  "greeting": "Hello, {name}!",
  "inbox": "You have {count} new messages.",
  "nested": { "delete": "Delete {{file}} from the server?", "list": ["Save", 1.50, 1e3, null, "\\u0035"] }
}
"""


def read(text, languages=None):
    return JsonDocument(text, "en.json", languages)


def message(text, languages=None):
    return read(json.dumps([text]), languages)


def test_only_the_values_that_are_prose_change():
    document = read(ENGLISH)
    assert [segment.line for segment in document.segments] == [2, 3, 4, 4]
    count = Verbatim(0, is_count=True)
    translations = [None, (count, ' "neue" Grüße'), (Verbatim(0), " löschen?"), ("Sichern\n",)]
    assert document.render(translations) == (
        ENGLISH.replace("You have {count} new messages.", '{count} \\"neue\\" Grüße')
        .replace("Delete {{file}} from the server?", "{{file}} löschen?")
        .replace("Save", "Sichern\\n")
    )


@pytest.mark.parametrize(
    ("text", "segments"),
    [
        ("Read <0>the <b>terms</b></0><br/>now", ["Read <the <terms>>^now"]),
        ('See $t(a.b, {"n": 1}), {{- x}}, %{y}, @:a.b and <code>z</code>', ["See $, $, $, $ and $"]),
        ("Hi $USER$, $1 of {n, number, ::percent} &amp; %s", ["Hi $, $ of $ $ %s"]),
        ("no cars | one car | {n} cars", ["no cars ", "one car ", "$ cars"]),
        ("{0} none|{1} one|[2,*] :count cars", [" none", " one", " $ cars"]),
        ("Hi {{ name | upper }}, use '{' and '}'", ["Hi $, use $ and $"]),
        ("It''s {n}", ["It's $"]),
        ("Got {n, plural, =0 {none} other {<b># files</b>}}.", ["Got none.", "Got <$ files>."]),
        ("{n, plural, other {It''s '#'1, isn't it}}", ["It's #1, isn't it"]),
        ('{n, plural, other {<a href="{url}">Open</a> it}}', ["<Open> it"]),
        # `#` is n - 1 here, which cannot be said inside the select.
        ("{n, plural, offset:1 other {# saw {g, select, other {them}}}}", ["$ saw ", "them"]),
        *[(text, [text]) for text in ["OK", "save", "Sign-in", "Loading...", "and/or", "Add a"]],
        *[
            (text, [])
            for text in [
                *["https://a.b/c", "/img/a.png", "logo.svg", "a@b.de", "#ff00aa", "rgb(0, 0, 0)", "12px"],
                *["user_name", "userName", "en-US", "MM/DD/YYYY", "MMM d, yyyy", "{a} {b}", ""],
            ]
        ],
    ],
)
def test_what_is_offered(text, segments):
    assert shown(message(text)) == segments


def test_each_branch_becomes_a_whole_sentence():
    document = message("I deleted {n, plural, one {a file} other {# files}}.")
    count = Verbatim(0, is_count=True)
    translations = [("Ich habe eine Datei gelöscht.",), ("Ich habe ", count, " Dateien gelöscht.")]
    assert json.loads(document.render(translations)) == [
        "{n, plural, one {Ich habe eine Datei gelöscht.} other {Ich habe # Dateien gelöscht.}}"
    ]


def test_too_many_branches_are_translated_where_they_stand():
    text = "and {g, select, a {this} other {that}} " * 7
    assert json.loads(shouted(message(text))) == ["AND {g, select, a {THIS} other {THAT}} " * 7]


def test_metadata_is_left_and_the_locale_set():
    arb = '{"@@locale": "en", "a": "Hi", "@a": {"description": "A greeting"}}'
    assert shouted(read(arb, ("en", "de"))) == arb.replace('"en"', '"de"').replace("Hi", "HI")
    chrome = '// A "note"\n{"a": {"message": "Hi // you", "description": "A greeting"}}'
    assert shouted(read(chrome)) == chrome.replace("Hi // you", "HI // YOU")
    assert shown(read('{"a": {"message": "Hi", "description": "There"}, "b": "Go"}')) == ["Hi", "There", "Go"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{n, plural, one {A} other {B}", "the plural of n is not closed"),
        ("{n, select, a {A}}", "no branch `other`"),
        ("{n, select, other {A}} }", "a } has no {"),
        ("{n, select, other {" * 30 + "}}" * 30, "nested more than 20 deep"),
        ("{n, selectordinal, one {#st} other {#th}}", "ordinal numbers"),
    ],
)
def test_a_message_that_needs_a_person_is_reported(text, reason):
    [(line, said)] = read(json.dumps({"a": "Fine", "b": text}, indent=1)).skipped
    assert line == 3 and reason in said


@pytest.mark.parametrize("prose", ["{x}", "{", "<b>", "a | b", "$t(x)", "$NAME$", "@:key"])
def test_a_translation_opens_no_syntax(prose):
    document = message("Hi")
    assert not document.fits(0, (prose,))
    assert document.render([(prose,)]) == '["Hi"]'


def test_an_apostrophe_does_not_quote_a_placeholder():
    assert message("the {a}").render([("l'", Verbatim(0))]) == '["l’{a}"]'
    assert message("it''s {a}").render([("l'", Verbatim(0))]) == "[\"l''{a}\"]"


def test_positional_placeholders_keep_their_order():
    document = message("<b>{}</b> of {}")
    assert not document.fits(0, (Verbatim(3), " hat ", Open(0), Verbatim(1), Close(0)))
    assert document.fits(0, (Open(0), Verbatim(1), Close(0), " von ", Verbatim(3)))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{\n"a": "b"\n"c": "d"}', "line 3: this is not valid JSON"),
        ('{\n"a": "b\n}', "line 2: this is not valid JSON"),
        ("", "line 1: this is not valid JSON"),
        ("\n" + "[" * 100_000, "line 2: it is nested more than 100 deep"),
    ],
)
def test_a_damaged_file_is_refused_with_its_line(text, said):
    with pytest.raises(UserError, match=f"en.json, {said}"):
        read(text)


def random_message(rng, depth=0, in_plural=False):
    parts = []
    for _ in range(rng.randint(1, 3)):
        if depth < 2 and (rng.random() < 0.3 or not (depth or parts)):
            name = rng.choice("nmg")
            kind, keys = ("select", ["a", "other"]) if name == "g" else ("plural", ["=1", "other"])
            branches = [f"{key} {{{random_message(rng, depth + 1, name != 'g')}}}" for key in keys]
            parts.append(f"{{{name}, {kind}, {' '.join(branches)}}}")
        else:
            parts.append(
                rng.choice(["one", "it's", "it''s", "é", "{who}", "'{'", "<b>x</b>", "#" * in_plural])
            )
    return " w ".join(parts)


def formatted(text, values):
    def expand(nodes):
        for node in nodes:
            if isinstance(node, str):
                yield node
            elif "options" in node:
                yield from expand(node["options"].get(values[node["name"]], node["options"]["other"]))
            else:
                yield f"«{node['name']}»"

    return "".join(expand(Parser().parse(text)))


CASES = [{"n": n, "m": m, "g": g} for n in ("=1", "") for m in ("=1", "") for g in ("a", "")]


def test_a_random_icu_message_says_the_same_in_every_case():
    for seed in range(200):
        text = random_message(random.Random(seed))
        document = message(text)
        swapped = [
            tuple(p.replace("w", "'#'") if isinstance(p, str) else p for p in one.content)
            for one in document.segments
        ]
        [new] = json.loads(document.render(swapped))
        for values in CASES:
            wanted = formatted(text, values).replace(" w ", " '#' ")
            assert formatted(new, values).replace("’", "'") == wanted, seed


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.5:
        values = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
        return values if rng.random() < 0.4 else {f'the "key" {n}': value for n, value in enumerate(values)}
    return rng.choice([1.5, None, "#fff", 'Say "é"\n', "Hi <b>{who}</b> now", random_message(rng)])


def shape(value):
    if isinstance(value, dict | list):
        return [
            (key, shape(one)) for key, one in (value.items() if isinstance(value, dict) else enumerate(value))
        ]
    if not isinstance(value, str) or value == "#fff":
        return value
    texts = [formatted(value, values) for values in CASES]
    return [[text.count(mark) for mark in ("«n»", "«m»", "«who»", "«", "<b>", "</b>")] for text in texts]


def test_any_translation_of_a_random_file_keeps_its_structure():
    for seed in range(200):
        rng = random.Random(seed)
        text = json.dumps([random_value(rng)], indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
        document = read(text)
        contents = [segment.content for segment in document.segments]
        assert document.render(contents) == text
        new = document.render([scrambled(content, rng) for content in contents])
        assert shape(json.loads(new)) == shape(json.loads(text)), seed


def test_a_keyword_is_no_prose():
    document = read('{"icon": "home", "type": "type", "color": "Color", "label": "home"}')
    assert shown(document) == ["type", "Color", "home"]
