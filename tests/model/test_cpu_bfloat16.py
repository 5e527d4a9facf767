"""The train step in bfloat16 on a CPU, against the layers themselves in float32."""

import contextlib

import keras
import numpy as np
import pytest

from keras_transformer import Transformer, TransformerConfig
from keras_transformer.layers import MultiHeadAttention
from keras_transformer.models.weights import assign_weights, named_weights, read_weights
from keras_transformer.optimization import cpu_bfloat16, keras_compat
from tests.model.support import RECENT, two_replicas

# There are thousands of positions, since a sum that is kept in bfloat16 goes wrong only after hundreds.
SOURCE, SHIFTED = np.random.default_rng(0).integers(4, 12, (2, 128, 16), "int32")
# Sorted sources make order matter, and labels that follow from the source give gradients that do not cancel.
# With random ones, the gradient of a position's bias is so small that rounding is a tenth of it.
SOURCE.sort()
Y = SOURCE.copy()
SOURCE[::2, 11:] = SHIFTED[::3, 9:] = Y[::3, 9:] = 0
# The second target sentence of a row has no source, so all its keys are masked.
X = SOURCE, SHIFTED, np.sign(SOURCE), np.sign(Y) * np.repeat([1, 2], [12, 4]).astype("int32")


class Sharper(MultiHeadAttention):
    def attend(self, query, *arguments, **others):
        return super().attend(2 * query, *arguments, **others)


CASES = {
    "rotary": {"positions": "rotary", "norm": "pre", "output_bias": True, "attention_dropout": 0.2},
    "t5": {"positions": "relative", "rms_norm": True, "use_bias": False, "norm": "pre"},
    "learned": {"positions": "learned", "activation": "gelu", "tie_embeddings": False},
    "recent, with R-Drop": RECENT["all"] | {"r_drop": 1.0},
    "own attention": {"attention": Sharper},
    "two replicas": {"replicas": 2},
}


@pytest.fixture
def installed(monkeypatch):
    """The classes of the layers that were given kernels. Any processor can run those, if slowly."""
    classes, install = set(), cpu_bfloat16.install
    monkeypatch.setattr(keras_compat, "cpu_multiplies_bfloat16", lambda: True)
    monkeypatch.setattr(cpu_bfloat16, "install", lambda layer: classes.add(type(layer)) or install(layer))
    return classes


def stepped(dtype, xla, attention=None, replicas=1, r_drop=0.0, cls=Transformer, **options):
    """The change of each weight in a step of SGD at rate 1, and the step's loss."""
    sizes = {"vocab_size": 12, "num_layers": 1, "d_model": 16, "d_ff": 24, "num_heads": 2}
    config = TransformerConfig(**sizes | options)
    own = {"attention": attention} if attention else {}
    keras.utils.set_random_seed(0)
    before = {name: np.array(one) for name, one in read_weights(Transformer(config, **own)).items()}
    with two_replicas().scope() if replicas == 2 else contextlib.nullcontext():
        model = cls(config, seed=0, dtype=dtype, **own)
        assign_weights(named_weights(model), before)
        model.compile(keras.optimizers.SGD(1.0), jit_compile=xla, r_drop=r_drop)
    (loss,) = model.fit(X, Y, batch_size=len(Y), shuffle=False, verbose=0).history["loss"]
    return {name: one - before[name] for name, one in read_weights(model).items()}, loss


@pytest.mark.parametrize("case", CASES)
def test_the_update_is_float32s_with_the_same_dropout_but_for_rounding(case, installed):
    wanted, wanted_loss = stepped("float32", False, dropout=0.3, **CASES[case])
    assert not installed
    found, loss = stepped("mixed_bfloat16", True, dropout=0.3, **CASES[case])
    assert installed
    assert loss == pytest.approx(wanted_loss, rel=0.005)
    # Rounding puts the layers' own gradients up to 6% off in bfloat16, and a sum that is kept in it 20%.
    for name, change in wanted.items():
        if not name.endswith("key_dense.bias"):  # its gradient is nothing but rounding noise
            assert np.linalg.norm(found[name] - change) < 0.08 * np.linalg.norm(change), name


def test_nothing_is_replaced_without_xla_or_in_a_users_subclass(installed):
    class Own(Transformer):
        pass

    stepped("mixed_bfloat16", False)
    stepped("mixed_bfloat16", True, cls=Own)
    assert not installed
