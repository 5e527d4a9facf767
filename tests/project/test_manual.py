"""The demo, the example programs, and the manual's links."""

import re

import pytest

from tests.project.examples import PAGES
from tests.support import ROOT, command, python


def test_the_demo_needs_no_data(tmp_path):
    done = command("demo", "--minutes", 0.01, cwd=tmp_path)
    assert "generated corpus" in done.stderr
    assert re.match(r"BLEU [\d.]+  chrF [\d.]+  on \d+ pairs held out", done.stdout)
    assert len(re.findall(r"^-> \S", done.stdout, re.MULTILINE)) == 4
    assert "serve --model_name=demo --model_base_path=demo/1/export" in done.stdout


def test_the_sorting_example_learns():
    printed = python(ROOT / "pipelines/examples/sorting.py", "--steps", 1000).stdout
    assert float(re.search(r"unseen rows: ([\d.]+)%", printed)[1]) > 70


def test_the_language_model_completes_the_multiplication_table_over_grpc(tmp_path):
    example, prompts = ROOT / "pipelines/examples/language_model.py", ("3 times 7 is", "9 times 6 ", "")
    *_, first, second, free = python(example, tmp_path / "table", *prompts).stdout.splitlines()
    assert (first, second) == ("3 times 7 is 21.", "9 times 6 is 54.")
    assert free in [f"{a} times {b} is {a * b}." for a in range(10) for b in range(10)]
    assert len(example.read_text().splitlines()) < 80


def test_the_frames_example_learns_and_is_served(tmp_path):
    printed = python(ROOT / "pipelines/examples/frames_to_tokens.py", tmp_path / "frames").stdout
    assert float(re.search(r"wholly right: ([\d.]+)%", printed)[1]) > 90


def test_the_memory_benchmark_reads_every_unit_that_it_wrote():
    printed = python(ROOT / "pipelines/benchmarks/tmx_memory.py", "--megabytes", 1, fresh=True).stdout
    assert re.match(r"1 MB, [\d,]+ pairs: peak resident memory \d+ MB", printed)


def test_help_needs_no_framework_and_a_missing_tensorflow_text_points_to_onnx(trained):
    script = (
        "import sys; sys.modules[sys.argv.pop(1)] = None; from keras_transformer.cli.main import main; main()"
    )
    assert "--preset" in python("-c", script, "keras", "train", "--help", NO_COLOR=1).stdout
    translate = "-c", script, "tensorflow_text", "translate", trained / "model"
    refusal = python(*translate, "--engine", "tensorflow", stdin="dog", status=1)
    assert all(remedy in refusal.stderr for remedy in ("WSL2", "ONNX engine"))
    assert python(*translate, stdin="She has counted two birds.").stdout.startswith("Sie hat")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
