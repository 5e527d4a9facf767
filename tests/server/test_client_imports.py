"""`Client` and the commands that call a server, where no framework or engine can be imported."""

import json

import pytest

from keras_transformer import Translator
from tests.support import lines, python

ABSENT = ["tensorflow", "tensorflow_serving", "keras", "jax", "onnx", "onnxruntime"]
HIDE = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))\n"


@pytest.fixture(scope="module")
def address(export_server):
    return export_server("onnx").address


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained / "onnx")


def light_command(*arguments, **options):
    return python("-c", HIDE + "from keras_transformer.cli.main import main; main()", *arguments, **options)


def test_the_client(address, trained, translator):
    script = """
import json
from keras_transformer import Client

with Client(sys.argv[1], "ende") as client:
    text = sys.argv[2]
    print(json.dumps([client.translate([text]), client.translate([f"<p>{text}</p>"], format="html")]))
"""
    text = lines(trained / "test.en")[0]
    done = python("-c", HIDE + script, address, text)
    expected = [translator.translate([text]), translator.translate([f"<p>{text}</p>"], format="html")]
    assert (json.loads(done.stdout), done.stderr) == (expected, "")


def test_translate(address, trained, translator):
    text = lines(trained / "test.en")[0]
    done = light_command("translate", "ende", "--server", address, stdin=text)
    assert done.stdout.splitlines() == translator.translate([text])


def test_evaluate_and_score(address, trained):
    corpus = "--source", trained / "test.en", "--target", trained / "test.de"
    assert json.loads(light_command("evaluate", f"{address}/ende", *corpus, "--json").stdout)["bleu"] > 50
    assert len(light_command("score", f"{address}/ende", *corpus).stdout.split()) == 100
