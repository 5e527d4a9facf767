"""The README and the manual, followed from a wheel outside the checkout."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from keras_transformer.data.generated import generated_pairs
from tests.support import ROOT, command, environment, python, write_pairs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment whose `keras_transformer` comes from a wheel, and the other packages from ours."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "keras_transformer", folder / "source/keras_transformer")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, folder / "source")
    site = folder / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *folder.glob("*.whl"))
    return environment(PYTHONPATH=site, PATH=f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def run(installed, tmp_path):
    pairs = generated_pairs(305)
    write_pairs(tmp_path / "train", pairs[5:])
    write_pairs(tmp_path / "test", pairs[:5])

    def run(*words):
        done = subprocess.run(words, env=installed, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run


def test_the_python_examples_run(run, installed, tmp_path):
    pages = "README.md", "docs/decoding.md", "docs/export.md", "docs/layers.md", "docs/attention.md"
    script = "\n".join(block for page in pages for block in blocks(page, "python"))
    printed = run(
        sys.executable, "-c", f"{script}\nimport keras_transformer; print(keras_transformer.__file__)"
    )
    assert printed.splitlines()[-1].startswith(installed["PYTHONPATH"])
    assert (tmp_path / "models/ende/1/saved_model.pb").exists()


def test_the_readmes_commands_run(run, installed, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    script = "".join(block for block in blocks("README.md", "bash") if "mine" in block).replace("8500", port)
    train, *others, serve, ask = script.splitlines()
    run("sh", "-c", f"{train} --steps 3 --set num_layers=1 --set xla=false --set valid_size=2")
    scores, translation, version = (run("sh", "-c", line) for line in others)
    assert scores.startswith("BLEU")
    assert version == "models/mine/1\n"
    with subprocess.Popen(
        serve.split(), env=installed, cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any("Serving 'mine'" in line for line in server.stderr)
            assert run("sh", "-c", ask) == translation != "\n"
        finally:
            server.terminate()


def test_the_demo_needs_no_data(tmp_path):
    done = command("demo", "--minutes", 0.01, cwd=tmp_path)
    assert "generated corpus" in done.stderr
    assert re.match(r"BLEU [\d.]+  chrF [\d.]+  on \d+ pairs held out", done.stdout)
    assert len(re.findall(r"^-> \S", done.stdout, re.MULTILINE)) == 4
    assert "serve --model_name=demo --model_base_path=demo/1/export" in done.stdout


def test_the_sorting_example_learns():
    printed = python(ROOT / "pipelines/examples/sorting.py", "--steps", 1000).stdout
    assert float(re.search(r"unseen rows: ([\d.]+)%", printed)[1]) > 70


def test_help_needs_no_framework_and_a_missing_tensorflow_text_points_to_wsl2(trained):
    script = (
        "import sys; sys.modules[sys.argv.pop(1)] = None; from keras_transformer.cli.main import main; main()"
    )
    assert "--preset" in python("-c", script, "keras", "train", "--help", NO_COLOR=1).stdout
    refusal = python("-c", script, "tensorflow_text", "translate", trained / "model", stdin="dog", status=1)
    assert "WSL2" in refusal.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
