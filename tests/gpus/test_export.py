"""An export is the same whether or not a GPU is visible."""

import hashlib

import pytest
import tensorflow as tf

from keras_transformer.engines.tensorflow import kernels
from keras_transformer.engines.tensorflow.step import DecoderStep, InferenceOptions
from tests.model.support import small_model
from tests.support import python

EXPORT = """
import sys
import tensorflow as tf
from keras_transformer import Translator

def with_gpu(real, gpu):
    return lambda device_type=None: real(device_type) + ([gpu] if device_type in (None, "GPU") else [])

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
model, base_path, device = sys.argv[1:]
if device != "CPU:0":  # the second CPU stands in for the GPU that would hold the weights
    for name, kind in ("logical", tf.config.LogicalDevice), ("physical", tf.config.PhysicalDevice):
        function = f"list_{name}_devices"
        setattr(tf.config, function, with_gpu(getattr(tf.config, function), kind("/device:GPU:0", "GPU")))
with tf.device(device):
    translator = Translator.load(model, engine="tensorflow")
translator.export(base_path)
"""

# Stops the command where it first needs a framework, which has then not yet looked for devices.
VISIBLE_TO_THE_COMMAND = """
import os
from keras_transformer.cli import export, main

def report():
    print(os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("JAX_PLATFORMS"))
    raise SystemExit

export.import_frameworks = report
main.main()
"""


def digests(version):
    files = (path for path in version.rglob("*") if path.is_file())
    found = {str(path.relative_to(version)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    del found["fingerprint.pb"]  # hashes of the other files, and an id that is random for each export
    return found


def test_translator_export_writes_the_same_bytes(trained, tmp_path):
    for name, device in ("without", "CPU:0"), ("with", "CPU:1"):
        python("-c", EXPORT, trained / "model", tmp_path / name, device)
    found, wanted = digests(tmp_path / "with/1"), digests(tmp_path / "without/1")
    assert "saved_model.pb" in found
    assert found == wanted


@pytest.mark.parametrize("one_dnn", [False, True])
def test_only_the_engine_in_this_process_drops_the_cpus_layout_for_a_gpu(one_dnn, monkeypatch):
    monkeypatch.setattr(kernels, "has_onednn", lambda: one_dnn)
    model = small_model()

    def layout(frozen, gpus):
        monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: gpus)
        step = DecoderStep(model, frozen)  # the tuning gives layers methods of their own
        return [sorted(vars(layer)) for layer in parts(step._model)], len(step.variables)

    assert layout(InferenceOptions(), ["GPU:0"]) == layout(InferenceOptions(), [])
    assert layout(None, ["GPU:0"]) != layout(None, [])


def parts(model):
    for layer in model.decoder.layers:
        yield from (layer.self_attention, layer.self_attention.dot_product, layer.feed_forward.inner)


@pytest.mark.parametrize("flags", [["--fast"], ["--format", "ctranslate2"]], ids=lambda flags: flags[-1])
def test_the_command_fits_and_checks_on_the_cpu(flags, trained, tmp_path):
    words = "export", trained / "model", tmp_path, *flags
    assert python("-c", VISIBLE_TO_THE_COMMAND, *words, CUDA_VISIBLE_DEVICES=0).stdout == "-1 cpu\n"
