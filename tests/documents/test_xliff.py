"""XLIFF files as documents. The standard library's parser reads what is written."""

import random
import re
from collections import Counter
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest

from keras_transformer.documents.formats.xliff import XliffDocument
from keras_transformer.errors import UserError
from tests.corpus.support import xliff1_file, xliff2_file
from tests.documents.rewordings import backwards, rendered, scrambled, shouted, shown

pytestmark = pytest.mark.quick

REVIEW_1 = 'state="needs-review-translation" state-qualifier="leveraged-mt"'
REVIEW_2 = 'state="translated" subState="mt:needs-review"'


def opened(text, languages=("en", "de")):
    return XliffDocument(text if isinstance(text, bytes) else text.encode(), "a.xlf", languages)


def filled(text, reword=shouted):
    return rendered(opened(text), reword).decode()


def one(source):
    return xliff1_file(f'<trans-unit id="1"><source>{source}</source></trans-unit>')


def two(*sources):
    return xliff2_file(
        '<unit id="1">' + "".join(f"<segment><source>{s}</source></segment>" for s in sources) + "</unit>"
    )


def target(text):
    return re.search("<target[^>]*>(.*?)</target>", text, re.DOTALL)[1]


def test_version_1_changes_only_what_is_missing():
    text = """<?xml version="1.0" encoding="UTF-8"?>
<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" xmlns:my="urn:my" version="1.2">
  <file source-language="en"{}><body>
    <!-- a comment -->
    <trans-unit id="1" my:key="k">
      <source xml:space="preserve">Missing</source>{}
      <note><![CDATA[a < b]]></note>
      <alt-trans><target>Vorschlag</target></alt-trans>
    </trans-unit>
    <trans-unit id="2"><source>Empty</source>{}</trans-unit>
    <trans-unit id="3"><source>Copy</source>{}</trans-unit>
    <trans-unit id="4"><source>42 <x id="1"/></source>{}</trans-unit>
    <trans-unit id="5"><source>Done</source><target state="needs-review-l10n">Fertig</target></trans-unit>
    <trans-unit id="6" approved="yes"><source>Approved</source></trans-unit>
    <trans-unit id="7" my:locked="true"><source>Locked</source></trans-unit>
    <trans-unit id="8"><source>Dropped</source><target state="final"/></trans-unit>
    <trans-unit id="9"><source>Picture</source><target><x id="1"/></target></trans-unit>
    <group translate="no"><trans-unit id="10"><source>ACME</source></trans-unit>
      <trans-unit id="11" translate="yes"><source>Yes</source>{}</trans-unit></group>
  </body></file>
</xliff>
"""
    before = text.format("", "", "<target/>", '<target state="new">Copy</target>', "", "")
    targets = [f"<target {REVIEW_1}>{one}</target>" for one in ("EMPTY", "COPY", '42 <x id="1"/>', "YES")]
    first = f'\n      <target xml:space="preserve" {REVIEW_1}>MISSING</target>'
    after = text.format(' target-language="de"', first, *targets)
    assert [segment.line for segment in opened(before).segments] == [6, 10, 11, 19]
    assert filled(before) == after
    assert not opened(after).segments


