import numpy as np
import tensorflow as tf

SHORT, LONG = "She has counted two birds.", "We sold nine hundred twelve books on May 4. " * 6


def log_probs(translator, source, target_ids):
    """By the whole, uncached pass: `[len(target_ids) + 1, V]`."""
    source_ids = np.array([[*translator.tokenizer.encode([source])[0], 3]])
    return tf.nn.log_softmax(translator.model((source_ids, np.array([[2, *target_ids]])))[0]).numpy()
