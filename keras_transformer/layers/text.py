"""A tokenizer as a layer, so that a model or its export can take text and return text."""

import base64
from typing import Any, Self

import keras

from keras_transformer.artifacts import TOKENIZER_FORMAT
from keras_transformer.checks import check_choice, check_flag, check_size
from keras_transformer.errors import UserError
from keras_transformer.layers.common import Shape, Tensor, register
from keras_transformer.layers.replicas import allow_any_first_batch
from keras_transformer.runtime import load_text_ops
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer


@register
class TextTokenizer(keras.layers.Layer):
    """Strings `[...]` to padded ids `[..., T]`; with `reverse=True`, ids to strings.

    It needs TensorFlow and tensorflow-text. Under another backend it runs eagerly and in tf.data.

    Args:
        tokenizer: a `Tokenizer`, trained or imported.
        bos_id: if given, it starts every row.
        eos_id: if given, it follows every text, even one that was cut.
        pad_id: by default the tokenizer's own, which is 0 for a trained one.
        max_length: the most ids in a row, those two included. A longer text loses its end.
        pad_to_max_length: whether T is always `max_length`, and not the length of the longest row.
        padding_side: "right", or "left" for prompts, which must all end in the last column.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int | None = None,
        max_length: int | None = None,
        pad_to_max_length: bool = False,
        padding_side: str = "right",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(tokenizer, Tokenizer):
            raise UserError(
                f"tokenizer is a {type(tokenizer).__name__}. Get one from Tokenizer.train(corpus), "
                "Tokenizer.load(path) or a Translator's .tokenizer."
            )
        self._tokenizer, self.bos_id, self.eos_id = tokenizer, bos_id, eos_id
        self.pad_id = _own_pad_id(tokenizer) if pad_id is None else pad_id
        for name in ("bos_id", "eos_id", "pad_id"):
            _check_special_id(name, getattr(self, name), tokenizer)
        if max_length is not None:
            check_size("max_length", max_length, smallest=1 + self._marks)
        check_flag("pad_to_max_length", pad_to_max_length)
        if pad_to_max_length and max_length is None:
            raise UserError("pad_to_max_length needs a max_length.")
        check_choice("padding_side", padding_side, ("right", "left"))
        self.max_length, self.pad_to_max_length = max_length, pad_to_max_length
        self.padding_side = padding_side

        allow_any_first_batch()
        load_text_ops()
        import tensorflow as tf

        from keras_transformer.layers.graph_tokenizer import in_graph

        with (
            tf.init_scope(),
            tf.device("CPU"),
        ):  # The vocabulary must outlive a function that is being traced.
            self._in_graph = in_graph(tokenizer)
        self.supports_jit = False  # XLA has no strings.
        self.supports_masking = True
        self.built = True

    @property
    def _marks(self) -> int:
        return (self.bos_id is not None) + (self.eos_id is not None)

    def __call__(self, inputs: Any, reverse: bool = False, **kwargs: Any) -> Any:
        """Keras would take a list of strings for several inputs, and no other backend can hold strings."""
        symbolic = isinstance(inputs, keras.KerasTensor)
        inputs = inputs if symbolic else self._as_tensor(inputs, reverse)
        if keras.backend.backend() == "tensorflow":
            return super().__call__(inputs, reverse=reverse, **kwargs)
        if symbolic:
            raise UserError(
                f"A model can take text only on TensorFlow, not on {keras.backend.backend()}. "
                "Call the TextTokenizer before the model, as in dataset.map(layer)."
            )
        outputs = self.call(inputs, reverse)
        return outputs.numpy() if hasattr(outputs, "numpy") else outputs

    def _as_tensor(self, inputs: Any, reverse: bool) -> Tensor:
        import tensorflow as tf

        try:
            if reverse and isinstance(inputs, list):  # `Tokenizer.encode` gives rows of unequal length.
                inputs = tf.ragged.constant(inputs, "int64")
            if reverse and isinstance(inputs, tf.RaggedTensor):
                return inputs.to_tensor(self.pad_id)
            return tf.convert_to_tensor(inputs, dtype_hint=None if reverse else "string")
        except (TypeError, ValueError) as error:
            raise UserError(f"{_takes(reverse)}, in a list or a dense array. {error!s:.200}") from None

    def call(self, inputs: Tensor, reverse: bool = False) -> Tensor:
        import tensorflow as tf

        _check_inputs(inputs.dtype.name, inputs.shape.rank, reverse)
        if reverse:
            # A plain cast would wrap a huge id around, into the vocabulary.
            ids = tf.clip_by_value(tf.cast(inputs, "int64"), -1, tf.int32.max)
            return self._in_graph.decode(tf.cast(ids, "int32"))
        ids = self._encode(tf.reshape(inputs, [-1]))
        ids = tf.reshape(ids, tf.concat([tf.shape(inputs), tf.shape(ids)[1:]], axis=0))
        ids.set_shape(inputs.shape.concatenate(self.compute_output_shape(())))
        return ids

    def _encode(self, texts: Tensor) -> Tensor:
        """`[B]` to `[B, T]`."""
        import tensorflow as tf

        from keras_transformer.layers.graph_tokenizer import valid_utf8

        if self.max_length is not None:
            texts = self._without_far_ends(texts, self.max_length)
        pieces = self._in_graph.encode(valid_utf8(texts)).with_row_splits_dtype("int32")
        lengths = pieces.row_lengths()[:, None]
        if self.max_length is not None:
            lengths = tf.minimum(lengths, self.max_length - self._marks)
        longest = tf.maximum(tf.reduce_max(lengths), 0) + self._marks  # An empty batch has no maximum.
        width: Tensor = self.max_length if self.pad_to_max_length else longest

        # Each cell's place among its row's pieces. The start token is at -1, and the end token after them.
        places = tf.range(width)[None] - int(self.bos_id is not None)
        if self.padding_side == "left":
            places -= width - self._marks - lengths
        values = tf.concat([[self.pad_id], pieces.values], axis=0)
        is_piece = (places >= 0) & (places < lengths)
        ids = tf.gather(values, tf.where(is_piece, 1 + pieces.row_starts()[:, None] + places, 0))
        for place, mark in ((-1, self.bos_id), (lengths, self.eos_id)):
            if mark is not None:
                ids = tf.where(tf.equal(places, place), int(mark), ids)
        return ids

    def _without_far_ends(self, texts: Tensor, max_length: int) -> Tensor:
        """Cuts long texts well after their last kept id. Tokenising needs hundreds of bytes for each byte."""
        import tensorflow as tf

        from keras_transformer.layers.graph_tokenizer import valid_utf8

        size = min(4096 + 64 * max_length, tf.int32.max)
        is_long = tf.strings.length(texts) > size

        def cut() -> Tensor:
            starts = tf.where(is_long, tf.strings.substr(texts, 0, size), "")
            # A cut changes the ids next to it, and an imported tokenizer may make few ids of many spaces.
            counts = self._in_graph.encode(valid_utf8(starts)).row_lengths()
            return tf.where(counts > 2 * max_length + 32, starts, texts)

        return tf.cond(tf.reduce_any(is_long), cut, lambda: texts)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> None:
        """As in Keras, the embedding makes the mask."""

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.max_length if self.pad_to_max_length else None)

    def compute_output_spec(self, inputs: Tensor, reverse: bool = False) -> keras.KerasTensor:
        _check_inputs(inputs.dtype, len(inputs.shape), reverse)
        if reverse:
            return keras.KerasTensor(inputs.shape[:-1], "string")
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), "int32")

    def get_config(self) -> dict[str, Any]:
        names = ("bos_id", "eos_id", "pad_id", "max_length", "pad_to_max_length", "padding_side")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "tokenizer": TOKENIZER_FORMAT.stamp(
                {"model": base64.b64encode(self._tokenizer.serialized).decode()}
            ),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        stored = TOKENIZER_FORMAT.upgrade(config["tokenizer"], "The TextTokenizer's vocabulary")
        return cls(**{**config, "tokenizer": load_tokenizer(base64.b64decode(stored["model"]))})


def _takes(reverse: bool) -> str:
    return "With reverse=True, TextTokenizer takes rows of ids" if reverse else "TextTokenizer takes strings"


def _check_inputs(dtype: str, rank: int | None, reverse: bool) -> None:
    if reverse and ("int" not in dtype or rank == 0):
        raise UserError(f"{_takes(reverse)}, not {dtype} of rank {rank}.")
    if not reverse and dtype != "string":
        raise UserError(
            f"{_takes(reverse)}, not {dtype}. Give keras.Input dtype='string', or for ids, pass reverse=True."
        )


def _own_pad_id(tokenizer: Tokenizer) -> int:
    """That of `<pad>`, or else the first id that no text gives."""
    free = [
        index for index, piece in enumerate(tokenizer.pieces) if not piece and index != tokenizer.unknown_id
    ]
    named = [index for index in free if tokenizer.piece_names[index] == "<pad>"]
    if not free:
        raise UserError("This tokenizer has no id for padding. Pass pad_id=tokenizer.vocab_size.")
    return (named or free)[0]


def _check_special_id(name: str, value: int | None, tokenizer: Tokenizer) -> None:
    if value is not None:
        check_size(name, value, smallest=0)
        if value < tokenizer.vocab_size and tokenizer.pieces[value]:
            raise UserError(f"{name} is {value}, which the tokenizer uses for text.")
