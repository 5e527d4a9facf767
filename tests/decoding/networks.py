"""The networks that the CPU engine can run on this machine. Nothing here needs Keras or TensorFlow."""

import os
from contextlib import contextmanager
from unittest import mock

from keras_transformer import Translator
from keras_transformer.engines.cpu.native import library
from keras_transformer.engines.cpu.native.network import NativeModel
from keras_transformer.engines.cpu.native.program import Program
from keras_transformer.engines.weights import TrainedWeights

INSTRUCTION_SETS = library.instruction_sets() if library.is_built() else []
NETWORKS = ["onnx", *INSTRUCTION_SETS]


@contextmanager
def chosen(name):
    """Gives the `engine` that stands for one of `NETWORKS`, for as long as this lasts."""
    with mock.patch.dict(os.environ, {} if name == "onnx" else {"KERAS_TRANSFORMER_KERNELS": name}):
        yield "onnx" if name == "onnx" else "native"


def load(folder, name, **options):
    with chosen(name) as engine:
        return Translator.load(folder, engine=engine, **options)


def network(name, config, weights, quantization="float32", threads=1):
    if name == "onnx":
        from keras_transformer.engines.cpu.onnx.builder import write_graphs
        from keras_transformer.engines.cpu.onnx.network import Network

        return Network(lambda: write_graphs(config, weights, quantization), config, threads)
    with chosen(name):
        return NativeModel(Program(config, TrainedWeights(config, weights, quantization))).network(threads)
