"""Each page's examples, typed in order outside the checkout, with the package installed from a wheel."""

import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from keras_transformer import Translator
from keras_transformer.data.generated import generated_pairs
from tests.bert.support import PIECES, publish
from tests.corpus.support import tmx_file, tmx_unit
from tests.pretrained import models
from tests.project.examples import NOT_RUN, PAGES, Reader, blocks, commands, to_run
from tests.support import ROOT, environment, forking_program, forking_python, python, write_pairs

PAIRS = generated_pairs(305, seed=1)
SERVE = "keras-transformer serve --model_name=ende --model_base_path=models/ende --rest_api_port=8501"
ASSUME_A_SERVER = {"deployment.md", "training.md"}
EXAMPLES = "bash|console|python"  # the languages of the blocks that are run

# Small random checkpoints, in folders of these names, take the place of downloads.
PUBLISHED = {
    "google-t5/t5-small": partial(models.t5, num_layers=1, num_decoder_layers=1),
    "Helsinki-NLP/opus-mt-fr-en": models.marian,
    "google-bert/bert-base-uncased": partial(publish, num_hidden_layers=1),
}
FILES = {
    "notes.txt": "She has counted two birds.\n",
    "more.en": "".join(f"{english}\n" for english, _ in generated_pairs(50, seed=2)),
    "site/index.html": "<p>She has counted <b>two</b> birds.</p>\n",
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
def site(once):
    """A folder into which the package was installed from a wheel. Its dependencies are the tests' own."""

    def make(folder):
        shutil.copytree(
            ROOT / "keras_transformer",
            folder / "source/keras_transformer",
            ignore=shutil.ignore_patterns("*.so"),
        )
        for name in ("setup.cfg", "setup.py", "MANIFEST.in", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, folder / "source")
        python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, folder / "source")
        wheels = folder.glob("*.whl")
        python("-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / "site", *wheels)

    return once("wheel", make) / "site"


@pytest.fixture
def follow(site, trained, tmp_path, tmp_path_factory):
    """`follow(page)` gives the page what it takes for granted, and returns each example's output.

    Programs run in forks that have TensorFlow loaded. With `fresh=True`, each starts as it does for a user.
    """

    def follow(page, fresh=False):
        if fresh:
            programs, interpreter = site / "bin", [sys.executable]
        else:
            programs, interpreter = tmp_path_factory.mktemp("bin"), forking_python()
            forking_program(site / "bin/keras-transformer", programs)
        path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])
        reader = Reader(tmp_path, environment(PYTHONPATH=site, PATH=path), interpreter)
        provide(tmp_path, page, trained)
        try:
            return type_examples(reader, page, site)
        finally:
            reader.stop_serving()

    return follow


def type_examples(reader, page, site):
    """A page's Python blocks build on each other, so they run as one script, where the last one stands."""
    if page.name in ASSUME_A_SERVER:
        reader.type(SERVE)
    scripts = [text for _, text in blocks(page, "python")]
    printed = {}
    for language, text in blocks(page, EXAMPLES):
        if language == "bash":
            printed |= {command: reader.type(command)[0] for command in to_run(text)}
        elif language == "console":
            command, shown = text.removeprefix("$ ").split("\n", 1)
            assert "".join(reader.type(command)) == shown
        elif text == scripts[-1]:
            origin = "import keras_transformer; print(keras_transformer.__file__)"
            printed["python"] = reader.python("\n".join([*scripts, origin]))[0]
            assert printed["python"].splitlines()[-1].startswith(str(site))
    return printed


def provide(folder, page, trained):
    """Puts into `folder` the files that the page's examples use and do not make."""
    text = "".join(text for _, text in blocks(page, EXAMPLES))
    write_pairs(folder / "train", PAIRS[5:])
    write_pairs(folder / "val", PAIRS[:2])
    write_pairs(folder / "test", PAIRS[:5])
    for name, content in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    for name in ("pipelines", "serving"):
        (folder / name).symlink_to(ROOT / name)
    if "models/ende" in text or page.name in ASSUME_A_SERVER:
        shutil.copytree(trained / "export", folder / "models/ende")
    for _, config in blocks(page, ""):
        if config.startswith("model_config_list"):
            (folder / "models.config").write_text(config.replace('"/models/', '"models/'))
            shutil.copytree(trained / "export", folder / "models/enfr")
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


CHECKED_BELOW = {"README.md", "tutorial.md", "calling.md", "serving.md", "experiments.md"}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if has_examples(page) and page.name not in CHECKED_BELOW],
    ids=lambda p: p.name,
)
def test_every_example_succeeds(follow, page):
    assert follow(page)


def test_the_readme_trains_and_exports(follow, tmp_path):
    assert follow(ROOT / "README.md")
    assert (tmp_path / "models/ende/2/saved_model.pb").exists()


def test_the_tutorial_leads_to_a_served_model(follow):
    printed = follow(ROOT / "docs/tutorial.md", fresh=True)
    assert json.loads(output(printed, "head").splitlines()[0]).keys() == {"source", "target"}
    assert output(printed, "evaluate").startswith("BLEU")
    assert output(printed, "export") == "models/mine/1\n"
    assert output(printed, "--server") == output(printed, "translate runs/mine") != "\n"
    (prediction,) = json.loads(output(printed, "curl"))["predictions"]
    assert prediction.keys() == {"translation", "score", "truncated"}
    assert prediction["translation"] + "\n" == output(printed, "--server")


@pytest.fixture(scope="module")
def translation(trained):
    """What `translate` should print for the sentence that the pages send to a server."""
    (text,) = Translator.load(trained / "model", engine="onnx").translate(["A dog runs."])
    assert text
    return f"{text}\n"


def test_the_calling_page_translates_over_rest_and_grpc(follow, translation):
    printed = follow(ROOT / "docs/calling.md")
    assert json.loads(output(printed, '["A dog runs."]'))["predictions"][0]["translation"]
    assert "Hund" in json.loads(output(printed, "beam_search"))["predictions"][0]["translations"][0]
    assert output(printed, "| keras-transformer translate ende --server 127.0.0.1") == translation


def test_the_serving_page_translates_with_a_key_and_over_tls(follow, translation):
    printed = follow(ROOT / "docs/serving.md")
    assert output(printed, "--cacert") == output(printed, "KERAS_TRANSFORMER_API_KEY") == translation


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
