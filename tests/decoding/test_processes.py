"""A `Translator` in other processes: after a fork, and as a pickle."""

import pickle
import shutil

import numpy as np
import pytest

from keras_transformer import Translator
from keras_transformer.engines.cpu.engine import CpuEngine
from tests.decoding.support import SHORT
from tests.support import python

GERMAN = "Sie hat zwei Vögel gezählt."
FORKING = f"""
import multiprocessing, os, sys
from keras_transformer import Translator
from keras_transformer.engines.cpu.native import network as native
from keras_transformer.engines.cpu.onnx import network as onnx

onnx.WIDE = native._BYTES_WORTH_SHARING = 1  # so that a batch has several threads, as a large model's has
on_cpu = sys.argv[2] != "tensorflow"
translator = Translator.load(sys.argv[1], engine=sys.argv[2], threads=2 if on_cpu else None)

def inherited(count):
    try:
        return set(translator.translate([{SHORT!r}] * count))
    except ValueError as error:
        return str(error)[:50]

if on_cpu:
    inherited(1), inherited(40)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(inherited, [1, 40]).get(60))
    print(pool.apply_async(translator.translate, [[{SHORT!r}]]).get(60), flush=True)
if on_cpu:
    if not os.fork():
        sys.exit(0)  # which frees the sessions, unlike a worker's exit
    print(os.wait()[1])
"""


@pytest.mark.parametrize("engine", ["auto", "onnx"])
def test_it_translates_after_a_fork_and_the_child_can_exit(trained, engine):
    printed = python("-c", FORKING, trained / "model", engine, fresh=True).stdout.splitlines()
    assert printed == [str([{GERMAN}] * 2), str([GERMAN]), "0"]


def test_tensorflow_says_at_once_that_it_cannot_but_its_pickle_works(trained):
    printed = python("-c", FORKING, trained / "model", "tensorflow").stdout.splitlines()
    assert printed == [str(["TensorFlow cannot run in a process that was forked"] * 2), str([GERMAN])]


@pytest.mark.quick
@pytest.mark.parametrize("engine", ["auto", "onnx"])
def test_a_pickle_needs_no_folder(trained, tmp_path, engine):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    pickled = pickle.dumps(Translator.load(folder, engine=engine))
    shutil.rmtree(folder)
    assert pickle.loads(pickled).translate([SHORT]) == [GERMAN]


def test_a_live_models_pickle_has_its_weights_as_they_were(trained):
    translator = Translator.load(trained / "model")
    table = translator.model.embedding.table
    table.assign(table * 1.01)
    copy, wanted = pickle.loads(pickle.dumps(translator)), table.numpy()
    table.assign(table * 0)
    assert isinstance(copy.engine, CpuEngine)
    assert copy.translate([SHORT]) == [GERMAN]
    np.testing.assert_array_equal(copy.model.embedding.table, wanted)


def test_loading_takes_the_fast_engine_until_the_model_is_asked_for(trained):
    script = "import sys, keras_transformer as kt; kt.Translator.load(sys.argv[1]).translate(['Hello.']);"
    script += "print({'keras', 'tensorflow', 'py3langid'} & set(sys.modules))"
    assert python("-c", script, trained / "model").stdout == "set()\n"
    translator = Translator.load(trained / "model")
    [before] = translator.score([SHORT], [GERMAN])
    translator.model.embedding.table.assign(translator.model.embedding.table * 0.5)
    [after] = translator.score([SHORT], [GERMAN])
    assert after.log_probability < before.log_probability - 1
