"""The notebook, in a real kernel."""

import re

import nbformat
from nbclient import NotebookClient

from tests.support import ROOT, environment

LESSON = ROOT / "pipelines/lesson.ipynb"


def test_the_lesson_runs_and_shows_what_it_says(tmp_path):
    notebook = nbformat.read(LESSON, as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source = "STEPS = 270"
    client = NotebookClient(notebook, timeout=900, startup_timeout=300)
    client.execute(cwd=tmp_path, env=environment(IPYTHONDIR=tmp_path, MPLBACKEND="inline"))

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 10
    assert "Warning:" not in printed
    assert len(set(re.findall(r"h = .*, (\S+) parameters", printed))) == 1
    without, with_positions = map(float, re.findall(r"205 and 502 by (\S+)", printed))
    assert without == 0 < with_positions
    assert re.findall(r"the first step is (\S+)", printed) == ["-0.10"] * 3
    assert re.search(r"^(\S+) parameters; the package's own Transformer has \1$", printed, re.MULTILINE)
    assert float(re.search(r"every word right: (\S+)%", printed)[1]) > 70
    assert max(map(int, re.findall(r"(\d+)%", re.search(r"Layer 2, by head:.*", printed)[0]))) > 70


def test_the_lesson_is_stored_without_outputs_and_its_links_lead_somewhere():
    notebook = nbformat.read(LESSON, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    links = re.findall(r"\]\((\.\./[^)]+)\)", "".join(cell.source for cell in notebook.cells))
    assert links
    assert [link for link in links if not (LESSON.parent / link).exists()] == []
