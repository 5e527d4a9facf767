"""Translating with an export, in this process."""

from pathlib import Path

import tensorflow as tf

from keras_transformer.errors import UserError
from keras_transformer.inference.base import Arrays, RunOptions
from keras_transformer.runtime import load_text_ops


class SavedModelRunner:
    """Runs the signatures of one version of an export."""

    def __init__(self, version: Path) -> None:
        load_text_ops()
        try:
            self._loaded = tf.saved_model.load(str(version))
        except (OSError, ValueError, tf.errors.OpError) as error:
            raise UserError(f"The export {version} does not load: {str(error).splitlines()[0]}") from None

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        outputs = self._loaded.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}
