"""What this machine can run: only the TensorFlow backend decodes, and it needs tensorflow-text."""

from importlib.util import find_spec

from keras_transformer.errors import UserError


def decoding_obstacle() -> str | None:
    """Why text cannot be translated in this process, or None if it can."""
    import keras

    if keras.backend.backend() != "tensorflow":
        return (
            f"Translating and exporting need Keras's TensorFlow backend, not {keras.backend.backend()}. "
            "Install TensorFlow and set KERAS_BACKEND=tensorflow."
        )
    return _text_obstacle()


def require_decoding() -> None:
    if obstacle := decoding_obstacle():
        raise UserError(obstacle)


def load_text_ops() -> None:
    """Register the tokenizer's ops, without which an exported model cannot load."""
    if obstacle := _text_obstacle():
        raise UserError(obstacle)
    import tensorflow_text  # noqa: F401


def _text_obstacle() -> str | None:
    if find_spec("tensorflow_text") is not None:
        return None
    return (
        "Translating, exporting and serving need tensorflow-text, which is not installed. It has wheels for "
        "Linux and Apple Silicon only: on Windows, run this under WSL2. Training works without it."
    )
