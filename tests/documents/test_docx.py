"""Word documents. python-docx and the standard library's parser read what is written."""

import io
import random
import zipfile
from collections import Counter
from xml.etree import ElementTree

import docx
import pytest

from keras_transformer.documents.formats.docx import DocxDocument
from keras_transformer.errors import UserError
from tests.corpus.support import zipped
from tests.documents.rewordings import backwards, rendered, scrambled, shouted, shown

pytestmark = pytest.mark.quick

W = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
BOLD, ITALIC = "<w:b/>", "<w:i/>"
NOTE = '<w:r><w:footnoteReference w:id="2"/></w:r>'
MATH = '<m:oMath xmlns:m="urn:math"><m:r><m:t>sin x</m:t></m:r></m:oMath>'
DELETED = '<w:del w:id="1"><w:r><w:delText>gone</w:delText></w:r></w:del>'


def run(text, properties=""):
    properties = properties and f"<w:rPr>{properties}</w:rPr>"
    return f'<w:r>{properties}<w:t xml:space="preserve">{text}</w:t></w:r>'


def tag(name, *inside, attributes=""):
    return f"<w:{name} {attributes}>{''.join(inside)}</w:{name}>"


def p(*inside):
    return tag("p", *inside)


def mark(kind):
    return f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>'


def field_start(instruction):
    return mark("begin") + tag("r", tag("instrText", instruction)) + mark("separate")


def field(instruction, result):
    return field_start(instruction) + result + mark("end")


def control(inside, properties=""):
    return tag("sdt", tag("sdtPr", properties), tag("sdtContent", inside))


def text_box(inside):
    return tag("r", tag("pict", tag("txbxContent", inside)))


def relations(**targets):
    listed = (
        f'<Relationship Id="{kind}" Type="{RELATIONS}/{kind}" Target="{to}"/>' for kind, to in targets.items()
    )
    return f'<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">{"".join(listed)}</Relationships>'


def parts(body, **others):
    main = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"
    return {
        "[Content_Types].xml": '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">'
        '<Default Extension="xml" ContentType="text/xml"/>'
        f'<Override PartName="/word/main.xml" ContentType="{main}"/></Types>',
        "_rels/.rels": relations(officeDocument="/word/main.xml"),
        "word/_rels/main.xml.rels": relations(**{kind: f"{kind}.xml" for kind in others}),
        "word/main.xml": f'<w:document xmlns:w="{W}"><w:body>{body}</w:body></w:document>',
        **{f"word/{kind}.xml": f'<w:{kind} xmlns:w="{W}">{xml}</w:{kind}>' for kind, xml in others.items()},
    }


def opened(data, languages=("en", "de")):
    return DocxDocument(zipped(parts(data)) if isinstance(data, str) else data, "a.docx", languages)


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tree(data, part="main"):
    return ElementTree.fromstring(members(data)[f"word/{part}.xml"])


def name_of(element):
    return element.tag.rpartition("}")[2]


def test_a_document_from_python_docx():
    original = docx.Document()
    original.add_heading("Title")
    paragraph = original.add_paragraph("Do ")
    paragraph.add_run("not").bold = True
    paragraph.add_run(" open\tthe\nlid")
    original.add_comment(paragraph.runs[1], "Why?")
    original.add_table(1, 2).cell(0, 1).text = "Cell"
    original.sections[0].header.paragraphs[0].text = "Header"
    original.sections[0].footer.paragraphs[0].text = "Footer"
    original.save(saved := io.BytesIO())

    output = rendered(opened(saved.getvalue()), shouted)
    result = docx.Document(io.BytesIO(output))
    assert [(one.text, one.style.name) for one in result.paragraphs] == [
        ("TITLE", "Heading 1"),
        ("DO NOT OPEN\tTHE\nLID", "Normal"),
    ]
    assert [one.text for one in result.paragraphs[1].runs if one.bold] == ["NOT"]
    section = result.sections[0]
    others = (
        result.tables[0].cell(0, 1),
        section.header.paragraphs[0],
        section.footer.paragraphs[0],
        *result.comments,
    )
    assert [one.text for one in others] == ["CELL", "HEADER", "FOOTER", "WHY?"]
    before, after = members(saved.getvalue()), members(output)
    assert list(before) == list(after)
    assert {name for name in before if before[name] != after[name]} == {
        f"word/{name}.xml" for name in ("document", "header1", "footer1", "comments")
    }


def test_notes():
    notes = {
        kind + "s": tag(kind, p("<w:r><w:footnoteRef/></w:r>", run(f" An {kind}")))
        for kind in ("endnote", "footnote")
    }
    document = opened(zipped(parts(p() + p(run("Text"), NOTE), **notes)))
    assert [(line, shown(content)) for line, content, *_ in document.segments] == [
        (2, "Text^"),
        (3, "^ An footnote"),
        (4, "^ An endnote"),
    ]
    assert "".join(tree(rendered(document, shouted), "endnotes").itertext()) == " AN ENDNOTE"


