"""The record that release 0.3.0 keeps beside a translation."""

import tarfile
from pathlib import Path

import docx
import pytest

from tests.compatibility.make_record_1 import ITEMS, RECORD_1, write_sources
from tests.documents.updating import Runs

pytestmark = pytest.mark.quick


def test_it_still_tells_peoples_text_from_the_models(monkeypatch, tmp_path):
    with tarfile.open(RECORD_1) as archive:
        archive.extractall(tmp_path, filter="data")
    runs = Runs(monkeypatch, tmp_path)
    write_sources([*ITEMS[:2], (4, "The third text has changed.")])
    runs("en", "-o", "de", "--strict")
    assert set(runs.asked) == {"The third text has changed."}
    texts = [path.read_text() for path in Path("de").iterdir() if path.suffix != ".docx"]
    texts.append(" ".join(paragraph.text for paragraph in docx.Document("de/a.docx").paragraphs))
    assert len(texts) == 10
    for text in texts:
        assert "Von Hand." in text and "HAS CHANGED" in text and "CHANGES" not in text
