"""The programs that read catalogues, and a stand-in model that shows which number it was given."""

import gettext
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.markup.translating import translate_marked
from keras_transformer.documents.translating import open_document
from keras_transformer.inference.results import Translation, Word
from keras_transformer.languages.directions import Directions, LanguageRequest
from tests.support import unavailable

NODE = Path(sys.prefix) / "node"


def program(name, *arguments, text):
    if not shutil.which(name):
        unavailable(f"needs {name} on PATH")
    result = subprocess.run(
        [name, *arguments], input=text.encode(), capture_output=True, timeout=60, check=False
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def compiled(text, folder):
    """The catalogue as a program reads it, once `msgfmt -c` has accepted it."""
    program("msgfmt", "-c", "--use-fuzzy", "-o", folder / "a.mo", "-", text=text)
    with (folder / "a.mo").open("rb") as file:
        return gettext.GNUTranslations(file)


def node(script, data):
    """What a function body returns for `data`. It may use `require`."""
    if not (NODE / "node_modules/i18next").is_dir():
        unavailable("needs the packages of tests/documents/package.json in the environment's node folder")
    whole = f"""
        const require = (await import("node:module")).createRequire({json.dumps(f"{NODE}/")});
        const data = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
        console.log(JSON.stringify(await (async () => {{ {script} }})()));
    """
    return json.loads(program("node", "--input-type=module", "-e", whole, text=json.dumps(data)))


def signing(text):
    """Shouts, and writes each number again after the next word, where a language would inflect that."""
    return re.sub(r"(?<![\w.])(\d[\d.]*)( \w+)", lambda one: f"{one[0]}·{spelt(one[1])}", text.upper())


def spelt(number):
    return number.translate(str.maketrans("0123456789.", "OIZEASGTBPX"))


def unspelt(word):
    return word.translate(str.maketrans("OIZEASGTBPX", "0123456789."))


def opened(kind, text, languages=("en", "de"), to=None):
    """As the command opens a file for a model with one direction."""
    file = DocumentFile.read(kind, [text.encode()], "doc")
    return file, open_document(file, Directions(languages), LanguageRequest(None, to), print)[1]


def outcomes(document, model):
    def answer(text):
        new = model(text)
        spans = [[one.span() for one in re.finditer(r"[\w·]+|\S", side)] for side in (new, text)]
        return Translation(
            new, 0.0, False, (), tuple(Word(*a, *b, 1.0) for a, b in zip(*spans, strict=False))
        )

    return translate_marked(document.segments, lambda texts, align: list(map(answer, texts)))


def through(kind, text, model=signing, languages=("en", "de"), to=None):
    """The file, translated by a function of plain text."""
    file, document = opened(kind, text, languages, to)
    new = [outcome.content for outcome in outcomes(document, model)]
    kept = [one if one is not None and document.fits(index, one) else None for index, one in enumerate(new)]
    return file.render(document, kept).decode()