@pytest.mark.parametrize(
    ("body", "segments"),
    [
        (
            p(
                run("Sp"),
                "<w:proofErr/>",
                run("li", '<w:lang w:val="en-GB"/>'),
                run("t", '<w:rFonts w:hint="cs"/>'),
            ),
            ["Split"],
        ),
        (p(run("Mostly bold ", BOLD), run("not"), run(" text", BOLD)), ["Mostly bold <not> text"]),
        (p(run("a", BOLD), run(" "), run("b", BOLD), run(" and others")), ["<a b> and others"]),
        (p(run("a", BOLD), NOTE, run("b", BOLD), run(" and c")), ["<a^b> and c"]),
        (p(run("See "), tag("hyperlink", run("this page ", ITALIC), run("now"))), ["See <this page <now>>"]),
        (p(run("See "), field("HYPERLINK x", run("this", BOLD))), ["See <this>"]),
        (
            p(run("Page "), field("PAGE", run("iv")), field("XE word", ""), tag("fldSimple", run("May"))),
            ["Page $^$"],
        ),
        (
            p(
                run("Dear "),
                field_start("IF").replace(mark("separate"), field("REF a", run("b"))),
                mark("end"),
            ),
            ["Dear $"],
        ),
        (
            p(
                field_start("TOC"),
                tag("hyperlink", run("One"), "<w:r><w:tab/></w:r>", field("PAGEREF", run("i"))),
            )
            + p(run("Two"), mark("end")),
            ["One", "Two"],
        ),
        (p(run("a "), tag("ins", mark("begin")), run("b"), mark("end"), run(" c")), ["a ", " c"]),
        (p(run("a "), DELETED, tag("ins", run("new")), tag("moveFrom", run("moved"))), ["a ^<new>^"]),
        (p(run("a "), '<w:bookmarkStart w:id="1"/>', run("b"), '<w:bookmarkEnd w:id="1"/>'), ["a <b>"]),
        (p(run("If "), MATH, run(" run "), run("ls", '<w:rStyle w:val="VerbatimChar"/>')), ["If $ run $"]),
        (p(run("Seen"), run("hidden", "<w:vanish/>"), run(" too", '<w:vanish w:val="0"/>')), ["Seen^< too>"]),
        (p(tag("pPr", '<w:pStyle w:val="SourceCode"/>'), run("import this")), []),
        (p(run("Out"), text_box(p(run("In")))) + p(tag("del", text_box(p(run("Gone"))))), ["Out^", "In"]),
        (control(p(run("On "), control(run("May 1"), "<w:date/>"), control(run("by me")))), ["On $<by me>"]),
        (
            p(run("Press "), tag("r", tag("drawing", '<inline><docPr descr="A key"/></inline>'))),
            ["Press $", "A key"],
        ),
        (p(run("e"), "<!-- note --><w:r><w:noBreakHyphen/></w:r>", run("mail")), ["e^\u2011mail"]),
        (p(run("a"), '<w:r><w:footnoteReference w:customMarkFollows="1"/><w:t>b</w:t></w:r>'), ["a^"]),
    ],
    ids=range(20),
)
def test_segments(body, segments):
    document = opened(body)
    assert [shown(segment.content) for segment in document.segments] == segments
    again = opened(rendered(document, shouted))
    assert [shown(segment.content) for segment in again.segments] == [one.upper() for one in segments]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (p(control(run("Title"), "<w:dataBinding/>")), "content control"),
        (control(p(run("Yes")), "<w:dropDownList/>"), "content control"),
        (p(tag("r", tag("drawing", '<graphicData uri="http://example.org/chart"/>'))), "chart"),
        (p() + "<w:altChunk/>", "embedded file"),
        (p(tag("unknown", run("Words"))), "inside <unknown>"),
    ],
    ids=range(5),
)
def test_prose_that_is_left_is_reported(body, reason):
    document = opened(p() + body)
    assert not document.segments
    assert [(line, reason in text) for line, text in document.skipped] == [(2, True)]


def test_a_field_that_never_ends_hides_nothing_silently():
    document = opened(p(mark("begin")) + p(run("Lost?")))
    assert [line for line, _ in document.skipped] == [2]


