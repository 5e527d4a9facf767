"""A live Keras model as an engine, and reading the attention weights out of it."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_transformer.checks import well_formed
from keras_transformer.engines.tensorflow.graph import TranslationGraph
from keras_transformer.engines.tensorflow.recording import record_weights
from keras_transformer.engines.tensorflow.tokenizer import Encoded
from keras_transformer.errors import UserError
from keras_transformer.inference.options import MAX_ATTENTION_PIECES, check_attention_length
from keras_transformer.inference.requests import UNHURRIED, Request, RunOptions
from keras_transformer.inference.results import Attention, PairScore, Translation
from keras_transformer.inference.signatures import SignatureEngine
from keras_transformer.models.store import Bundle
from keras_transformer.optimization.keras_compat import copy_sharing_weights
from keras_transformer.text.protection import rules_for
from keras_transformer.text.tokenizer import END, START, labels


class GraphEngine:
    """An `Engine` that runs the graph of the SavedModel on the model's weights as they are at each call."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self.directions = bundle, bundle.directions
        self.rules = rules_for(bundle.tokenizer, bundle.target_tokenizer)
        self._traced: tuple[list, TranslationGraph] | None = None

    @property
    def graph(self) -> TranslationGraph:
        """It is made once, and again when `enable_lora` or `quantize` has given the model other variables."""
        variables = self._bundle.model.weights
        if self._traced is None or list(map(id, variables)) != list(map(id, self._traced[0])):
            has_gpu = bool(tf.config.list_logical_devices("GPU"))
            self._traced = variables, TranslationGraph(self._bundle, only_on_gpu=has_gpu)
        return self._traced[1]

    def translate(self, requests: Sequence[Request], run: RunOptions = UNHURRIED) -> list[Translation]:
        return SignatureEngine(self.graph.run, self.directions).translate(requests, run)

    def score(
        self, requests: Sequence[Request], targets: Sequence[str], run: RunOptions = UNHURRIED
    ) -> list[PairScore]:
        return SignatureEngine(self.graph.run, self.directions).score(requests, targets, run)

    def attention(self, request: Request, target: str | None) -> Attention:
        """Search as the graph does, then read the chosen subwords in one pass of the model.

        A step sees only the subwords before it, so that pass has the weights that the search had.
        """
        bundle, graph, text = self._bundle, self.graph, well_formed(request.text)
        texts, tags = tf.constant([text]), tf.constant([self.directions.tag(request.direction)])
        direction, truncated = graph.source.directions.read(tags).direction, False
        source_ids = _ids(graph.source.prompted(texts, direction), graph.source.limit, "text")
        starts = graph.source.decoder_starts(direction).numpy()[0].tolist()
        if target is None:
            # The search gives the ids themselves, since its text, tokenised again, may give others.
            tokens, truncated = (found.numpy()[0] for found in graph.best_pieces(texts, direction))
            target_ids = tokens[tokens != bundle.model.config.eos_id].tolist()
        else:
            encoded = graph.target.encode(tf.constant([well_formed(target)]))
            target_ids = _ids(encoded, graph.target.limit, "target")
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
