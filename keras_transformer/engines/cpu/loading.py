"""Putting a model on the native kernels or on ONNX Runtime. Each is imported only if it is used."""

from functools import partial

from keras_transformer.engines.cpu.native import library
from keras_transformer.engines.cpu.network import CpuModel
from keras_transformer.engines.weights import TrainedWeights, Weights
from keras_transformer.errors import UserError
from keras_transformer.models import stored
from keras_transformer.models.config import TransformerConfig


def takes_native(engine: str) -> bool:
    """For "auto", "native" or "onnx"."""
    return engine == "native" or (engine == "auto" and library.is_built())


def fastest_engine() -> str:
    """What "auto" takes on this machine, in words."""
    if library.is_built():
        return f"the native kernels ({library.chosen_instruction_set()})"
    return "ONNX Runtime, since the native kernels are not built"


def cpu_model(
    info: stored.ModelInfo, weights: stored.Weights, quantization: str = "float32", engine: str = "auto"
) -> CpuModel:
    """From the weights of a model folder or a live model."""
    require_stock_attention(info, engine)
    if takes_native(engine):
        return native_model(info.config, TrainedWeights(info.config, weights, quantization))
    from keras_transformer.engines.cpu.onnx.builder import write_graphs
    from keras_transformer.engines.cpu.onnx.network import OnnxModel

    stored.check_shapes(info.config, weights)
    return OnnxModel(info.config, partial(write_graphs, info.config, weights, quantization))


def native_model(config: TransformerConfig, weights: Weights) -> CpuModel:
    from keras_transformer.engines.cpu.native.network import NativeModel
    from keras_transformer.engines.cpu.native.program import Program

    return NativeModel(Program(config, weights))


def require_stock_attention(info: stored.ModelInfo, engine: str) -> None:
    if info.attention != stored.STOCK_ATTENTION:
        name = "native" if takes_native(engine) else "ONNX"
        raise UserError(
            f"The {name} engine cannot run your attention class {info.attention!r}. "
            "Use the TensorFlow engine."
        )
