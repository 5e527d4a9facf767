"""Writers for every corpus format, independent of the readers."""

import csv
import io
import json
import zipfile
from xml.sax.saxutils import escape

import openpyxl
import polib

from keras_transformer import ParallelCorpus
from keras_transformer.data.readers.report import Report

PAIRS = [
    ("A dog runs.", "Ein Hund läuft."),
    ('"Yes," she said; "no".', "„Ja“, sagte sie; „nein“."),
    ("NA", "null"),
    ("007", "1.50"),
    ("Tom & <Jerry>", "Straße, Café"),
    ("Good night", "Gute Nacht"),
]


def save(path, content, encoding="utf-8"):
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def read(path, **options):
    return list(ParallelCorpus.from_file(path, **options))


def read_reported(path, **options):
    report = Report()
    return [pair[:2] for pair in ParallelCorpus.from_file(path, **options).read(report)], report


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                cell = sheet.cell(number, column, value)
                if isinstance(value, str):
                    cell.data_type = "s"  # even if it starts with =
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def tmx_unit(*variants):
    return (
        "<tu>" + "".join(f'<tuv xml:lang="{tag}"><seg>{seg}</seg></tuv>' for tag, seg in variants) + "</tu>\n"
    )


def tmx_file(body, source="en", prolog=""):
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n{prolog}<tmx version="1.4">\n'
        f'<header srclang="{source}"/>\n<body>\n{body}</body></tmx>\n'
    )


def xliff1_file(body, tags=("en", "de")):
    return (
        '<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">\n'
        f'<file source-language="{tags[0]}" target-language="{tags[1]}">'
        f"<body>\n{body}</body></file></xliff>\n"
    )


def xliff2_file(body, tags=("en", "de")):
    return (
        f'<xliff version="2.0" xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="{tags[0]}" '
        f'trgLang="{tags[1]}">\n<file id="f">\n{body}</file></xliff>\n'
    )


def _sides(pair):
    return f"<source>{escape(pair[0])}</source><target>{escape(pair[1])}</target>"


def _json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def _po(pairs, tags):
    catalogue = polib.POFile(wrapwidth=0)
    catalogue.metadata = {"Content-Type": "text/plain; charset=UTF-8", "Language": tags[1]}
    text = str(catalogue)
    for source, target in pairs:
        text += f'\nmsgid "{polib.escape(source)}"\nmsgstr "{polib.escape(target)}"\n'
    return text


# File name -> function of the pairs and the two language tags.
TEXT_FORMATS = {
    "raw.tsv": lambda pairs, tags: "".join(f"{a}\t{b}\n" for a, b in [tags, *pairs]),
    "quoted.tsv": lambda pairs, tags: table([tags, *pairs], delimiter="\t"),
    "comma.csv": lambda pairs, tags: table([tags, *pairs]),
    "semicolon.csv": lambda pairs, tags: table([tags, *pairs], delimiter=";"),
    "flat.jsonl": lambda pairs, tags: _json_lines(dict(zip(tags, pair, strict=True)) for pair in pairs),
    "nested.jsonl": lambda pairs, tags: _json_lines(
        {"id": 1, "translation": dict(zip(tags, pair, strict=True))} for pair in pairs
    ),
    "memory.tmx": lambda pairs, tags: tmx_file(
        "".join(tmx_unit((tags[0], escape(a)), (tags[1], escape(b))) for a, b in pairs)
    ),
    "one.xlf": lambda pairs, tags: xliff1_file(
        "".join(f"<trans-unit>{_sides(pair)}</trans-unit>\n" for pair in pairs), tags
    ),
    "two.xliff": lambda pairs, tags: xliff2_file(
        "".join(f"<unit><segment>{_sides(pair)}</segment></unit>\n" for pair in pairs), tags
    ),
    "messages.po": _po,
}
FORMATS = TEXT_FORMATS | {
    "book.xlsx": lambda pairs, tags: workbook(Sheet=[tags, *pairs]),
    "opus.zip": lambda pairs, tags: zipped(
        {
            "README": "Corpus",
            "Books.en-de.xml": "<cesAlign/>",
            **{f"Books.en-de.{tags[side]}": "".join(f"{pair[side]}\n" for pair in pairs) for side in (0, 1)},
        }
    ),
}