def test_version_2_changes_only_what_is_missing():
    text = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.1" srcLang="en"{}><file id="f">
    <unit id="1"><notes><note>Note</note></notes>
      <segment{}><source>One.</source>{}</segment>
      <ignorable><source> and </source></ignorable>
      <segment {}><source>Two.</source><target order="1">{}</target></segment>
      <segment><source>Three.</source><target>Drei.</target></segment>
      <segment state="final"><source>Four.</source><target/></segment></unit>
    <unit id="2" translate="no"><segment><source>ACME</source></segment></unit></file></xliff>"""
    before = text.format("", "", "", 'state="initial"', "Two.")
    assert filled(before) == text.format(
        ' trgLang="de"', " " + REVIEW_2, "<target>ONE.</target>", REVIEW_2, "TWO."
    )


def test_sentences_of_a_paragraph_are_filled_one_by_one():
    marks = '<g id="1"><mrk mtype="seg" mid="1">{}</mrk> <mrk mtype="seg" mid="2">{}</mrk></g>'
    marks += '<mrk mtype="seg" mid="3">{}</mrk>'
    source = f"<source>A. B. C.</source><seg-source>{marks.format('One.', 'Two.', 'Three.')}</seg-source>"
    unit = f"""<trans-unit xmlns:sdl="urn:sdl" id="1">{source}{{}}<sdl:seg-defs><sdl:seg id="1"{{}}/>
      <sdl:seg id="2"{{}}/><sdl:seg id="3" locked="true"/></sdl:seg-defs></trans-unit>"""
    draft = ' conf="Draft" origin="mt"'
    partly = f"<target>{marks.format('Eins.', 'Two.', 'Three.')}</target>"
    assert unit.format(
        f"<target {REVIEW_1}>{marks.format('Eins.', 'TWO.', 'Three.')}</target>", "", draft
    ) in filled(xliff1_file(unit.format(partly, "", ' conf="Draft" origin="source"')))
    assert unit.format(
        f"<target {REVIEW_1}>{marks.format('ONE.', 'TWO.', 'Three.')}</target>", draft, draft
    ) in filled(xliff1_file(unit.format("", "", "")))
    assert not opened(xliff1_file(unit.format("<target>Alles.</target>", "", ""))).segments
    lacking = opened(
        xliff1_file(unit.format('<target><mrk mtype="seg" mid="1">Eins.</mrk></target>', "", ""))
    )
    assert lacking.skipped == [(3, "its target has no mark for this sentence")]


@pytest.mark.parametrize(
    ("text", "segments"),
    [
        (one('a <g id="1">b <x id="2"/></g> <ph id="3">%s</ph>'), ["a <b $> $"]),
        (
            one('a <bpt id="1">[b]</bpt>b<ept id="1">[/b]</ept> <bx id="2" rid="r"/>c<ex id="3" rid="r"/>'),
            ["a <b> <c>"],
        ),
        (
            one('<bx id="1"/>a <bx id="2"/>b<ex id="1"/> c<ex id="2"/> d<it id="3" pos="open">[</it>'),
            ["<a ^b> c^ d^"],
        ),
        (
            one(
                'a <mrk mtype="protected">B</mrk> <mrk mtype="term">c</mrk><mrk mtype="x-sdl-deleted">d</mrk>'
            ),
            ["a $ <c>"],
        ),
        (one('door<ph id="1">&lt;br/&gt;</ph>closed'), ["door ^closed"]),
        (one('<x id="START_LINK_1"/>Hi <x id="INTERPOLATION"/><x id="CLOSE_LINK"/>'), ["<Hi $>"]),
        (one("wrapped\n     line\nmeant"), ["wrapped line\nmeant"]),
        (
            two('<pc id="1">a</pc> <sc id="2"/>b<ec startRef="2"/> <ph id="3"/><cp hex="FFFF"/>'),
            ["<a> <b> $"],
        ),
        (
            two('a <mrk id="1" translate="no">B</mrk> <sm id="2" type="term"/>c<em startRef="2"/>'),
            ["a $ <c>"],
        ),
        (two('a <sm id="1" translate="no"/>B', 'C<em startRef="1"/> d'), ["a ^$", "$^ d"]),
        (
            one(escape("<p>Don&#39;t <b>go</b><br>on</p><p>Run <code>ls -l</code></p>")),
            ["Don't <go> ^on", "Run $"],
        ),
        (one("<![CDATA[Press <Enter> or <0>click</0>]]>"), ["Press <Enter> or <click>"]),
        (
            one('{N, plural, =0 {none} one {# {what} ago} other {<x id="1"/> days}}'),
            ["none", "$ $ ago", "$ days"],
        ),
    ],
)
def test_inline_markup(text, segments):
    assert [shown(segment.content) for segment in opened(text).segments] == segments


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ('a <g id="1" ctype="bold">b</g> c<x id="2"/>', '<x id="2"/> c<g id="1" ctype="bold">b</g>a '),
        ('a<bpt id="1">[</bpt>b<ept id="1">]</ept>c', 'c<bpt id="1">[</bpt>b<ept id="1">]</ept>a'),
        ('a<ex id="1"/>b<bx id="2"/>c', 'c<ex id="1"/>b<bx id="2"/>a'),  # halves keep their order
    ],
)
def test_codes_follow_the_translation(source, result):
    assert target(filled(one(source), backwards)) == result


def test_line_breaks_and_embedded_markup_come_back_as_they_were():
    assert target(filled(one('a<x id="1" ctype="lb"/>b'))) == 'A<x id="1" ctype="lb"/>B'
    html = '<p class="x">{} &amp; <a href="?a=1&amp;b">{}</a></p>{{n, select, a {{{}}} other {{#}}}}'
    assert target(filled(one(escape(html.format(*"abc"))))) == escape(html.format(*"ABC"))


def test_what_does_not_fit():
    document = opened(
        two(
            "a &lt; b", '<ph id="1" canReorder="firstNo"/>a<ph id="2" canReorder="no"/>', "{n, select, a {b}}"
        )
    )
    assert document.fits(0, ("x < y",))
    assert not document.fits(0, ("<script y",))
    assert document.fits(1, shouted(document.segments[1].content))
    assert not document.fits(1, backwards(document.segments[1].content))
    assert not document.fits(2, ("b} c {",))


def test_a_source_that_is_partly_translated_gets_no_target():
    document = opened(two(escape("<p>a</p><p>b</p>"), "c"))
    assert re.findall("<target>(.*?)<", document.render([("A",), None, ("C",)]).decode()) == ["C"]
    assert document.render([None] * 3) == two(escape("<p>a</p><p>b</p>"), "c").encode()


def test_text_inside_a_code_is_reported():
    assert opened(one('See <ph id="1">alt="<sub>A cat</sub>"</ph>')).skipped == [
        (3, "text inside a code (<sub>)")
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "iso-8859-1"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_files_as_they_are_saved(encoding, line_end):
    declaration = '<?xml version="1.0" encoding="{}"?>\n'
    saved = ("\n" + declaration.format(encoding.removesuffix("-sig").upper()) + one("café")).replace(
        "\n", line_end
    )
    mark = "\ufeff" if encoding in ("utf-8-sig", "utf-16") else ""
    assert [segment[:2] for segment in opened(saved.encode(encoding)).segments] == [(5, ("café",))]
    expected = mark + declaration.format("UTF-8") + filled(one("café"))
    assert filled(saved.encode(encoding)) == expected.replace("\n", line_end)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            xliff1_file("", ("en", "fr-CA")),
            "line 2: the target language is fr-CA, but the model translates into de",
        ),
        (xliff2_file("", ("en", "fr")), "line 1: the target language is fr"),
        (
            one("a").replace("</source>", '</source><target xml:lang="fr"/>'),
            "line 3: the target language is fr",
        ),
        (one("R & D"), "line 3: not well-formed.*&amp;"),
        (one("a")[:-12], "cut short"),
        ("", "not well-formed"),
        ("<resources/>", "not XLIFF.*<resources>"),
        ('<xliff version="3.0"/>', "XLIFF 3.0"),
        (xliff1_file("<trans-unit/>"), "line 3: this unit has no <source>"),
        (
            '<!DOCTYPE xliff [\n<!ENTITY e "ha"><!ENTITY f "&e;&e;">]>' + one("&f;"),
            "line 2: the XML entity 'e'",
        ),
        (one("<g>" * 100 + "</g>" * 100), "line 3: .* limit of 100 levels"),
        (one("<g>" * 5000 + "</g>" * 5000), "line 3: .* limit of 100 levels"),
    ],
    ids=range(12),
)
def test_refusals(text, message):
    with pytest.raises(UserError, match=message):
        opened(text)


def test_a_dtd_is_not_read(tmp_path):
    (dtd := tmp_path / "a.dtd").write_text('<!ENTITY e "from the DTD">')
    doctype = f'<!DOCTYPE xliff SYSTEM "{dtd.as_uri()}">\n'
    assert filled(doctype + one("a")) == doctype + filled(one("a"))
    with pytest.raises(UserError, match="entity 'e'"):
        opened(doctype + one("&e;"))


def test_languages():
    assert 'target-language="de_CH"' in filled(one("a").replace('"de"', '"de_CH"'))
    assert opened(two("a").replace('"de"', '"fr"'), None).segments
    with pytest.raises(UserError, match="no trgLang"):
        opened(two("a").replace('trgLang="de"', ""), None)


def random_source(rng, version, ids, depth=0):
    """Text and codes. Pairs may overlap, or lack a half."""
    wraps, points, halves = {
        1: (
            ["g", "mrk"],
            ['<x id="{}"/>', '<ph id="{}">%s</ph>', '<x id="{}" ctype="lb"/>'],
            ('<bx id="{}"/>', '<ex id="{}"/>'),
        ),
        2: (
            ["pc", "mrk"],
            ['<ph id="{}"/>', '<ph id="{}" type="fmt"/>'],
            ('<sc id="{}"/>', '<ec startRef="{}"/>'),
        ),
    }[version]
    parts = [rng.choice(["word", "two words", "é &amp; ü", "7", "a &lt; b"])]
    for _ in range(rng.randint(0, 4 - depth)):
        number, kind = next(ids), rng.random()
        if kind < 0.3:
            name = rng.choice(wraps)
            new = [f'<{name} id="{number}">{random_source(rng, version, ids, depth + 1)}</{name}>']
        elif kind < 0.6:
            new = [half.format(number) for half in halves[: rng.choice([1, 2, 2])]]
        else:
            new = [rng.choice(points).format(number), "text"]
        place = 0
        for part in new:
            place = rng.randint(place, len(parts))
            parts.insert(place, part)
            place += 1
    return "".join(parts)


def random_file(rng, version):
    ids = iter(range(10_000))
    sources = [random_source(rng, version, ids) for _ in range(5)]
    if version == 2:
        return two(*sources)
    return xliff1_file("".join(f"<trans-unit><source>{source}</source></trans-unit>" for source in sources))


def sides(data):
    root = ElementTree.fromstring(data)
    return zip(root.iterfind(".//{*}source"), root.iterfind(".//{*}target"), strict=True)


def flat(element):
    return [
        element.text or "",
        *((child.tag, child.attrib, flat(child), child.tail or "") for child in element),
    ]


def codes(element):
    return [(child.tag.rpartition("}")[2], *child.attrib.values()) for child in element.iter()][1:]


@pytest.mark.parametrize("version", [1, 2])
def test_random_files(version):
    for seed in range(100):
        rng = random.Random(seed)
        document = opened(random_file(rng, version))
        for source, result in sides(rendered(document, lambda content: content)):
            assert flat(result) == flat(source), seed
        for source, result in sides(rendered(document, shouted)):
            assert codes(result) == codes(source), seed
            assert "".join(result.itertext()) == "".join(source.itertext()).upper().replace("%S", "%s"), seed
        for source, result in sides(rendered(document, lambda content, rng=rng: scrambled(content, rng))):
            found = codes(result)
            assert Counter(found) == Counter(codes(source)), seed
            for place, (name, number, *_) in enumerate(found):
                if name in ("ex", "ec"):
                    assert ({"ex": "bx", "ec": "sc"}[name], number) in found[:place], seed
