"""Each page's examples, typed in order outside the checkout, with the package installed from a wheel."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from keras_transformer.data.generated import generated_pairs
from tests.bert.support import PIECES, publish
from tests.corpus.support import tmx_file, tmx_unit
from tests.pretrained import models
from tests.project.examples import NOT_RUN, PAGES, Reader, blocks, commands, to_run
from tests.support import ROOT, environment, python, write_pairs

PAIRS = generated_pairs(305, seed=1)
SERVE = "keras-transformer serve --model_name=ende --model_base_path=models/ende --rest_api_port=8501"
ASSUME_A_SERVER = {"clients.md", "deployment.md", "evaluating.md"}

# Small random checkpoints, in folders of these names, take the place of downloads.
PUBLISHED = {
    "google-t5/t5-small": models.t5,
    "Helsinki-NLP/opus-mt-fr-en": models.marian,
    "google-bert/bert-base-uncased": publish,
}
FILES = {
    "notes.txt": "She has counted two birds.\n",
    "film.srt": "1\n00:00:01,000 --> 00:00:02,000\nShe has counted two birds.\n",
    "de.po": 'msgid "She has counted two birds."\nmsgstr ""\n',
    "phrases.csv": "en,de\nA dog runs.,Ein Hund läuft.\nGood night,\n",
    "vocab.txt": "\n".join(PIECES),
    **{
        name: tmx_file("".join(tmx_unit(("en", english), ("de", german)) for english, german in pairs))
        for name, pairs in (("memory.tmx", PAIRS[5:]), ("test.tmx", PAIRS[:5]))
    },
}


@pytest.fixture(scope="module")
def installed(once):
    """An environment whose `keras_transformer` comes from a wheel, and the other packages from ours."""

    def make(folder):
        shutil.copytree(ROOT / "keras_transformer", folder / "source/keras_transformer")
        for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, folder / "source")
        python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, folder / "source")
        wheels = folder.glob("*.whl")
        python("-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / "site", *wheels)

    site = once("wheel", make) / "site"
    programs = [str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    return environment(PYTHONPATH=site, PATH=os.pathsep.join(programs))


@pytest.fixture
def follow(installed, trained, tmp_path):
    """`follow(page)` gives the page what it takes for granted, and returns each example's output."""
    reader = Reader(tmp_path, installed)

    def follow(page):
        examples = blocks(page, "bash|console|python")
        provide(tmp_path, "".join(text for _, text in examples), trained)
        if page.name in ASSUME_A_SERVER:
            reader.type(SERVE)
        printed = {}
        if page.name == "serving.md":
            _, config = blocks(page, "")[0]
            (tmp_path / "models.config").write_text(config.replace('"/models/', '"models/'))
            shutil.copytree(trained / "export", tmp_path / "models/enfr")
        for language, text in examples:
            if language == "bash":
                printed |= {command: reader.type(command)[0] for command in to_run(text)}
            elif language == "console":
                command, shown = text.removeprefix("$ ").split("\n", 1)
                assert "".join(reader.type(command)) == shown
        if script := "\n".join(text for language, text in examples if language == "python"):
            origin = "import keras_transformer; print(keras_transformer.__file__)"
            printed["python"] = reader.python(f"{script}\n{origin}")[0]
            assert printed["python"].splitlines()[-1].startswith(installed["PYTHONPATH"])
        return printed

    yield follow
    reader.stop_serving()


def provide(folder, text, trained):
    write_pairs(folder / "train", PAIRS[5:])
    write_pairs(folder / "test", PAIRS[:5])
    for name, content in FILES.items():
        (folder / name).write_text(content, encoding="utf-8")
    for name in ("pipelines", "serving"):
        (folder / name).symlink_to(ROOT / name)
    shutil.copytree(trained / "export", folder / "models/ende")
    for name in ("runs/ende", "runs/t5", "runs/new"):
        if not re.search(rf'--out {name}\s|save\("{name}"', text):
            shutil.copytree(trained / "model", folder / name)
    for name, write in PUBLISHED.items():
        if name in text:
            (folder / name).mkdir(parents=True)
            write(folder / name)
    for name in ("runs/ablations", "runs/why"):  # so the experiments have nothing left to train
        if name in text:
            shutil.copytree(ROOT / "pipelines/experiments/results", folder / name)


def output(printed, words):
    (found,) = (text for command, text in printed.items() if words in command)
    return found


def has_examples(page):
    return blocks(page, "console|python") or any(to_run(text) for _, text in blocks(page, "bash"))


CHECKED_BELOW = {"README.md", "rest.md", "serving.md", "experiments.md"}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if has_examples(page) and page.name not in CHECKED_BELOW],
    ids=lambda p: p.name,
)
def test_every_example_succeeds(follow, page):
    assert follow(page)


def test_the_readme_leads_to_a_served_model(follow, tmp_path):
    printed = follow(ROOT / "README.md")
    assert output(printed, "evaluate").startswith("BLEU")
    assert output(printed, "export") == "models/mine/1\n"
    assert output(printed, "--server") == output(printed, "translate runs/mine") != "\n"
    assert (tmp_path / "models/ende/2/saved_model.pb").exists()


def test_the_rest_calls_translate(follow):
    printed = follow(ROOT / "docs/rest.md")
    assert json.loads(output(printed, '["A dog runs."]'))["predictions"][0]["translation"]
    assert "Hund" in json.loads(output(printed, "beam_search"))["predictions"][0]["translations"][0]


def test_the_serving_page_leads_to_tls(follow):
    printed = follow(ROOT / "docs/serving.md")
    assert output(printed, "--cacert") == output(printed, "--server 127.0.0.1") != "\n"


def test_the_experiments_page_shows_the_stored_results(follow):
    page = ROOT / "docs/experiments.md"
    tables = "\n".join(follow(page).values())
    assert "Not run" not in tables
    assert [line for line in tables.splitlines() if line not in page.read_text(encoding="utf-8")] == []


def test_only_known_kinds_of_example_are_left_out():
    typed = [one for page in PAGES for _, text in blocks(page, "bash") for one in commands(text)]
    assert [pattern for pattern in NOT_RUN if not any(re.match(pattern, one) for one in typed)] == []
    languages = {language for page in PAGES for language, _ in blocks(page, r"\w+")}
    assert languages == {"bash", "console", "python", "protobuf", "po"}  # the last two are files' contents
