"""Training a Bert: its objective, its `compile` and `fit`, and the batches that it pre-trains on."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_transformer.bert.config import CLS, MARKS, MASK, PAD, SEP, BertConfig
from keras_transformer.checks import as_texts, check_size
from keras_transformer.errors import UserError
from keras_transformer.layers.common import Tensor
from keras_transformer.layers.embedding import check_ids
from keras_transformer.optimization.keras_compat import is_validation_call
from keras_transformer.optimization.losses import SequenceLoss, per_token, real_tokens, sum_over_replicas
from keras_transformer.optimization.metrics import TokenAccuracy
from keras_transformer.optimization.schedules import WarmupSchedule
from keras_transformer.optimization.step import BatchLoss, Objective
from keras_transformer.optimization.trainer import BatchSource, SequenceModel

if TYPE_CHECKING:  # it imports TensorFlow
    from keras_transformer.bert.wordpiece import WordPiece

Documents = Iterable[Iterable[str] | str]  # each is a list of sentences, or one string

WORDS, NEXT = "masked_words", "next_sentence"  # keys of outputs and targets; a target of -1 does not count

_PREDICTED = 0.15  # the share of a row's pieces that the model must predict
_HIDDEN, _SWAPPED = 0.8, 0.1  # the shares of those that become [MASK] and a random piece
_FOLLOWS, _UNRELATED = 0, 1  # the classes of the published next-sentence heads


class BertObjective(Objective):
    """What `fit` minimises for a Bert.

    The train step divides one summed loss by one count: the rows for a classifier, the masked words in
    pre-training. A row's next-sentence loss therefore weighs as much as its masked words. The paper weighs
    rows equally, which is the same when they are equally long.
    """

    def check(self, data: Any) -> None:
        config = self.model.config
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        sizes = {"token ids": config.vocab_size, "segment ids": config.num_segments}
        for (name, size), ids in zip(sizes.items(), x if isinstance(x, tuple | list) else [x], strict=False):
            check_ids(name, ids, size)
        if isinstance(y, dict):
            for head, size in (WORDS, config.vocab_size), (NEXT, 2):
                check_ids(f"targets of {head}", y.get(head, ()), size, padding=(-1, -100))
        elif y is not None and config.labels:
            check_ids("targets", y, len(config.labels))

    def forward(self, data: Any, training: bool) -> BatchLoss:
        config = self.model.config
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if config.labels:
            if y is None or isinstance(y, dict):
                raise UserError("A classifier learns from (bert.tokenize(texts), class_numbers).")
            count = ops.cast(ops.shape(y)[0], "float32")
        else:
            if not isinstance(y, dict) or set(y) != set(_trained_heads(config)):
                raise UserError(
                    f"This Bert pre-trains, on targets named {' and '.join(_trained_heads(config))}, as from "
                    "pretraining_batches(documents). To classify, use with_labels([...])."
                )
            # Other libraries write -100 for a target that does not count.
            y = {head: ops.maximum(ops.cast(ids, "int32"), -1) for head, ids in y.items()}
            count = ops.sum(real_tokens(y[WORDS], None))
        predictions = _predictions(config, self.model(x, training=training))
        total = self.summed_loss(x, y, predictions, sample_weight, training, count)
        return BatchLoss(total, count, y, predictions, sample_weight)


class BertTrainer(SequenceModel):
    """A Bert's `compile`, `fit` and `evaluate`: the defaults for its heads, and checks of its data."""

    config: BertConfig
    _objective_class = BertObjective

    def compile(self, optimizer: Any = None, loss: Any = None, metrics: Any = None, **kwargs: Any) -> None:
        """Keras's `compile`. What is left out: Adam at the paper's rates, cross-entropy and accuracy."""
        config = self.config
        if kwargs.get("r_drop"):
            raise UserError("r_drop is for a Transformer; a Bert does not take it.")
        if config.labels:
            rate: Any = 2e-5
            loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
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
                # Keras puts the output's name before the metric's only if there are several outputs.
                name = "accuracy" if config.next_sentence else f"{WORDS}_accuracy"
                metrics = {head: TokenAccuracy(None, name) for head in _trained_heads(config)}
            super().compile(optimizer, loss, metrics=metrics, **kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`, which also takes `pretraining_batches(...)` as `x` and as `validation_data`."""
        if isinstance(validation := kwargs.get("validation_data"), tuple | list) and len(validation) > 1:
            inputs, targets, *weights = validation
            kwargs["validation_data"] = (_refuse_text(inputs), self._checked_targets(targets), *weights)
        return super().fit(_refuse_text(x), self._checked_targets(y), *args, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_validation_call(kwargs):  # `fit` has checked the data, or has put a stand-in in its place
            return super().evaluate(x, y=y, **kwargs)
        return super().evaluate(_refuse_text(x), self._checked_targets(y), *args, **kwargs)

    def _checked_targets(self, y: Any) -> Any:
        """Refuse a class number that is out of range. Under XLA or on a GPU it would raise no error."""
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
        return loss + summed / ops.maximum(sum_over_replicas(ops.sum(words)), 1.0)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Tensor]:
        return super().compute_metrics(x, y, _predictions(self.config, y_pred), sample_weight)

    def _sample_batch(self) -> tuple[Any, Any]:
        ids, classes = np.zeros((1, 2), "int32"), np.zeros(1, "int32")
        targets = classes if self.config.labels else {WORDS: ids, NEXT: classes}
        return (ids, ids), _predictions(self.config, targets)


def _trained_heads(config: BertConfig) -> tuple[str, ...]:
    """The outputs that pre-training has targets for."""
    return (WORDS, NEXT) if config.next_sentence else (WORDS,)


def _predictions(config: BertConfig, outputs: Any) -> Any:
    """The model's outputs, without those that have no target."""
    return outputs if config.labels else {head: outputs[head] for head in _trained_heads(config)}


def _refuse_text(x: Any) -> Any:
    if isinstance(x, list | tuple | np.ndarray) and len(x) and isinstance(x[0], str):
        raise UserError("A Bert takes token ids: pass bert.tokenize(texts) or pretraining_batches(...).")
    return x


class PretrainingBatches(BatchSource):
    """Text as masked sentence pairs (section 3.1 of the BERT paper).

    Documents are cut into passages that fit a row. Each pass shows every passage once, in a new order, with
    new masks and new unrelated partners. All of that is a function of the seed and the batch's number.
    """

    def __init__(
        self, wordpiece: "WordPiece", documents: Documents, batch_size: int, max_length: int, seed: int
    ) -> None:
        check_size("batch_size", batch_size)
        check_size("seed", seed, smallest=0)
        vocabulary = wordpiece.vocabulary
        self._vocabulary, self._paired = vocabulary, vocabulary.config.next_sentence
        self._batch_size, self._max_length, self._seed = batch_size, max_length, seed
        self._room = max_length - (3 if self._paired else 2)  # [CLS] and each [SEP] take a place
        self._marks = [vocabulary.ids[mark] for mark in MARKS]
        self._words = np.setdiff1d(np.arange(len(vocabulary.pieces)), self._marks)
        self._starts_word = np.array([not piece.startswith("##") for piece in vocabulary.pieces])

        sentences = _sentences_of(documents)
        # All sentences' ids, end to end, and where each sentence starts in them.
        self._ids, self._bounds = wordpiece.pieces_of_many([*itertools.chain(*sentences)])
        firsts = np.cumsum([0, *map(len, sentences)])  # the number of each document's first sentence
        passages = [
            (document, start, end)
            for document, (first, after) in enumerate(itertools.pairwise(firsts))
            for start, end in _passages(self._bounds[first : after + 1].tolist(), self._room)
            if end - start >= (2 if self._paired else 1)
        ]
        if not passages or np.isin(self._ids, self._marks).all():
            raise UserError("The documents hold no text that the vocabulary knows.")
        self._document, self._start, self._end = np.array(passages).T
        if self._paired and self._document[0] == self._document[-1]:
            raise UserError(
                "Next-sentence prediction needs two documents or more, each a list of sentences. Split the "
                "text, or make the model with next_sentence=False."
            )

    def __len__(self) -> int:
        return -(-len(self._start) // self._batch_size)

    def for_model(self, config: BertConfig) -> "PretrainingBatches":
        if not getattr(config, "masked_words", False):
            raise UserError("These batches are for pre-training, and this model has no masked-word head.")
        return self

    def batch(self, number: int, part: int = 0, parts: int = 1) -> Any:
        """`(token_ids [B, T], segment_ids [B, T], positions [B, P])` and targets. Spare rows have none."""
        epoch, index = divmod(number, len(self))
        order = _order(self._seed, epoch, len(self._start))
        mine = order[index * self._batch_size : (index + 1) * self._batch_size][part::parts]
        rows = -(-self._batch_size // parts)
        tokens = np.full((rows, self._max_length), self._vocabulary.ids[PAD], "int32")
        segments = np.zeros_like(tokens)
        positions = np.zeros((rows, _predicted_count(self._room)), "int32")
        words, relation = np.full_like(positions, -1), np.full(rows, -1, "int32")
        for row, passage in enumerate(mine):
            rng = np.random.default_rng([self._seed, epoch, passage + 1])
            texts, relation[row] = self._texts(passage, rng)
            ids = [self._vocabulary.ids[CLS]]
            for segment, text in enumerate(texts):
                segments[row, len(ids) : len(ids) + len(text) + 1] = segment
                ids += [*text, self._vocabulary.ids[SEP]]
            tokens[row, : len(ids)] = ids
            chosen, stand_ins = self._mask(tokens[row], rng)
            positions[row, : len(chosen)], words[row, : len(chosen)] = chosen, tokens[row, chosen]
            tokens[row, chosen] = stand_ins
        targets = {WORDS: words, NEXT: relation} if self._paired else {WORDS: words}
        return (tokens, segments, positions), targets

    def _texts(self, passage: int, rng: np.random.Generator) -> tuple[list[np.ndarray], int]:
        """A row's one or two texts, and its next-sentence target."""
        if not self._paired:
            return [self._ids[self._start[passage] : self._end[passage]]], -1
        first, second = self._halves(passage, rng)
        if rng.random() < 0.5:
            return [first, second], _FOLLOWS
        # Draw a passage from outside the range `own` to `after`, which is this document's.
        own, after = np.searchsorted(self._document, self._document[passage] + np.arange(2))
        other = rng.integers(len(self._document) - (after - own))
        second = self._halves(other if other < own else other + after - own, rng)[1]
        return [first, second[: self._room - len(first)]], _UNRELATED

    def _halves(self, passage: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Cut between two sentences; failing that, between two words; failing that, anywhere."""
        start, end = self._start[passage], self._end[passage]
        inner = self._bounds[slice(*np.searchsorted(self._bounds, [start + 1, end]))]
        if not len(inner):
            inner = start + 1 + np.flatnonzero(self._starts_word[self._ids[start + 1 : end]])
        cut = rng.choice(inner) if len(inner) else rng.integers(start + 1, end)
        return self._ids[start:cut], self._ids[cut:end]

    def _mask(self, tokens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The places to predict, and what the model sees there."""
        places = np.flatnonzero(~np.isin(tokens, self._marks))
        chosen = rng.permutation(places)[: _predicted_count(len(places))]
        draw = rng.random(len(chosen))
        shown = np.where(draw < _HIDDEN + _SWAPPED, rng.choice(self._words, len(chosen)), tokens[chosen])
        return chosen, np.where(draw < _HIDDEN, self._vocabulary.ids[MASK], shown)


def _sentences_of(documents: Documents) -> list[list[str]]:
    if isinstance(documents, str | bytes) or not isinstance(documents, Iterable):
        raise UserError("documents must be a list, in which each is a list of sentences or one string.")
    return [
        [document] if isinstance(document, str) else as_texts(document, f"sentences of document {index}")
        for index, document in enumerate(documents)
    ]


def _passages(bounds: list[int], room: int) -> Iterator[tuple[int, int]]:
    """Runs of whole sentences that fit a row. A longer sentence goes on in the next."""
    start = bounds[0]
    for opening, end in itertools.pairwise(bounds):
        if end - start > room and opening > start:
            yield start, opening
            start = opening
        while end - start > room:
            yield start, start + room
            start += room
    yield start, bounds[-1]


def _predicted_count(pieces: int) -> int:
    return max(1, round(_PREDICTED * pieces))


@functools.lru_cache(maxsize=2)  # one for the training batches, one for the validation batches
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 0]).permutation(count)
