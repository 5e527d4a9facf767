"""The parts of a train step that are the same on every backend: the objective, and loss scaling.

An update follows the gradient of the loss *summed* over real tokens, divided by their number over all
replicas and accumulated batches. It therefore does not depend on how a batch is split.
"""

import itertools
from typing import Any, NamedTuple

import keras
from keras import ops
from keras.optimizers import Optimizer

from keras_transformer.errors import UserError
from keras_transformer.layers.common import Tensor, with_keras_mask
from keras_transformer.layers.embedding import check_ids
from keras_transformer.optimization import keras_compat
from keras_transformer.optimization.losses import real_tokens, replica_count, symmetric_kl, without_all_reduce

Logs = dict[str, Tensor]


class BatchLoss(NamedTuple):
    """The result of one replica's forward pass."""

    total: Tensor  # the loss, summed over the targets that count
    count: Tensor  # the number of those targets
    targets: Any  # this and the next two are the metrics' arguments
    predictions: Any
    sample_weight: Tensor | None


class Objective:
    """What `fit` minimises: the compiled loss over real tokens, plus R-Drop's term if `r_drop` is set."""

    def __init__(self, model: keras.Model, r_drop: float) -> None:
        self.model = model
        self.r_drop = r_drop
        self.in_parts = False  # the step sets this if it leaves it to `forward` to compile parts of itself

    def check(self, data: Any) -> None:
        """Refuse one replica's share of a batch if it holds a number that is no id."""
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        config, loss = self.model.config, self.model.loss
        if isinstance(x, tuple | list) and len(x) > 1:  # the model's `call` refuses any other input
            check_ids("source ids", x[0], config.vocab_size)
            check_ids("decoder input ids", x[1], config.output_size)
        if y is not None:
            ignored = getattr(loss, "pad_id", None), getattr(loss, "ignore_class", None)
            check_ids("target ids", y, config.output_size, ignored)

    def network(self, training: bool) -> keras.Model:
        """What `forward` calls. A subclass may give a faster copy of the model."""
        return self.model

    def is_faster_in_parts(self) -> bool:
        """Whether XLA should compile only parts of `forward`, and not the whole of it."""
        return False

    def forward(self, data: Any, training: bool) -> BatchLoss:
        """Run the model on this replica's share of a batch."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if y is None:
            raise UserError("The data has no targets. Give ((source_ids, decoder_input_ids), target_ids).")
        real = real_tokens(y, self.model.config.pad_id)
        count, network = ops.sum(real), self.network(training)
        if training and self.r_drop:  # two passes with different dropout, run as one batch
            doubled = keras.tree.map_structure(lambda ids: ops.concatenate([ids, ids]), x)
            passes = ops.split(network(doubled, training=True), 2)
        else:
            passes = [network(x, training=training)]
        # The mask makes Keras's own losses and metrics skip padding too.
        passes = [with_keras_mask(logits, ops.cast(real, "bool")) for logits in passes]
        totals = [self.summed_loss(x, y, logits, sample_weight, training, count) for logits in passes]
        total = sum(totals) / len(totals)
        if len(passes) == 2:
            total += self.r_drop / 4 * ops.sum(symmetric_kl(*passes) * real)
        return BatchLoss(total, count, y, passes[0], sample_weight)

    def summed_loss(self, x: Any, y: Any, y_pred: Any, weight: Any, training: bool, count: Tensor) -> Tensor:
        """The compiled loss, as a sum over this replica's `count` targets."""
        with without_all_reduce():
            loss = keras_compat.compute_loss(self.model, x, y, y_pred, weight, training)
        if loss.shape == (0,):  # Keras does not reduce the loss of a replica that got no rows
            loss = ops.sum(loss)
        # Undo the mean, and Keras's division by the number of replicas.
        return loss if self._loss_is_sum else ops.where(count > 0, loss, 0.0) * count * replica_count()

    def scaled_loss(self, batch: BatchLoss) -> tuple[Tensor, Tensor]:
        """What to differentiate, and the factor that turns its gradient into that of `batch.total`.

        The former is the mean times the loss scale, because float16's loss scales are sized for a mean.
        """
        optimizer, size = self.model.optimizer, ops.maximum(batch.count, 1.0)
        scale = optimizer.dynamic_scale if _is_dynamic(optimizer) else 1.0  # `apply` undoes a static scale
        return optimizer.scale_loss(batch.total / size), ops.divide(size, scale)

    def divisor(self, count: Tensor) -> Tensor:
        """What a sum over `count` targets is divided by: 1 if the user asked for `reduction="sum"`."""
        return 1.0 if self._loss_is_sum else ops.maximum(count, 1.0)

    def update_metrics(self, batch: BatchLoss) -> None:
        """Add one replica's batch to the metrics, which the caller reads once all replicas are done."""
        keras_compat.track_loss(self.model, batch.total / self.divisor(batch.count), batch.count)
        self._update_compiled_metrics(batch)

    def _update_compiled_metrics(self, batch: BatchLoss) -> None:
        keras_compat.update_metrics(self.model, batch.targets, batch.predictions, batch.sample_weight)

    def update(self, optimizer: Optimizer, gradients: list[Tensor], count: Tensor) -> None:
        """Apply the gradient of a sum over `count` targets."""
        divisor = self.divisor(count)
        means = [gradient / ops.cast(divisor, gradient.dtype) for gradient in gradients]
        weights = self.model.trainable_weights
        optimizer.apply(list(map(_without_frozen_rows, means, weights)), weights)

    def update_if(self, finite: Tensor, optimizer: Optimizer, gradients: list[Tensor], count: Tensor) -> None:
        """`update`, and undo it unless `finite`. A branch would make a GPU wait for the host.

        The step still counts in `iterations`, which the rate and the position in the data follow.
        """
        slots = [variable for variable in optimizer.variables if variable is not optimizer.iterations]
        changing = [*self.model.trainable_weights, *slots]
        before = [ops.copy(variable) for variable in changing]
        self.update(optimizer, gradients, count)
        for variable, value in zip(changing, before, strict=True):
            variable.assign(ops.where(finite, variable.value, value))

    @property
    def _loss_is_sum(self) -> bool:
        return getattr(self.model.loss, "reduction", None) == "sum"


