"""Wrote record_1, with the code of release 0.3.0: python -m tests.compatibility.make_record_1

It is a folder in every format, translated twice by a stand-in model, with an edit to each file in between.
"""

import tarfile
import tempfile
from pathlib import Path

import docx
import pytest

from tests.compatibility.make_version_3 import portable
from tests.documents.test_update_sequences import FORMATS
from tests.documents.updating import Runs, edit

RECORD_1 = Path(__file__).resolve().with_name("record_1.tar.xz")
ITEMS = [(1, "The first text is edited."), (2, "The second text stays."), (4, "The third text changes.")]


def write_sources(items):
    Path("en").mkdir(exist_ok=True)
    for name, make in FORMATS.items():
        content = make(items)
        Path("en", name).write_bytes(content if isinstance(content, bytes) else content.encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(RECORD_1, "x:xz") as archive:
        runs = Runs(pytest.MonkeyPatch(), scratch)
        write_sources(ITEMS)
        runs("en", "-o", "de")
        for name in FORMATS.keys() - {"a.docx"}:
            edit(f"de/{name}", ITEMS[0][1].upper(), "Von Hand.")
        document = docx.Document("de/a.docx")
        document.paragraphs[0].text = "Von Hand."
        document.save("de/a.docx")
        runs("en", "-o", "de")
        for name in ("en", "de", ".de.keras-transformer"):
            archive.add(name, filter=portable)
