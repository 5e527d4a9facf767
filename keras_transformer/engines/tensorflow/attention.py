"""Reading the attention weights out of a model."""

import numpy as np
import tensorflow as tf

from keras_transformer.engines.tensorflow.encoder import Encoded
from keras_transformer.engines.tensorflow.graph import TranslationGraph
from keras_transformer.engines.tensorflow.kernels import record_weights
from keras_transformer.errors import UserError
from keras_transformer.inference.options import MAX_ATTENTION_PIECES, check_attention_length
from keras_transformer.inference.results import Attention
from keras_transformer.inference.rows import Row
from keras_transformer.models.store import Bundle
from keras_transformer.optimization.keras_compat import copy_sharing_weights
from keras_transformer.text.labels import END, START, labels


class AttentionReader:
    """Searches as the decoding graph does, then reads the chosen pieces in one pass of the model.

    A step sees only the pieces before it, so that pass has the weights that the search had.
    """

    def __init__(self, bundle: Bundle, graph: TranslationGraph) -> None:
        self._bundle, self._graph = bundle, graph
        # The ids themselves: the translation's text, tokenised again, may give other pieces.
        self._search = tf.function(
            graph.best_pieces,
            input_signature=[tf.TensorSpec([1], "string"), tf.TensorSpec([1], "int32")],
            autograph=False,
        )

    def read(self, row: Row, target: str | None) -> Attention:
        bundle, graph = self._bundle, self._graph
        text = row.text.encode(errors="replace").decode()
        texts, direction = tf.constant([text]), graph.source.directions.read(tf.constant([row.tag])).direction
        source_ids, truncated = (
            _ids(graph.source.prompted(texts, direction), graph.source.limit, "text"),
            False,
        )
        starts = graph.source.decoder_starts(direction).numpy()[0].tolist()
        if target is None:
            tokens, truncated = (found.numpy()[0] for found in self._search(texts, direction))
            target_ids = tokens[tokens != bundle.model.config.eos_id].tolist()
        else:
            target_ids = _ids(
                graph.target.encode(tf.constant([target.encode(errors="replace")])),
                graph.target.limit,
                "target",
            )
        written = labels(bundle.target_tokenizer, [*starts[1:], *target_ids])
        return Attention(
            text=text,
            translation=bundle.target_tokenizer.decode([target_ids])[0].strip(),
            truncated=bool(truncated),
            source=(*labels(bundle.tokenizer, source_ids), END),
            target=(*written, END),
            decoder_input=(START, *written),
            **self._weights(source_ids, [*starts[1:], *target_ids]),
        )

    def _weights(self, source: list[int], target: list[int]) -> dict[str, np.ndarray]:
        model, config = copy_sharing_weights(self._bundle.model), self._bundle.model.config
        encoder = [record_weights(layer.self_attention) for layer in model.encoder.layers]
        decoder = [record_weights(layer.self_attention) for layer in model.decoder.layers]
        cross = [record_weights(layer.cross_attention) for layer in model.decoder.layers]
        inputs = tf.constant([[*source, config.eos_id]]), tf.constant([[config.bos_id, *target]])
        model(inputs, training=False)

        def stack(by_layer: list[list[tf.Tensor]], rows: int, columns: int) -> np.ndarray:
            shape = (1, config.num_heads, rows, columns)
            if not all(recorded and tuple(recorded[-1].shape) == shape for recorded in by_layer):
                raise UserError(
                    f"{model.attention_class.__name__}.attend does not return weights [B, H, T, S], "
                    "so there are none to show. Return them beside its output."
                )
            return np.concatenate([recorded[-1] for recorded in by_layer]).astype("float32")

        s, t = len(source) + 1, len(target) + 1
        return {"encoder": stack(encoder, s, s), "decoder": stack(decoder, t, t), "cross": stack(cross, t, s)}


def _ids(encoded: Encoded, limit: int, name: str) -> list[int]:
    ids = encoded.ids.values.numpy().tolist()
    check_attention_length(name, len(ids), min(MAX_ATTENTION_PIECES[name], limit), "pieces")
    if not ids:
        raise UserError(f"The {name} holds nothing that the model's tokenizer keeps. Give one sentence.")
    return ids
