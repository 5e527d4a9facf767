"""Small sites, built before and after translation by MkDocs with Material, Hugo and Docusaurus's loader."""

import importlib.util
import random
import re
import shutil
from pathlib import Path

import pytest

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.segments import joined
from pipelines.benchmarks import sites
from tests.documents.web_pages import HOSTILE_WORDS
from tests.support import unavailable

SITES = Path(__file__).with_name("sites")
PAGES = {"mkdocs": "docs", "hugo": "content", "docusaurus": "docs"}
INSTALLED = {
    "mkdocs": importlib.util.find_spec("material"),
    "hugo": sites.HUGO,
    "docusaurus": shutil.which("node") and (sites.NODE_MODULES / "@docusaurus").is_dir(),
}
SYNTAX = [*HOSTILE_WORDS.split(), "{name}", "{{< x >}}", "{#id}", ":smile:", "a:b", ":::", "!!!", "import a"]


def reworded(content, rng):
    """Every word changes, and some dialect's syntax is put among the words."""

    def word(match):
        return f"{match[0]}ž" + (f" {rng.choice(SYNTAX)} wort" if rng.random() < 0.3 else "")

    return joined(re.sub(r"\b\w*[a-z]\b", word, part) if isinstance(part, str) else part for part in content)


def translate(source, output):
    rng = random.Random(0)
    for path in sorted(source.rglob("*.md*")):
        file = DocumentFile.read("Markdown", [path.read_bytes()], str(path))
        document = file.open(("en", "de"))
        translations = []
        for index, segment in enumerate(document.segments):
            tries = (reworded(segment.content, rng) for _ in range(20))
            translations.append(next(one for one in tries if document.fits(index, one)))
        assert not document.skipped
        assert not document.misfits(translations), path
        target = output / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(file.render(document, translations))


@pytest.mark.parametrize("builder", PAGES)
def test_a_translated_site_has_the_same_elements_code_and_links(builder, tmp_path):
    if not INSTALLED[builder]:
        unavailable(f"needs {builder}, which `make test` installs")
    site = shutil.copytree(SITES / builder, tmp_path / "source")
    shutil.copy(SITES / "headings.md", site / PAGES[builder])
    translate(site / PAGES[builder], tmp_path / "de")
    result = sites.compare(builder, site, PAGES[builder], tmp_path / "de", tmp_path)
    assert result.faults == []
    assert result.translated > 0.97, result.left
    assert result.words > 100
    before = sites.links(sites.read(tmp_path / "before"))
    assert [link for link, works in before.items() if not works and "#" in link[1]] == []


def test_the_comparison_finds_dead_links_changed_code_and_words_that_are_left(tmp_path):
    if not INSTALLED["hugo"]:
        unavailable("needs hugo, which `make test` installs")
    site = shutil.copytree(SITES / "hugo", tmp_path / "source")
    shutil.copy(SITES / "headings.md", site / "content")
    damaged = shutil.copytree(site / "content", tmp_path / "de")
    for name, old, new in [("headings.md", "## Watering", "## Gießen"), ("guide.md", "water(", "Wasser(")]:
        (damaged / name).write_text((damaged / name).read_text().replace(old, new))
    result = sites.compare("hugo", site, "content", damaged, tmp_path)
    assert "/guide/index.html: dead link to /headings/#watering-the-plants" in result.faults
    assert "/guide/index.html: other elements or code" in result.faults
    assert result.translated < 0.1
