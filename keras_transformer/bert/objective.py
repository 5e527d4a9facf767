"""What `fit` minimises, on the train step of `SequenceModel`, which is exact on any hardware.

That step divides one summed loss by one count: the rows for a classifier, the masked words in pre-training.
A row's next-sentence loss therefore weighs as much as its masked words. The paper weighs rows equally, which
is the same when they are equally long.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.bert.config import BertConfig
from keras_transformer.errors import UserError
from keras_transformer.layers.common import Tensor
from keras_transformer.optimization import replicas
from keras_transformer.optimization.losses import SequenceLoss, per_token, real_tokens
from keras_transformer.optimization.metrics import TokenAccuracy
from keras_transformer.optimization.schedules import WarmupSchedule
from keras_transformer.optimization.trainer import SequenceModel

WORDS, NEXT = "masked_words", "next_sentence"  # keys of outputs and targets; a target of -1 does not count


class BertObjective(SequenceModel):
    config: BertConfig

    def compile(self, optimizer: Any = None, loss: Any = None, metrics: Any = None, **kwargs: Any) -> None:
        """Keras's `compile`. What is left out: Adam at the paper's rates, cross-entropy and accuracy."""
        config = self.config
        if kwargs.get("r_drop"):
            raise UserError("r_drop is for a Transformer; a Bert does not take it.")
        if config.labels:
            rate: Any = 2e-5
            loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            _check_takes_logits(loss)
        elif config.masked_words:
            rate = WarmupSchedule(config.d_model, 10_000, peak_rate=1e-4, total_steps=1_000_000)
            loss = loss or SequenceLoss(0.0, pad_id=None)
            if not isinstance(loss, SequenceLoss) or loss.pad_id is not None:
                raise UserError("The loss of pre-training must be a SequenceLoss with pad_id=None.")
        else:
            raise UserError("This Bert has no head to train. Load it with labels=[...] or masked_words=True.")
        with self._scope():
            if optimizer is None:
                optimizer = keras.optimizers.Adam(rate, epsilon=1e-6, global_clipnorm=1.0)
            if metrics is None and config.labels:
                metrics = [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]
            elif metrics is None:
                name = "accuracy" if config.next_sentence else f"{WORDS}_accuracy"  # Keras prefixes several
                metrics = {head: TokenAccuracy(None, name) for head in self._trained_heads}
            super().compile(optimizer, loss, metrics=metrics, **kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`, which also takes `pretraining_batches(...)` as `x` and as `validation_data`."""
        if isinstance(validation := kwargs.get("validation_data"), tuple | list) and len(validation) > 1:
            inputs, targets, *weights = validation
            kwargs["validation_data"] = (_refuse_text(inputs), self._checked_targets(targets), *weights)
        return super().fit(_refuse_text(x), self._checked_targets(y), *args, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("_use_cached_eval_dataset"):  # from `fit`, and for batches with a stand-in as `y`
            return super().evaluate(x, y=y, **kwargs)
        return super().evaluate(_refuse_text(x), self._checked_targets(y), *args, **kwargs)

    def _checked_targets(self, y: Any) -> Any:
        """XLA and GPUs would train on a class that does not exist, without a word."""
        labels = self.config.labels
        if y is None or not labels:
            return y
        classes = np.asarray(y)
        if classes.shape[1:] not in ((), (1,)):
            raise UserError(f"The targets have shape {classes.shape}; give one class number for each row.")
        if wrong := set(classes.ravel().tolist()) - set(range(len(labels))):
            raise UserError(
                f"A target is {wrong.pop()!r}; each must be the number of a label, 0 to {len(labels) - 1}."
            )
        return classes.ravel().astype("int32")

    @property
    def _trained_heads(self) -> tuple[str, ...]:
        return (WORDS, NEXT) if self.config.next_sentence else (WORDS,)

    def _predictions(self, outputs: Any) -> Any:
        return outputs if self.config.labels else {head: outputs[head] for head in self._trained_heads}

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if self.config.labels:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        loss = super().compute_loss(x, y[WORDS], y_pred[WORDS], sample_weight, training)
        if not self.config.next_sentence:
            return loss
        words = real_tokens(y[WORDS], None)
        weights = words if sample_weight is None else words * per_token(sample_weight)
        losses = SequenceLoss(0.0, None).call(y[NEXT], y_pred[NEXT]) * real_tokens(y[NEXT], None)
        summed = ops.sum(losses * ops.sum(weights, axis=1))
        return loss + summed / ops.maximum(replicas.total(ops.sum(words)), 1.0)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Tensor]:
        return super().compute_metrics(x, y, self._predictions(y_pred), sample_weight)

    def _sample_batch(self) -> tuple[Any, Any]:
        ids, classes = np.zeros((1, 2), "int32"), np.zeros(1, "int32")
        return (ids, ids), classes if self.config.labels else self._predictions({WORDS: ids, NEXT: classes})

    def _summed_loss(self, data: Any, training: bool) -> tuple[Tensor, Tensor, tuple]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if self.config.labels:
            if y is None or isinstance(y, dict):
                raise UserError("A classifier learns from (bert.tokenize(texts), class_numbers).")
            count = ops.cast(ops.shape(y)[0], "float32")
        else:
            if not isinstance(y, dict) or set(y) != set(self._trained_heads):
                raise UserError(
                    f"This Bert pre-trains, on targets named {' and '.join(self._trained_heads)}, as from "
                    "pretraining_batches(documents). To classify, use with_labels([...])."
                )
            # Other libraries write -100 for a target that does not count.
            y = {head: ops.maximum(ops.cast(ids, "int32"), -1) for head, ids in y.items()}
            count = ops.sum(real_tokens(y[WORDS], None))
        predictions = self._predictions(self(x, training=training))
        with replicas.isolated():
            loss = self._compute_loss(x, y, predictions, sample_weight, training)
        return self._as_sum(loss, count), count, (x, y, predictions, sample_weight)


def _check_takes_logits(loss: Any) -> None:
    name = loss if isinstance(loss, str) else ""
    options = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    stock = loss is keras.losses.sparse_categorical_crossentropy
    if stock or "crossentropy" in name.lower() or options.get("from_logits") is False:
        raise UserError(
            "A Bert gives logits, and this loss takes probabilities. Leave it out, or pass "
            "keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
        )


def _refuse_text(x: Any) -> Any:
    if isinstance(x, list | tuple | np.ndarray) and len(x) and isinstance(x[0], str):
        raise UserError(
            "A Bert takes token ids. Pass bert.tokenize(texts), or pretraining_batches(documents)."
        )
    return x