def freeze_rows(table: keras.Variable, count: int) -> None:
    """Train only the rows after the first `count`. Adam never moves a weight whose gradient is always 0."""
    table.trainable, table.frozen_rows = True, count


def frozen_rows(weight: keras.Variable) -> int:
    return getattr(weight, "frozen_rows", 0)


def _without_frozen_rows(gradient: Tensor, weight: keras.Variable) -> Tensor:
    if not (count := frozen_rows(weight)):
        return gradient
    free = ops.cast(ops.arange(weight.shape[0]) >= count, gradient.dtype)
    return ops.multiply(gradient, ops.reshape(free, (-1,) + (1,) * (len(weight.shape) - 1)))


def has_own_output(model: keras.Model) -> bool:
    """Whether a user's subclass changes what the model gives, or how that is scored."""
    own = itertools.takewhile(lambda cls: not is_ours(cls), type(model).__mro__)
    return any(name in vars(cls) for cls in own for name in ("call", "decode", "logits", "compute_loss"))


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("keras_transformer.")


def inner_optimizer(model: keras.Model) -> Optimizer:
    """The model's optimizer, without the `LossScaleOptimizer` that Keras wraps it in for float16."""
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def batches_per_update(model: keras.Model) -> int:
    """The optimizer's `gradient_accumulation_steps`, which `SequenceModel.compile` has taken over."""
    return getattr(inner_optimizer(model), "batches_per_update", 1)


def checksum(gradients: list[Tensor]) -> Tensor:
    """A number that is finite only if all gradients are. Summing is cheaper than testing each element."""
    return sum(ops.sum(gradient) for gradient in gradients)


def adjust_loss_scale(optimizer: Optimizer, finite: Tensor) -> None:
    """For float16: halve the loss scale after an overflow, and double it after a long run without one.

    `LossScaleOptimizer.apply` does the same, but inside a conditional, where replicas cannot synchronise.
    """
    if not _is_dynamic(optimizer):
        return
    good_steps = ops.where(finite, optimizer.step_counter + 1, 0)
    grow = good_steps >= optimizer.dynamic_growth_steps
    factor = ops.where(finite, ops.where(grow, 2.0, 1.0), 0.5)
    optimizer.dynamic_scale.assign(ops.maximum(optimizer.dynamic_scale * factor, 1.0))
    optimizer.step_counter.assign(ops.where(grow, 0, good_steps))


def can_lower_scale(optimizer: Optimizer) -> bool:
    """Whether a skipped step may be float16 finding its loss scale, which takes up to 15 at the start."""
    return _is_dynamic(optimizer) and float(optimizer.dynamic_scale.numpy()) > 1


def _is_dynamic(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
