"""An ONNX version under the SavedModel's signatures, so that no client can tell them apart."""

from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.cpu.engine import OnnxEngine
from keras_transformer.engines.cpu.workers import Closed
from keras_transformer.export.onnx_model import load_onnx
from keras_transformer.inference.base import RunOptions
from keras_transformer.inference.options import INPUT_TYPES, OUTPUTS, SIGNATURES, UNSET
from keras_transformer.inference.served import DIRECTIONS, as_answer
from keras_transformer.server.status import ServingError, gone


class OnnxRunner:
    """A `ServedRunner`."""

    def __init__(self, folder: Path) -> None:
        info, graphs, _ = load_onnx(folder)
        self._engine = OnnxEngine(
            info, graphs, tf.config.threading.get_intra_op_parallelism_threads() or None
        )
        self._engine.workers.prepare()
        self._directions = as_answer(info.directions)
        self.signatures = SignatureDefMap()
        outputs = {**OUTPUTS, DIRECTIONS: {DIRECTIONS: ("string",)}}
        for name, inputs in {**SIGNATURES, DIRECTIONS: ("text",)}.items():
            definition = self.signatures.signature_def[name]
            definition.method_name = "tensorflow/serving/predict"
            for key in inputs:
                definition.inputs[key].CopyFrom(_declared(f"{name}_{key}", INPUT_TYPES[key]))
            for key, kind in outputs[name].items():
                definition.outputs[key].CopyFrom(_declared(f"{name}_{key}", *kind))

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        """As in the SavedModel, an input may come with any rank and any number of values."""
        rows, columns = inputs["text"].size, {}
        if signature == DIRECTIONS:
            return {DIRECTIONS: np.array([self._directions] * rows, object)}
        for name, values in inputs.items():
            columns[name] = np.full(rows, np.array(UNSET[INPUT_TYPES[name]], values.dtype))
            columns[name][: values.size] = values.ravel()[:rows]
        try:
            return self._engine.run(signature, columns, options)
        except TimeoutError as error:
            raise ServingError(StatusCode.DEADLINE_EXCEEDED, str(error)) from None
        except CancelledError:
            raise gone() from None
        except Closed:
            raise ServingError(StatusCode.UNAVAILABLE, "This version has been unloaded.") from None

    def close(self) -> None:
        self._engine.workers.close()


def _declared(name: str, dtype: str, *widths: int) -> TensorInfo:
    shape = {"dim": [{"size": size} for size in (-1, *widths)]}
    return TensorInfo(name=f"{name}:0", dtype=tf.as_dtype(dtype).as_datatype_enum, tensor_shape=shape)
