import numpy as np
import tensorflow as tf

from keras_transformer.engines.cpu.engine import CpuEngine
from keras_transformer.inference import signatures
from keras_transformer.inference.requests import RunOptions

SHORT, LONG = "She has counted two birds.", "We sold nine hundred twelve books on May 4. " * 6


def log_probs(translator, source, target_ids):
    """By the whole, uncached pass: `[len(target_ids) + 1, V]`."""
    source_ids = np.array([[*translator.tokenizer.encode([source])[0], 3]])
    return tf.nn.log_softmax(translator.model((source_ids, np.array([[2, *target_ids]])))[0]).numpy()


def run_signature(translator, signature, inputs, **options):
    """A signature's raw outputs, from whichever engine the translator or client has."""
    engine, run = translator.engine, RunOptions(**options)
    if isinstance(engine, CpuEngine):
        return signatures.run_signature(engine, signature, inputs, run)
    return getattr(engine, "graph", engine).run(signature, inputs, run)
