"""What a fast SavedModel gives up: float32 where bfloat16 is faster, and most of the exact logits."""

import numpy as np
from keras.utils import pad_sequences

from keras_transformer.engines.shortlist import LEAST_PIECES, sample_pairs
from keras_transformer.engines.tensorflow.graph import TranslationGraph
from keras_transformer.engines.tensorflow.kernels import faster_dtype
from keras_transformer.engines.tensorflow.step import InferenceOptions
from keras_transformer.errors import UserError
from keras_transformer.optimization.keras_compat import copy_sharing_weights, replace_part
from keras_transformer.progress import say
from keras_transformer.store import Bundle

_MOST_CONSTANTS = 800_000_000  # of two bytes each; a graph's file can hold 2 GB
_BATCH = 32


def fast_form(bundle: Bundle, dtype: str | None) -> InferenceOptions:
    """Without a `dtype`, the one that is faster on this machine."""
    model = bundle.model
    fits = model.decoder.count_params() + model.output_embedding.count_params() <= _MOST_CONSTANTS
    if dtype == "bfloat16" and not fits:
        raise UserError("This model's decoder is too large for bfloat16. Add --quantization float32.")
    dtype = dtype or (faster_dtype() if fits else "float32")
    if dtype == "bfloat16":
        say("The decoder multiplies in bfloat16: serve this export on CPUs that have it.")
    if model.config.output_size >= LEAST_PIECES:
        say("Fitting a shortlist to the output layer.")
        return InferenceOptions(dtype, typical_states(bundle))
    if dtype == "float32":
        say("In float32, --fast has nothing to gain with so small a vocabulary: this export is exact.")
    return InferenceOptions(dtype)


def typical_states(bundle: Bundle) -> np.ndarray:
    """The decoder's outputs `[n, D]` on made-up texts."""
    config = bundle.model.config
    sources, targets = sample_pairs(bundle.info, TranslationGraph(bundle))
    sources, targets = [[*ids, config.eos_id] for ids in sources], [[config.bos_id, *ids] for ids in targets]
    model = copy_sharing_weights(bundle.model)
    replace_part(model, "logits", lambda x: x)  # so that it stops before the output layer
    states = []
    for start in range(0, len(sources), _BATCH):
        batch = sources[start : start + _BATCH], targets[start : start + _BATCH]
        ids = tuple(pad_sequences(side, padding="post", value=config.pad_id) for side in batch)
        rows = np.array(model(ids, training=False))
        states += [row[: len(target)] for row, target in zip(rows, batch[1], strict=True)]
    return np.concatenate(states)