def test_formatting_and_links_follow_their_words():
    body = p(run("plain text "), run("bold", BOLD), tag("hyperlink", run("link", ITALIC)))
    paragraph = docx.Document(io.BytesIO(rendered(opened(body), backwards))).paragraphs[0]
    assert paragraph.text == "linkboldplain text "
    assert [(one.text, one.italic) for one in paragraph.hyperlinks[0].runs] == [("link", True)]
    assert [(one.text, one.bold) for one in paragraph.runs] == [("bold", True), ("plain text ", None)]


@pytest.mark.parametrize(
    ("language", "attributes"),
    [
        ("de", {"val": "de-DE"}),
        ("pt_PT", {"val": "pt-PT"}),
        ("zh-Hant", {"eastAsia": "zh-TW"}),
        ("ar", {"bidi": "ar-EG"}),
    ],
)
def test_proofing_language_and_changes_of_formatting(language, attributes):
    changed = BOLD + '<w:rPrChange w:id="5"><w:rPr/></w:rPrChange>'
    document = opened(p(run("one", changed), NOTE, run("two", changed)) + p(run("left")), ("en", language))
    root = tree(document.render([shouted(document.segments[0].content), None]))
    properties = root.findall(".//{*}r/{*}rPr")
    assert [[name_of(child) for child in one] for one in properties] == [["b", "lang", "rPrChange"]] * 2
    assert properties[0][1].attrib == {f"{{{W}}}{name}": value for name, value in attributes.items()}
    assert properties[0][2].attrib != properties[1][2].attrib


def test_strict_documents():
    strict = {
        name: text.replace(W, "http://purl.oclc.org/ooxml/wordprocessingml/main")
        for name, text in parts(p(run("a"))).items()
    }
    assert "".join(tree(rendered(opened(zipped(strict)), shouted)).itertext()) == "A"


def with_main(text):
    return zipped(parts("") | {"word/main.xml": text})


def with_password(data):
    at = data.index(b"PK\x01\x02") + 8
    return data[:at] + b"\x01" + data[at + 1 :]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"\xd0\xcf\x11\xe0" + bytes(500), r"old \.doc file, or has a password"),
        (lambda: with_password(with_main("")), "zip with a password"),
        (lambda: b"{\\rtf1 text}", "not a Word document"),
        (lambda: b"", "not a Word document"),
        (lambda: with_main("")[:-30], "damaged or cut short"),
        (lambda: zipped({"content.xml": "<a/>"}), "a zip, but no Word document"),
        (lambda: zipped({"_rels/.rels": relations(officeDocument="a.xml")}), "lacks a.xml"),
        (lambda: with_main("<workbook/>"), "an Office file, but no Word document"),
        (lambda: with_main("<a>\n<b></a>"), r"\(word/main.xml\), line 2: not well-formed"),
        (lambda: with_main('<!DOCTYPE a [<!ENTITY e "ha">]><a>&e;</a>'), "entity 'e'"),
        (lambda: with_main("<a>" * 200 + "</a>" * 200), "limit of 100 levels"),
        (lambda: with_main(bytes(34 << 20)), "more than 250 times its size"),
    ],
    ids=range(12),
)
def test_refusals(make, message):
    with pytest.raises(UserError, match=message):
        opened(make())


def test_any_damaged_byte_is_harmless_or_explained():
    data, rng, refused = zipped(parts(p(run("Text")))), random.Random(0), 0
    for place in range(len(data)):
        try:
            output = rendered(opened(data[:place] + bytes([rng.randrange(256)]) + data[place + 1 :]), shouted)
        except UserError:
            refused += 1
        else:
            assert "".join(tree(output).itertext()) == "TEXT"
    assert refused > len(data) / 2


def random_runs(rng, ids, depth=0):
    def inner():
        return random_runs(rng, ids, depth + 1)

    def text():
        return run(
            rng.choice(["word", " two words ", "é &amp; &lt;", "7"]), rng.choice(["", "", BOLD, ITALIC])
        )

    makers = [
        lambda: tag(rng.choice(["hyperlink", "ins", "smartTag"]), inner()),
        lambda: control(inner()),
        lambda: field("HYPERLINK x", inner()),
        lambda: field("PAGE", run("3")),
        lambda: text_box(p(inner())),
        lambda: rng.choice([NOTE, MATH, DELETED, "<w:r><w:tab/></w:r>", '<w:r><w:br w:type="page"/></w:r>']),
    ]
    items = [
        rng.choice(makers)() if depth < 3 and rng.random() < 0.4 else text() for _ in range(rng.randint(1, 5))
    ]
    for _ in range(rng.choice([0, 0, 1, 2])):
        number, start = next(ids), rng.randint(0, len(items))
        items.insert(rng.randint(start, len(items)), f'<w:bookmarkEnd w:id="{number}"/>')
        items.insert(start, f'<w:bookmarkStart w:id="{number}"/>')
    return "".join(items)


def atoms(element, path=(), looks=()):
    """Each character and each element, in order, with what it is inside and its formatting."""
    for child in element:
        name = name_of(child)
        if name == "r":
            yield from atoms(child, path, {name_of(one) for one in child.iterfind("{*}rPr/*")} - {"lang"})
        elif name == "t" and child.tag.startswith(f"{{{W}"):
            yield from ((path, letter, looks) for letter in child.text)
        elif name != "rPr":
            yield path, (name, *child.attrib.values(), child.text), ()
            yield from atoms(child, (*path, name))


def test_random_documents():
    for seed in range(100):
        rng, ids = random.Random(seed), iter(range(10_000))
        data = zipped(
            parts(p(random_runs(rng, ids)) + tag("tbl", tag("tr", tag("tc", p(random_runs(rng, ids))))))
        )
        document, before = opened(data), list(atoms(tree(data)))
        expected = [
            (path, one.upper() if isinstance(one, str) else one, looks) for path, one, looks in before
        ]
        assert list(atoms(tree(rendered(document, shouted)))) == expected, seed
        assert rendered(document, lambda content: content) == data

        output = rendered(document, lambda content, rng=rng: scrambled(content, rng))
        assert len(docx.Document(io.BytesIO(output)).tables) == 1
        old, new = (
            [(path, one) for path, one, _ in side if isinstance(one, tuple)]
            for side in (before, atoms(tree(output)))
        )
        assert Counter(one for _, one in new) == Counter(one for _, one in old), seed
        assert Counter(item for item in new if is_fixed(*item)) == Counter(
            item for item in old if is_fixed(*item)
        ), seed
        started, fields = set(), []
        for _, (name, value, *_) in new:
            if name == "bookmarkStart":
                started.add(value)
            assert name != "bookmarkEnd" or value in started, seed
            if value == "begin":
                fields.append(["separate", "end"])
            elif name == "fldChar":
                assert fields[-1].pop(0) == value, seed
                fields = list(filter(None, fields))


def is_fixed(path, element):
    """Whether it must stay in the same containers. Bookmarks and deletions keep their order instead."""
    return element[0] not in ("bookmarkStart", "bookmarkEnd", "del", "delText")


def body_of(body, languages, *translations):
    document = DocxDocument(zipped(parts(body)), "a.docx", languages)
    return docx.Document(io.BytesIO(document.render(translations))), document


def names(element):
    return [child.tag.rpartition("}")[2] for child in element]


@pytest.mark.parametrize(
    ("translation", "expected"),
    [("Es war", ["E", "s war"]), ("„Él era", ["„É", "l era"]), (None, ["O", "nce upon"])],
)
def test_a_drop_cap_is_part_of_its_word(translation, expected):
    body = p('<w:pPr><w:framePr w:dropCap="drop"/></w:pPr>', run("O")) + p(run("nce upon")) + p(run("End"))
    new, document = body_of(body, ("en", "de"), translation and (translation,), ("Ende",))
    assert document.segments[0].content == ("Once upon",)
    assert [paragraph.text for paragraph in new.paragraphs] == [*expected, "Ende"]


def test_arabic_runs_from_right_to_left():
    paragraph = p(
        '<w:pPr><w:keepNext/><w:jc w:val="center"/></w:pPr>', run("Open", BOLD + '<w:sz w:val="30"/>')
    )
    body = (
        paragraph
        + tag("tbl", tag("tblPr", "<w:tblW/>"), tag("tr", tag("tc", p())))
        + tag("sectPr", "<w:docGrid/>")
    )
    new, _ = body_of(body, ("en", "arz"), ("افتح Open Office الآن.",))
    [paragraph] = new.paragraphs
    assert [(one.text, one.font.rtl) for one in paragraph.runs] == [
        ("افتح ", True),
        ("Open Office", None),
        (" الآن.", True),
    ]
    assert names(paragraph.runs[0].element.rPr) == ["b", "bCs", "sz", "szCs", "rtl", "lang"]
    assert names(paragraph.paragraph_format.element.pPr) == ["keepNext", "bidi", "jc"]
    assert names(new.element.body.find(f".//{{{W}}}tblPr")) == ["bidiVisual", "tblW"]
    assert names(new.element.body.sectPr) == ["bidi", "docGrid"]


def test_english_from_arabic_runs_from_left_to_right():
    new, _ = body_of(p("<w:pPr><w:bidi/></w:pPr>", run("افتح", "<w:bCs/><w:rtl/>")), ("ar", "en"), ("Open",))
    [paragraph] = new.paragraphs
    assert (paragraph.runs[0].font.rtl, paragraph.runs[0].bold) == (False, True)
    assert paragraph.paragraph_format.element.pPr[0].get(f"{{{W}}}val") == "0"
